"""Which labels or columns of a table are its times, for the library and the command alike."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ukpjax._door.calendars import Dates, calendar_of, fixed_zone
from ukpjax._door.columns import TIMES, Column, from_array, from_series
from ukpjax._door.spellings import MONTH, are_years, from_numbers, from_text, year_first
from ukpjax._door.tables import Table

_PARTS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
_ALIASES = {"years": "year", "yr": "year", "yyyy": "year", "jahr": "year", "qtr": "quarter"}
_ALIASES |= {"mo": "month", "mon": "month", "mm": "month", "monat": "month", "hr": "hour"}
HEADING = re.compile(
    rf"((?-i:t)|times?|period|step|ds|datum|fecha|years|yr|jahr|monat|{'|'.join(_PARTS)}"
    r"|(.*[\W_])?(dates?|datetime|timestamp)|(decimal|fiscal)[\W_]?year|y(ear|yyy)[\W_]?m.*)"
    r"( ?[(\[].*|_[a-z]{1,3})?",
    re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(r"(?i)(\d+):(\d\d)(?::(\d\d[\d.]*))? ?([ap]m)?")
_IN_LABEL = re.compile(r"(?<!\d)[12]\d{3}(?!\d)")


def split_dates(table: Table, name: str, variables: Collection[str]) -> tuple[Table, Dates | None]:
    """The variables of a series, and its times: from its index, or else from columns that are not
    among the `variables`."""
    names = table.names if table.names and table.width > 1 else ()
    columns = {
        title: table.read(i)
        for i, title in enumerate(names)
        if title not in variables and (is_heading(title) or table.matrix is None) and table.kind(i)
    }
    dates, used = dates_among(columns, name, index=index_dates(table.index, name))
    if used and (kept := [i for i, title in enumerate(names) if title not in used]):
        table = table.selected(kept)
    return table._replace(index=dates.wall) if dates and dates.headings else table, dates


def dates_among(
    columns: dict[str, Column], name: str, order: str | None = None, index: Dates | None = None
) -> tuple[Dates | None, list[str]]:
    """The times, and every column that tells them. `order` is "dmy" or "mdy", if it is known."""
    if (dates := index or _among(columns, name, order)) is None:
        return None, []
    return dates, [t for t, c in columns.items() if t in dates.headings or _repeats(t, c, dates)]


def index_dates(index: Any, name: str) -> Dates | None:
    """Whole numbers are times only as years or dates, or by their heading: most just count rows."""
    if index is None or not len(index):
        return None
    try:
        levels = [index.get_level_values(i) for i in range(index.nlevels)]
        columns = {str(level.name or ""): from_series(level.to_series()) for level in levels}
    except (TypeError, ValueError):  # Labels may be anything.
        return None
    if index.nlevels > 1:
        return _among(columns, name, None)
    ((heading, column),) = columns.items()
    dates = as_dates(column, heading, name)
    if dates and dates.kind == "numbers" and not HEADING.fullmatch(heading):
        dates = dates if are_years(dates.values) or (dates.values % 1).any() else None
    return dates and dates._replace(index=index, zone=getattr(index, "tz", None) or dates.zone)


def as_dates(column: Column, heading: str, name: str, order: str | None = None) -> Dates | None:
    """One column as times; None if it is text that spells none."""
    if column.kind in TIMES:
        wall = column.values if column.wall is None else column.wall
        dates = Dates(column.values, wall, column.zone)
        offsets = column.zone and column.zone.startswith("UTC") and not column.missing.any()
        return (
            dates._replace(zone=fixed_zone(dates))
            if offsets and np.ptp(wall - dates.values)
            else dates
        )
    if column.kind == "number":
        values = from_numbers(column.values.astype(np.float64), heading)
        return Dates(values, values)
    cells = ["" if cell is None else str(cell).strip() for cell in column.values]
    sample = [*filter(None, cells)][:50]
    if 2 * sum(bool(year_first(cell, "dmy")) for cell in sample) > len(sample):
        return _spelled(cells, name, order)
    if all(map(_TIME_OF_DAY.fullmatch, cells)) and _is_ordered(hours := _time_of_day(cells)):
        return Dates(hours, hours)
    if all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in cells):
        return as_dates(Column(np.array(cells, float)), heading, name)
    if all(found := [_IN_LABEL.search(cell) for cell in cells]) and len({*cells}) == len(cells):
        years = np.array([float(year[0]) for year in found if year])  # As in FY2022 or 2022/23.
        if len({*years}) == len(years):
            return Dates(years, years) if are_years(years) else None
        if years[0] > years[-1]:
            raise ValueError(
                f"`{name}` seems to run back in time from {cells[0]!r}, which cannot be read as a "
                "date. Write its dates as 2024-03-31."
            )
    return None


def in_order(dates: Dates, name: str) -> np.ndarray:
    """The rows, oldest first. Of an hour that local clocks showed twice, one pass is kept."""
    if len(missing := np.flatnonzero(dates.values != dates.values)):
        raise ValueError(f"`{name}` has no date in row {missing[0]}. Drop that row, or date it.")
    order = np.argsort(dates.values, kind="stable")
    values = dates.values[order]
    repeats = np.flatnonzero(values[1:] == values[:-1])
    if len(repeats) and (dates.zone or not _went_back(values, values[repeats])):
        row, other = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"`{name}` has the date {dates.labels()[row]} twice, in rows {row} and {other}. Merge "
            "rows of one date, or pass separate runs as a list."
        )
    return np.delete(order, repeats)


def _went_back(values: np.ndarray, twice: np.ndarray) -> bool:
    """Whether the times that repeat lie within one hour of one night in each year."""
    if values.dtype.kind != "M" or np.median(np.diff(values)) > np.timedelta64(1, "h"):
        return False
    hours = np.unique(twice.astype("M8[h]")).astype(np.int64)
    at_night = ((hours + 1) % 24 < 5).all() and (np.diff(hours) > 300 * 24).all()
    return bool(at_night and len(np.unique(twice)) == len(twice) < len(values) / 4)


def _spelled(cells: list[str], name: str, order: str | None) -> Dates:
    """With the day or the month first: whichever gives dates, and then dates on a calendar."""
    differ = any(year_first(cell, "dmy") != year_first(cell, "mdy") for cell in cells)
    dotted = any(re.match(r"\d\d?\.\d\d?\.", cell) for cell in cells[:5])
    orders = [order or "dmy"] if order or dotted or not differ else ["dmy", "mdy"]
    walls = {order: from_text(cells, order, local=True) for order in orders}

    def doubt(order: str) -> tuple[Any, ...]:
        wall = np.sort(walls[order])
        if unread := np.isnat(wall).sum():
            return unread, order
        calendar = calendar_of(Dates(wall, wall))
        firsts = (wall == wall.astype("M8[M]")).all() and np.ptp(wall.astype("M8[Y]")) > 0
        return 0, calendar is None, not _is_ordered(walls[order]), not firsts

    order, *other = sorted(orders, key=doubt) if len(orders) > 1 else orders
    if other and doubt(order) == doubt(*other):
        raise ValueError(
            f"The dates of `{name}` may put the day or the month first. Write them as 2024-03-31; "
            "or pass --date-order to the command, or them through `pandas.to_datetime`."
        )
    wall = walls[order]
    if len(unread := np.flatnonzero(np.isnat(wall) & (np.array(cells) != ""))):
        raise ValueError(f"`{name}` has {cells[unread[0]]!r} in row {unread[0]}, which is no date.")
    if not any(map(_IN_LABEL.search, cells)) and not _is_ordered(wall[~np.isnat(wall)], "D"):
        raise ValueError(
            f"The dates of `{name}`, such as {cells[0]!r}, are out of order and do not give the "
            "century. Write their years in full."
        )
    if np.isnat(wall).any() or not re.search(r":\d\d[\d.]* ?(Z|UTC|[-+]\d[\d:]*)$", cells[0]):
        return Dates(wall, wall)
    dates = Dates(from_text(cells, order), wall)
    return dates._replace(zone=fixed_zone(dates))


def _among(columns: dict[str, Column], name: str, order: str | None) -> Dates | None:
    """The only column of dates; else a year and its parts; else numbers under such a heading."""
    parts = {
        _part(title): title for title, column in columns.items() if _numbers(column) is not None
    }
    found = {
        title: dates._replace(headings=(title,))
        for title, column in columns.items()
        if not _is_time_of_day(column)
        and (column.kind in ("date", "text") or HEADING.fullmatch(title))
        and (dates := as_dates(column, title, name, order))
    }
    dated = [dates for dates in found.values() if dates.values.dtype.kind == "M"]
    hours = [title for title, column in columns.items() if _is_time_of_day(column)]
    if len(dated) > 1:
        distinct = [dates for dates in dated if len(np.unique(dates.values)) == len(dates.values)]
        if len(dated := distinct or dated) > 1:
            raise ValueError(
                f"Any of {[dates.headings[0] for dates in dated]} could order the rows of "
                f"`{name}`. Drop the others. Name one with --time, if you use the command."
            )
    if not dated and "year" in parts and {*parts} & {"quarter", "month", "week", "day"}:
        titles = tuple(parts[part] for part in _PARTS[:5] if part in parts)
        dated = _assembled({_part(title): _numbers(columns[title]) for title in titles}, titles)
    if not dated:
        found |= {
            t: d._replace(headings=(t,)) for t in hours if (d := as_dates(columns[t], t, name))
        }
        usable = [dates for dates in found.values() if _orders_rows(dates)]
        return max(usable, key=lambda dates: len(np.unique(dates.values)), default=None)
    values, _, _, _, titles = dates = dated[0]
    if dates.zone or (values != values.astype("M8[D]")).any() or len({*values}) == len(values):
        return dates
    for title in hours[:1]:  # Days repeat, and other columns give the time of day.
        values, titles = values + _time_of_day(columns[title].values), (*titles, title)
    for part in [] if hours else [part for part in _PARTS[5:] if part in parts]:
        values = values + _numbers(columns[parts[part]]).astype(f"m8[{part[0]}]")
        titles = (*titles, parts[part])
    return Dates(values, values, headings=titles)


def _orders_rows(dates: Dates) -> bool:
    """Whether numbers could be times: they are in order, or sort into a calendar."""
    values = np.sort(dates.values[dates.values == dates.values])
    if len(values) < 2 or values[0] == values[-1]:
        return False
    distinct = (values[1:] != values[:-1]).all()
    ordered = _is_ordered(dates.values[dates.values == dates.values])
    return bool(ordered or (distinct and calendar_of(Dates(values, values))))


def _assembled(parts: dict[Any, Any], titles: tuple[str, ...]) -> list[Dates]:
    import pandas as pd

    year = parts["year"]
    if not are_years(year[np.isfinite(year)]):
        return []
    if "week" in parts and not {"month", "day"} <= {*parts}:
        values = from_text(
            [f"{y:.0f}W{w:.0f}" for y, w in zip(year, parts["week"], strict=True)], ""
        )
    else:
        month = parts.get("month", 3 * parts.get("quarter", 1) - 2)
        firsts = pd.to_datetime(
            pd.DataFrame({"year": year, "month": month, "day": 1}), errors="coerce"
        )
        values = (firsts + pd.to_timedelta(parts.get("day", 1) - 1, "D")).to_numpy()
    return [Dates(values, values, headings=titles)]


def _repeats(title: str, column: Column, dates: Dates) -> bool:
    """Whether a column only tells the time again, as a year does beside a date."""
    import pandas as pd

    values, part = _numbers(column), _part(title)
    if values is None or not is_heading(title):
        return False
    if part and dates.wall.dtype.kind == "M":
        wall = pd.DatetimeIndex(dates.wall)
        if np.array_equal(
            values, wall.isocalendar().week if part == "week" else getattr(wall, part)
        ):
            return True
    return bool(HEADING.fullmatch(title)) and _is_ordered(values[np.argsort(dates.values)])


def is_heading(title: str) -> bool:
    """Whether it may name times, or a part of them."""
    return bool(HEADING.fullmatch(title) or _part(title))


def _part(title: str) -> str | None:
    title = _ALIASES.get(title.lower(), title.lower())
    return title if title in _PARTS else None


def _numbers(column: Column) -> Any:
    """Its numbers, or those of the months or quarters that it names; else None."""
    if column.kind != "text":
        return column.values.astype(np.float64) if column.kind == "number" else None
    named = MONTH | {f"q{i}": i for i in range(1, 5)} | {f"m{i:02}": i for i in range(1, 13)}
    found = [named.get(str(cell).strip(" .").lower()) for cell in column.values]
    return np.array(found, float) if all(found) else None


def _is_time_of_day(column: Column) -> bool:
    return column.kind == "text" and all(_TIME_OF_DAY.fullmatch(str(c)) for c in column.values)


def _time_of_day(cells: Any) -> np.ndarray:
    parts = [part.groups("") for cell in cells if (part := _TIME_OF_DAY.fullmatch(str(cell)))]
    hours = [int(h) % 12 + 12 * (half in ("pm", "PM")) if half else int(h) for h, *_, half in parts]
    seconds = 3600 * np.array(hours) + [60 * int(m) + float(s or 0) for _, m, s, _ in parts]
    return from_array(np.rint(1e6 * seconds).astype("m8[us]")).values


def _is_ordered(values: np.ndarray, unit: str | None = None) -> bool:
    values = values.astype(f"M8[{unit}]") if unit else values
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())
