"""Distances to a stated relative error, by the cheapest route that is shown to meet it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ukpjax._compare import settings
from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.precision import Table, doubtful, patched, refined
from ukpjax._compare.tolerance.ranks import (
    COMPILATION,
    able_ranks,
    first_ranks,
    memory_at,
    next_ranks,
    shared_ranks,
)
from ukpjax._compare.tolerance.tiled_pairs import in_halves, tiled_table
from ukpjax._door import check_running, is_concrete
from ukpjax._linalg.devices import device_of, free_memory, working_memory
from ukpjax._linalg.programs import constant, is_readable, is_traced
from ukpjax._linalg.threads import own_threads
from ukpjax._linalg.tiles import Tiling
from ukpjax._progress import progress_bar
from ukpjax.solvers import Deflated

DEFAULT_TOL = 1e-3
_BOTH = 3  # The exact route's own compiling, in units of `COMPILATION`. A mixed grid pays for both.
_OVERHEAD = 2e9  # Operations for each representation, below which the exact route is as quick.


@dataclasses.dataclass
class Tolerance:
    """Raises ranks until each pair's error estimate passes, or the exact route is cheaper.

    Attributes:
        tol: None for `DEFAULT_TOL` where `auto` allows that, and otherwise the exact route.
        exact: the exact route, with a `mesh` argument.
        needed: the bytes that it cannot do without.
        auto: whether the caller's method, rank and norm leave the route open.
        rank: the first rank to try, and under `jit` the only one.
        highest: the highest rank used so far.
    """

    tol: float | None
    exact: Callable[..., Table]
    needed: Callable[[Comparison], int]
    auto: bool = True
    rank: int | None = None
    memory_limit: float | None = None
    progress: bool = False
    mesh: Mesh | None = None
    highest: int = 0

    def table(self, whole: Comparison, m: int | None) -> Table:
        """Squared distances from the first `m` representations to the rest, or among them all."""
        if self.tol and self.tol < 8 * np.finfo(whole.dtype).eps:
            raise ValueError(
                f"`tol` = {self.tol:g} is below what a {whole.dtype} result holds. Raise it"
                + (", or enable float64." if whole.dtype == np.float32 else ".")
            )
        adapts = self._may_deflate(whole, m)
        if adapts and not is_readable(whole):
            return self._fixed(whole, m)
        table = self._adapted(whole, m) if adapts else self._exactly(whole, m)
        if isinstance(table.squares, np.ndarray) and device_of(whole.rows) != device_of(None):
            table = jax.device_put(table, device_of(whole.rows))  # It was joined on the host.
        adapts &= bool(self.tol or self.highest)

        def again(part: Comparison, m: int | None, _: Any) -> Table:
            self.mesh = None
            return self._adapted(part, m) if adapts else self._exactly(part, m)

        needed = 0 if adapts else self.needed(whole)
        return refined(table, whole, again, needed, self.memory_limit, self.tol)

    def _may_deflate(self, whole: Comparison, m: int | None) -> bool:
        tikhonov = getattr(whole.route.solver, "filter", "tikhonov") == "tikhonov"
        if not (self.auto and tikhonov) or any(whole.known):
            return False
        if self.tol:
            return True
        able = whole.dtype == np.float32 and len(whole.rows[0]) <= settings.MOST_ROWS
        dear = whole.route.solver.cost(whole.task(m)) > COMPILATION or not self._fits(whole)
        return able and dear and is_concrete(whole) and not is_traced(whole)

    def _fixed(self, whole: Comparison, m: int | None) -> Table:
        """At the given rank, with NaN where that misses the tolerance."""
        if self.rank is None:
            raise TypeError(
                "`tol` chooses a rank from the values, which `jit` and `vmap` hide. Pass `rank` as "
                "well: about 10 times the effective dimension that `diagnose` reports."
            )
        ranks, able = np.full(whole.sizes, self.rank), able_ranks(whole, self._budget(whole))
        if self.rank > max(able, default=0) or not self._chosen(whole, m, ranks, able[-1]).all():
            return self._exactly(whole, m)
        table, error = self._deflated(whole, m, ranks)
        passed = constant(error <= _allowed(table, self.tol or DEFAULT_TOL, jnp))
        return table._replace(squares=jnp.where(passed, 1, jnp.nan) * table.squares)

    def _exactly(self, whole: Comparison, m: int | None) -> Table:
        with whole.effort():
            return self.exact(whole, m, mesh=self.mesh)

    def _adapted(
        self, whole: Comparison, m: int | None, ranks: np.ndarray | None = None, lean: bool = False
    ) -> Table:
        """Start from `ranks`, one for each representation and λ. A first try is `lean`."""
        tol, able = self.tol or DEFAULT_TOL, able_ranks(whole, self._budget(whole))
        if not (able and self._chosen(whole, m, np.full(whole.sizes, able[0]), able[-1]).any()):
            return self._exactly(whole.at(slice(None), m), m)
        if ranks is None:
            lean = not self.rank
            ranks = np.full(whole.sizes, self.rank) if self.rank else first_ranks(whole, tol)
        if not (chosen := self._chosen(whole, m, ranks, most := able[-1])).any():
            return self._exactly(whole.at(slice(None), m), m)
        if not chosen.all():
            some, rest = np.flatnonzero(chosen), np.flatnonzero(~chosen)
            exact = self._exactly(whole.at(rest, m), m)
            deflated = self._adapted(whole.at(some, m), m, ranks[:, some], lean)
            return _joined(exact, deflated, np.argsort([*rest, *some]))

        tried = shared_ranks(np.minimum(ranks, most), len(whole.rows[0]))
        table, error = self._deflated(whole, m, tried, lean)
        small, error = jax.device_get(constant((table, error)))
        with np.errstate(divide="ignore", invalid="ignore"):
            excess = np.where(error == 0, 0, error / _allowed(small, tol, np))
        # No rank mends rounding or an invalid kernel. `refined` and `report` see to those.
        last_resort = not self._fits(whole)
        excess[is_concrete(table) & doubtful(small, tol)] = 0
        excess[last_resort & np.isnan(small.squares)] = 0
        if not (failed := ~(excess <= 1)).any():
            return table

        rows, columns = slice(len(excess)), slice(-excess.shape[1], None)
        lower = np.minimum(tried[rows, None], tried[None, columns])
        if last_resort and not lean and (failed & (lower >= most)).any():
            raise ValueError(
                f"The exact route does not fit in memory, and a relative error of {tol:g} is out "
                f"of reach: at rank {most}, the most that these rows and memory allow, it may be "
                f"{tol * excess.max():.2g}. Raise `tol`, `lam` or `memory_limit`, or use fewer "
                "rows or `ukpjax.fingerprint`."
            )
        wanted = failed * next_ranks(lower, excess)  # Equal ranks make a near pair's errors cancel.
        tried[rows] = np.maximum(tried[rows], wanted.max(axis=1))
        tried[columns] = np.maximum(tried[columns], wanted.max(axis=0))
        return patched(table, failed, whole, lambda part, m, at: self._adapted(part, m, tried[at]))

    def _chosen(self, whole: Comparison, m: int | None, ranks: np.ndarray, most: int) -> np.ndarray:
        """The λ to deflate, so that the whole grid costs least; all, if nothing else fits."""
        tops = ranks.max(axis=0)
        # Those who pass `tol` may call again and again. By default, one call must repay compiling.
        compiling = 0 if self.tol else COMPILATION
        overhead = len(ranks) * _OVERHEAD + compiling

        def cost(rank: int) -> float:
            rest, task = np.flatnonzero(tops > rank), whole.task(m)
            work = Deflated(rank).work(task._replace(ridges=len(tops) - len(rest))) + overhead
            if not len(rest):
                return work
            part = whole.at(rest, m)
            exact = part.route.solver.cost(part.task(m)) if self._fits(part) else math.inf
            return exact + (work + _BOTH * compiling if rank else 0)

        least, rank = min((cost(rank), rank) for rank in {0, *tops[tops <= most].tolist()})
        return (tops <= rank) | math.isinf(least)

    def _budget(self, whole: Comparison) -> float:
        return working_memory(device_of(whole.rows, self.mesh), self.memory_limit)

    def _fits(self, whole: Comparison) -> bool:
        room = self.memory_limit or free_memory(device_of(whole.rows, self.mesh))
        return self.needed(whole) <= room

    def _deflated(
        self, whole: Comparison, m: int | None, ranks: np.ndarray, lean: bool = False
    ) -> tuple[Table, Any]:
        """The table and its errors, in blocks of representations if they do not fit together."""
        count, budget = len(whole.rows), self._budget(whole)
        self.highest = max(self.highest, int(ranks.max()))
        if count <= 2 or memory_at(whole, ranks.max(), count) <= budget:
            device, threads = device_of(whole.rows, self.mesh), own_threads(whole, self.mesh)
            # Decomposing holds one tile, and comparing one for each representation, λ and thread.
            first, second = (
                Tiling.within(budget / 8 / n, device, self.mesh) for n in (2, ranks.size * threads)
            )
            with progress_bar(2 * count, f"rank {ranks.max()}", self.progress) as bar:
                return tiled_table(whole, m, ranks, [first, *second.divided(threads)], bar, lean)

        def block(rows: np.ndarray, columns: np.ndarray | None = None) -> tuple[Table, Any]:
            some = rows if columns is None else np.concatenate([rows, columns])
            split = None if columns is None else len(rows)
            return self._deflated(whole.among(some), split, ranks[some], lean)

        return in_halves(block, count, m)


class _ExactIsCheaper(Exception):
    """Ends a search that only chooses the route."""


def within(
    both: Comparison,
    tol: float | None,
    rank: int | None,
    limit: float | None,
    mesh: Mesh | None,
    least_rank: int = 1,
) -> Comparison:
    """The pair on a route that gives their distance to within `tol`, for other questions of it."""
    check_running(limit, mesh)
    if tol is None:
        return both.checked_size(settings.remedy(tol), limit)

    def stop(*_: Any, **__: Any) -> Table:
        raise _ExactIsCheaper

    search = Tolerance(tol, stop, Comparison.memory, True, rank, limit, mesh=mesh)
    try:
        squares = search.table(constant(both), 1).squares
    except _ExactIsCheaper:
        return both.checked_size(settings.remedy(tol), limit)
    lam = both.route.lam if is_concrete(squares) else both.route.lam + 0 * squares[0, 0]  # Or NaN.
    tiling = Tiling.within((limit or math.inf) / 32, device_of(both.rows, mesh), mesh)
    solver = Deflated(max(search.highest, least_rank), tiling)
    return both.routed(solver=solver, lam=lam)


def _joined(first: Table, second: Table, order: np.ndarray) -> Table:
    """Two tables on different λ as one, with those in `order`."""
    xp: Any = np if is_concrete(first, second) else jnp
    return jax.tree.map(lambda *parts: xp.concatenate(parts, -1)[..., order], first, second)


def _allowed(table: Table, tol: float, xp: Any) -> Any:
    """The error in a square that moves its root by `tol`, or that leaves it 0 but for rounding."""
    noise = (10 * table.rounding()) ** 2
    return xp.maximum(table.squares * (1 - (1 + tol) ** -2), noise - table.squares)
