"""Wild targets: far from the other targets' range, and from what the other rows predict.

Heavy tails and noise that grows with the level are not wild, so the bar is high.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

Targets = Float[np.ndarray, "n k"]  # NaN where there is none.
Marks = Bool[np.ndarray, "n k"]

_FEWEST_ROWS = 10
_MOST = 0.1  # The share of a column that can be wild.
_DAMAGE = 150  # What its error in usual errors, times its error in spreads of y, must exceed.
_HINT = 30  # The same for a row that was fitted, and so hid itself. A fit without it decides.
_SURE = 4  # An error this many times the bar needs no such damage: it would drown the usual ones.
_ALIKE = 0.1  # The share of the rows, nearest in prediction, that set the usual error.
_SWAYING = 0.02  # The share of a fit's squared errors below which rows did not choose its terms.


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


def suspects(y: Targets) -> Marks:
    """Targets far outside the central 90%. A first fit omits them, lest they mask each other."""
    marks = np.zeros(y.shape, bool)
    for j in _judged(y):
        values = np.sort(y[~np.isnan(y[:, j]), j])
        cut = -(-len(values) // 20)
        low, high = values[cut], values[-1 - cut]
        if high > low:
            marks[:, j] = np.abs(y[:, j] - (low + high) / 2) > 2.5 * (high - low)
    return marks


def wild(y: Targets, mean: Targets, std: Targets, excluded: Marks) -> Marks:
    """The targets to leave out, given each one's prediction without it and the `excluded`."""
    marks = np.zeros(y.shape, bool)
    for j in _judged(y):
        rows = np.flatnonzero(~np.isnan(y[:, j] + mean[:, j]))
        rows = rows[np.argsort(mean[rows, j], kind="stable")]
        errors, used = np.abs(y[rows, j] - mean[rows, j]), ~excluded[rows, j]
        spread = y[rows[used], j].std()
        z = errors / np.maximum(std[rows, j], np.finfo(float).tiny)
        bar, reach = 7 + 200 / len(rows), max(int(_ALIKE * len(rows) / 2), 15)
        excess = np.zeros(len(rows))
        for i in np.flatnonzero((errors > spread) & (z > bar * _usual(z[used]))):
            near = slice(max(i - reach, 0), i + reach + 1)
            with np.errstate(divide="ignore"):
                excess[i] = z[i] / max(_usual(z[used]), np.quantile(z[near], 0.8) / 1.28)
        # A wild row that was fitted spoils its neighbours' predictions, but less than its own.
        found = (excess > bar) & (excess * errors > np.where(used, _HINT, _DAMAGE) * spread)
        found |= excess > _SURE * bar
        found &= ~used | (excess >= excess[used].max() / 2)
        if found.mean() <= _MOST:
            marks[rows[found], j] = True
    return marks


def could_sway(y: Targets, mean: Targets, marks: Marks, excluded: Marks) -> bool:
    """Whether the marked targets weighed on a fit without the `excluded`, as one in many cannot."""
    errors = np.where(excluded | np.isnan(y + mean), 0, np.abs(y - mean))
    squares = np.square(errors / np.maximum(errors.max(axis=0), np.finfo(float).tiny))
    return bool(((squares * marks).sum(axis=0) > _SWAYING * squares.sum(axis=0)).any())


def _usual(z: np.ndarray) -> float:
    """The standard deviation of normal errors with as high an 80th percentile, and a 97th."""
    return float((np.quantile(z, [0.8, 0.97], method="lower") / [1.28, 2.17]).max())


def _judged(y: Targets) -> list[int]:
    """The outputs with enough rows. A rare class in a column of two values is not wild."""
    present = [column[~np.isnan(column)] for column in y.T]
    return [j for j, v in enumerate(present) if len(v) >= _FEWEST_ROWS and len(np.unique(v)) > 2]
