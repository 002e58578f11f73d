"""The calendar that a series' times keep to: each row's place in it, and the times to come."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ukpjax._door.columns import counted
from ukpjax._door.spellings import are_years

Times = Any  # A pandas index. Dates that state their offsets, and not their zone, are objects.

YEAR, MONTH = 365.25, 365.25 / 12  # In days.
_EVEN = ("local", "elapsed", "count")
_SUCCESSIVE = 0.6  # The share of gaps that must be one step, for the others to count as skips.
_SPARSEST = 10  # Places for each date.
_DAY, _SECOND = np.timedelta64(1, "D"), np.timedelta64(1, "s")


def indexed(values: np.ndarray, name: Any = None) -> Times:
    import pandas as pd

    whole = values.dtype.kind == "f" and np.isfinite(values).all() and not (values % 1).any()
    return pd.Index(values.astype(np.int64) if whole else values, name=name)


def zone_of(times: Times) -> Any:
    return getattr(times, "tz", None) or getattr(times[-1], "tzinfo", None)


def wall(times: Times) -> np.ndarray:
    """What the local clocks showed."""
    if times.dtype == object:
        return np.array([time.replace(tzinfo=None) for time in times], "M8[us]")
    times = times.to_timestamp() if hasattr(times, "to_timestamp") else times
    values = (times.tz_localize(None) if hasattr(times, "tz") else times).to_numpy()
    return values if values.dtype.kind in "Mm" else values.astype(np.float64)


def instants(times: Times) -> np.ndarray:
    """In UTC, if they have a zone."""
    import pandas as pd

    return wall(pd.to_datetime(times, utc=True, cache=False) if zone_of(times) else times)


def elapsed(times: Times) -> np.ndarray:
    """Days since the first. Dates at one time of day are whole days apart, summer or not."""
    local = _since(wall(times))
    return _since(instants(times)) if (local % 1).any() else local


def kind_of(times: Times) -> str:
    return "numbers" if times.dtype.kind in "iuf" else "dates"


def are_alike(*times: Times) -> bool:
    """Whether they can be compared."""
    return len({(wall(own[:1]).dtype.kind, bool(zone_of(own))) for own in times}) == 1


def usual_gap(gaps: np.ndarray) -> float:
    """The median of those that occur."""
    return float(np.quantile(gaps, 0.5, method="lower")) if gaps.size else 1.0


class Calendar(NamedTuple):
    """Regular steps, some of which may be skipped.

    Its `rule` is even steps of the "local" clock, of "elapsed" time or of a "count"; a pandas
    offset; the days of a month, as "month:1,15"; or seconds into each "day:" or "week:".
    """

    size: float  # The mean step, in days or in the numbers' own units.
    rule: Any = "local"
    places: np.ndarray = np.zeros(1, int)  # Of the times, from 0. A repeated hour has one.

    @property
    def clock(self) -> str:
        """Its name in a `Schema`."""
        return f"{self.size!r} {getattr(self.rule, 'freqstr', self.rule)}"

    @property
    def skipped(self) -> int:
        return int(np.abs(np.diff(self.places) - 1).sum())

    def following(self, times: Times, steps: int) -> tuple[Times, np.ndarray]:
        """The next times, and their places."""
        size, rule, ahead, zone = self.size, self.rule, np.arange(1, steps + 1), zone_of(times)
        # Steps that divide an hour go on through the hour that the clocks skip or repeat.
        through = rule == "local" and zone and not round(1 / 24 / size, 6) % 1
        values = instants(times) if through or rule == "elapsed" else wall(times)
        first, place = (values[-1], 0) if rule in _EVEN else (values[0], self.places[-1])
        later = indexed(_grid(first, size, rule, place + steps + 1)[-steps:], times.name)
        if zone:
            counted_in = "UTC" if through or rule == "elapsed" else zone
            later = later.tz_localize(counted_in, ahead > 0, "shift_forward").tz_convert(zone)
        if through:
            ahead = np.rint(counted(wall(later) - wall(times)[-1]) / size).astype(int).clip(1)
        later = later.to_period(times.freq) if hasattr(times, "to_timestamp") else later
        return later, self.places[-1] + ahead

    def cycles(self, times: Times) -> tuple[float, ...]:
        """How many steps make a day, a week, a month and a year."""
        if kind_of(times) != "dates":
            return (round(1 / self.size, 3),) * are_years(wall(times))
        counts = np.array([1, 7, MONTH, YEAR]) / self.size
        if self.rule not in _EVEN:
            grid = _grid(wall(times)[0], self.size, self.rule, int(4 * counts[1]) + 2)
            ends = np.searchsorted(grid, grid[: len(grid) // 2] + _DAY * np.array([[1], [7]]))
            counts[:2] = np.median(ends - np.arange(ends.shape[1]), axis=1)
        return tuple(counts.round(1 if self.size > 14 and self.rule not in _EVEN else 3).tolist())


def calendar_of(times: Times, fitted: str | None = None, *, local: bool = True) -> Calendar | None:
    """The calendar in which sorted `times` skip the fewest places; None if they keep to none.

    Given the `fitted` clock of a training series, its step must be that one's. With `local`, hours
    are those of the local clock even where it changes.
    """
    size, _, rule = (fitted or "0").partition(" ")
    applies = size != "0" and (rule == "count") == (kind_of(times) != "dates")
    known = [(float(size), rule)] * applies
    shown, passed, found = wall(times), instants(times), list[tuple[int, Calendar]]()
    for step, own in _candidates(times, known, local and rule != "elapsed"):
        if (calendar := _placed(passed if own == "elapsed" else shown, step, own)) is None:
            continue
        successive = np.count_nonzero(np.diff(calendar.places) == 1)
        if successive < (len(times) > 3 if known else _SUCCESSIVE * (len(times) - 1)):
            continue
        if known and abs(calendar.size / float(size) - 1) > 0.05:
            continue
        if own == "elapsed" and any(other.rule == "local" for _, other in found):
            continue
        # Slots can be made to fit any dates, so they must explain most of what is skipped.
        slots = "," in str(own) and own != rule
        found.append((2 * calendar.skipped + 2 if slots else calendar.skipped, calendar))
        if not found[-1][0]:
            break
    return min(found, key=lambda pair: pair[0], default=(0, None))[1]


def marked_days(days: np.ndarray) -> dict[str, np.ndarray]:
    """The days of a month on which something may recur, and which of `days` are those."""
    months = days.astype("M8[M]")
    first, last = months.astype("M8[D]"), (months + 1).astype("M8[D]") - 1
    marks = {f"day {day + 1}": first + day for day in range(31)} | {"the last day": last}
    marks["the first weekday"] = np.busday_offset(first, 0, "forward")
    marks["the last weekday"] = np.busday_offset(last, 0, "backward")
    return {name: days == day for name, day in marks.items()}


def _candidates(times: Times, known: list[Any], local: bool) -> Iterator[tuple[float, Any]]:
    """Steps and rules, the plainest first. A pandas offset's step may be left as 0."""
    import pandas as pd

    shown, declared = wall(times), getattr(times, "freq", None)
    gap = usual_gap(np.diff(_since(instants(times)))) if len(times) > 1 else 0
    if isinstance(declared, pd.offsets.Tick):
        gap = gap or abs(declared.nanos) / 864e11
    elif declared and hasattr(times, "tz"):
        yield 0, abs(declared.n) * declared.base
    yield from known
    if shown.dtype.kind != "M":
        yield from [(gap, "count" if kind_of(times) == "numbers" else "elapsed")] * (gap > 0)
        return
    dates = pd.DatetimeIndex(shown).sort_values()
    days = sorted({*dates.day[~dates.is_month_end]})
    days += [31] * bool(dates.day.max() > max(days, default=0))
    if months := round(gap / MONTH):
        yield months * MONTH, f"month:{np.bincount(dates.day).argmax() if days[1:] else days[0]}"
        yield months * MONTH, "month:31"
    if not gap:
        return
    yield from [(gap, rule) for rule in ("local", "elapsed")[:: 1 if local or gap > 0.9 else -1]]
    if months:
        day = dates[0].day_name()[:3].upper()
        offsets = "BME", "BMS", f"LWOM-{day}", f"WOM-{min((dates[0].day + 6) // 7, 4)}{day}"
        yield from [(months * MONTH, f"{months}{offset}") for offset in offsets]
    elif round(gap) == 1:
        yield 1.4, "B"
    if gap > 6 and 2 <= len(days) <= len(dates) / 2:
        yield MONTH / len(days), f"month:{','.join(map(str, days))}"
    for name, length in ("day", 1), ("week", 7):
        slots = np.unique((shown - _start(shown, name)) // _SECOND)
        if 2 <= len(slots) <= len(dates) / 2:
            yield length / len(slots), f"{name}:{','.join(map(str, slots))}"
    if len(dates) > 2 and (inferred := pd.DatetimeIndex(dates, freq="infer").freqstr):
        yield 0, inferred


def _placed(values: np.ndarray, size: float, rule: Any) -> Calendar | None:
    """That calendar, if it holds the times."""
    most, since = _SPARSEST * max(len(values), 32), _since(values)
    if rule in _EVEN:
        steps = np.diff(since) / size
        places = np.append(0, np.cumsum(np.rint(steps))).astype(int)
        # Decimal years are rounded, and their months differ in length.
        slack = np.clip(0.011 / size, 0.01, 0.25) if are_years(values) else 0.01
        held = np.abs(steps - np.rint(steps)).max(initial=0) <= slack
        size = _tidy(since[-1] / places[-1], values) if places[-1] > 0 else size
    else:
        try:
            size = size or float(_since(_grid(values[0], 0, rule, 121))[-1] / 120)
            count = int(1.3 * since[-1] / size) + str(rule).count(",") + 32
            grid = _grid(values[0], size, rule, count)
        except ValueError:  # The name of an offset of the user's own, which pandas cannot read.
            return None
        places = np.searchsorted(grid[:-1] + np.diff(grid) / 2, values)
        off = np.abs(counted(grid[places] - values))  # A holiday may move a weekly or monthly row.
        held = not places[0] and np.mean(off > 0) <= 0.2 and off.max() <= 0.15 * size * (size > 6)
    apart = ((np.diff(places) > 0) | (np.diff(since) <= 0)).all()  # Or the clocks went back.
    return Calendar(size, rule, places) if held and apart and 0 <= places[-1] < most else None


def _grid(first: Any, size: float, rule: Any, count: int) -> np.ndarray:
    """That many times of a calendar, from the one nearest to `first`."""
    import pandas as pd

    if rule in _EVEN and first.dtype.kind == "f":
        return np.array([float(f"{value:.15g}") for value in first + size * np.arange(count)])
    if rule in _EVEN:
        unit, per_day = ("ns", 864e11) if size < 1e-8 else ("us", 864e8)
        return first + np.array(round(size * per_day), f"m8[{unit}]") * np.arange(count)
    name, _, slots = str(rule).partition(":")
    if name not in ("day", "week", "month"):
        return pd.date_range(first, periods=count, freq=rule, unit="us").to_numpy()
    numbers = np.array(slots.split(","), int)
    turns = np.arange(count // len(numbers) * 2 + 2)[:, None]
    if name == "month":
        months = first.astype("M8[M]") + turns * round(size * len(numbers) / MONTH)
        days = np.minimum(months + _DAY * (numbers - 1), months + 1 - _DAY)
        grid = np.unique(days + (first - _start(first, "day")))
    else:
        turns *= 7 if name == "week" else 1
        grid = np.unique(_start(first, name) + turns + numbers * _SECOND)
    return grid[np.abs(grid - first).argmin() :][:count]


def _start(dates: Any, cycle: str) -> Any:
    days = dates.astype("M8[D]")
    return days if cycle == "day" else np.busday_offset(days, 0, "backward", "Mon")


def _since(values: np.ndarray) -> np.ndarray:
    return counted(values - values[:1]) if values.dtype.kind in "Mm" else values - values[0]


def _tidy(size: float, values: np.ndarray) -> float:
    """A mean step without the jitter or the rounding of the times that it was taken from."""
    if are_years(values):
        return 1 / round(1 / size) if abs(round(1 / size) * size - 1) < 1e-3 else float(size)
    whole = round(86400 * size) / 86400
    return whole if values.dtype.kind in "Mm" and abs(whole / size - 1) < 1e-4 else float(size)
