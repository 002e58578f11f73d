"""Forecast a series, with error bars.

Each numeric column is a variable, and a column of dates or times orders the rows.
Dates may be irregular and values missing. The result is CSV with a row for each step: its date,
then mean and std. 90% of measurements should lie within 1.645 std of the mean.

With --inputs, the table goes on past the last measurement, with only the dates and
the inputs filled in.

examples:
  ukpjax forecast sales.csv --steps 12
  ukpjax forecast load.csv --target load --inputs temperature --figure load.png
"""

import argparse
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ukpjax
from ukpjax._door.calendars import Times, calendar_of, kind_of, wall
from ukpjax._door.columns import from_array
from ukpjax._door.dates import HEADING, as_times, in_order, is_heading, times_among
from ukpjax._door.spellings import are_years
from ukpjax._readers.columns import feature_columns
from ukpjax._readers.tables import Table
from ukpjax.cli import _files, _options


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names: dict[str, Any] = {"action": "append", "default": [], "metavar": "A,B"}
    add("table", type=Path, metavar="TABLE", help=_files.TABLE_FORMATS)
    usual = "default: 1, or every last row with --inputs alone"
    add("--steps", type=_steps, metavar="N", help=usual)
    add("--target", **names, help="the columns to forecast (default: all that hold measurements)")
    add("--inputs", **names, help="columns that drive the series and are known in advance")
    add("--drop", **names, help="leave these columns out")
    add("--time", metavar="COLUMN", help="dates or numbers (default: found by their heading)")
    add("--delay", type=_options.count, help="rows that the rule sees (default: chosen)")
    add("--no-robust", dest="robust", action="store_false", help="keep even a lone slip")
    add("--seed", type=_options.seed, default=0, help="of the batches (default: 0)")
    add("-o", "--output", type=Path, metavar="CSV", help="default: standard output")
    add("--figure", type=Path, metavar="IMAGE", help="also draw the forecast")
    _options.add_table(parser, features=False, dates=True)


def run(args: argparse.Namespace) -> None:
    _files.check_paths([args.table], [args.output, args.figure])
    if args.figure:
        _files.check_figure(args.figure)
    table = _options.open_table(args.table, args)
    series, inputs, heading = _read(table, args)
    measured = np.flatnonzero(series.notna().any(axis=1))
    end = measured[-1] + 1 if len(measured) else len(series)
    steps = args.steps or (len(series) - end if inputs is not None else 0) or 1
    if inputs is not None and end + steps > len(series):
        raise ValueError(
            f"{args.table} has {len(series) - end} row(s) after its last measurement, but --inputs "
            f"needs {steps}: one for each step, with the inputs filled in."
        )
    past = series.iloc[:end]
    known = [None if inputs is None else inputs.iloc[:rows] for rows in (end, end + steps)]
    warnings.filterwarnings("ignore", "`history` holds")  # The fit has said so.
    with _files.blamed(args.table):
        options: dict[str, Any] = _options.given(args, "delay", "robust") | {"inputs": known[0]}
        model = ukpjax.fit_forecaster(past, key=jax.random.key(args.seed), **options)
        later = series.index[end : end + steps]
        times = later if model.timed and len(later) == steps else None
        mean, std = model.forecast(
            past, steps=steps, times=times, inputs=known[1], return_std=True, as_frame=True
        )
    for line in model.formula().split("\n"):
        print(f"note: {_files.printable(line)}", file=sys.stderr)
    header = [heading or "step", *_files.moment_columns([*mean.columns])]
    values = np.stack([mean, std], axis=2).reshape(steps, -1).tolist()
    rows = [[when, *row] for when, row in zip(mean.index.astype(str), values, strict=True)]
    _files.write_csv(args.output, [header, *rows])
    if args.figure:
        from ukpjax import plot

        names = [*map(_files.printable, mean.columns)]
        ax = plot.forecast(mean, std=std, past=past.iloc[-max(4 * steps, 48) :], names=names)
        _files.write_figure(args.figure, ax)


_steps = _options.bounded(int, lambda n: 1 <= n <= 100_000, "a whole number from 1 to 100,000")


