"""The dates of a series' rows, and the steps between them."""

import re
from typing import Any

import numpy as np

from ukpjax._door.columns import TIMES, Column, counted, from_array
from ukpjax._door.tables import Table, as_table

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T][\d:.]+)?)?")


def split_dates(table: Table, name: str) -> tuple[Table, Column | None]:
    """The variables of a series, and its dates: its index, or else its only column of dates."""
    if (dates := _index_dates(table.index)) is not None:
        return table, dates
    if table.matrix is None and table.names and table.width > 1:
        dated = [i for i in range(table.width) if table.kind(i) == "date"]
        if len(dated) == 1:
            dates = table.column(dated[0], name)
            others = table.selected([i for i in range(table.width) if i != dated[0]])
            return others._replace(index=dates.values if dates.wall is None else dates.wall), dates
    return table, None


def _index_dates(index: Any) -> Column | None:
    if (table := as_table(index)) is None or index.dtype.kind in "biuf":
        return None
    try:
        column = table.read(0)
        if column.kind == "text" and all(_ISO_DATE.fullmatch(label) for label in column.values):
            return from_array(column.values.astype("M8[us]"))
    except (TypeError, ValueError):  # Labels may be anything.
        return None
    return column if column.kind in TIMES else None


def elapsed(dates: Column) -> np.ndarray:
    """Days since the first date. Dates at one time of day are whole days apart, summer or not."""
    values = dates.values
    if dates.wall is not None and not (np.diff(counted(dates.wall - dates.wall[:1])) % 1).any():
        values = dates.wall
    return counted(values - values[:1])


def regular_steps(dates: Column) -> list[str]:
    """Each way to name the one step between two or more sorted dates; none if there are several."""
    gaps = {}  # in each unit by which a calendar may make them equal
    wall = dates.values if dates.wall is None else dates.wall
    days = wall.astype("M8[D]")
    if dates.kind == "date" and len(set(wall - days)) == 1:
        months = days.astype("M8[M]")
        if len(set(days - months)) == 1 or len(set(days - (months + np.timedelta64(1, "M")))) == 1:
            gaps["month(s)"] = np.diff(months).astype(float)
    gaps["day(s)"] = counted(np.diff(dates.values))
    if dates.kind == "date":
        gaps["day(s) by the clock"] = counted(np.diff(wall))
        if np.is_busday(days).all() and len(set(days)) == len(days):
            gaps["weekday(s)"] = np.busday_count(days[:-1], days[1:]).astype(float)
    return [
        f"{steps.mean():.6g} {unit.removesuffix(' by the clock')}"
        for unit, steps in gaps.items()
        if np.ptp(steps) <= 0.01 * steps.min()
    ]
