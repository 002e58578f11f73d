"""Known inputs, such as controls or weather, row by row beside a series."""

from typing import Any, NamedTuple

import numpy as np

from ukpjax._door.arrays import AnyArray, as_floats, check_finite, is_concrete, opened
from ukpjax._door.calendars import Dates
from ukpjax._door.dates import in_order, split_dates
from ukpjax._door.schema import Schema, precision_of
from ukpjax._door.tables import Table


class Layout(NamedTuple):
    """The series that inputs go with.

    Attributes:
        name: What messages call it.
        length: Its rows as it was given.
        rows: Those that are read, oldest first.
        dates: Their dates, and then those of the rows to forecast if they are known.
        steps: How many rows will be forecast.
    """

    name: str
    runs: int
    length: int
    rows: np.ndarray
    dates: Dates | None
    steps: int


def described_inputs(
    inputs: Any, series: Layout, schema: Schema | None
) -> tuple[AnyArray, Schema | None]:
    """The inputs of the rows that are read and of those to forecast, (runs, rows + steps, k).

    They are matched by date if both sides have dates, and otherwise by position.
    """
    if inputs is None:
        return np.zeros((series.runs, len(series.rows) + series.steps, 0)), None
    source, dates = opened(inputs, "inputs"), None
    if isinstance(source, Table):
        headings = series.dates.headings if series.dates else ()
        own = [n for i, n in enumerate(source.names or ()) if source.kind(i) == "number"]
        source, dates = split_dates(source, "inputs", {*own} - {*headings})
        if schema is not None and schema.names and source.names:
            source = schema.matched(source, "inputs")
    values = as_floats(source, "inputs")
    if schema is None:
        names = source.names if isinstance(source, Table) else None
        width = values.shape[-1] if values.ndim > 1 else 1
        schema = Schema.numeric(width, names, precision_of(inputs, values))
    count = series.length + series.steps
    by_date = dates is not None and series.dates is not None and dates.kind == series.dates.kind
    stack = values[..., None] if values.ndim == 1 else values
    stack = stack[None] if stack.ndim == 2 else stack
    fits = stack.ndim == 3 and len(stack) in (1, series.runs) and stack.shape[2] == schema.width
    if not fits or not (by_date or stack.shape[1] == count):
        each = f"row of `{series.name}`" + ", then each step" * bool(series.steps)
        columns = schema.width if series.steps else "k"
        raise ValueError(
            f"`inputs` has shape {values.shape}. Pass ({count}, {columns}): a row for each {each}. "
            "For a stack, pass that or one such table for each run."
        )
    rows = np.append(series.rows, np.arange(series.length, count))
    if dates is not None and by_date:
        rows = _by_date(dates, series)
    if is_concrete(stack):
        stack = np.asarray(stack, np.float64)
        read = np.isin(np.arange(stack.shape[1]), rows)  # The others may hold anything.
        for run in stack:
            check_finite(run, "inputs", read, source=source if values.ndim == 2 else None)
    return stack[:, rows].repeat(series.runs // len(stack), axis=0), schema


def _by_date(dates: Dates, series: Layout) -> np.ndarray:
    """The row of the inputs for each date of the series and of its forecast."""
    ours = series.dates
    assert ours is not None
    if not dates.is_like(ours):
        raise TypeError(
            f"The dates of `inputs` and of `{series.name}` cannot be compared: give both a time "
            "zone or neither. To match rows by position, pass `inputs` as an array."
        )
    order = in_order(dates.at(present := np.flatnonzero(dates.values == dates.values)), "inputs")
    values, wanted = dates.values[present[order]], ours.values
    places = np.searchsorted(values[:-1] + np.diff(values) / 2, wanted)
    # The dates to come are worked out, so those of the inputs may be rounded, or stamped late.
    slack = (np.arange(len(wanted)) >= len(series.rows)) * np.diff(wanted, prepend=wanted[0]) / 8
    absent = np.flatnonzero(np.abs(values[places] - wanted) > slack)
    places = np.append(
        places, places[-1] + np.arange(len(series.rows) + series.steps - len(places)) + 1
    )
    if len(absent) or places[-1] >= len(values):
        raise ValueError(
            f"`inputs` lacks {ours.labels()[absent[0]] if len(absent) else 'rows'}. Give it a row "
            f"for each date of `{series.name}`{', and for each step' * bool(series.steps)}."
        )
    return present[order][places]
