"""Whether rows come in runs of like ones, as the tokens of a text or the frames of a film do."""

import numpy as np
from jaxtyping import Float

ROWS = 4096  # Enough to find any correlation that matters, unless runs are longer than this.
_LAGS = (1, 8)
_SIGNIFICANT = 3.7  # Independent rows pass it about once in 5,000 times.


def in_runs(x: Float[np.ndarray, "n d"]) -> bool:
    """Whether a row points the way of those just before it more often than chance allows."""
    x = x - np.median(x, axis=0)
    x = x / np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(x.dtype).tiny)
    x -= x.mean(axis=0)  # Each row now counts alike, huge or not.
    sums = np.cumsum(x, axis=0) - x
    for lag in _LAGS:
        # For independent rows, each term has mean 0 whatever came before it.
        terms = np.vecdot(x[lag:], sums[lag:] - sums[:-lag])
        if terms.sum() > _SIGNIFICANT * np.linalg.norm(terms):
            return True
    return False
