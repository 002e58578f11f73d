"""Slips in y: a lone value that neither the tail of the others nor a column can explain."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

Targets = Float[np.ndarray, "n k"]  # NaN where there is none.
Marks = Bool[np.ndarray, "n k"]

_FEWEST_ROWS = 10


def slips(x: Float[Any, "n d"], y: Targets, categorical: Bool[np.ndarray, " d"]) -> Marks:
    """The targets to set aside: in each output, at most its highest and its lowest."""
    marks = np.zeros(y.shape, bool)
    for j, column in enumerate(y.T):
        rows = np.argsort(column)[: np.count_nonzero(~np.isnan(column))]
        if len(rows) >= _FEWEST_ROWS:
            for order in (rows, rows[::-1]):
                lone = _stands_alone(column[order])
                marks[order[-1], j] = lone and not _is_singular(x, order[-1], categorical)
    return marks


def _stands_alone(ordered: Float[np.ndarray, " n"]) -> bool:
    """Whether the last value lies further from the others than their own tail could reach.

    The bar is their range, times the square of how far that exceeds their central 80%, and more
    where they are few. That is 6 ranges for 200 normal values, and 17 for log-normal ones. A
    sample of 200 from a tail as heavy as Cauchy's or Pareto's passes it once in 200 times or less.
    """
    others = ordered[:-1]
    reach, bulk = np.ptp(others), np.ptp(np.quantile(others, [0.1, 0.9]))
    gap = abs(ordered[-1] - ordered[-2])
    return bool(bulk > 0 and np.sqrt(gap / reach / (1 + 100 / len(ordered))) > reach / bulk)


def _is_singular(x: Any, row: int, categorical: Bool[np.ndarray, " d"]) -> bool:
    """Whether some column sets this row apart too, and so may explain its target."""
    own, others = np.asarray(x)[row], np.delete(np.asarray(x), row, axis=0)
    for value, column, is_code in zip(own, others.T, categorical, strict=True):
        if len(column := column[~np.isnan(column)]):
            few_levels = is_code and len(np.unique(column)) < len(column) / 2
            if np.abs(column - value).min() > (0 if few_levels else np.ptp(column) / 2):
                return True
    return False
