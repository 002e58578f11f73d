"""The calendar that a series' dates keep to: each row's place in it, and the dates to come."""

import datetime
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ukpjax._door.columns import counted
from ukpjax._door.spellings import are_years

YEAR, MONTH = 365.25, 365.25 / 12  # In days.
_EVEN = ("local", "elapsed", "count")
_SUCCESSIVE = 0.6  # The share of gaps that must be one step, for the others to count as skips.
_SPARSEST = 10  # Places for each date.
_DAY, _HOUR = np.timedelta64(1, "D"), np.timedelta64(1, "h")


class Dates(NamedTuple):
    """The times of a series' rows.

    Attributes:
        values: Dates, in UTC if they have a `zone`; or durations, or numbers.
        wall: What the local clocks showed.
        index: The pandas index that they came in, for its name and its `freq`.
        headings: The columns that they came in.
    """

    values: np.ndarray
    wall: np.ndarray
    zone: Any = None
    index: Any = None
    headings: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return "dates" if self.values.dtype.kind in "Mm" else "numbers"

    def is_like(self, other: "Dates") -> bool:
        """Whether the two can be compared."""
        kinds = {dates.values.dtype.kind.strip("iuf") for dates in (self, other)}
        return len(kinds) == 1 and bool(self.zone) == bool(other.zone)

    def at(self, rows: Any) -> "Dates":
        return self._replace(values=self.values[rows], wall=self.wall[rows])

    def then(self, later: "Dates") -> "Dates":
        values, wall = np.append(self.values, later.values), np.append(self.wall, later.wall)
        return self._replace(values=values, wall=wall)

    def elapsed(self) -> np.ndarray:
        """In days. Dates at one time of day are whole days apart, summer or not."""
        local = _since(self.wall)
        return _since(self.values) if (local % 1).any() else local

    def after(self, size: float, steps: int) -> "Dates":
        """The next times, `size` apart in elapsed time."""
        values = _even(self.values[-1], size, steps + 1)[1:]
        later = self._replace(values=values, wall=values)
        return (
            later._replace(wall=later.labels().tz_localize(None).to_numpy()) if self.zone else later
        )

    def labels(self) -> Any:
        """As a pandas index of the kind that they came in."""
        import pandas as pd

        name = self.headings[0] if len(self.headings) == 1 else getattr(self.index, "name", None)
        index = pd.Index(self.values, name="date" if len(self.headings) > 1 else name)
        if index.dtype.kind == "f" and not (self.values % 1).any():
            return index.astype(np.int64)
        if isinstance(self.index, pd.PeriodIndex):
            return index.to_period(self.index.freq)
        return index.tz_localize("UTC").tz_convert(self.zone) if self.zone else index


class Calendar(NamedTuple):
    """Regular steps, some of which may be skipped.

    Attributes:
        size: The mean step, in days or in the numbers' own units.
        rule: Even steps of the "local" clock, of "elapsed" time or of a "count"; a pandas offset;
            the days of a month, as "month:1,15"; or seconds into each "day:" or "week:".
        places: Those of the dates, from 0. An hour that the clocks repeat has one place.
        points: From a count to that many dates, starting with the first.
    """

    size: float
    rule: str
    places: np.ndarray
    points: Callable[[int], np.ndarray]

    @property
    def clock(self) -> str:
        """Its name in a `Schema`."""
        return f"{self.size!r} {self.rule}"

    @property
    def skipped(self) -> int:
        return int(np.abs(np.diff(self.places) - 1).sum())

    def following(self, dates: Dates, steps: int) -> tuple[Dates, np.ndarray]:
        """The next dates, and how many places after the last of `dates` each one is."""
        import pandas as pd

        ahead = np.arange(1, steps + 1)
        by_clock = self.rule == "local" and dates.zone
        if self.rule in _EVEN and not (by_clock and _HOUR % _step(self.size)):
            later = dates.after(self.size, steps)
            if by_clock:
                ahead = np.rint(counted(later.wall - dates.wall[-1]) / self.size).astype(int)
            return later, ahead.clip(1)
        values = wall = self.points(self.places[-1] + steps + 1)[-steps:]
        if dates.zone:
            zoned = pd.Index(wall).tz_localize(dates.zone, np.ones(steps, bool), "shift_forward")
            values = zoned.tz_convert(None).to_numpy()
        return dates._replace(values=values, wall=wall), ahead


