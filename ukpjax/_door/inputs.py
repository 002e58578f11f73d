"""Known inputs, such as controls or weather, row by row beside a series."""

from typing import Any

import numpy as np

from ukpjax._door.arrays import AnyArray, as_floats, check_finite, is_concrete, opened
from ukpjax._door.calendars import Times, are_alike, instants, kind_of
from ukpjax._door.dates import in_order, split_dates
from ukpjax._door.schema import Schema, precision_of
from ukpjax._door.tables import Table


def described_inputs(
    inputs: Any, name: str, shape: tuple[int, ...], rows: np.ndarray, times: Times, how: Any
) -> tuple[AnyArray, Schema | None]:
    """The inputs of the `rows` that are read and of those to forecast, (runs, rows + steps, k).

    They are matched to `times` if they have times of that kind, and otherwise by position. `shape`
    is that of the series as it was given, and `how` its `Reading`.
    """
    (runs, length, _), steps, schema = shape, how.steps, how.input_schema
    if inputs is None:
        return np.zeros((runs, len(rows) + steps, 0)), None
    source, own, names = opened(inputs, "inputs"), None, None
    if isinstance(source, Table):
        # Numbers stay inputs, an hour or a month too, unless they tell the series' own times.
        numbers = {n for i, n in enumerate(source.names or ()) if source.kind(i) == "number"}
        table, own = split_dates(source, "inputs", numbers)
        if own is None and times is not None:
            other, own = split_dates(source, "inputs", ())
            same = own is not None and own.name == times.name
            table, own = (other, own) if same else (table, None)
        by_name = schema and schema.names and table.names
        source = schema.matched(table, "inputs") if by_name else table
        names = source.names
    values = as_floats(source, "inputs")
    stack = values[..., None] if values.ndim == 1 else values
    stack = stack[None] if stack.ndim == 2 else stack
    width = stack.shape[2] if stack.ndim == 3 else 1
    schema = schema or Schema.numeric(width, names, precision_of(inputs, values))
    by_date = own is not None and times is not None and kind_of(own) == kind_of(times)
    fits = stack.ndim == 3 and len(stack) in (1, runs) and width == schema.width
    if not fits or not (by_date or stack.shape[1] == length + steps):
        raise ValueError(
            f"`inputs` has shape {values.shape}. Pass ({length + steps}, "
            f"{schema.width if steps else 'k'}): a row for each row of `{name}`"
            f"{', then each step' * bool(steps)}. For a stack, pass that or one such table a run."
        )
    in_turn = np.append(rows, length + np.arange(steps))
    rows = _by_date(own, times, len(rows), steps, name) if by_date else in_turn
    if is_concrete(stack):
        stack = np.asarray(stack, np.float64)
        read = np.isin(np.arange(stack.shape[1]), rows)  # The others may hold anything.
        for run in stack:
            check_finite(run, "inputs", read, source=source if values.ndim == 2 else None)
    return stack[:, rows].repeat(runs // len(stack), axis=0), schema


def _by_date(own: Times, times: Times, rows: int, steps: int, name: str) -> np.ndarray:
    """The row of the inputs for each of `times`, and the next ones for any steps that have none."""
    if not are_alike(own, times):
        raise TypeError(
            f"The dates of `inputs` and of `{name}` cannot be compared: give both a time "
            "zone or neither. To match rows by position, pass `inputs` as an array."
        )
    present = np.flatnonzero(~own.isna())
    order = present[in_order(own[present], "inputs")]
    values, wanted = instants(own[order]), instants(times)
    places = np.searchsorted(values[:-1] + np.diff(values) / 2, wanted)
    # The dates to come are worked out, so those of the inputs may be rounded, or stamped late.
    slack = (np.arange(len(wanted)) >= rows) * np.diff(wanted, prepend=wanted[0]) / 8
    absent = np.flatnonzero(np.abs(values[places] - wanted) > slack)
    places = np.append(places, places[-1] + 1 + np.arange(rows + steps - len(places)))
    if len(absent) or places[-1] >= len(values):
        raise ValueError(
            f"`inputs` lacks {times[absent[0]] if len(absent) else 'rows'}. Give it a row for each "
            f"date of `{name}`{', and for each step' * bool(steps)}."
        )
    return order[places]
