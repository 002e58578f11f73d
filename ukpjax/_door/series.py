"""A series, its times and its inputs, as the forecaster reads them."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ukpjax._door.arrays import AnyArray, as_floats, is_concrete, opened
from ukpjax._door.calendars import Calendar, Dates, calendar_of, cycles
from ukpjax._door.dates import as_dates, in_order, split_dates
from ukpjax._door.inputs import Layout, described_inputs
from ukpjax._door.notices import warn
from ukpjax._door.schema import Schema, precision_of
from ukpjax._door.slips import slips
from ukpjax._door.tables import Table, array_table, is_table

TIMED = ("dates", "numbers")  # The clocks of a series whose gaps are part of its rule.


class Reading(NamedTuple):
    """What a forecaster asks of a series.

    Attributes:
        gappy: Whether values may be missing. A date that is skipped then becomes a row of NaN.
        robust: Whether a lone slip is set aside.
        local: Whether hours are those of the local clock, where it changes.
        timed: Whether its dates are its `times`, even if they keep to a calendar.
        schema: That of the training series, which a history must match.
        input_schema: That of the training inputs.
        bars: Those that `slips` gave for the training series.
        last: How many rows are read; by default all.
        fewest: How many it must have.
        steps: How many rows will be forecast.
        labelled: Whether the result will show their times, which may then be left to us.
    """

    gappy: bool = False
    robust: bool = False
    local: bool = True
    timed: bool = False
    schema: Schema | None = None
    input_schema: Schema | None = None
    bars: np.ndarray | None = None
    last: int | None = None
    fewest: int = 1
    steps: int = 0
    labelled: bool = False


class Series(NamedTuple):
    """Runs of one length. A shorter one begins with rows of NaN.

    Attributes:
        stack: (runs, length, d), oldest row first; float64 NumPy unless it is traced.
        stacked: Whether it came as several runs.
        gaps: The differences of `times`, (runs, length + steps − 1), in days if they are dates.
        schema: Its variables, and how its rows are spaced.
        inputs: (runs, length + steps, k), where k may be 0.
        input_schema: Their columns, if there are any.
        picks: Which of those steps were asked for, (runs, asked).
        days: The day of each row and step, (runs, length + steps), if it has dates.
        later: The times of the steps that were asked for, if it is one run and has them.
        cycles: The rows in a day, a week, a month and a year, as far as its times tell.
        bars: From `slips`, for a training series.
    """

    stack: AnyArray
    stacked: bool
    gaps: Any
    schema: Schema
    inputs: AnyArray
    input_schema: Schema | None
    picks: np.ndarray
    days: np.ndarray | None = None
    later: Dates | None = None
    cycles: tuple[float, ...] = ()
    bars: np.ndarray | None = None

    @property
    def known(self) -> AnyArray:
        """What is known of each row beforehand: the gap that leads to it, then its inputs."""
        if self.gaps is None:
            return self.inputs
        xp = np if is_concrete(self.gaps, self.inputs) else jnp
        return xp.concatenate([lengthened(self.gaps[..., None], 1), self.inputs], axis=2)

    @property
    def times(self) -> np.ndarray:
        """Those of its rows and steps, (runs, length + steps), with the last row at 0."""
        gaps = np.ones(self.inputs[:, 1:].shape[:2]) if self.gaps is None else self.gaps
        times = np.pad(np.cumsum(gaps, axis=1), ((0, 0), (1, 0)))
        return times - times[:, self.stack.shape[1] - 1, None]


def described_series(
    series: Any, name: str, how: Reading, *, times: Any = None, inputs: Any = None
) -> Series:
    """`series` in the order of its dates, and on their calendar or with them as its `times`.

    Args:
        series: (length,), (length, d), (runs, length, d), or a list of runs of any lengths.
        name: What messages call it.
        times: Numbers or dates: one for each row, then for each step to forecast.
        inputs: Likewise, a row of known values for each.
    """
    listed = isinstance(series, list | tuple) and bool(series) and is_concrete(series)
    shapes = {np.shape(run) for run in series} if listed else set()
    if listed and (len(shapes) > 1 or all(map(is_table, series))) and () not in shapes:
        read, places = _runs(series, name, how, times, inputs)
    else:
        read, place = _one(series, name, how, times, inputs)
        places = [place] * len(read.stack)
    if not how.robust or not is_concrete(read.stack, read.gaps, read.inputs, how.bars):
        return read
    stack = np.array(read.stack)
    found, bars = slips(stack, read.times[:, : stack.shape[1]], how.bars)
    for run, row, column in found:
        pushes = np.abs(np.diff(read.inputs[run, : stack.shape[1]], axis=0))
        near = np.abs(np.arange(len(pushes)) + 1 - row) < 2
        explained = pushes[near].max(axis=0) > 2 * pushes[~near].max(axis=0, initial=0)
        if explained.any() or (how.steps and not how.gappy and row < how.fewest):
            continue
        warn(
            f"`{name}` holds {stack[run, row, column]:.6g} in "
            f"{places[run](run, row - stack.shape[1], column)}: a lone leap, far beyond every "
            "other change. It is taken as missing. If it is right, fit with `robust=False`.",
            UserWarning,
        )
        stack[run, row, column] = np.nan
    return read._replace(stack=stack, bars=bars)


def lengthened(stack: Any, count: int, fill: float | None = None) -> Any:
    """With `count` rows before its first, which repeat that row or hold `fill`."""
    xp = np if isinstance(stack, np.ndarray) else jnp
    before = stack[:, :1].repeat(count, axis=1)
    return xp.concatenate([before if fill is None else xp.full_like(before, fill), stack], axis=1)


def _one(series: Any, name: str, how: Reading, times: Any, inputs: Any) -> tuple[Series, Any]:
    """An array or a frame; and what messages call a cell, by its row counted from the end."""
    source, dates, schema = opened(series, name), None, how.schema
    if isinstance(source, Table):
        source, dates = split_dates(source, name, schema.names or () if schema else ())
        if schema is not None and schema.names and source.names:
            source = schema.matched(source, name)
    values = as_floats(source, name)
    stack = _as_stack(values, name, how)
    runs, length, width = stack.shape
    own = dates
    rows, dates, times, calendar = _timeline(own, times, (runs, length), name, how)
    count = len(rows)
    clock = calendar.clock if calendar else None if times is None else times[1]
    places = np.append(calendar.places, times) if calendar else np.arange(count + how.steps)
    end = places[count - 1] + 1
    start = max(end - how.last, 0) if how.last else 0
    first = int(np.argmax(places >= start))
    kept = np.append(rows, np.arange(length, length + how.steps))[first:]
    rows, places = rows[first:], places[first:] - start
    sources = np.full(end - start, -1)
    sources[places[: len(rows)].clip(0, len(sources) - 1)] = rows

    def place(run: int, row: int, column: int) -> str:
        table = source if isinstance(source, Table) and len(source.shape) < 3 else None
        where = (table or array_table(stack[0])).place(sources[row], column)
        return where + f" of run {run}" * (values.ndim == 3)

    spaced = stack[:, sources]
    if is_concrete(stack):
        spaced = np.where(sources[None, :, None] < 0, np.nan, np.asarray(spaced, np.float64))
        _check_values(spaced, sources, place, np.ma.is_masked(series), name, how)
    labels = dates and dates.at(slice(first, None))
    labels = own.at(rows) if own and not (labels and labels.is_like(own)) else labels
    layout = Layout(name, runs, length, rows, labels, how.steps)
    inputs, input_schema = described_inputs(inputs, layout, how.input_schema)
    if calendar and not np.array_equal(places, np.arange(len(kept))):
        inputs = _spaced(inputs, places)
    if schema is None:
        names = source.names if isinstance(source, Table) else None
        schema = Schema.numeric(width, names, precision_of(series, values))
    gaps = _gaps(times[0], runs)[:, first:] if clock in TIMED else None
    picks = (places[len(rows) :] - len(sources))[None].repeat(runs, axis=0)
    schema = schema if how.steps else dataclasses.replace(schema, clock=clock)
    read = Series(spaced, values.ndim == 3, gaps, schema, inputs, input_schema, picks)
    if dates is None:
        return read, place
    step = calendar.size if calendar else usual_gap(np.diff(dates.elapsed()))
    read = read._replace(later=dates.at(slice(count, None)), cycles=cycles(dates, step, calendar))
    if dates.wall.dtype.kind == "M" and len(dates.wall) == count + how.steps:
        wall = dates.wall[first:]
        if calendar:  # A place that no row has takes the day of the next row.
            wall = wall[np.searchsorted(np.maximum.accumulate(places), np.arange(inputs.shape[1]))]
        read = read._replace(days=wall.astype("M8[D]")[None].repeat(runs, axis=0))
    return read, place


def usual_gap(gaps: np.ndarray) -> float:
    """The median of those that occur."""
    return float(np.quantile(gaps, 0.5, method="lower")) if gaps.size else 1.0


def _timeline(
    dates: Dates | None, times: Any, shape: tuple[int, int], name: str, how: Reading
) -> tuple[np.ndarray, Dates | None, Any, Calendar | None]:
    """The rows in order of time; their dates, and those to come; and then one of three things.

    On a calendar: the places of the steps to come, and that calendar. Off one: every time as a
    number, with the kind that they came as. With no times at all: nothing.
    """
    (runs, length), steps = shape, how.steps
    fitted = how.schema.clock if how.schema and steps else None
    rows, later = np.arange(length), None
    if times is not None:
        given = _as_times(times)
        counts = np.shape(given.values if isinstance(given, Dates) else given[0])
        alike = isinstance(given, Dates) and dates and dates.is_like(given)
        if isinstance(given, Dates) and alike and counts == (steps,):
            later = given
        elif counts not in ((length + steps,), (runs, length + steps)):
            each = f"row of `{name}`" + ", then each step" * bool(steps)
            raise ValueError(
                f"`times` has shape {counts}. Pass {length + steps} times: one for each {each}."
            )
        elif not isinstance(given, Dates):
            _check_kind(given, fitted)
            rows = in_order(dates, name) if dates else rows
            moved = given[0][..., np.append(rows, np.arange(length, length + steps))]
            return rows, None, (moved, given[1]), None
        else:
            past, later = given.at(slice(length)), given.at(slice(length, None))
            if dates is None:
                _gaps(given.elapsed(), 1)  # Nothing else says that the rows are out of order.
            elif (np.diff(past.elapsed()) > 0).all() and (np.diff(dates.elapsed()) < 0).any():
                rows = in_order(dates, name)
                if not np.array_equal(past.values, dates.values[rows]):
                    raise ValueError(
                        f"The dates of `{name}` are not in the order of `times`. Sort its rows by "
                        "date, or pass it as an array."
                    )
                past = dates
            dates = past
    if dates is None:
        if fitted in TIMED:
            raise ValueError("The forecaster was fitted with `times`. Pass `times` here.")
        return rows, None, None, None
    dates = dates.at(rows := in_order(dates, name))
    timed = fitted in TIMED if steps else how.timed or times is not None
    if not timed and later is not None:  # Steps on the calendar, but perhaps not the next ones.
        if (calendar := calendar_of(dates.then(later), fitted)) is None or fitted is None:
            raise ValueError(
                "The forecaster was fitted without `times`, on equal steps. Leave out `times`."
            )
        places, ahead = np.split(calendar.places, [len(rows)])
        return rows, dates.then(later), ahead, calendar._replace(places=places)
    calendar = None
    if later is None:
        calendar = calendar_of(dates, None if timed else fitted, local=how.local and not timed)
    if not timed and calendar is None and steps:
        read = slice(-(how.last or 0), None)
        rows, dates = rows[read], dates.at(read)
        if (calendar := calendar_of(dates, fitted)) is None and len(rows) > 1:
            gaps, usual = np.diff(dates.elapsed()), f" of {fitted.split()[0]:.8}" if fitted else ""
            raise ValueError(
                f"The times of `{name}` are {gaps.min():.6g} to {gaps.max():.6g} apart, but the "
                f"forecaster knows only equal steps{usual} (in days, for dates). Resample it."
            )
        if calendar is None:
            return rows, None, None, None
    if calendar and not steps and not timed and (how.gappy or not calendar.skipped):
        return rows, dates, np.zeros(0, int), calendar
    if calendar and steps:
        later, ahead = calendar.following(dates, steps)
        if not timed:
            return rows, dates.then(later), calendar.places[-1] + ahead, calendar
    if later is None and steps:
        if not how.labelled:
            raise ValueError(
                f"The dates of `{name}` are irregular, so the next ones are unknown. Pass them as "
                "`times`, or pass `as_frame=True` for steps of the usual gap."
            )
        later = dates.after(usual_gap(np.diff(dates.elapsed())), steps)
    dates = dates if later is None else dates.then(later)
    numbers = dates.values if dates.values.dtype.kind == "f" else dates.elapsed()
    _check_kind((numbers, dates.kind), fitted)
    return rows, dates, (numbers, dates.kind), None


def _check_kind(times: tuple[Any, str], fitted: str | None) -> None:
    if fitted is not None and fitted not in TIMED:
        raise ValueError("The forecaster was fitted without `times`. Leave out `times` here.")
    if fitted and times[1] != fitted and is_concrete(times[0]):
        raise TypeError(
            f"`times` holds {times[1]}, but the forecaster was fitted on {fitted}, so their units "
            f"need not agree. Pass {fitted}."
        )


def _as_times(times: Any) -> Dates | tuple[AnyArray, str]:
    """One vector as `Dates`. A traced one, or one for each run, as numbers and their kind."""
    table = opened(times, "times")
    if isinstance(table, Table) and table.matrix is None and 0 < len(table.shape) < 3:
        if len(table.shape) == 2 and table.names is None:
            each: list[Any] = [_as_times(row) for row in times]
            return np.stack([dates.elapsed() for dates in each]), each[0].kind
        column = table.column(0, "times")
        if len(table.shape) == 1 and column.kind != "number":
            index = times if hasattr(times, "nlevels") else None
            if dates := as_dates(column, "", "times"):
                return dates._replace(index=index, zone=getattr(index, "tz", None) or dates.zone)
    values = as_floats(table, "times")
    if values.ndim != 1 or not is_concrete(values):
        return values, "numbers"
    return Dates(np.asarray(values), np.asarray(values))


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


def _spaced(inputs: Any, places: np.ndarray) -> Any:
    """The rows at their `places`, with straight lines between them."""
    unique, rows = np.unique(places, return_index=True)
    at = np.interp(np.arange(places.max() + 1), unique, np.arange(len(unique)))
    share = at[None, :, None] % 1
    below, above = inputs[:, rows[at.astype(int)]], inputs[:, rows[np.ceil(at).astype(int)]]
    return below * (1 - share) + above * share


def _runs(runs: Any, name: str, how: Reading, times: Any, inputs: Any) -> tuple[Series, list[Any]]:
    """A list of runs, each with a length, an index and an order of columns of its own."""
    each = times if times is not None and np.ndim(times[:1]) == 2 else [times] * len(runs)
    separate = isinstance(inputs, list | tuple) or np.ndim(inputs) == 3
    driven = inputs if separate else [inputs] * len(runs)
    for what, given in ("times", each), ("inputs", driven):
        if len(given) != len(runs):
            raise ValueError(f"`{what}` has {len(given)} rows. Pass one for each run: {len(runs)}.")
    parts, places = [], []
    for i, run in enumerate(runs):
        part, place = _one(run, f"{name}[{i}]", how, each[i], driven[i])
        parts.append(part)
        places.append(lambda run, *cell, place=place: f"{place(0, *cell)} of run {run}")
        how = how._replace(schema=parts[0].schema, input_schema=parts[0].input_schema)
    sizes = [(part.schema.clock or "").split(" ")[0] for part in parts]
    clocks = {size if size in ("", *TIMED) else f"{float(size):.2g}" for size in sizes}
    if len(clocks - {""}) > 1 or ("" in clocks and clocks & {*TIMED}):
        if how.timed or "" in clocks:
            raise ValueError(f"The runs of `{name}` are timed in different ways. Date all or none.")
        return _runs(runs, name, how._replace(timed=True), times, inputs)
    rows = max(part.stack.shape[1] for part in parts)

    def joined(field: str, fill: float | None = None) -> Any:
        arrays = [getattr(part, field) for part in parts]
        if any(array is None for array in arrays):
            return None
        pairs = zip(arrays, parts, strict=True)
        arrays = [lengthened(array, rows - part.stack.shape[1], fill) for array, part in pairs]
        reach = np.arange(max(array.shape[1] for array in arrays))  # The clocks may add a step.
        return np.concatenate([array.take(reach, axis=1, mode="clip") for array in arrays])

    fields = {field: joined(field) for field in ("gaps", "inputs", "days")}
    picks = np.concatenate([part.picks for part in parts])
    read = parts[0]._replace(stack=joined("stack", np.nan), stacked=True, picks=picks, **fields)
    return read, places


def _as_stack(series: AnyArray, name: str, how: Reading) -> AnyArray:
    if not 1 <= series.ndim <= 3 or 0 in series.shape:
        raise ValueError(
            f"`{name}` has shape {series.shape}. Pass (length,), (length, d) or (runs, length, d)."
        )
    stack = series.reshape(1, len(series), -1) if series.ndim < 3 else series
    _, length, columns = stack.shape
    if how.schema and (width := how.schema.width) != columns:
        raise ValueError(
            f"`{name}` has shape {series.shape}, but the forecaster was fitted on {width} "
            f"variable(s). Pass shape (length, {width}), with time along the rows."
        )
    if length < how.fewest:
        raise ValueError(
            f"`{name}` has {length} row(s). Pass at least {how.fewest} rows: the delay."
        )
    return stack


def _check_values(
    stack: np.ndarray, sources: np.ndarray, place: Any, masked: bool, name: str, how: Reading
) -> None:
    faulty = ~np.isfinite(stack)
    if how.gappy:  # Values may be missing, unless a variable has none at all.
        faulty &= np.isinf(stack) | faulty.all(axis=1, keepdims=True)
    elif how.steps:
        faulty[:, : -how.fewest] = False
    remedy = (
        "Values may be missing, but not infinite, and not all of a variable's that are read."
        if how.gappy
        else 'Fit with `delay="auto"`, which allows for missing values, or drop those rows and '
        "pass the times of the others as `times`."
    )
    if len(bad := np.argwhere(faulty & (sources >= 0)[:, None])):
        what = "masked entries" if masked else "NaN or infinity"
        raise ValueError(f"`{name}` holds {what}, first in {place(*bad[0])}. {remedy}")
    if faulty.any():
        raise ValueError(f"`{name}` skips a date in its last {how.fewest} steps. {remedy}")
