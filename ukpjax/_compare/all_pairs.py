"""UKP distances between all pairs of many representations."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare import blocks, norms, settings
from ukpjax._compare.comparisons import Comparison, comparison, pair_count
from ukpjax._compare.distances import Representation, between_fingerprints, finished
from ukpjax._compare.fingerprints.fingerprint import Fingerprint
from ukpjax._compare.precision import Table, report
from ukpjax._compare.routes import Prepared, Route
from ukpjax._compare.tolerance.refinement import Tolerance
from ukpjax._door import Named, check_running, enumerated, is_concrete
from ukpjax._linalg.batching import batch_map, each_pair
from ukpjax._linalg.devices import by_platform, device_of
from ukpjax._linalg.resolvent import TILED_SIZES
from ukpjax.kernels import Kernel
from ukpjax.solvers import Cholesky, Eigh

_TPU_BATCHED = 256  # A TPU's `eigh` takes larger matrices one at a time, and compiles slowly.
_FLOAT32_LAM = 1e-3  # Below this, `eigh` in float32 loses digits that Cholesky keeps.
_PADDED = 512  # Up to this many rows, padding costs all pairs less than compiling does.


class _SquaredUKP(blocks.Measure):
    route: Route
    order: float = eqx.field(static=True)
    relative: bool = eqx.field(static=True)
    eigh_on_accelerators: bool = eqx.field(static=True)
    together: int = eqx.field(static=True)

    def footprint(self, n: int) -> tuple[int, int]:
        entries = n * self.route.solver.columns(n)
        halved = self.order == 2 and not self.route.solver.thin
        return self.together * entries, len(self.route.lam) * entries // (2 if halved else 1)

    def shared(self, n: int) -> bool:
        # LAPACK, which takes the rest, has threads of its own.
        return isinstance(self.route.solver, Cholesky) and _PADDED < n < TILED_SIZES.stop

    def prepare(self, x: Array, weights: Array) -> Prepared:
        return self.route.prepare(x, weights)

    def embed(self, prepared: Prepared, weights: Array) -> tuple[Any, Any]:
        def by(route: Route, prepared: Prepared) -> tuple[Any, Any]:
            shared = route.decompose(prepared)
            return route.over_grid(
                lambda lam: self._stored(weights, *route.at(shared, lam)), weights
            )

        chosen = partial(by, self.route)
        if not self.eigh_on_accelerators:
            return chosen(prepared)
        batched = partial(by, dataclasses.replace(self.route, solver=Eigh()))
        on_tpu = {"tpu": chosen} if len(weights) > _TPU_BATCHED else {}
        return by_platform(prepared, cpu=chosen, default=batched, **on_tpu)

    def adopt(self, known: Any, weights: Array) -> tuple[Any, Any]:
        return batch_map(partial(self._stored, weights), *known)

    def _stored(self, weights: Array, smoother: Any, health: Any) -> tuple[Any, Any]:
        health = health.with_moments(smoother, weights) if self.relative else health
        return smoother.stored() if self.order == 2 else smoother, health

    def compare(self, e: Any, f: Any) -> Float[Array, "m k L"]:
        def at(index: Array) -> Array:
            u, v = jax.tree.map(lambda x: x[:, index if x.shape[1] > 1 else 0], (e, f))
            if self.order == 2:
                return u.squared_gaps(v)
            return each_pair(partial(norms.squared_gap, order=self.order), u, v)

        grid = jnp.arange(len(self.route.lam))
        entries = max(x.size for x in jax.tree.leaves((e, f))) // len(grid)
        return jnp.moveaxis(batch_map(at, grid, entries=entries), 0, -1)


def pairwise(
    reps: Iterable[Representation],
    others: Iterable[Representation] | None = None,
    *,
    relative: bool = False,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | str | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    norm: str | float = "frobenius",
    filter: str | None = None,
    integrate: bool = False,
    rank: int | None = None,
    tol: float | None = None,
    memory_limit: float | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> Float[Array, "... m k"]:
    """`distance` between all pairs, factoring each representation once: (M, N), or (L, M, N).

    On accelerators, the exact route uses batched eigen-solves, except on a TPU above 256 rows and
    in float32 at a `lam` below 1e-3.

    Args:
        reps, others: M and N representations, in a list, a dict or a stack. `others` is `reps` by
            default.
        memory_limit: by default half the device's memory. What does not fit is computed again.
        mesh: devices to divide the representations and then the pairs among, or the tiles of `tol`.
    """
    options: dict[str, Any] = dict(
        kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask, filter=filter,
        rank=rank, tol=tol, relative=relative,
    )  # fmt: skip
    left = enumerated(reps, "reps")
    right = None if others is None else enumerated(others, "others")
    named = left | (right or {})
    if any(isinstance(rep, Fingerprint) for rep in named.values()):
        order = norms.schatten_order(norm)
        return between_fingerprints(left, right, order, integrate, options, root=True)
    options |= dict(norm=norm, integrate=integrate, memory_limit=memory_limit, mesh=mesh)
    whole, plan = planned(left, right, **options)
    distances, table = plan.run(whole, progress)
    report(table, whole, list(named))
    return distances


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `pairwise` does with a checked comparison, or with some of its rows."""

    m: int | None
    order: float
    integrate: bool
    auto: bool
    rank: int | None
    tol: float | None
    memory_limit: float | None
    mesh: Mesh | None

    def run(self, whole: Comparison, progress: bool = False) -> tuple[Array, Table]:
        m, order, tol, limit, mesh = self.m, self.order, self.tol, self.memory_limit, self.mesh
        if limit is None and len(whole.rows[0]) <= _PADDED:
            whole = whole.padded()
        running: dict[str, Any] = dict(memory_limit=limit, progress=progress)

        def exactly(part: Comparison, m: int | None, mesh: Mesh | None) -> Table:
            measure, remedy = _measure(part, order, self.auto, mesh), settings.remedy(tol)
            return Table(*blocks.all_pairs(measure, part, m, remedy=remedy, mesh=mesh, **running))

        def needed(part: Comparison) -> int:
            measure = _measure(part, order, False, mesh)
            return blocks.least_memory(measure, len(part.rows[0]), part.dtype)

        auto = self.auto and settings.is_open("auto", order, self.rank, tol)
        search = Tolerance(tol, exactly, needed, auto, self.rank, mesh=mesh, **running)
        table = search.table(whole, m)
        lam = whole.route.lam
        return finished(table, lam, whole.grid, self.integrate, root=True, same=m is None), table


def planned(
    left: Named,
    right: Named | None,
    *,
    norm: str | float = "frobenius",
    integrate: bool = False,
    method: str = "auto",
    rank: int | None = None,
    tol: float | None = None,
    memory_limit: float | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> tuple[Comparison, Plan]:
    """Check the arguments of `pairwise`."""
    check_running(memory_limit, mesh)
    order, named = norms.schatten_order(norm), left | (right or {})
    m = None if right is None else len(left)
    options |= dict(order=order, integrate=integrate, method=method, rank=rank, tol=tol)
    whole = comparison(named, pairs=pair_count(len(named), m), **options)
    return whole, Plan(m, order, integrate, method == "auto", rank, tol, memory_limit, mesh)


def _measure(part: Comparison, order: float, auto: bool, mesh: Mesh | None) -> _SquaredUKP:
    lam = part.route.lam
    large = is_concrete(lam) and jax.device_get(lam).min() >= 0.999 * _FLOAT32_LAM
    precise = part.dtype == np.float64 or large
    free = auto and isinstance(part.route.solver, Cholesky) and not any(part.known)
    together = part.route.together(len(part.rows[0]), device_of(part.rows, mesh))
    return _SquaredUKP(part.route, order, part.relative, bool(free and precise), together)
