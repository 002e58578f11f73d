"""UKP distances between all pairs of many representations."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import blocks, factors, norms, resolution, settings
from ukpjax._compare.distances import between_fingerprints, root
from ukpjax._compare.fingerprints import Fingerprint
from ukpjax._compare.routes import Prepared, Route, over_grid, squared_gap
from ukpjax._door import checked_rows, enumerated, is_concrete, warn
from ukpjax._linalg.separation import squared_separation
from ukpjax.kernels import Kernel
from ukpjax.kernels._profiles import safe_sqrt


class _SquaredUKP(blocks.Measure):
    route: Route
    order: float = eqx.field(static=True)
    columns: int = eqx.field(static=True)
    eigh_on_accelerators: bool = eqx.field(static=True)

    def footprint(self, n: int) -> tuple[int, int]:
        halved = self.order == 2 and not self.route.thin
        return n * self.columns, len(self.route.lam) * n * self.columns // (2 if halved else 1)

    def prepare(self, x: Array, weights: Array) -> Prepared:
        s, shape = self.route.prepare(x, weights)
        return jnp.pad(s, ((0, 0), (0, self.columns - s.shape[1]))), shape

    def embed(self, prepared: Prepared) -> tuple[Any, resolution.Health]:
        if not self.eigh_on_accelerators:
            return self._embed(self.route, prepared)
        batched = dataclasses.replace(self.route, method="eigh")
        return lax.platform_dependent(
            prepared, cpu=partial(self._embed, self.route), default=partial(self._embed, batched)
        )

    def _embed(self, route: Route, prepared: Prepared) -> tuple[Any, resolution.Health]:
        finish = route.factorise(prepared)

        def at(lam: Array) -> tuple[Any, resolution.Health]:
            h: Any
            h, health = finish(lam)
            if route.thin:
                return (h, factors.squared_overlap(h, h)), health
            if self.order == 2:
                return (blocks.packed(h.residual), jnp.diagonal(h.residual), h.tail), health
            return h, health

        return over_grid(at, route.grid(prepared[0].dtype))

    def compare(self, e: Any, f: Any) -> Float[Array, "m k L"]:
        def at(index: Array) -> Array:
            u, v = jax.tree.map(lambda x: x[:, index if x.shape[1] > 1 else 0], (e, f))
            if self.route.thin:
                return blocks.each_pair(
                    lambda a, b: factors.factor_separation(a[0], b[0], a[1] + b[1]), u, v
                )
            if self.order != 2:
                return blocks.each_pair(partial(squared_gap, order=self.order), u, v)
            _, main, tail = u if v is None else v
            diagonals = lax.map(
                lambda row: jnp.square((main - row[0][None]) + (tail - row[1][None])).sum(1), u[1:]
            )
            return 2 * squared_separation(u[0], v and v[0]) + diagonals

        return jnp.moveaxis(over_grid(at, jnp.arange(len(self.route.lam))), 0, -1)


def pairwise(
    reps: Iterable[ArrayLike | Fingerprint],
    others: Iterable[ArrayLike | Fingerprint] | None = None,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    norm: str | float = "frobenius",
    filter: str | None = None,
    integrate: bool = False,
    rank: int | None = None,
    memory_limit: float | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> Float[Array, "... m k"]:
    """`distance` between all pairs, factoring each representation once.

    On accelerators, method="auto" uses batched eigen-solves. Arguments not listed here are those
    of `distance`.

    Args:
        reps: M representations of the same inputs, of any widths: a list, a dictionary's values,
            or a stack of shape (M, n, ...). Or M fingerprints.
        others: N more, to compare `reps` with. By default, `reps` themselves.
        memory_limit: bytes to work in, beyond the inputs; by default half the device's memory.
            Embeddings that do not fit are computed again when needed.
        progress: show a progress bar.
        mesh: divide the representations, and then the pairs, among these devices.

    Returns:
        Shape (M, N), or (L, M, N) for `lam` of shape (L,).
    """
    options: dict[str, Any] = dict(
        kernel=kernel, normalize=normalize, method=method, filter=filter, rank=rank
    )
    order = norms.schatten_order(norm)
    left = enumerated(reps, "reps")
    right = None if others is None else enumerated(others, "others")
    named = left | (right or {})
    if any(isinstance(rep, Fingerprint) for rep in named.values()):
        options |= {"lam": lam, "mask": mask}
        return root(between_fingerprints(left, right, order, integrate, options))

    rows, keep = checked_rows(named, mask)
    shapes, m = [x.shape for x in rows.values()], len(left)
    grid = settings.lam_grid(lam, integrate)
    pairs = m * (m - 1) // 2 if right is None else m * len(right)
    route = settings.choose_route(shapes, lam=grid, order=order, pairs=pairs, **options)
    batched = method == "auto" and route.method == "cholesky"
    measure = _SquaredUKP(route, order, settings.columns(route, shapes), batched)
    arrays = settings.on_device(route, rows, keep)
    compute = partial(
        blocks.all_pairs, measure, mask=keep, remedy=settings.SCALABLE, memory_limit=memory_limit,
        progress=progress, mesh=mesh,
    )  # fmt: skip
    squares, health = compute(arrays[:m], None if right is None else arrays[m:])
    if is_concrete(squares):
        dtype = squares.dtype
        least = blocks.least_memory(measure, shapes[0][0], dtype)
        able = resolution.can_refine(dtype, least, memory_limit)
        squares, health = _refined(compute, arrays, squares, health, right is None, able)
        count = shapes[0][0] if keep is None else int(np.sum(keep))
        resolution.report(squares, health, list(named), count, np.asarray(route.lam), dtype)
    return _finish(squares, route, right is None, integrate, grid.ndim > 0)


def _refined(
    compute: Any, arrays: list[Any], squares: Any, health: Any, same: bool, able: bool
) -> tuple[Any, resolution.Health]:
    """Redo in float64 the representations of every pair that float32 cannot vouch for."""
    squares, health = jax.tree.map(np.array, (squares, health))
    m = len(squares)
    offset = 0 if same else m
    doubt = resolution.doubtful(squares, health.rounding[:m, None] + health.rounding[None, offset:])
    if same:
        doubt[np.diag_indices(m)] &= ~np.isfinite(squares[np.diag_indices(m)])
    if not doubt.any() or squares.dtype != np.float32:
        return squares, health
    if not able:
        warn(resolution.UNREFINED)
        return squares, health
    rows, columns = (np.flatnonzero(doubt.any(axis=(axis, 2))) for axis in (1, 0))
    members = rows if same else np.concatenate([rows, columns + m])
    with jax.enable_x64():
        wide = [np.asarray(arrays[i], np.float64) for i in members]
        better, notes = jax.device_get(compute(wide[: len(rows)], wide[len(rows) :] or None))
    squares[np.ix_(rows, columns)] = better
    for field, values in zip(health, notes, strict=True):
        field[members] = values
    return squares, health


@eqx.filter_jit
def _finish(squares: Array, route: Route, same: bool, integrate: bool, grid: bool) -> Array:
    squares = jnp.moveaxis(squares, -1, 0)
    if same:  # Multiplying keeps a NaN.
        squares = squares * (1 - jnp.eye(squares.shape[1], dtype=squares.dtype))[None]
    if integrate:
        return safe_sqrt(norms.integrated(squares, route.grid(squares.dtype)))
    return safe_sqrt(squares if grid else squares[0])
