"""All pairs of a measure that embeds each representation once, in blocks that fit memory."""

import abc
from collections.abc import Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ukpjax._compare.representations import common_dtype, row_weights
from ukpjax._door import AnyArray, check_mesh, check_positive
from ukpjax._linalg.devices import spread
from ukpjax._linalg.factorisations import batch_map
from ukpjax._linalg.memory import check_memory, device_memory
from ukpjax._progress import progress_bar

_WORKSPACE = 7  # Matrices that embedding one representation holds at its peak.
_CPU_CHUNK = 2**28  # Bytes of embeddings per call on CPU, where a larger batch gains nothing.


class Measure(eqx.Module):
    """How to embed one representation, and how to compare batches of embeddings."""

    @abc.abstractmethod
    def prepare(self, x: Float[Array, "n d"], weights: Float[Array, " n"]) -> Any:
        """The step that depends on the width. Its result's shape must not."""

    def embed(self, prepared: Any) -> tuple[Any, Any]:
        """An embedding, and small notes to hand back to the caller."""
        return prepared, None

    @abc.abstractmethod
    def compare(self, e: Any, f: Any | None) -> Float[Array, "m k ..."]:
        """The symmetric measure between two batches, or within one."""

    @abc.abstractmethod
    def footprint(self, n: int) -> tuple[int, int]:
        """The entries in one working matrix, and in one embedding."""


def packed(matrix: Float[Array, "n n"]) -> Float[Array, " p"]:
    """Each entry below the diagonal of a symmetric matrix once, with no gather.

    The two triangles on the diagonal interlock into one square.
    """
    matrix = jnp.pad(matrix, (0, len(matrix) % 2))
    h = len(matrix) // 2
    interlocked = jnp.tril(matrix[:h, :h], -1) + jnp.triu(matrix[h:, h:], 1)
    # Fused with its neighbours, a concatenation is several times slower on CPU than a plain copy.
    halves = lax.optimization_barrier([interlocked, matrix[h:, :h]])
    return lax.optimization_barrier(jnp.concatenate(halves)).ravel()


def each_pair(function: Any, e: Any, f: Any | None) -> Float[Array, "m k ..."]:
    """A symmetric `function(eᵢ, fⱼ)` on all pairs, one pair at a time."""
    other = e if f is None else f
    m, k = (len(jax.tree.leaves(batch)[0]) for batch in (e, other))
    rows, columns = jnp.triu_indices(m) if f is None else jnp.divmod(jnp.arange(m * k), k)

    @jax.checkpoint
    def one(pair: tuple[Array, Array]) -> Array:
        i, j = pair
        return function(jax.tree.map(lambda x: x[i], e), jax.tree.map(lambda x: x[j], other))

    values = lax.map(one, (rows, columns))
    out = jnp.zeros((m, k, *values.shape[1:]), values.dtype).at[rows, columns].set(values)
    return out.at[columns, rows].set(values) if f is None else out


