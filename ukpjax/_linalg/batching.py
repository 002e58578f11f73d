"""Independent work: a loop on CPU, one batch on an accelerator, or shares on a mesh.

Batched LAPACK calls can deadlock XLA's CPU thread pool (jax 0.10), and gain nothing there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, PartitionSpec, get_abstract_mesh
from jaxtyping import Array, Float

from ukpjax._linalg.devices import assumed_platform, by_platform, on_automatic_axes
from ukpjax._linalg.programs import compiled

_BATCH_ENTRIES = 2**27  # In each working matrix of an accelerator's batch.


def count_of(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def member(batch: Any, index: Any) -> Any:
    """Each array of a pytree at `index`. With `...` last, NumPy gives arrays and never scalars."""
    return jax.tree.map(lambda x: x[index], batch)


_gathered = compiled(member)


def rows_at(values: Any, rows: Any) -> Any:
    """Some rows of a matrix, which stay on the host or the device that holds it."""
    return values[rows] if isinstance(values, np.ndarray) else _gathered(values, rows)


def stacked(items: Any) -> Any:
    return jax.tree.map(lambda *x: jnp.stack(x), *items)


def batch_size(entries: int) -> int:
    """The most items that an accelerator takes at once, if each one's largest matrix has these."""
    return max(_BATCH_ENTRIES // entries, 1)


def batch_map(function: Callable[..., Any], *batches: Any, entries: int = 1) -> Any:
    """Map over the leading axis. `entries`, in one item's largest matrix, bounds the batch."""
    count, most = count_of(batches), batch_size(entries)
    if count == 1:
        return member(function(*member(batches, 0)), None)

    def one(items: Any) -> Any:
        return function(*items)

    together = jax.vmap(one) if count <= most else partial(lax.map, one, batch_size=most)
    return by_platform(batches, cpu=partial(lax.map, one), default=together)


def side_by_side(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """`function` on a few items. A CPU takes them unstacked, which spares copies."""
    alike = len({tuple(x.shape for x in jax.tree.leaves(item)) for item in items}) == 1
    if not alike or (assumed_platform() or jax.default_backend()) == "cpu":
        return [function(item) for item in items]
    out = batch_map(function, stacked(items))
    return [member(out, i) for i in range(len(items))]


def each_pair(function: Callable[[Any, Any], Array], e: Any, f: Any) -> Float[Array, "m k ..."]:
    """A symmetric `function(eᵢ, fⱼ)` on all pairs; within `e` if `f` is None."""
    other = e if f is None else f
    m, k = count_of(e), count_of(other)
    rows, columns = jnp.triu_indices(m) if f is None else jnp.divmod(jnp.arange(m * k), k)
    one = jax.checkpoint(lambda i, j: function(member(e, i), member(other, j)))
    values = batch_map(one, rows, columns, entries=max(x.size for x in jax.tree.leaves(e)) // m)
    out = jnp.zeros((m, k, *values.shape[1:]), values.dtype).at[rows, columns].set(values)
    return out.at[columns, rows].set(values) if f is None else out


def looped_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with a `vmap` that loops on CPU. It cannot be differentiated in reverse."""
    safe = custom_vmap(function)

    @safe.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        def on_item(call: Callable[..., Any], items: list[Array]) -> Any:
            rest = iter(items)
            return call(*(next(rest) if b else arg for arg, b in zip(args, batched, strict=True)))

        out = by_platform(
            [arg for arg, b in zip(args, batched, strict=True) if b],
            cpu=partial(lax.map, partial(on_item, safe)),
            default=jax.vmap(partial(on_item, function)),
        )
        return out, jax.tree.map(lambda _: True, out)

    return safe


def redone_where(flag: Array, value: Array, function: Callable[..., Array], *args: Array) -> Array:
    """`function(*args)` if `flag`, or else `value`. It has no derivative.

    Under `vmap` a `cond` runs both branches, whereas this visits only the flagged members.
    """

    def rule(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
        pairs = zip(args, batched, strict=True)
        whole = [x if b else jnp.broadcast_to(x, (size, *x.shape)) for x, b in pairs]
        flat = (x.reshape(-1, *x.shape[whole[0].ndim :]) for x in whole)
        return many(*flat).reshape(whole[1].shape), True

    @custom_vmap
    def one(flag: Array, value: Array, *args: Array) -> Array:
        return lax.cond(flag, lambda: function(*args), lambda: value)

    @custom_vmap
    def many(flags: Array, values: Array, *args: Array) -> Array:
        (order,) = jnp.nonzero(flags, size=len(flags))

        def redo(k: Array, values: Array) -> Array:
            return values.at[order[k]].set(function(*member(args, order[k])))

        return lax.fori_loop(0, flags.sum(), redo, values)

    one.def_vmap(rule)
    many.def_vmap(rule)
    return one(flag, value, *args)


def replicated(function: Callable[..., Any], mesh: Mesh | None, *arguments: Any) -> Any:
    """`function(*arguments)` on every device of `mesh`, each with all the inputs and results."""
    if mesh is None:
        return function(*arguments)
    arrays, static = eqx.partition(arguments, eqx.is_array)

    def everywhere(arrays: Any) -> Any:
        context = get_abstract_mesh()  # The same mesh, if its axes have been made automatic.
        return jax.shard_map(
            lambda arrays: function(*eqx.combine(arrays, static)),
            mesh=context if context.shape == mesh.shape else mesh,
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(arrays)

    return on_automatic_axes(everywhere, arrays)


def spread(function: Callable[[Any, Any], Any], batch: Any, shared: Any, mesh: Mesh | None) -> Any:
    """`function(batch, shared)`, with each device taking a share of the leading axis.

    Inputs and results are whole on every device, so callers see no sharding and counts need not
    divide evenly. Every result must keep the batch's leading axis.
    """
    if mesh is None:
        return function(batch, shared)
    count = count_of(batch)
    share = -(-count // mesh.size)

    def on_device(batch: Any, shared: Any) -> Any:
        mine = jnp.minimum(lax.axis_index(mesh.axis_names) * share + jnp.arange(share), count - 1)
        out = function(member(batch, mine), shared)
        return jax.tree.map(lambda x: lax.all_gather(x, mesh.axis_names, tiled=True)[:count], out)

    return replicated(on_device, mesh, batch, shared)
