"""The ranks at which to deflate: the first to try, the next, and the highest that is of use.

An array of ranks has one for each representation and λ.
"""

import itertools
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.representations import row_weights
from ukpjax._compare.routes import Route
from ukpjax._linalg.batching import rows_at
from ukpjax._linalg.programs import Effort, compiled, compiling, constant
from ukpjax._linalg.threads import one_thread
from ukpjax.solvers.deflated import PROBES
from ukpjax.solvers.features import landmark_rows

_RANKS = np.array([32, 64, 96, *(k * 2**p for p in range(5, 12) for k in (4, 5, 6)), 2**14])
_PILOT_ROWS = 256
_RANK_PER_DIMENSION = 8  # For an error of 1e-3 on trained networks. Error falls as rank⁻³.
COMPILATION = 1e11  # Operations that take as long as compiling for one more rank.


def first_ranks(whole: Comparison, tol: float) -> np.ndarray:
    """In proportion to each effective dimension, as a sample of the rows shows it."""
    route, rows, mask, *_ = constant(whole)
    kept = np.arange(len(rows[0])) if mask is None else np.flatnonzero(jax.device_get(mask))
    some = kept[landmark_rows(len(kept), _PILOT_ROWS)]
    with compiling(Effort.PLAIN):
        pilots = jax.device_get([_pilot(route, rows_at(x, some), whole.dtype) for x in rows])
    with one_thread():
        values = np.linalg.eigvalsh(np.nan_to_num(pilots, posinf=0, neginf=0)).clip(0)[:, None]
    seen = (values / (values + np.asarray(route.lam)[:, None])).sum(axis=-1)
    dimensions = seen / np.maximum(1 - seen / len(some), 1e-3)
    return _rounded(dimensions * _RANK_PER_DIMENSION * (1e-3 / tol) ** (1 / 3))


def next_ranks(ranks: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Higher ranks, for errors that were `excess` times too large."""
    factor = np.clip(2 * np.nan_to_num(excess, nan=1e6, posinf=1e6), 2, 1e6) ** (1 / 3)
    return np.maximum(_rounded(ranks * factor), ranks + 1)


def shared_ranks(ranks: np.ndarray, n: int) -> np.ndarray:
    """`ranks`, raised where that costs less than compiling for one more."""
    tops = ranks.max(axis=1)
    for low, high in itertools.pairwise(np.unique(tops)):
        if (tops == low).sum() * 4 * n**2 * (high - low) < 2 * COMPILATION:
            tops[tops == low] = high
    # Cut to a power of two for a larger λ, so that few sizes of product are compiled.
    cut = np.minimum(2 ** np.ceil(np.log2(ranks)).astype(int), tops[:, None])
    return np.where(ranks == ranks.max(axis=1, keepdims=True), tops[:, None], cut)


def halved(rank: int) -> int:
    """The columns worth keeping. The later half of a basis mostly serves to sharpen the first."""
    return max(rank // 2, min(rank, 64))


def able_ranks(whole: Comparison, budget: float) -> list[int]:
    """Those that the rows and `budget` bytes allow, in ascending order."""
    ranks = _RANKS[len(whole.rows[0]) // 2 >= _RANKS].tolist()
    return [rank for rank in ranks if memory_at(whole, rank, 2) <= budget]


def memory_at(whole: Comparison, rank: int, count: int) -> int:
    """Bytes to decompose one representation at a time, and to compare `count` of them."""
    width = max(x.shape[1] for x in whole.rows)
    each = 2 * width + rank + 6 * PROBES * len(whole.route.lam)
    return len(whole.rows[0]) * (count * each + 5 * rank + 2 * width) * whole.dtype.itemsize


def _rounded(ranks: np.ndarray) -> np.ndarray:
    return _RANKS[np.minimum(np.searchsorted(_RANKS, ranks), len(_RANKS) - 1)]


@partial(compiled, hurried=True)
def _pilot(route: Route, sample: Array, dtype: Any) -> Float[Array, "p p"]:
    return route.gram(sample, row_weights(None, len(sample), dtype)).matrix()
