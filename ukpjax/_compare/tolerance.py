"""Distances to a stated relative error, by the cheapest route that is shown to meet it."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.precision import Table, doubtful, patched, refined
from ukpjax._compare.representations import row_weights
from ukpjax._compare.resolution import Health
from ukpjax._compare.tiled_pairs import in_halves, tiled_table
from ukpjax._door import check_running, is_concrete
from ukpjax._linalg.batching import batch_map, stacked
from ukpjax._linalg.devices import device_memory, device_of
from ukpjax._linalg.factorisations import eigh
from ukpjax._linalg.programs import compiled, constant, is_readable
from ukpjax._linalg.tiles import Tiling
from ukpjax._progress import progress_bar
from ukpjax.solvers import Nystrom, Task
from ukpjax.solvers.deflated import PROBES, Deflated

_RANKS = np.array(sorted([*(2**p for p in range(5, 15)), *(3 * 2**p for p in range(5, 13))]))
_PILOT_ROWS = 256
_RANK_PER_DIMENSION = 8.0  # For an error of 1e-3 on trained networks. Error falls as rank⁻³.
_OVERHEAD = 2e9  # Operations for each representation, below which the exact route is as quick.
_COMPILATION = 2e11  # Operations that take as long as compiling for one more rank.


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

        def again(part: Comparison, m: int | None, _: Any) -> Table:
            self.mesh = None
            return self._adapted(part, m, self._first_ranks(part))

        return refined(
            self._adapted(whole, m, self._first_ranks(whole)), whole, again, 0, tol=self.tol
        )

    def _fixed(self, whole: Comparison, m: int | None) -> Table:
        """At the given rank, with NaN where that misses the tolerance."""
        if self.rank is None:
            raise TypeError(
                "`tol` chooses a rank from the values, which `jit` and `vmap` hide. Pass `rank` as "
                "well: about 10 times the effective dimension that `diagnose` reports."
            )
        if self.rank > self._most(whole, m):
            return self._exactly(whole, m)
        self.highest = self.rank
        table, error = self._deflated(whole, m, np.full(_sizes(whole), self.rank))
        passed = constant(error <= _allowed(table.squares, self.tol))
        return table._replace(squares=jnp.where(passed, 1, jnp.nan) * table.squares)

    def _exactly(self, whole: Comparison, m: int | None) -> Table:
        self.highest = math.inf
        return self.exact(whole, m, mesh=self.mesh)

    def _adapted(self, whole: Comparison, m: int | None, ranks: np.ndarray) -> Table:
        """Start from `ranks`, which has one for each representation and λ."""
        most, last_resort = self._most(whole, m), not self._exact_fits(whole)
        ranks = np.minimum(ranks, most) if last_resort else ranks
        within = ranks.max(axis=0) <= most
        if not within.any() or not most:
            return self._exactly(whole, m)
        tried = self._shared(np.where(within, ranks, _RANKS[0]), len(whole.rows[0]))
        self.highest = max(self.highest, tried.max())
        table, error = self._deflated(whole, m, tried)
        small, error = jax.device_get(constant((table, error)))
        with np.errstate(divide="ignore", invalid="ignore"):
            excess = np.where(error == 0, 0, error / _allowed(small.squares, self.tol))
        # No rank mends rounding or an invalid kernel. `refined` and `report` see to those.
        excess[doubtful(small, self.tol) if is_concrete(table) else np.isnan(small.squares)] = 0
        failed = ~(excess <= 1) | ~within
        if not failed.any():
            return table

        rows, columns = tried[: len(excess), None], tried[None, -excess.shape[1] :]
        lower = np.minimum(rows, columns)
        if last_resort and (failed & (lower >= most)).any():
            raise ValueError(
                f"`tol` = {self.tol:g} is out of reach: at rank {most}, the most that memory "
                f"allows, the error may be {self.tol * excess.max():.2g}. Raise `tol`, `lam` or "
                "`memory_limit`, or use fewer rows."
            )
        # Equal ranks give a near pair errors that cancel.
        wanted = (
            _rounded(lower * np.clip(2 * np.nan_to_num(excess, nan=np.inf), 2, 1e6) ** (1 / 3))
            * failed
        )
        ranks = np.where(within, tried, ranks)
        ranks[: len(excess)] = np.maximum(ranks[: len(excess)], wanted.max(axis=1))
        ranks[-excess.shape[1] :] = np.maximum(ranks[-excess.shape[1] :], wanted.max(axis=0))
        return patched(table, failed, whole, lambda part, m, at: self._adapted(part, m, ranks[at]))

    def _first_ranks(self, whole: Comparison) -> np.ndarray:
        if self.rank is not None:
            return np.full(_sizes(whole), self.rank)
        if not self._most(whole, None):
            return np.full(_sizes(whole), _RANKS[-1])
        dimensions, fixed = np.zeros(_sizes(whole)), constant(whole)
        for width in {x.shape[1] for x in whole.rows}:
            some = [i for i, x in enumerate(whole.rows) if x.shape[1] == width]
            dimensions[some] = jax.device_get(_dimensions(fixed.among(some), whole.dtype))
        return _rounded(
            np.nan_to_num(dimensions) * _RANK_PER_DIMENSION * (1e-3 / self.tol) ** (1 / 3)
        )

    def _shared(self, ranks: np.ndarray, n: int) -> np.ndarray:
        """`ranks`, raised where that costs less than compiling for one more."""
        tops = ranks.max(axis=1)
        for low, high in itertools.pairwise(np.unique(tops)):
            if (tops == low).sum() * 4 * n**2 * (high - low) < _COMPILATION:
                tops[tops == low] = high
        # Cut to a power of two for a larger λ, so that few sizes of product are compiled.
        cut = np.minimum(2 ** np.ceil(np.log2(ranks)).astype(int), tops[:, None])
        return np.where(ranks == ranks.max(axis=1, keepdims=True), tops[:, None], cut)

    def _most(self, whole: Comparison, m: int | None) -> int:
        """The highest rank that fits in memory, and costs less than an exact route that does."""
        (count, ridges), n, solver = _sizes(whole), len(whole.rows[0]), whole.route.solver
        if any(whole.known) or getattr(solver, "filter", "tikhonov") != "tikhonov":
            return 0
        pairs = count * (count - 1) // 2 if m is None else m * (count - m)
        task = Task(
            whole.route.kernel, n, max(x.shape[1] for x in whole.rows), ridges, count, pairs
        )
        rival = solver.cost(task) - count * _OVERHEAD if self._exact_fits(whole) else math.inf
        able = [
            rank
            for rank in _RANKS[n // 2 >= _RANKS].tolist()
            if Deflated(rank).work(task) < rival and _memory(whole, rank, 2) <= self._budget(whole)
        ]
        return max(able, default=0)

    def _budget(self, whole: Comparison) -> float:
        return self.memory_limit or device_memory(device_of(whole.rows, self.mesh)) // 2

    def _exact_fits(self, whole: Comparison) -> bool:
        limit = self.memory_limit or device_memory(device_of(whole.rows, self.mesh))
        return whole.memory * (1 + len(whole.route.lam) / 4) <= limit

    def _deflated(self, whole: Comparison, m: int | None, ranks: np.ndarray) -> tuple[Table, Any]:
        """The table and its errors, in blocks of representations if they do not fit together."""
        count = len(whole.rows)
        if count <= 2 or _memory(whole, ranks.max(), count) <= self._budget(whole):
            tiling = Tiling.within(
                self._budget(whole) / 16 / ranks.size, device_of(whole.rows, self.mesh), self.mesh
            )
            with progress_bar(2 * count, f"rank {ranks.max()}", self.progress) as bar:
                return tiled_table(whole, m, ranks, tiling, bar)

        def block(rows: np.ndarray, columns: np.ndarray | None = None) -> tuple[Table, Any]:
            some = rows if columns is None else np.concatenate([rows, columns])
            return self._deflated(
                whole.among(some), None if columns is None else len(rows), ranks[some]
            )

        return in_halves(block, count, m)


def within(
    both: Comparison, tol: float | None, rank: int | None, limit: float | None, mesh: Mesh | None
) -> Comparison:
    """The pair on a route that gives their distance to within `tol`, for other questions of it."""
    check_running(limit, mesh)
    if tol is None:
        return both.checked_size(limit)

    def skipped(part: Comparison, m: int | None, mesh: Any) -> Table:
        """The exact route is only chosen here, and need not be run."""
        zeros: Any = np.zeros(_sizes(part), part.dtype)
        return Table(zeros[None, :1], Health(*[zeros] * len(Health._fields)))

    search = Tolerance(tol, skipped, rank, limit, mesh=mesh)
    squares = search.table(constant(both), 1).squares
    if math.isinf(search.highest):
        return both.checked_size(limit)
    lam = both.route.lam if is_concrete(squares) else both.route.lam + 0 * squares[0, 0]  # Or NaN.
    solver = Deflated(
        int(search.highest),
        Tiling.within((limit or math.inf) / 32, device_of(both.rows, mesh), mesh),
    )
    return both._replace(route=dataclasses.replace(both.route, solver=solver, lam=lam))


def _sizes(whole: Comparison) -> tuple[int, int]:
    return len(whole.rows), len(whole.route.lam)


def _allowed(squares: Any, tol: float) -> Any:
    """The error in a square that moves its root by `tol`."""
    return squares * (1 - (1 + tol) ** -2)


def _rounded(ranks: np.ndarray) -> np.ndarray:
    return _RANKS[np.minimum(np.searchsorted(_RANKS, ranks), len(_RANKS) - 1)]


def _memory(whole: Comparison, rank: int, count: int) -> int:
    """Bytes to decompose one representation at a time, and to compare `count` of them."""
    width = max(x.shape[1] for x in whole.rows)
    each = 2 * width + rank + 6 * PROBES * len(whole.route.lam)
    return len(whole.rows[0]) * (count * each + 5 * rank + 2 * width) * whole.dtype.itemsize


@partial(compiled, hurried=True)
def _dimensions(part: Comparison, dtype: Any) -> Float[Array, "M L"]:
    """Each effective dimension, extrapolated from a sample of the rows."""
    route, weights = part.route, row_weights(part.mask, len(part.rows[0]), dtype)

    def one(x: Array) -> Array:
        sample = Nystrom(_PILOT_ROWS).support(route.gram(x, weights))
        values = jnp.maximum(eigh(route.kernel(sample) / len(sample))[0], 0)[None]
        seen = (values / (values + route.grid(dtype)[:, None])).sum(axis=1)
        return seen / jnp.maximum(1 - seen / len(sample), 1e-3)

    return batch_map(one, stacked(part.rows), entries=part.rows[0].size)
