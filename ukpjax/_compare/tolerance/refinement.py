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
from ukpjax._compare.resolution import Health
from ukpjax._compare.tolerance.ranks import (
    first_ranks,
    highest_rank,
    memory_at,
    next_ranks,
    shared_ranks,
)
from ukpjax._compare.tolerance.tiled_pairs import in_halves, tiled_table
from ukpjax._door import check_running, is_concrete
from ukpjax._linalg.devices import device_memory, device_of
from ukpjax._linalg.programs import constant, is_readable
from ukpjax._linalg.tiles import Tiling
from ukpjax._progress import progress_bar
from ukpjax.solvers import Deflated


@dataclasses.dataclass
class Tolerance:
    """Raises ranks until each pair's error estimate passes, or the exact route is cheaper.

    Attributes:
        exact: the exact route, with a `mesh` argument.
        rank: the first rank to try, and under `jit` the only one.
        highest: the highest rank used so far; infinite once the exact route has been.
    """

    tol: float
    exact: Callable[..., Table]
    rank: int | None = None
    memory_limit: float | None = None
    progress: bool = False
    mesh: Mesh | None = None
    highest: float = 0

    def table(self, whole: Comparison, m: int | None) -> Table:
        """Squared distances from the first `m` representations to the rest, or among them all."""
        if self.tol < 8 * np.finfo(whole.dtype).eps:
            raise ValueError(
                f"`tol` = {self.tol:g} is below what a {whole.dtype} result holds. Raise it"
                + (", or enable float64." if whole.dtype == np.float32 else ".")
            )
        if not is_readable(whole):
            return self._fixed(whole, m)

        def on_host(part: Comparison, m: int | None, _: Any) -> Table:
            self.mesh = None
            return self._adapted(part, m)

        return refined(self._adapted(whole, m), whole, on_host, 0, tol=self.tol)

    def _fixed(self, whole: Comparison, m: int | None) -> Table:
        """At the given rank, with NaN where that misses the tolerance."""
        if self.rank is None:
            raise TypeError(
                "`tol` chooses a rank from the values, which `jit` and `vmap` hide. Pass `rank` as "
                "well: about 10 times the effective dimension that `diagnose` reports."
            )
        if self.rank > self._most(whole, m):
            return self._exactly(whole, m)
        table, error = self._deflated(whole, m, np.full(whole.sizes, self.rank))
        passed = constant(error <= _allowed(table, self.tol, jnp))
        return table._replace(squares=jnp.where(passed, 1, jnp.nan) * table.squares)

    def _exactly(self, whole: Comparison, m: int | None) -> Table:
        self.highest = math.inf
        return self.exact(whole, m, mesh=self.mesh)

    def _adapted(self, whole: Comparison, m: int | None, ranks: np.ndarray | None = None) -> Table:
        """Start from `ranks`, which has one for each representation and λ."""
        most, last_resort = self._most(whole, m), not self._exact_fits(whole)
        if not most:
            return self._exactly(whole, m)
        if ranks is None:
            ranks = np.full(whole.sizes, self.rank) if self.rank else first_ranks(whole, self.tol)
        ranks = np.minimum(ranks, most) if last_resort else ranks
        within = ranks.max(axis=0) <= most
        if not within.any():
            return self._exactly(whole, m)
        tried = shared_ranks(ranks, most, len(whole.rows[0]))
        table, error = self._deflated(whole, m, tried)
        small, error = jax.device_get(constant((table, error)))
        with np.errstate(divide="ignore", invalid="ignore"):
            excess = np.where(error == 0, 0, error / _allowed(small, self.tol, np))
        # No rank mends rounding or an invalid kernel. `refined` and `report` see to those.
        excess[is_concrete(table) & doubtful(small, self.tol)] = 0
        excess[last_resort & np.isnan(small.squares)] = 0
        failed = ~(excess <= 1) | ~within
        if not failed.any():
            return table

        rows, columns = slice(len(excess)), slice(-excess.shape[1], None)
        lower = np.minimum(tried[rows, None], tried[None, columns])
        if last_resort and (failed & (lower >= most)).any():
            raise ValueError(
                f"`tol` = {self.tol:g} is out of reach: at rank {most}, the most that these rows "
                f"and memory allow, the error may be {self.tol * excess.max():.2g}. Raise `tol`, "
                "`lam` or `memory_limit`, or use fewer rows."
            )
        wanted = failed * next_ranks(lower, excess)  # Equal ranks make a near pair's errors cancel.
        raised = np.where(within, tried, ranks)
        raised[rows] = np.maximum(raised[rows], wanted.max(axis=1))
        raised[columns] = np.maximum(raised[columns], wanted.max(axis=0))
        return patched(table, failed, whole, lambda part, m, at: self._adapted(part, m, raised[at]))

    def _most(self, whole: Comparison, m: int | None) -> int:
        return highest_rank(whole, m, self._budget(whole), self._exact_fits(whole))

    def _budget(self, whole: Comparison) -> float:
        return self.memory_limit or device_memory(device_of(whole.rows, self.mesh)) // 2

    def _exact_fits(self, whole: Comparison) -> bool:
        limit = self.memory_limit or device_memory(device_of(whole.rows, self.mesh))
        return whole.memory * (1 + len(whole.route.lam) / 4) <= limit

    def _deflated(self, whole: Comparison, m: int | None, ranks: np.ndarray) -> tuple[Table, Any]:
        """The table and its errors, in blocks of representations if they do not fit together."""
        count, budget = len(whole.rows), self._budget(whole)
        self.highest = max(self.highest, ranks.max())
        if count <= 2 or memory_at(whole, ranks.max(), count) <= budget:
            device = device_of(whole.rows, self.mesh)
            # Decomposing holds one tile, and comparing holds one for each representation and λ.
            tilings = [Tiling.within(budget / 8 / n, device, self.mesh) for n in (2, ranks.size)]
            with progress_bar(2 * count, f"rank {ranks.max()}", self.progress) as bar:
                return tiled_table(whole, m, ranks, tilings, bar)

        def block(rows: np.ndarray, columns: np.ndarray | None = None) -> tuple[Table, Any]:
            some = rows if columns is None else np.concatenate([rows, columns])
            return self._deflated(
                whole.among(some), None if columns is None else len(rows), ranks[some]
            )

        return in_halves(block, count, m)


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

    def skipped(part: Comparison, m: int | None, mesh: Any) -> Table:
        """The exact route is only chosen here, and need not be run."""
        zeros: Any = np.zeros(part.sizes, part.dtype)
        return Table(zeros[None, :1], Health(zeros, zeros, zeros, zeros, zeros))

    search = Tolerance(tol, skipped, rank, limit, mesh=mesh)
    squares = search.table(constant(both), 1).squares
    if math.isinf(search.highest):
        return both.checked_size(settings.remedy(tol), limit)
    lam = both.route.lam if is_concrete(squares) else both.route.lam + 0 * squares[0, 0]  # Or NaN.
    tiling = Tiling.within((limit or math.inf) / 32, device_of(both.rows, mesh), mesh)
    solver = Deflated(max(int(search.highest), least_rank), tiling)
    return both._replace(route=dataclasses.replace(both.route, solver=solver, lam=lam))


def _allowed(table: Table, tol: float, xp: Any) -> Any:
    """The error in a square that moves its root by `tol`, or that leaves it 0 but for rounding."""
    noise = (10 * table.rounding()) ** 2
    return xp.maximum(table.squares * (1 - (1 + tol) ** -2), noise - table.squares)
