"""The dates of a series' rows, and the steps between them."""

import re
from typing import Any

import numpy as np

from ukpjax._door.columns import Column, from_array, in_days
from ukpjax._door.tables import Table, as_table

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T][\d:.]+)?)?")


def split_dates(table: Table, name: str) -> tuple[Table, Column | None]:
    """The variables of a series, and its dates: its index, or else its only column of dates."""
    if (dates := _index_dates(table.index)) is not None:
        return table, dates
    if table.matrix is None and table.names and table.width > 1:
        dated = [i for i in range(table.width) if _holds_dates(table, i)]
        if len(dated) == 1:
            dates = table.column(dated[0], name)
            others = table.selected([i for i in range(table.width) if i != dated[0]])
            return others._replace(index=dates.values if dates.wall is None else dates.wall), dates
    return table, None


def _holds_dates(table: Table, position: int) -> bool:
    try:
        return table.read(position).kind == "date"
    except TypeError:  # It is refused later, if it is used.
        return False


def _index_dates(index: Any) -> Column | None:
    if (table := as_table(index)) is None or index.dtype.kind in "biuf":
        return None
    try:
        column = table.read(0)
        if column.kind == "text" and all(_ISO_DATE.fullmatch(label) for label in column.values):
            return from_array(column.values.astype("M8[us]"))
    except (TypeError, ValueError):  # Labels may be anything.
        return None
    return column if column.kind in ("date", "duration") else None


def taken(dates: Column, rows: Any) -> Column:
    """Some of the dates."""
    return Column(dates.values[rows], dates.zone, None if dates.wall is None else dates.wall[rows])


def elapsed(dates: Column) -> np.ndarray:
    """Days since the first date. Dates at one time of day are whole days apart, summer or not."""
    values = dates.values
    if dates.wall is not None and not (np.diff(in_days(dates.wall - dates.wall[:1])) % 1).any():
        values = dates.wall
    return in_days(values - values[:1])


def spacings(dates: Column) -> dict[str, np.ndarray]:
    """The gaps between sorted dates, in each unit by which a calendar may make them equal."""
    gaps = {}
    wall = dates.values if dates.wall is None else dates.wall
    days = wall.astype("M8[D]")
    if dates.kind == "date" and len(set(wall - days)) == 1:
        months = days.astype("M8[M]")
        if len(set(days - months)) == 1 or len(set(days - (months + np.timedelta64(1, "M")))) == 1:
            gaps["month(s)"] = np.diff(months).astype(float)
    gaps["day(s)"] = in_days(np.diff(dates.values))
    if dates.kind == "date":
        gaps["day(s) by the clock"] = in_days(np.diff(wall))
        if np.is_busday(days).all() and len(set(days)) == len(days):
            gaps["weekday(s)"] = np.busday_count(days[:-1], days[1:]).astype(float)
    return gaps


def regular_steps(dates: Column) -> list[str]:
    """Each way to name the one step between two or more sorted dates; none if there are several."""
    return [
        f"{gaps.mean():.6g} {unit.removesuffix(' by the clock')}"
        for unit, gaps in spacings(dates).items()
        if np.ptp(gaps) <= 0.01 * gaps.min()
    ]
