"""Which labels or columns of a table are its times, for the library and the command alike."""

import datetime
import itertools
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ukpjax._door.calendars import Times, calendar_of, indexed, instants, usual_gap, wall, zone_of
from ukpjax._door.columns import Column, from_series
from ukpjax._door.spellings import MONTH, are_years, from_numbers, from_text, year_first
from ukpjax._door.tables import Table

_PARTS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
_ALIASES = {"years": "year", "yr": "year", "yyyy": "year", "jahr": "year", "qtr": "quarter"}
_ALIASES |= {"mo": "month", "mon": "month", "mm": "month", "monat": "month", "hr": "hour"}
_ALIASES |= dict.fromkeys(("dd", "dy", "doy", "tag"), "day")
HEADING = re.compile(
    rf"((?-i:t)|times?|period|step|ds|datum|fecha|years|yr|jahr|monat|seconds|{'|'.join(_PARTS)}"
    r"|(.*[\W_])?(dates?|datetime|timestamp)|(decimal|fiscal)[\W_]?year|y(ear|yyy)[\W_]?m.*)"
    r"( ?[(\[].*|_[a-z]{1,3})?",
    re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(r"(?i)(\d+):(\d\d)(?::(\d\d[\d.]*))? ?([ap]m)?")
_IN_LABEL = re.compile(r"(?<!\d)[12]\d{3}(?!\d)")
_COUNT = re.compile(r"(?:^-)?\d{1,9}")

Found = tuple[Times | None, list[str]]  # Times, and the columns that they came from.


def split_dates(table: Table, name: str, variables: Collection[str]) -> tuple[Table, Times | None]:
    """The variables of a series, and its times: from its index, or else from columns that are not
    among the `variables`."""
    names = table.names if table.names and table.width > 1 else ()
    free = {t: table.read(i) for i, t in enumerate(names) if t not in variables and table.kind(i)}
    times, used = times_among(free, name, index=index_times(table.index, name))
    if used and (kept := [i for i, title in enumerate(names) if title not in used]):
        table = table.selected(kept)._replace(index=times)
    return table, times


def times_among(
    columns: dict[str, Column], name: str, order: str | None = None, index: Times = None
) -> Found:
    """The times, and every column that tells them. `order` is "dmy" or "mdy", if it is known."""
    times, used = _among(columns, name, order) if index is None else (index, [])
    if times is None:
        return None, []
    return times, [t for t, column in columns.items() if t in used or _repeats(t, column, times)]


def index_times(index: Any, name: str) -> Times | None:
    """Whole numbers are times only as years or dates, or by their heading: most just count rows."""
    if index is None or not len(index):
        return None
    if hasattr(index, "freq"):
        return index
    try:
        levels = [from_series(index.get_level_values(i).to_series()) for i in range(index.nlevels)]
    except (TypeError, ValueError):  # Labels may be anything.
        return None
    if len(levels) > 1:
        titles = index.names if len({*index.names}) == len(levels) else range(len(levels))
        return _among(dict(zip(map(str, titles), levels, strict=True)), name, None)[0]
    heading = str(index.name or "")
    if (times := as_times(levels[0], heading, name)) is None or HEADING.fullmatch(heading):
        return times
    return None if times.dtype.kind == "i" and not are_years(wall(times)) else times


def as_times(column: Column, heading: str, name: str, order: str | None = None) -> Times | None:
    """One column as times; None if it is text that spells none."""
    values, title = column.values, heading or None
    if column.wall is not None and column.zone:
        if not re.fullmatch(r"[\w/-]+", column.zone) and not column.missing.any():
            return _with_offsets(values, column.wall).rename(title)
        return indexed(values, title).tz_localize("UTC").tz_convert(column.zone)
    if column.kind == "number":
        dates = from_numbers(numbers := values.astype(np.float64), heading)
        years = dates.astype("M8[Y]").astype(float) + 1970 if dates.dtype.kind == "M" else numbers
        if HEADING.fullmatch(heading) and _is_packed(years):
            raise ValueError(
                f"{values[0]:.10g}, under {heading!r} in `{name}`, seems to pack a year with a "
                "part of it. Write the dates as 2024-03-31, 2024-W13 or 2024Q1."
            )
        return indexed(dates, title)
    if column.kind != "text":
        return indexed(values, title)
    cells = ["" if cell is None else str(cell).strip() for cell in values]
    if _part(heading) == "quarter":
        cells = [re.sub(r"^(\d{4})[-/]([1-4])$", r"\1Q\2", cell) for cell in cells]
    sample = [*filter(None, cells)][:50]
    if 2 * sum(bool(year_first(cell, "dmy")) for cell in sample) > len(sample):
        return _spelled(cells, name, order).rename(title)
    if (hours := _time_of_day(column)) is not None:
        return indexed(hours, title) if _is_ordered(hours) else None
    if all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in cells):
        return as_times(Column(np.array(cells, float)), heading, name)
    if all(found := [_IN_LABEL.search(cell) for cell in cells]):  # As in FY2022 or 2022/23.
        years = np.array([float(year[0]) for year in found if year])
        if len({*years}) == len(years) and are_years(years):
            return indexed(years, title)
    return None


