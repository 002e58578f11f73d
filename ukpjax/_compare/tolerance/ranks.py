"""The ranks at which to deflate: the first to try, the next, and the highest that is of use.

An array of ranks has one for each representation and λ.
"""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.representations import row_weights
from ukpjax._compare.routes import Route
from ukpjax._linalg.batching import batch_map, stacked
from ukpjax._linalg.factorisations import eigh
from ukpjax._linalg.programs import compiled, constant
from ukpjax.solvers import Nystrom, Task
from ukpjax.solvers.deflated import PROBES, Deflated

_RANKS = np.array(sorted([*(2**p for p in range(5, 15)), *(3 * 2**p for p in range(5, 13))]))
_PILOT_ROWS = 256
_RANK_PER_DIMENSION = 8.5  # For an error of 1e-3 on trained networks. Error falls as rank⁻³.
_OVERHEAD = 2e9  # Operations for each representation, below which the exact route is as quick.
_COMPILATION = 2e11  # Operations that take as long as compiling for one more rank.


def first_ranks(whole: Comparison, tol: float) -> np.ndarray:
    """In proportion to each effective dimension, as a sample of the rows shows it."""
    route, rows, mask, *_ = constant(whole)
    # One at a time: calls in a queue would each hold a copy of their rows.
    pilots = [jax.block_until_ready(_pilot(route, x, mask, whole.dtype)) for x in rows]
    dimensions = np.nan_to_num(jax.device_get(_dimensions(route, pilots)))
    return _rounded(dimensions * _RANK_PER_DIMENSION * (1e-3 / tol) ** (1 / 3))


def next_ranks(ranks: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Higher ranks, for errors that were `excess` times too large."""
    factor = np.clip(2 * np.nan_to_num(excess, nan=1e6, posinf=1e6), 2, 1e6) ** (1 / 3)
    return np.maximum(_rounded(ranks * factor), ranks + 1)


def shared_ranks(ranks: np.ndarray, most: int, n: int) -> np.ndarray:
    """`ranks`, raised where that costs less than compiling for one more.

    A λ at which some rank is above `most` is left to the exact route, and gets the lowest.
    """
    ranks = np.where(ranks.max(axis=0) <= most, ranks, _RANKS[0])
    tops = ranks.max(axis=1)
    for low, high in itertools.pairwise(np.unique(tops)):
        if (tops == low).sum() * 4 * n**2 * (high - low) < _COMPILATION:
            tops[tops == low] = high
    # Cut to a power of two for a larger λ, so that few sizes of product are compiled.
    cut = np.minimum(2 ** np.ceil(np.log2(ranks)).astype(int), tops[:, None])
    return np.where(ranks == ranks.max(axis=1, keepdims=True), tops[:, None], cut)


def highest_rank(whole: Comparison, m: int | None, budget: float, exact_fits: bool) -> int:
    """The highest that fits in `budget` bytes, and costs less than an exact route that fits."""
    (count, ridges), n, solver = whole.sizes, len(whole.rows[0]), whole.route.solver
    if any(whole.known) or getattr(solver, "filter", "tikhonov") != "tikhonov":
        return 0
    pairs = count * (count - 1) // 2 if m is None else m * (count - m)
    task = Task(whole.route.kernel, n, max(x.shape[1] for x in whole.rows), ridges, count, pairs)
    rival = solver.cost(task) - count * _OVERHEAD if exact_fits else math.inf
    able = [
        rank
        for rank in _RANKS[n // 2 >= _RANKS].tolist()
        if Deflated(rank).work(task) < rival and memory_at(whole, rank, 2) <= budget
    ]
    return max(able, default=0)


def memory_at(whole: Comparison, rank: int, count: int) -> int:
    """Bytes to decompose one representation at a time, and to compare `count` of them."""
    width = max(x.shape[1] for x in whole.rows)
    each = 2 * width + rank + 6 * PROBES * len(whole.route.lam)
    return len(whole.rows[0]) * (count * each + 5 * rank + 2 * width) * whole.dtype.itemsize


def _rounded(ranks: np.ndarray) -> np.ndarray:
    return _RANKS[np.minimum(np.searchsorted(_RANKS, ranks), len(_RANKS) - 1)]


@partial(compiled, hurried=True)
def _pilot(route: Route, x: Array, mask: Any, dtype: Any) -> Float[Array, "p p"]:
    sample = Nystrom(_PILOT_ROWS).support(route.gram(x, row_weights(mask, len(x), dtype)))
    return route.kernel(sample) / len(sample)


@partial(compiled, hurried=True)
def _dimensions(route: Route, pilots: list[Array]) -> Float[Array, "M L"]:
    def extrapolated(pilot: Array) -> Array:
        values = jnp.maximum(eigh(pilot)[0], 0)[None]
        seen = (values / (values + route.grid(pilot.dtype)[:, None])).sum(axis=1)
        return seen / jnp.maximum(1 - seen / len(pilot), 1e-3)

    return batch_map(extrapolated, stacked(pilots), entries=pilots[0].size)
