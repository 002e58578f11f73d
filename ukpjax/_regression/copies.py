"""Rows that repeat others, exactly or nearly. Left apart, they would pass for noise-free data."""

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ukpjax._door import AnyArray
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled

_SKETCH = 8
_NEIGHBOURS = 16
_RADII = 0.03 / 4.0 ** np.arange(6)  # In standard deviations of a column.
_SAME = 1e-6


def originals(
    x: Float[AnyArray, "n d"], y: Float[np.ndarray, "n k"]
) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " n"]]:
    """One row of each set of copies, and each row's place among those. x and y are standardised.

    Their order depends on the values alone, so that the order of the rows changes no fit.
    """
    mixing = np.random.default_rng(0).normal(size=(x.shape[1], _SKETCH))
    mixing /= np.sqrt(mixing.size)
    sketch = x @ mixing if isinstance(x, np.ndarray) else jax.device_get(_sketched(x, mixing))
    points = np.rint(np.hstack([sketch, np.clip(y, -1e9, 1e9)]) / _SAME) * _SAME
    distinct, first, places = np.unique(points, axis=0, return_index=True, return_inverse=True)
    places = places.ravel()  # NumPy 2.0.0 gives a column.
    if _repeat_by_chance(distinct, len(points)):
        order = np.argsort(places, kind="stable")
        return order, np.argsort(order)
    _, leaders, sets = np.unique(_near_sets(distinct), return_index=True, return_inverse=True)
    return first[leaders], sets[places]


@compiled
def _sketched(x: Array, mixing: Array) -> Array:
    return matmul(x, mixing.astype(x.dtype))


def _repeat_by_chance(distinct: np.ndarray, n: int) -> bool:
    """Whether equal rows are separate observations: y has few values, and equal inputs disagree."""
    counts = np.unique(distinct[:, _SKETCH:], axis=0, return_counts=True)[1]
    inputs = np.unique(distinct[:, :_SKETCH], axis=0)
    coincidence = (counts * (counts - 1.0)).sum() / len(distinct) ** 2
    disagreeing = len(distinct) - len(inputs)
    return bool(coincidence > 0.02 and disagreeing > 0.1 * min(n - len(distinct), len(inputs)))


def _near_sets(points: np.ndarray) -> Int[np.ndarray, " m"]:
    """A label for each point, which near copies share.

    Dense data have close pairs too, but four times as many at four times the distance. So copies
    are the pairs within a radius past which there are hardly any more.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    m = len(points)
    ranks = list(range(2, _NEIGHBOURS + 2))
    apart, others = KDTree(points).query(points, ranks, distance_upper_bound=4 * _RADII[0])
    for radius in _RADII:
        close, around = (apart < radius).sum(), (apart < 4 * radius).sum()
        if close >= max(10, 0.8 * around) and around < 0.9 * m * min(_NEIGHBOURS, m - 1):
            rows, rank = np.nonzero(apart < radius)
            pairs = np.stack([rows, others[rows, rank]])
            steps = np.split(points[pairs[0]] - points[pairs[1]], [_SKETCH], axis=1)
            in_x, in_y = (np.linalg.norm(step, axis=1) for step in steps)
            pairs = pairs[:, in_y <= np.maximum(10 * in_x, 1e-3)]  # Or else it was measured again.
            links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(m, m))
            return connected_components(links, directed=False)[1]
    return np.arange(m)