def calendar_of(dates: Dates, fitted: str | None = None, *, local: bool = True) -> Calendar | None:
    """The calendar in which sorted `dates` skip the fewest places; None if they keep to none.

    Given the `fitted` clock of a training series, its step must be that one's. With `local`, hours
    are those of the local clock even where it changes.
    """
    size, _, rule = (fitted or "0").partition(" ")
    known = (float(size), rule) if fitted and (rule == "count") == (dates.kind != "dates") else None
    count, found = len(dates.values), list[tuple[int, Calendar]]()
    for candidate in _candidates(dates, known, local and rule != "elapsed"):
        if (calendar := _placed(dates, *candidate)) is None:
            continue
        successive = np.count_nonzero(np.diff(calendar.places) == 1)
        if known is None and successive < _SUCCESSIVE * (count - 1):
            continue
        if known and (abs(calendar.size / known[0] - 1) > 0.05 or (count > 3 and not successive)):
            continue
        if calendar.rule == "elapsed" and any(other.rule == "local" for _, other in found):
            continue
        # Slots can be made to fit any dates, so they must explain most of what is skipped.
        slots = "," in calendar.rule and calendar.rule != rule
        found.append((2 * calendar.skipped + 2 if slots else calendar.skipped, calendar))
        if not found[-1][0]:
            break
    return min(found, key=lambda pair: pair[0], default=(0, None))[1]