def check_undated(table: Table, name: str, variables: Collection[str]) -> None:
    """Refuse a table without times if its headings are times, or its rows count down."""
    headings = table.names or ("",)
    years = all(map(str.isdecimal, headings)) and _are_successive_years(np.array(headings, float))
    if years or (headings[3:] and all(year_first(heading, "dmy") for heading in headings)):
        raise ValueError(f"`{name}` has times such as {headings[0]!r} as columns. Transpose it.")
    # Numbers without a name are pandas' own, which count down once a file is put oldest first.
    index = () if table.index is None else table.index[:1000]
    labels = [str(row) for row in index if isinstance(row, str) or table.index.name]
    pairs = [*itertools.pairwise([*map(int, _COUNT.findall(label))] for label in labels)]
    if sum(a > b for a, b in pairs) > 2 * sum(a < b for a, b in pairs) + (len(pairs) < 8):
        raise ValueError(
            f"`{name}` seems to run back in time from the label {labels[0]!r}, which is no date. "
            "Put its oldest row first, and call `.reset_index(drop=True)`; or date it."
        )
    for i, heading in enumerate(headings) if headings[1:] and table.shape[0] > 4 else ():
        free = heading not in variables and table.kind(i) == "number"
        falls = -np.diff(table.read(i).values.astype(float)) if free else np.zeros(1)
        if falls.min() > 0 and np.mean(falls < 1.0001 * falls.min()) > 0.8:  # Some may be skipped.
            raise ValueError(
                f"`{name}` counts down in {table.title(i)}, as times do from the newest row. Call "
                "that column 'time'; or if it is a variable, pass `.to_numpy()`."
            )


def in_order(times: Times, name: str) -> np.ndarray:
    """The rows, oldest first. Of an hour that local clocks showed twice, one pass is kept."""
    if len(missing := np.flatnonzero(times.isna())):
        raise ValueError(f"`{name}` has no date in row {missing[0]}. Drop that row, or date it.")
    order = np.argsort(values := instants(times), kind="stable")
    repeats = np.flatnonzero(np.diff(values := values[order]) == 0)
    if len(repeats) and (zone_of(times) or not _went_back(values, values[repeats])):
        row, other = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"`{name}` has the date {times[row]} twice, in rows {row} and {other}. Merge rows of "
            "one date, or pass separate runs as a list."
        )
    return np.delete(order, repeats)


def _is_packed(values: np.ndarray) -> bool:
    """Whether they count in turn, but carry as quarters, weeks or days do: 202352, 202401."""
    for scale, base, most in (1, 10, 4), (10, 10, 4), (1, 100, 53), (100, 100, 53), (1, 1000, 366):
        high, low = np.divmod(counts := np.unique(values * scale).round(6), base)
        if 0 < high[0] < high[-1] and 0 < low.min() <= low.max() <= most:
            return usual_gap(np.diff(counts)) == 1 and counts[0] > 1000
    return False


