"""Series and their times."""

from typing import Any

import numpy as np

from ukpjax._door.arrays import AnyArray, as_floats, is_concrete


def as_series(
    series: Any, name: str, *, width: int | None = None, last: int | None = None
) -> tuple[AnyArray, bool]:
    """`series` as (runs, length, d), cut to its `last` rows, and whether it came as a stack."""
    series = as_floats(series, name)
    if not 1 <= series.ndim <= 3 or 0 in series.shape:
        raise ValueError(
            f"`{name}` has shape {series.shape}. Pass (length,), (length, d) or (runs, length, d)."
        )
    stack = series.reshape(1, len(series), -1) if series.ndim < 3 else series
    _, length, columns = stack.shape
    if width not in (None, columns):
        raise ValueError(
            f"`{name}` has shape {series.shape}, but the forecaster was fitted on {width} "
            f"variable(s). Pass shape (length, {width}), with time along the rows."
        )
    if last is not None and length < last:
        raise ValueError(f"`{name}` has {length} row(s). Pass at least delay={last} rows.")
    first = 0 if last is None else length - last
    if is_concrete(stack):
        stack = np.asarray(stack, np.float64)
        if len(bad := np.argwhere(~np.isfinite(stack[:, first:]))):
            run = f" of run {bad[0, 0]}" if series.ndim == 3 else ""
            raise ValueError(
                f"`{name}` holds NaN or infinity, first in row {first + bad[0, 1]}{run}. Drop the "
                "missing rows and pass the times of the others as `times`."
            )
    return stack[:, first:], series.ndim == 3


def as_gaps(times: Any, runs: int, length: int, each: str) -> Any:
    """The differences of `times` as (runs, length − 1), or None without times."""
    if times is None:
        return None
    if is_concrete(times) and np.asarray(times).dtype.kind in "Mm":
        raise TypeError(
            "`times` holds dates. Pass numbers in one unit, such as "
            "`(dates - dates[0]) / np.timedelta64(1, 'D')`."
        )
    times = as_floats(times, "times")
    if times.shape not in ((length,), (runs, length)):
        raise ValueError(
            f"`times` has shape {times.shape}. Pass {length} times: one for each {each}."
        )
    gaps = (times[..., 1:] - times[..., :-1]).reshape(-1, length - 1)
    if is_concrete(gaps):
        gaps = np.asarray(gaps, np.float64)
        if len(bad := np.argwhere(~(np.isfinite(gaps) & (gaps > 0)))):
            raise ValueError(
                f"`times` must be finite and increasing, but entry {bad[0, 1] + 1} does not come "
                "after the one before it. Sort the rows by time and merge those at equal times."
            )
        rounding = 4 * np.finfo(times.dtype).eps * float(np.abs(times).max())
        if np.ptp(gaps) <= min(rounding, 0.01 * gaps.min()):
            gaps = np.full_like(gaps, gaps.mean())
    return gaps.repeat(runs // len(gaps), axis=0)