def all_pairs(
    measure: Measure,
    reps: list[AnyArray],
    others: list[AnyArray] | None,
    mask: AnyArray | None,
    *,
    remedy: str,
    memory_limit: float | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> tuple[Float[Array, "m k ..."], Any]:
    """The measure on all pairs, and the notes of `reps` followed by those of `others`.

    Two blocks of embeddings are held at a time. If the representations fill more, later blocks
    are embedded again for each earlier one.
    """
    check_mesh(mesh)
    everything = reps + (others or [])
    n, dtype = len(reps[0]), common_dtype(*everything)
    chunk, size = _plan(measure, n, dtype, len(everything), remedy, memory_limit, mesh)
    if progress:
        chunk = min(chunk, max(-(-len(everything) // 10), 1 if mesh is None else mesh.size))
    if len(everything) <= 2 * size:
        size = len(everything)
    left = list(_runs(range(len(reps)), size))
    right = left if others is None else list(_runs(range(len(reps), len(everything)), size))
    same = others is None
    total = len(reps) + sum(len(b) for i in range(len(left)) for b in right[(i + 1) * same :])
    notes: dict[int, Any] = {}
    tiles: list[list[Any]] = []
    with progress_bar(total, "factorising", progress) as bar:

        def embedded(block: range) -> Any:
            members = [everything[i] for i in block]
            out, notes[block.start] = _embed_block(measure, members, mask, dtype, chunk, mesh, bar)
            return out

        for i, block in enumerate(left):
            e = embedded(block)
            tiles.append([])
            for j, other in enumerate(right):
                if same and j < i:
                    tile = jnp.swapaxes(tiles[j][i], 0, 1)
                else:
                    tile = _compare(measure, e, None if same and j == i else embedded(other), mesh)
                tiles[i].append(jax.block_until_ready(tile))
            del e
    return _assemble(tiles, [notes[start] for start in sorted(notes)])


def least_memory(measure: Measure, n: int, dtype: Any) -> int:
    """Bytes needed with blocks of one representation."""
    matrix, stored = measure.footprint(n)
    return (_WORKSPACE * matrix + 4 * stored) * dtype.itemsize


def _plan(
    measure: Measure, n: int, dtype: Any, count: int, remedy: str, limit: Any, mesh: Mesh | None
) -> tuple[int, int]:
    """How many representations to embed in one call, and how many make a block."""
    if limit is not None:
        check_positive(limit, "memory_limit")
    matrix, stored = (entries * dtype.itemsize for entries in measure.footprint(n))
    least = least_memory(measure, n, dtype)
    check_memory(least, f"Comparing {n:,} rows", remedy, limit)
    budget = max(least, device_memory() // 2) if limit is None else int(limit)
    devices = 1 if mesh is None else mesh.size
    if jax.default_backend() == "cpu":  # A batch runs as a loop, so its members share a workspace.
        fixed, each = _WORKSPACE * matrix, matrix + stored
        chunk = min(_CPU_CHUNK // stored, (budget - fixed) // (3 * each))
    else:
        fixed, each = 0, _WORKSPACE * matrix + stored
        chunk = budget // (3 * each)
    chunk = min(max(chunk, devices), count)
    return chunk, max(1, (budget - fixed - chunk * each) // (2 * stored))


def _runs(indices: range, longest: int) -> Iterator[range]:
    """Split evenly, so that few different shapes are compiled."""
    length = -(-len(indices) // -(-len(indices) // longest))
    return (indices[i : i + length] for i in range(0, len(indices), length))


def _embed_block(
    measure: Measure, reps: list[Any], mask: Any, dtype: Any, chunk: int, mesh: Any, bar: Any
) -> tuple[Any, Any]:
    runs = list(_runs(range(len(reps)), chunk))
    ragged = len({x.shape for x in reps}) > 1
    block = None
    for run in runs:
        start = min(run.start, len(reps) - len(runs[0]))  # A short last run overlaps: one shape.
        items = reps[start : start + len(runs[0])]
        if ragged:  # Only the first step is compiled for each width.
            items = [_prepare(measure, x, mask, dtype) for x in items]
        out = _embed(measure, items, mask, dtype, ragged, mesh)
        del items
        if len(runs) == 1:
            block = out
        else:
            block = _put(_empty(out, len(reps)) if block is None else block, out, start)
        del out
        jax.block_until_ready(block)  # Queued calls would each hold their buffers.
        bar.update(len(run))
    return block  # type: ignore[return-value]


@eqx.filter_jit
def _prepare(measure: Measure, x: Array, mask: Any, dtype: Any) -> Any:
    return measure.prepare(x.astype(dtype), row_weights(mask, len(x), dtype))


@eqx.filter_jit
def _embed(
    measure: Measure, items: list[Any], mask: Any, dtype: Any, ready: bool, mesh: Any
) -> Any:
    def share(batch: Any, shared: tuple[Measure, Any]) -> Any:
        measure, mask = shared
        return batch_map(
            lambda item: measure.embed(item if ready else _prepare(measure, item, mask, dtype)),
            batch,
        )

    return spread(share, jax.tree.map(lambda *x: jnp.stack(x), *items), (measure, mask), mesh)


@eqx.filter_jit
def _empty(like: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), like)


@partial(jax.jit, donate_argnums=0)
def _put(block: Any, chunk: Any, start: int) -> Any:
    return jax.tree.map(lambda b, c: lax.dynamic_update_slice_in_dim(b, c, start, 0), block, chunk)


@eqx.filter_jit
def _compare(measure: Measure, e: Any, f: Any | None, mesh: Mesh | None) -> Array:
    if mesh is None:
        return measure.compare(e, f)
    shared = (measure, e if f is None else f)
    out = spread(lambda rows, shared: shared[0].compare(rows, shared[1]), e, shared, mesh)
    return out if f is not None else (out + jnp.swapaxes(out, 0, 1)) / 2


@jax.jit
def _assemble(tiles: list[list[Array]], notes: list[Any]) -> tuple[Array, Any]:
    table = jnp.concatenate([jnp.concatenate(row, axis=1) for row in tiles])
    return table, jax.tree.map(lambda *x: jnp.concatenate(x), *notes)