def cycles(dates: Dates, size: float, calendar: Calendar | None) -> tuple[float, ...]:
    """How many steps of this `size` make a day, a week, a month and a year."""
    if dates.kind != "dates":
        return (round(1 / size, 3),) * are_years(dates.values)
    counts = np.array([1, 7, MONTH, YEAR]) / size
    if calendar and calendar.rule not in _EVEN:
        grid = calendar.points(int(4 * counts[1]) + 2)
        ends = np.searchsorted(grid, grid[: len(grid) // 2] + _DAY * np.array([[1], [7]]))
        counts[:2] = np.median(ends - np.arange(ends.shape[1]), axis=1)
        counts = np.where(size > 14, counts.round(1), counts)
    return tuple(counts.round(3).tolist())


def marked_days(days: np.ndarray) -> dict[str, np.ndarray]:
    """The days of a month on which something may recur, and which of `days` are those."""
    months = days.astype("M8[M]")
    first, last = months.astype("M8[D]"), (months + 1).astype("M8[D]") - 1
    marks = {f"day {day + 1}": first + day for day in range(31)} | {"the last day": last}
    marks["the first weekday"] = np.busday_offset(first, 0, "forward")
    marks["the last weekday"] = np.busday_offset(last, 0, "backward")
    return {name: days == day for name, day in marks.items()}


def _candidates(dates: Dates, known: Any, local: bool) -> Iterator[tuple[float, Any]]:
    """Steps and rules, the plainest first. A pandas offset's step may be left as 0."""
    import pandas as pd

    gaps = np.diff(_since(dates.values))
    gaps = gaps[gaps > 0]
    gap = float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else 0.0
    if dates.values.dtype.kind != "M":
        rule = "count" if dates.kind == "numbers" else "elapsed"
        yield from [(size, rule) for size in (known and known[0], gap) if size]
        return
    declared = getattr(dates.index, "freq", None) if hasattr(dates.index, "tz") else None
    if isinstance(declared, pd.offsets.Tick):
        gap = gap or abs(declared.nanos) / 864e11
    elif declared is not None:
        yield 0, abs(declared.n) * declared.base
    if known:
        yield known
    wall = pd.DatetimeIndex(dates.wall).sort_values()
    days = sorted({*wall.day[~wall.is_month_end]})
    days += [31] * bool(wall.day.max() > max(days, default=0))
    if months := round(gap / MONTH):
        yield months * MONTH, f"month:{np.bincount(wall.day).argmax() if days[1:] else days[0]}"
        yield months * MONTH, "month:31"
    if not gap:
        return
    yield from [(gap, rule) for rule in ("local", "elapsed")[:: 1 if local or gap > 0.9 else -1]]
    if months:
        day = wall[0].day_name()[:3].upper()
        offsets = "BME", "BMS", f"LWOM-{day}", f"WOM-{min((wall[0].day + 6) // 7, 4)}{day}"
        yield from [(months * MONTH, f"{months}{offset}") for offset in offsets]
    elif round(gap) == 1:
        yield 1.4, "B"
    if gap > 6 and 2 <= len(days) <= len(wall) / 2:
        yield MONTH / len(days), f"month:{','.join(map(str, days))}"
    for name, length in ("day", 1), ("week", 7):
        slots = np.unique((dates.wall - _start(dates.wall, name)) // np.timedelta64(1, "s"))
        if 2 <= len(slots) <= len(wall) / 2:
            yield length / len(slots), f"{name}:{','.join(map(str, slots))}"
    if len(wall) > 2 and (inferred := pd.infer_freq(wall)):
        yield 0, inferred


def _placed(dates: Dates, size: float, rule: Any) -> Calendar | None:
    """That calendar, if it holds the dates."""
    most = _SPARSEST * max(len(dates.values), 32)
    if rule in _EVEN:
        own = dates.wall if rule == "local" else dates.values
        since = _since(own)
        steps = np.diff(since) / size
        # Decimal years are rounded, and their months differ in length.
        slack = np.clip(0.011 / size, 0.01, 0.25) if are_years(own) else 0.01
        places = np.append(0, np.cumsum(np.rint(steps))).astype(int)
        if np.abs(steps - np.rint(steps)).max(initial=0) > slack or not 0 <= places[-1] < most:
            return None
        valid = (np.diff(places) > 0).all() or (size < 1 / 23 and np.ptp(dates.wall - dates.values))
        size = _tidy(since[-1] / places[-1], own) if places[-1] else size
        return Calendar(size, rule, places, partial(_even, own[0], size)) if valid else None
    points = partial(_points, dates.wall, size, rule)
    try:
        size = size or float(_since(points(121))[-1] / 120)
        reach = _since(dates.wall)[-1] / size
        grid = points(int(1.1 * reach) + rule.count(",") + 32 if isinstance(rule, str) else most)
    except ValueError:  # The name of an offset of the user's own, which pandas cannot read back.
        return None
    places = np.searchsorted(grid[:-1] + np.diff(grid) / 2, dates.wall)
    off = np.abs(counted(grid[places] - dates.wall))  # A holiday may move a weekly or monthly row.
    held = np.mean(off > 0) <= 0.2 and off.max() <= 0.15 * size * (size > 6)
    if not held or places[0] or places[-1] >= most or (np.diff(places) < 1).any():
        return None
    return Calendar(size, getattr(rule, "freqstr", rule), places, points)


def _points(wall: np.ndarray, size: float, rule: Any, count: int) -> np.ndarray:
    import pandas as pd

    name, _, slots = str(rule).partition(":")
    if name not in ("day", "week", "month"):
        return pd.date_range(wall[0], periods=count, freq=rule, unit="us").to_numpy()
    numbers = np.array(slots.split(","), int)
    turns = np.arange(count // len(numbers) * 2 + 2)[:, None]
    if name == "month":
        months = wall[0].astype("M8[M]") + turns * round(size * len(numbers) / MONTH)
        days = np.minimum(months + _DAY * (numbers - 1), months + 1 - _DAY)
        grid = days + (wall[0] - _start(wall[0], "day"))
    else:
        starts = _start(wall[0], name) + turns * (7 if name == "week" else 1)
        grid = starts + numbers * np.timedelta64(1, "s")
    grid = np.unique(grid)
    return grid[np.abs(grid - wall[0]).argmin() :][:count]


def _start(wall: Any, cycle: str) -> Any:
    days = wall.astype("M8[D]")
    return days if cycle == "day" else np.busday_offset(days, 0, "backward", "Mon")


def _since(values: np.ndarray) -> np.ndarray:
    return counted(values - values[:1]) if values.dtype.kind in "Mm" else 1.0 * (values - values[0])


def _tidy(size: float, values: np.ndarray) -> float:
    """A mean step without the jitter or the rounding of the times that it was taken from."""
    if values.dtype.kind in "Mm":
        seconds = 86400 * size
        return float(
            round(seconds) / 86400 if abs(seconds - round(seconds)) < 1e-4 * seconds else size
        )
    in_year = round(1 / size)
    return 1 / in_year if are_years(values) and abs(in_year * size - 1) < 1e-3 else float(size)


def _step(size: float) -> np.timedelta64:
    fine = size < 1e-8
    return np.timedelta64(round(size * (864e11 if fine else 864e8)), "ns" if fine else "us")


def _even(first: Any, size: float, count: int) -> np.ndarray:
    if first.dtype.kind in "Mm":
        return first + _step(size) * np.arange(count)
    return np.array([float(f"{value:.15g}") for value in first + size * np.arange(count)])


def fixed_zone(dates: Dates) -> datetime.timezone:
    """The offset of the latest date, for dates that state their offsets and not their zone."""
    latest = dates.values.argmax()
    return datetime.timezone((dates.wall[latest] - dates.values[latest]).astype("m8[s]").item())