def _read(table: Table, args: argparse.Namespace) -> tuple[Any, Any, str | None]:
    """The variables and the inputs, oldest row first; and the heading of their times."""
    lists = args.inputs, args.drop, args.target
    inputs, dropped, targets = (_options.named_columns(table, names) for names in lists)
    taken = {*inputs, *dropped, *targets}
    times, clock = _times(table, args, [i for i in table.names if i not in taken])
    targets = targets or feature_columns(table, exclude=[*clock, *taken], flag="--target")
    if both := {*targets} & {*inputs, *clock}:
        raise ValueError(f"column {table.names[both.pop()]!r} cannot be a target and known too.")
    if both := {*inputs} & {*clock}:
        raise ValueError(f"column {table.names[both.pop()]!r} cannot be --time and an input too.")
    for column, kind in table.kinds(targets + inputs).items():
        if kind != "number":
            raise ValueError(
                f"{table.path}: column {table.names[column]!r} holds text or dates, but targets "
                "and inputs must be numbers. Give each category its own column of 0 and 1."
            )
    frame, heading = table.read(targets + inputs, gaps=True, lines=True), None
    if len(table.names) == 1 and len({*(apart := np.diff(frame.index))}) > 1:
        line = frame.index[apart.argmax()] + 1
        raise ValueError(f"{table.path}: line {line} is empty. Write NA for a gap, or delete it.")
    frame = frame.reset_index(drop=True)
    if times is not None:
        with _files.blamed(table.path):
            order = in_order(times, heading := times.name or "time")
        frame = frame.set_index(times.rename("time")).iloc[order]
    return frame.iloc[:, : len(targets)], frame.iloc[:, len(targets) :] if inputs else None, heading


def _times(table: Table, args: argparse.Namespace, free: list[int]) -> tuple[Any, list[int]]:
    """The rows' times, if they have any, and the columns that tell them."""
    free = _options.named_columns(table, [args.time]) if args.time else free
    kinds = table.kinds(free) if free else {}
    text, first = [i for i in free if kinds[i] != "number"], min(table.names)
    whole = [i for i in free if all(map(str.isdigit, table.head[:, i]))]
    likely = {first, *text, *whole}
    clocks = [i for i in free if args.time or i in likely or is_heading(table.names[i])]
    if not clocks or len(table.names) == 1:
        return None, []
    names = [table.names[i] or "date" * (i in text) for i in clocks]
    numbers = [i for i in clocks if i not in text]
    read = iter(table.read(numbers, gaps=True).to_numpy().T if numbers else ())
    columns = [
        from_array(np.array(table.labels(i), object) if i in text else next(read)) for i in clocks
    ]
    with _files.blamed(table.path):
        named = dict(zip(names, columns, strict=True))
        times, used = times_among(named, table.path.name, args.date_order)
        if times is None and (args.time or first in clocks):  # Its heading says nothing.
            own = as_times(columns[0], names[0], names[0], args.date_order)
            if own is not None and (args.time or _is_clock(own)):
                times, used = own, names[:1]
    for i in clocks if times is None else []:
        cells = table.head[:, i]
        numbered = i in text and len({*cells}) > len(cells) / 2 and re.search(r"\d", cells[0])
        backwards = i == first and i in whole and {*np.diff(cells.astype(float))} == {-1}
        if args.time or numbered or backwards or HEADING.fullmatch(table.names[i]):
            raise ValueError(
                f"{table.path}: column {table.names[i]!r} seems to hold times, such as "
                f"{cells[0]!r}, but they give the rows no order. Write them as 2024-03-31, name "
                "it with --time, or --drop it to take the rows as they come."
            )
    return times, [i for i, name in zip(clocks, names, strict=True) if name in used]


def _is_clock(times: Times) -> bool:
    """Whether a first column is evenly spaced, and does not just number the rows."""
    if kind_of(times) == "dates" or not np.isfinite(values := wall(times)).all():
        return kind_of(times) == "dates"
    in_turn = (np.diff(values) > 0).all() or (np.diff(values) < 0).all()
    if not in_turn or (calendar := calendar_of(times.sort_values())) is None:
        return False
    return (calendar.size != 1 or are_years(values)) and calendar.skipped < len(values) / 10
