"""A series, its times and its inputs, as the forecaster reads them."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ukpjax._door import calendars
from ukpjax._door.arrays import AnyArray, as_floats, is_concrete, opened
from ukpjax._door.calendars import Times, are_alike, calendar_of, elapsed, indexed, kind_of, wall
from ukpjax._door.dates import as_times, check_undated, in_order, split_dates
from ukpjax._door.inputs import described_inputs
from ukpjax._door.notices import warn
from ukpjax._door.schema import Schema, precision_of
from ukpjax._door.slips import slips
from ukpjax._door.tables import Table, array_table, is_table

TIMED = ("dates", "numbers")  # The clocks of a series whose gaps are part of its rule.


class Reading(NamedTuple):
    """What a forecaster asks of a series."""

    gappy: bool = False  # Values may be missing, and a skipped date becomes a row of NaN.
    robust: bool = False  # A lone slip is set aside.
    local: bool = True  # Hours are those of the local clock, where it changes.
    timed: bool = False  # Its dates are its `times`, even if they keep to a calendar.
    schema: Schema | None = None  # These three are the training series', for a history.
    input_schema: Schema | None = None
    bars: np.ndarray | None = None
    last: int | None = None  # How many rows are read; by default all.
    fewest: int = 1  # How many it must have.
    steps: int = 0  # How many will be forecast.
    labelled: bool = False  # The result will show their times, which may then be left to us.


class Series(NamedTuple):
    """Runs of one length, oldest row first. A shorter one begins with rows of NaN."""

    stack: AnyArray  # (runs, length, d); float64 NumPy unless it is traced.
    stacked: bool  # Whether it came as several runs.
    gaps: Any  # Of `times`, (runs, length + steps − 1), in days if they are dates.
    schema: Schema  # Its variables, and how its rows are spaced.
    inputs: AnyArray  # (runs, length + steps, k), where k may be 0.
    input_schema: Schema | None
    picks: np.ndarray  # Which of those steps were asked for, (runs, asked).
    cycles: tuple[float, ...]  # The rows in a day, week, month and year, as far as times tell.
    days: np.ndarray | None = None  # That of each row and step, (runs, length + steps).
    labels: Times = None  # The times of the first run's rows and of the steps asked for.
    bars: np.ndarray | None = None  # From `slips`.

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
    """`series` in the order of its dates, and on their calendar or with them as its `times`."""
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


def between(rows: Any, places: np.ndarray, nodes: int) -> Any:
    """Each run's rows at its `places`, by Lagrange's polynomial through the nearest `nodes`."""
    runs, total = np.arange(len(places))[:, None], 0
    if not (places % 1).any():
        return rows[runs, places.astype(int)]
    first = np.clip(places.astype(int) + 1 - nodes // 2, 0, rows.shape[1] - nodes)
    for i in range(nodes):
        weight = np.prod([(places - first - j) / (i - j) for j in range(nodes) if j != i], axis=0)
        with np.errstate(invalid="ignore"):
            total = rows[runs, first + i] * weight[..., None] + total
    return total


def _one(series: Any, name: str, how: Reading, times: Any, inputs: Any) -> tuple[Series, Any]:
    """An array or a frame; and what messages call a cell, by its row counted from the end."""
    source, own, schema = opened(series, name), None, how.schema
    if isinstance(source, Table):
        source, own = split_dates(source, name, known := schema.names or () if schema else ())
        if own is None and times is None:
            check_undated(source, name, known)
        source = schema.matched(source, name) if schema and source.names else source
    values = as_floats(source, name)
    stack = _as_stack(values, name, how)
    runs, _, width = stack.shape
    rows, places, clock, numbers, labels, cycles = _timeline(own, times, stack.shape, name, how)
    end = places[len(rows) - 1] + 1
    start = max(end - how.last, 0) if how.last else 0
    first = int(np.argmax(places >= start))
    rows, places, sources = rows[first:], places[first:] - start, np.full(end - start, -1)
    sources[places[: len(rows)].clip(0, len(sources) - 1)] = rows

    def place(run: int, row: int, column: int) -> str:
        table = source if isinstance(source, Table) and len(source.shape) < 3 else None
        where = (table or array_table(stack[0])).place(sources[row], column)
        return where + f" of run {run}" * (values.ndim == 3)

    spaced = stack[:, sources]
    if is_concrete(stack):
        spaced = np.where(sources[None, :, None] < 0, np.nan, np.asarray(spaced, np.float64))
        _check_values(spaced, sources, place, np.ma.is_masked(series), name, how)
    dates = labels = None if labels is None else labels[first:]
    if own is not None and (labels is None or not are_alike(own, labels)):
        dates = own[rows]
    inputs, input_schema = described_inputs(inputs, name, stack.shape, rows, dates, how)
    if not np.array_equal(places, np.arange(len(places))):
        unique, at = np.unique(places, return_index=True)
        steps = np.interp(np.arange(places.max() + 1), unique, np.arange(len(unique)))
        inputs = between(inputs[:, at], steps[None].repeat(runs, axis=0), 2)
    if schema is None:
        names = source.names if isinstance(source, Table) else None
        schema = Schema.numeric(width, names, precision_of(series, values))
    gaps = None if numbers is None else _gaps(numbers, runs)[:, first:]
    picks = (places[len(rows) :] - len(sources))[None].repeat(runs, axis=0)
    schema = schema if how.steps else dataclasses.replace(schema, clock=clock)
    read = Series(spaced, values.ndim == 3, gaps, schema, inputs, input_schema, picks, cycles)
    if labels is not None and (shown := wall(labels)).dtype.kind == "M":
        # A place that no row has takes the day of the next row.
        shown = shown[np.searchsorted(np.maximum.accumulate(places), np.arange(inputs.shape[1]))]
        read = read._replace(days=shown.astype("M8[D]")[None].repeat(runs, axis=0))
    return read._replace(labels=labels), place


def _timeline(own: Times, times: Any, shape: Any, name: str, how: Reading) -> tuple[Any, ...]:
    """The rows in order of time; their places, and those of the steps; the clock; every time as a
    number, if they keep to no calendar; every time as a label, if they have any; and the cycles."""
    (runs, length, _), steps, later = shape, how.steps, None
    fitted = how.schema.clock if how.schema and steps else None
    timed = fitted in TIMED if steps else how.timed or times is not None
    rows = np.arange(length) if own is None else in_order(own, name)
    past: Times = None if own is None else own.take(rows)
    in_turn = np.arange(len(rows) + steps)
    if times is not None:
        times, kind = _as_times(times)
        labelled, moved = hasattr(times, "nlevels"), np.append(rows, length + np.arange(steps))
        alike = labelled and past is not None and are_alike(past, times)
        if alike and (len(times) == steps or times[: len(times) - steps].equals(past)):
            later = times[len(times) - steps :]
        elif times.shape not in ((length + steps,), (runs, length + steps)):
            raise ValueError(
                f"`times` has shape {times.shape}. Pass {length + steps} times: one for each row "
                f"of `{name}`{', then each step' * bool(steps)}."
            )
        elif labelled:
            past, later = times[rows], times[length:]
        else:
            _check_kind(times, kind, fitted, timed)
            return rows, in_turn, kind, times[..., moved], None, ()
        _gaps(elapsed(past.append(later)), 1)
    if past is None:
        if timed:
            raise ValueError("The forecaster was fitted with `times`. Pass `times` here.")
        return rows, in_turn, None, None, None, ()
    labels = past if later is None else past.append(later)
    calendar = calendar_of(labels, None if timed else fitted, local=how.local and not timed)
    if not timed and later is not None:  # They may be steps of the calendar, if not the next ones.
        _check_kind(times, kind, None, bool(calendar and fitted))
    elif not timed and steps and calendar is None:  # Perhaps in the rows that are read.
        rows, past = rows[-(how.last or 0) :], past[-(how.last or 0) :]
        if (calendar := calendar_of(past, fitted)) is None and len(rows) == 1:
            return rows, in_turn[: 1 + steps], None, None, None, ()
        if calendar is None:
            gaps, step = np.diff(elapsed(past)), f" of {fitted.split()[0]:.8}" if fitted else ""
            raise ValueError(
                f"The times of `{name}` are {gaps.min():.6g} to {gaps.max():.6g} apart, but the "
                f"forecaster knows only equal steps{step} (in days, for dates). Resample it."
            )
    usual = calendar or calendars.Calendar(calendars.usual_gap(np.diff(elapsed(past))))
    places, cycles = usual.places, usual.cycles(past)
    if steps and later is None:
        if calendar is None and not how.labelled:
            raise ValueError(
                f"The dates of `{name}` are irregular, so the next ones are unknown. Pass them as "
                "`times`, or pass `as_frame=True` for steps of the usual gap."
            )
        later, ahead = usual.following(past, steps)
        labels, places = past.append(later), np.append(places, ahead)
    if calendar and not timed and (steps or how.gappy or not calendar.skipped):
        return rows, places, calendar.clock, None, labels, cycles
    numbers = labels.to_numpy() if labels.dtype.kind == "f" else elapsed(labels)
    _check_kind(numbers, kind_of(labels), fitted, True)
    return rows, in_turn, kind_of(labels), numbers, labels, cycles


def _check_kind(times: Any, kind: str, fitted: str | None, welcome: bool) -> None:
    if not welcome:
        raise ValueError("The forecaster was fitted without `times`. Leave out `times` here.")
    if fitted and kind != fitted and is_concrete(times):
        raise TypeError(
            f"`times` holds {kind}, but the forecaster was fitted on {fitted}, so their units "
            f"need not agree. Pass {fitted}."
        )


def _as_times(times: Any) -> tuple[Any, str]:
    """One vector as an index; a traced one, or one for each run, as numbers. And their kind."""
    table = opened(times, "times")
    if isinstance(table, Table) and len(table.shape) == 2 and table.names is None:
        each = [_as_times(row) for row in times]
        return np.stack([elapsed(row) for row, _ in each]), each[0][1]
    if isinstance(table, Table) and len(table.shape) == 1 and table.kind(0) != "number":
        column = table.column(0, "times")
        found = indexed(times) if hasattr(times, "freq") else as_times(column, "", "times")
        if found is not None:
            return found, kind_of(found)
    values = as_floats(table, "times")
    vector = values.ndim == 1 and is_concrete(values)
    return indexed(np.asarray(values)) if vector else values, "numbers"


def _gaps(times: Any, runs: int) -> Any:
    """The differences of `times` as (runs, length − 1)."""
    gaps = (times[..., 1:] - times[..., :-1]).reshape(-1, times.shape[-1] - 1)
    if is_concrete(gaps):
        gaps = np.asarray(gaps, np.float64)
        if len(bad := np.argwhere(~(np.isfinite(gaps) & (gaps > 0)))):
            raise ValueError(
                f"`times` must be finite and increasing, but entry {bad[0, 1] + 1} does not come "
                "after the one before it. Sort the rows by time and by any dates of their own, "
                "and merge those at equal times."
            )
        rounding = 4 * np.finfo(times.dtype).eps * float(np.abs(times).max())
        if np.ptp(gaps) <= min(rounding, 0.01 * gaps.min()):
            gaps = np.full_like(gaps, gaps.mean())
    return gaps.repeat(runs // len(gaps), axis=0)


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
        raise ValueError(f"`{name}` has {length} row(s). Pass at least {how.fewest} rows.")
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
