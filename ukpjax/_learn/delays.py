"""Delay embedding: from a series and its times to the inputs and targets of a regression."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from ukpjax._learn.units import shift_and_scale

Stack = Float[np.ndarray, "runs length d"]
Gaps = Float[np.ndarray, "runs length-1"]

_DRIFT_CORRELATION = 0.5
_LEVEL_GAIN = 0.9  # Levels are kept if they cut the squared error to less than this share.


def delay_vectors(
    windows: Float[Any, "n delay d"], gaps: Any, levels: tuple[int, ...], xp: Any = np
) -> Float[Any, "n p"]:
    """The latest `levels`, then the changes and the (n, delay) gaps, newest first.

    Successive rows of a smooth series are nearly equal, so a kernel on the rows themselves could
    hardly see the direction of motion.
    """
    changes = (windows[:, 1:] - windows[:, :-1])[:, ::-1].reshape(len(windows), -1)
    columns = [windows[:, -1, np.array(levels, int)], changes]
    return xp.concatenate(columns if gaps is None else [*columns, gaps[:, ::-1]], axis=1)


def examples(
    stack: Stack, gaps: Gaps | None, delay: int, levels: tuple[int, ...]
) -> tuple[Float[np.ndarray, "n p"], Float[np.ndarray, "n d"]]:
    """Every delay vector in `stack`, and the change that came next."""
    rows = np.arange(stack.shape[1] - delay)[:, None] + np.arange(delay + 1)
    windows = stack[:, rows].reshape(-1, delay + 1, stack.shape[2])
    near = None if gaps is None else gaps[:, rows[:, :-1]].reshape(-1, delay)
    return delay_vectors(windows[:, :-1], near, levels), windows[:, -1] - windows[:, -2]


def without_wobble(stack: Stack, eps: Float[np.ndarray, " d"]) -> Stack:
    """With each variable that varies only by rounding made constant, so that its changes are 0."""
    shift, scale = shift_and_scale(stack.reshape(-1, stack.shape[2]), eps)
    return np.where(scale > 0, stack, shift)


def drifting(stack: Stack, gaps: Gaps | None, delay: int) -> Bool[np.ndarray, " d"]:
    """Which variables have a trend, so that their past levels say little about future ones.

    These correlate with time. So may a short stretch of a recurrent series, but there the levels
    help a linear fit to the first three quarters to predict the last.
    """
    runs, length, width = stack.shape
    clock = np.tile(np.arange(length, dtype=float), runs)[:, None]
    correlation = np.mean(_standardised(stack.reshape(-1, width)) * _standardised(clock), axis=0)
    suspects = (np.abs(correlation) > _DRIFT_CORRELATION) & (delay > 1)
    if not suspects.any():
        return suspects

    def late_error(levels: np.ndarray) -> float:
        x, y = map(_standardised, examples(stack, gaps, delay, tuple(levels)))
        x = np.hstack([x, np.ones((len(x), 1))])
        late = np.tile(np.arange(length - delay), runs) >= 3 * (length - delay) // 4
        coefficients = np.linalg.lstsq(x[~late], y[~late])[0]
        return float(np.mean((y[late] - x[late] @ coefficients) ** 2))

    helped = late_error(np.arange(width)) < _LEVEL_GAIN * late_error(np.flatnonzero(~suspects))
    return suspects & (not helped)


def _standardised(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    shift, scale = shift_and_scale(rows)
    return (rows - shift) / np.where(scale > 0, scale, 1)
