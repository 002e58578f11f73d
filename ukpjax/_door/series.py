"""Series and their times."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ukpjax._door.arrays import AnyArray, as_floats, is_concrete, opened
from ukpjax._door.columns import TIMES, Column
from ukpjax._door.dates import elapsed, regular_steps, split_dates
from ukpjax._door.notices import warn
from ukpjax._door.schema import Schema, precision_of
from ukpjax._door.tables import Table, array_table, as_table


class Series(NamedTuple):
    """A series as the forecaster reads it.

    Attributes:
        stack: (runs, length, d), oldest row first; float64 NumPy unless it is traced.
        stacked: Whether it came as a stack of runs.
        gaps: The differences of `times`, (runs, length + steps − 1), in days if they are dates.
        schema: Its variables, and how its rows are spaced.
    """

    stack: AnyArray
    stacked: bool
    gaps: Any
    schema: Schema


def described_series(
    series: Any,
    name: str,
    *,
    times: Any = None,
    schema: Schema | None = None,
    last: int | None = None,
    steps: int = 0,
) -> Series:
    """`series` in the order of its dates, cut to its `last` rows.

    Args:
        series: (length,), (length, d), (runs, length, d), or a list of frames.
        name: What messages call it.
        times: Numbers or dates: one for each row, then for each of `steps` more.
        schema: That of the training series, which this one must match.
        last: How many rows are read; by default all.
        steps: How many rows will be forecast.
    """
    listed = isinstance(series, list | tuple) and bool(series)
    if listed and all(len(getattr(run, "shape", ())) == 2 and as_table(run) for run in series):
        return _frames(series, name, times, schema, last, steps)
    source = opened(series, name)
    dates = order = None
    if isinstance(source, Table):
        source, dates = split_dates(source, name)
        if schema is not None and schema.names and source.names:
            source = schema.matched(source, name)
    values = as_floats(source, name)
    stack = _as_stack(values, name, None if schema is None else schema.width, last)
    runs, length, width = stack.shape
    first = 0 if last is None else length - last
    clock = None
    if times is not None:
        times, clock = _as_times(times)
        each = f"row of `{name}`" + ", then each step" * bool(steps)
        if times.shape not in ((count := length + steps,), (runs, count)):
            raise ValueError(
                f"`times` has shape {times.shape}. Pass {count} times: one for each {each}."
            )
    if dates is not None:
        order, times = _time_order(dates, times, clock == "dates", source, name)
        stack = stack if order is None else stack[:, order]
    if is_concrete(stack):
        stack = np.asarray(stack, np.float64)
        _check_values(stack, first, order, series, source, name)
    if times is None and dates is not None and order is not None:
        frequency = getattr(getattr(source, "index", None), "freq", None)
        clock = _step(dates.at(order[first:]), frequency, schema, name)
    fitted = "dates" if schema and schema.clock == "dates" else "numbers"
    if schema and times is not None and is_concrete(times) and clock != fitted:
        raise TypeError(
            f"`times` holds {clock}, but the forecaster was fitted on {fitted}, so their units "
            f"need not agree. Pass {fitted}."
        )
    if schema is None:
        names = source.names if isinstance(source, Table) else None
        schema = Schema.numeric(width, names, precision_of(series, values))
        schema = dataclasses.replace(schema, clock=clock)
    gaps = None if times is None else _gaps(times, runs)[:, first:]
    return Series(stack[:, first:], values.ndim == 3, gaps, schema)


def _frames(
    frames: Any, name: str, times: Any, schema: Schema | None, last: int | None, steps: int
) -> Series:
    """A list of frames, each a run with an index and an order of columns of its own."""
    each = times if times is not None and np.ndim(times[:1]) == 2 else [times] * len(frames)
    if len(each) != len(frames):
        raise ValueError(f"`times` has {len(each)} rows. Pass one for each run: {len(frames)}.")
    runs = []
    for i, (frame, own) in enumerate(zip(frames, each, strict=True)):
        options: Any = {"times": own, "schema": schema, "last": last, "steps": steps}
        runs.append(described_series(frame, f"{name}[{i}]", **options))
        schema = runs[0].schema
    if len(lengths := {run.stack.shape[1] for run in runs}) > 1:
        raise ValueError(f"`{name}` has runs of {sorted(lengths)} rows. Cut them to one length.")
    gaps = None if times is None else np.concatenate([run.gaps for run in runs])
    return Series(np.concatenate([run.stack for run in runs]), True, gaps, runs[0].schema)


def _as_stack(series: AnyArray, name: str, width: int | None, last: int | None) -> AnyArray:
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
    return stack


def _check_values(
    stack: np.ndarray, first: int, order: Any, given: Any, source: Any, name: str
) -> None:
    if len(bad := np.argwhere(~np.isfinite(stack[:, first:]))):
        run, row, column = bad[0] + (0, first, 0)
        table = source if isinstance(source, Table) and len(source.shape) < 3 else None
        place = (table or array_table(stack[0])).place(row if order is None else order[row], column)
        masked = np.ma.is_masked(given) and given.mask.reshape(stack.shape)[run, row, column]
        raise ValueError(
            f"`{name}` holds {'masked entries' if masked else 'NaN or infinity'}, first "
            f"in {place}{f' of run {run}' * (len(source.shape) == 3)}. Drop the missing rows and "
            "pass the times of the others as `times`."
        )


def _time_order(dates: Column, times: Any, dated: bool, table: Any, name: str) -> tuple[Any, Any]:
    """The order that sorts the rows by date, or None if dates cannot; and `times` in it."""
    length = len(dates.values)
    order = np.argsort(dates.values, kind="stable")
    repeats = np.flatnonzero(np.diff(dates.values[order]) == np.timedelta64(0, "s"))
    given = None if times is None or not is_concrete(times) else np.asarray(times)[..., :length]
    rising = (np.diff(dates.values) >= np.timedelta64(0, "s")).all()
    if given is not None and (np.diff(given) > 0).all():
        if rising:
            return np.arange(length), times
        if dated and np.allclose(given - given[..., :1], elapsed(dates.at(order)), 1e-9, 0):
            return order, times  # They are the index, sorted.
        warn(
            f"The dates of `{name}` are not in the order of `times`, which is the one used. To "
            f"follow the dates, sort `{name}` by them first.",
            UserWarning,
        )
        return None, times
    if dates.missing.any():
        row = dates.missing.argmax()
        raise ValueError(f"`{name}` has no date in row {row}. Drop that row, or give it a date.")
    if len(repeats):
        row, other = order[repeats[0] : repeats[0] + 2]
        twice = f"`{name}` has the date {table.index[row]} twice, in rows {row} and {other}"
        remedy = "Merge rows of one date, or pass separate runs as a list."
        if not rising:
            raise ValueError(f"{twice}. {remedy}")
        warn(f"{twice}, which are taken as successive steps. {remedy}", UserWarning)
        return None, times
    if times is not None:
        times = times[..., np.append(order, np.arange(length, times.shape[-1]))]
    return order, times


def _step(dates: Column, frequency: Any, schema: Schema | None, name: str) -> str | None:
    """The step between `dates`, with a warning if it varies or is not that of `schema`."""
    if len(dates.values) < 2:
        return None
    steps, fitted = regular_steps(dates), schema and schema.clock
    if not steps and frequency is None:
        gaps = np.diff(elapsed(dates))
        warn(
            f"The dates of `{name}` are {gaps.min():.6g} to {gaps.max():.6g} days apart (the "
            f"longest gap follows {dates.values[gaps.argmax()]}), but its rows are taken as equal "
            "steps. Fit and forecast with the dates as `times`, or fill the gaps; if the steps do "
            "count as equal, pass an array.",
            UserWarning,
        )
    elif steps and fitted and fitted not in ("dates", "numbers", *steps):
        warn(
            f"The rows of `{name}` are {steps[0]} apart, but those of the training series were "
            f"{fitted} apart. Resample it, or pass an array.",
            UserWarning,
        )
    return steps[0] if steps else None


def _as_times(times: Any) -> tuple[AnyArray, str]:
    """`times` as numbers, and whether they came as "dates" or as "numbers"."""
    table = opened(times, "times")
    if isinstance(table, Table) and table.matrix is None and 0 < len(table.shape) < 3:
        if len(table.shape) == 2 and table.names is None:  # One row of times for each run.
            rows = [_as_times(row) for row in times]
            return np.stack([days for days, _ in rows]), rows[0][1]
        dates = table.column(0, "times")
        if len(table.shape) == 1 and dates.kind in TIMES:
            return elapsed(dates), "dates"
    return as_floats(table, "times"), "numbers"


def _gaps(times: Any, runs: int) -> Any:
    """The differences of `times` as (runs, length − 1)."""
    gaps = (times[..., 1:] - times[..., :-1]).reshape(-1, times.shape[-1] - 1)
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