def _went_back(values: np.ndarray, twice: np.ndarray) -> bool:
    """Whether the times that repeat lie within one hour of one night in each year."""
    if values.dtype.kind != "M" or np.median(np.diff(values)) > np.timedelta64(1, "h"):
        return False
    hours = np.unique(twice.astype("M8[h]")).astype(np.int64)
    at_night = ((hours + 1) % 24 < 5).all() and (np.diff(hours) > 300 * 24).all()
    return bool(at_night and len(np.unique(twice)) == len(twice) < len(values) / 4)


def _spelled(cells: list[str], name: str, order: str | None) -> Times:
    """With the day or the month first: whichever gives dates, and then dates on a calendar."""
    if any(re.match(r"\d\d?\.\d\d?\.", cell) for cell in cells[:5]):
        order = order or "dmy"
    elif not order and any(year_first(cell, "dmy") != year_first(cell, "mdy") for cell in cells):
        doubts = {own: _doubts(from_text(cells, own, local=True)) for own in ("dmy", "mdy")}
        if doubts["dmy"] == doubts["mdy"] and not doubts["dmy"][0]:
            raise ValueError(
                f"The dates of `{name}` may put the day or the month first. Write them as "
                "2024-03-31; or pass --date-order to the command, or them to `pandas.to_datetime`."
            )
        order = min(doubts, key=doubts.__getitem__)
    shown = from_text(cells, order := order or "dmy", local=True)
    if len(unread := np.flatnonzero(np.isnat(shown) & (np.array(cells) != ""))):
        raise ValueError(f"`{name}` has {cells[unread[0]]!r} in row {unread[0]}, which is no date.")
    days = shown[~np.isnat(shown)].astype("M8[D]")
    if not any(map(_IN_LABEL.search, cells)) and not _is_ordered(days):
        raise ValueError(
            f"The dates of `{name}`, such as {cells[0]!r}, are out of order and do not give the "
            "century. Write their years in full."
        )
    if all(cells) and re.search(r":\d\d[\d.]* ?(Z|UTC|[-+]\d[\d:]*)$", cells[0]):
        return _with_offsets(from_text(cells, order), shown)
    return indexed(shown)


def _doubts(dates: np.ndarray) -> tuple[Any, ...]:
    """What speaks against one reading of some dates, the weightiest first."""
    if unread := np.isnat(dates).sum():
        return (unread,)
    firsts = (dates == dates.astype("M8[M]")).all() and np.ptp(dates.astype("M8[Y]")) > 0
    return 0, calendar_of(indexed(np.unique(dates))) is None, not _is_ordered(dates), not firsts


def _with_offsets(utc: np.ndarray, shown: np.ndarray) -> Times:
    import pandas as pd

    zones = map(datetime.timezone, (shown - utc).astype("m8[s]").tolist())
    return pd.Index([*map(pd.Timestamp.tz_localize, pd.Index(shown), zones)])


def _among(columns: dict[str, Column], name: str, order: str | None) -> Found:
    """The only column of dates; else a year and its parts; else numbers under such a heading."""
    parts, found = _parts(columns), []
    for title, column in columns.items():
        if (times := as_times(column, title, name, order)) is None:
            continue
        spelled = times.is_unique if times.dtype.kind == "M" else _are_successive_years(wall(times))
        if spelled or column.kind in ("date", "text") or HEADING.fullmatch(title):
            found.append(times)
    dated = [times for times in found if times.dtype.kind in "MO"]
    if len(dated := [times for times in dated if times.is_unique] or dated) > 1:
        raise ValueError(
            f"Any of {[times.name for times in dated]} could order the rows of `{name}`. Drop the "
            "others. Name one with --time, if you use the command."
        )
    times, used = (dated[0], [dated[0].name or ""]) if dated else _assembled(parts)
    if times is None:
        times = max(filter(_orders_rows, found), key=lambda own: own.nunique(), default=None)
        return times, [] if times is None else [times.name or ""]
    if times.is_unique or zone_of(times) or (times != times.normalize()).any():
        return times, used
    # Days repeat, and other columns give the time of day.
    hours = [(t, v) for t, column in columns.items() if (v := _time_of_day(column)) is not None]
    units = [(*parts[part], f"m8[{part[0]}]") for part in _PARTS[5:] if part in parts]
    for title, values in hours[:1] or [(t, v.astype(unit)) for t, v, unit in units]:
        times, used = times + values, [*used, title]
    return times, used


