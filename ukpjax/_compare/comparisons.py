"""Two representations made ready for comparison, either of which may be factored already."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from ukpjax._compare import resolution, settings
from ukpjax._compare.fingerprints import Fingerprint
from ukpjax._compare.representations import common_dtype, row_weights
from ukpjax._compare.resolution import Health
from ukpjax._compare.routes import Embedding, Route, over_grid
from ukpjax._door import AnyArray, Named, checked_rows, is_concrete, warn
from ukpjax._linalg.memory import check_memory
from ukpjax.kernels import Kernel

_MATRICES = 8  # Matrices of the route's size that one comparison holds at its peak.


class Reference(eqx.Module):
    """A frozen representation that is factored already. Made by `reference`."""

    _rows: AnyArray
    _mask: AnyArray | None
    _route: Route
    _embedded: tuple[Embedding, Health]
    _grid: bool = eqx.field(static=True)


class Comparison(NamedTuple):
    """Checked rows, their route, and for each side the smoothers, if they are known."""

    route: Route
    rows: Sequence[AnyArray]
    mask: AnyArray | None
    known: list[tuple[Embedding, Health] | None]
    grid: bool

    @property
    def kept(self) -> int:
        """Rows that the mask keeps."""
        return len(self.rows[0]) if self.mask is None else int(np.sum(self.mask))

    @property
    def memory(self) -> int:
        """Bytes needed at the peak."""
        width = settings.columns(self.route, [x.shape for x in self.rows])
        return _MATRICES * len(self.rows[0]) * width * common_dtype(*self.rows).itemsize

    def weights(self) -> Array:
        return row_weights(self.mask, len(self.rows[0]), common_dtype(*self.rows))

    def over_grid(self, function: Callable[..., Any], weights: Array) -> tuple[Any, Health]:
        """`function(H_a, H_b)` at each λ, and the health of both, with shape (2, L)."""
        finish = [
            None if known else self.route.factorise(self.route.prepare(x, weights))
            for x, known in zip(self.rows, self.known, strict=True)
        ]

        def at(lam: Array, known: list[Any]) -> tuple[Any, Health]:
            sides = [f(lam) if f else ready for f, ready in zip(finish, known, strict=True)]
            embeddings, health = zip(*sides, strict=True)
            return function(*embeddings), jax.tree.map(lambda *x: jnp.stack(x), *health)

        out, health = over_grid(at, self.route.grid(weights.dtype), self.known)
        return out, jax.tree.map(jnp.transpose, health)


def comparison(
    named: Named, *, lam: Any, mask: Any, order: float = 2, integrate: bool = False, **options: Any
) -> Comparison:
    """Check representations and settings. A `Reference` among them brings its own settings."""
    for name, rep in named.items():
        if isinstance(rep, Fingerprint):
            raise TypeError(f"`{name}` is a fingerprint, which keeps no rows. Pass the array.")
    frozen = {name: _constant(rep) for name, rep in named.items() if isinstance(rep, Reference)}
    arrays = {name: frozen[name]._rows if name in frozen else rep for name, rep in named.items()}
    if frozen:
        first, *others = frozen.values()
        if options.get("method") == "auto":
            options["method"] = None
        for given in [options | {"lam": lam, "mask": mask}, *map(_settings_of, others)]:
            settings.check_same("reference", _settings_of(first), given)
        for other in others:
            settings.check_same("reference", _settings_of(other), _settings_of(first))
        route, grid = first._route, first._grid
        settings.lam_grid(route.lam, integrate)
        settings.check_norm(route, order)
        rows, keep = checked_rows(arrays, first._mask)
    else:
        rows, keep = checked_rows(arrays, mask)
        values = settings.lam_grid(lam, integrate)
        shapes = [x.shape for x in rows.values()]
        route, grid = (
            settings.choose_route(shapes, lam=values, order=order, **options),
            values.ndim > 0,
        )
    ready = settings.on_device(route, rows, keep)
    known = [frozen[name]._embedded if name in frozen else None for name in named]
    both = Comparison(route, ready, keep, known, grid)
    check_memory(both.memory, f"Comparing {len(ready[0]):,} rows", settings.SCALABLE)
    return both


def _settings_of(ref: Reference) -> dict[str, Any]:
    fields = {f.name: getattr(ref._route, f.name) for f in dataclasses.fields(Route)}
    return fields | {"mask": ref._mask}


def _constant(ref: Reference) -> Reference:
    return jax.tree.map(lambda x: x if is_concrete(x) else lax.stop_gradient(x), ref)


def checked(compute: Callable[[Comparison], tuple[Any, Array, Health]], both: Comparison) -> Any:
    """The result of `compute`, which also returns squared distances and health.

    Where values can be read, a result that float32 cannot vouch for is computed again in float64,
    and one that means nothing draws a warning.
    """
    out, squares, health = compute(both)
    if not is_concrete(squares):
        return out
    dtype = squares.dtype
    squares, health = jax.device_get((squares, health))
    if resolution.doubtful(squares, health.rounding.sum(axis=0)).any():
        if resolution.can_refine(dtype, both.memory):
            with jax.enable_x64():
                rows = [np.asarray(x, np.float64) for x in both.rows]
                wide = compute(both._replace(rows=rows, known=[None, None]))
                out, squares, health = jax.device_get(wide)
            out = jax.tree.map(lambda x: jnp.asarray(x.astype(dtype)), out)
        elif dtype == np.float32:
            warn(resolution.UNREFINED)
    resolution.report(squares, health, ["a", "b"], both.kept, np.asarray(both.route.lam), dtype)
    return out


def reference(
    rep: ArrayLike,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    filter: str | None = None,
    rank: int | None = None,
) -> Reference:
    """Factor a frozen representation once, to compare it with many others.

    Pass the result as `a` or `b` of `distance`, `squared_distance`, `explain` or `diagnose`, with
    no settings: it brings those given here, which mean what they do in `distance`. It is a pytree,
    so it passes through `jit`, `vmap` and `scan`. No gradient reaches it, its kernel or its `lam`.
    """
    one = comparison(
        {"rep": rep}, kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask,
        filter=filter, rank=rank,
    )  # fmt: skip
    return _constant(Reference(one.rows[0], one.mask, one.route, _embed(one), one.grid))


@eqx.filter_jit
def _embed(one: Comparison) -> tuple[Embedding, Health]:
    return one.route.embed(one.route.prepare(one.rows[0], one.weights()))