def _parts(columns: dict[str, Column]) -> dict[Any, tuple[str, Any]]:
    """The heading and numbers of each part of a date. Under any heading, years are known by their
    size, and months or quarters by counting along with them."""
    numbers = {t: v for t, column in columns.items() if (v := _numbers(column)) is not None}
    parts = {_part(title): (title, values) for title, values in numbers.items() if _part(title)}
    for year in [pair for pair in numbers.items() if are_years(pair[1])]:
        for (title, values), count in itertools.product(numbers.items(), (12, 4)):
            if values.max() == count and _counts(count * year[1] + values) and np.ptp(year[1]):
                return {"year": year, "month" if count == 12 else "quarter": (title, values)}
    return parts


def _counts(values: np.ndarray) -> bool:
    return len(values) > 3 and {*np.diff(values)} in ({1}, {-1})


def _are_successive_years(values: np.ndarray) -> bool:
    return len(values) > 3 and are_years(values) and _counts(values)


def _orders_rows(times: Times) -> bool:
    """Whether numbers could be times: they are in order, or sort into a calendar."""
    if (times := times.dropna()).nunique() < 2:
        return False
    return _is_ordered(wall(times)) or bool(times.is_unique and calendar_of(times.sort_values()))


def _assembled(parts: dict[Any, tuple[str, Any]]) -> Found:
    """From a year, and its quarter, month, week or day."""
    import pandas as pd

    of = {part: parts[part][1] for part in _PARTS[:5] if part in parts}
    if len(of) < 2 or "year" not in of or not are_years(of["year"][np.isfinite(of["year"])]):
        return None, []
    if "week" in of and not {"month", "day"} <= {*of}:
        weeks = [f"{y:.0f}W{w:.0f}" for y, w in zip(of["year"], of["week"], strict=True)]
        dates = from_text(weeks, "dmy")
    else:
        month = of.get("month", 3 * of.get("quarter", 1) - 2)
        firsts = pd.to_datetime({"year": of["year"], "month": month, "day": 1}, errors="coerce")
        dates = (firsts + pd.to_timedelta(of.get("day", 1) - 1, "D")).to_numpy()
    return indexed(dates, "date"), [parts[part][0] for part in of]


def _repeats(title: str, column: Column, times: Times) -> bool:
    """Whether a column only tells the time again, as a year does beside a date."""
    values, part = _numbers(column), _part(title)
    if values is None or not is_heading(title) or times.hasnans:
        return False
    if part and hasattr(dates := indexed(wall(times)), "tz"):
        own = dates.isocalendar().week if part == "week" else getattr(dates, part)
        if np.array_equal(values, own):
            return True
    return bool(HEADING.fullmatch(title)) and _is_ordered(values[np.argsort(instants(times))])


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


def _time_of_day(column: Column) -> np.ndarray | None:
    """The durations that a column of text spells as 14:30 or 2:30 pm, if it does."""
    found = [_TIME_OF_DAY.fullmatch(str(c).strip()) for c in column.values if column.kind == "text"]
    if not found or not all(found):
        return None
    parts = [part.groups("") for part in found if part]
    hours = [int(h) % 12 + 12 * (half.lower() == "pm") if half else int(h) for h, *_, half in parts]
    seconds = 3600 * np.array(hours) + [60 * int(m) + float(s or 0) for _, m, s, _ in parts]
    return np.rint(1e6 * seconds).astype("m8[us]")


def _is_ordered(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())
