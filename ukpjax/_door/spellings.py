"""Dates that are written as text or as numbers. pandas parses them, once the year comes first."""

import re
from typing import Any

import numpy as np

_MONTHS = "january february march april may june july august september october november december"
MONTH = {name[:n]: i for i, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, None)}
_TIME = r"(?P<time>[ T]\d\d?:\d\d.*)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
IN_DIGITS = re.compile(rf"(?!\d\.\d+\.\d\d$)(\d\d?)([-/.])(\d\d?)\2{_YEAR},?{_TIME}")
_IN_WORDS = re.compile(rf"(?i)(\d\d?)?[-./ ]*([a-z]+)\.?( \d\d?(?=[, ]))?,?[-/' ]*{_YEAR},?{_TIME}")
_YEAR_FIRST = re.compile(
    rf"[12]\d{{3}}(([-/.])(0[1-9]|1[0-2]|\d\d?\2\d\d?{_TIME})|\d{{4}}[ T]\d\d:?\d\d.*)"
)
_RESPELLED = [
    (re.compile(pattern, re.IGNORECASE), spelling)
    for pattern, spelling in {
        r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+|(?<=\d)(st|nd|rd|th)\b": "",
        r"^([12]\d{3})(?:[- ]?M|[-/])(\d\d?)$": r"\2/\1",
        r"^(\d\d?)[-/]([12]\d{3})$": lambda part: f"{part[2]}-{part[1]:0>2}",
        r"^(\d{4})[-/ ]([a-z]{3,})(?:[-/ ](\d\d?))?": r"\3 \2 \1",
        r"^(?:Q([1-4])|([1-4])Q)[-/ ]?(\d{4})$": r"\3Q\1\2",
        r"^(\d{4})[-/ ]?Q([1-4])$": lambda part: f"{part[1]}-{3 * int(part[2]) - 2:02}",
    }.items()
]
_WEEK = re.compile(r"(?i)(\d{4})[- ]?W(\d\d?)")
_ZONE = re.compile(r"(?i)(:\d\d[\d.]*(?: ?[ap]m)?) ?(?![ap]m)(?:[a-z]+ ?)?(?:[-+]\d[\d:]*)?$")
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_SERIAL = re.compile(r"(?i)date|datum|fecha|month|week|day|period|stamp")
_COUNTS = {"D": (1e4, 8e4), "s": (1e8, 5e9), "ms": (1e11, 5e12), "ns": (1e17, 5e18)}


def year_first(cell: str, order: str) -> str | None:
    """Left to itself, pandas would take "May" for a date, and swap day and month cell by cell."""
    if _YEAR_FIRST.fullmatch(cell):
        return cell
    if part := _WEEK.fullmatch(cell):
        monday = np.busday_offset(f"{part[1]}-01-04", int(part[2]) - 1, "backward", "Mon")
        return str(monday)
    for pattern, spelling in _RESPELLED:
        cell = pattern.sub(spelling, cell)  # type: ignore[call-overload]
    if not (part := IN_DIGITS.fullmatch(cell) or _IN_WORDS.fullmatch(cell)):
        return cell if _YEAR_FIRST.fullmatch(cell) else None
    year, time = part["year"], part["time"] or ""
    year = year if len(year) == 4 else f"{19 if year >= '69' else 20}{year}"  # as POSIX does
    if part.re is _IN_WORDS:
        if not (month := MONTH.get(part[2].lower())):
            return None
        day = int(part[1] or part[3] or 1)
    else:
        day, month = map(int, part.group(1, 3) if order == "dmy" else part.group(3, 1))
    return f"{year}-{month:02}-{day:02}{time}"


def from_text(cells: Any, order: str, *, local: bool = False) -> np.ndarray:
    """NaT for what is no date. Times that state their offset move to UTC, unless `local`."""
    import pandas as pd

    spelled = [year_first(cell or "", order) for cell in cells]
    if local:
        spelled = [cell and _ZONE.sub(r"\1", cell) for cell in spelled]
    found = pd.to_datetime(spelled, format="mixed", utc=True, errors="coerce")
    return found.tz_localize(None).to_numpy().astype("M8[us]")


def from_numbers(values: np.ndarray, heading: str) -> np.ndarray:
    """The dates that all of `values` stand for, such as 20221201; or else the values."""
    import pandas as pd

    if not np.isfinite(values).all():
        return values
    dotted = are_years(values) and len(values) > 2 and np.allclose(values, values.round(2), 0, 1e-9)
    packed = np.rint(100 * values) if dotted else values  # 2022.12 may be December.
    width = len(f"{packed.max():.0f}")
    if width in _COMPACT and not (packed % 1).any() and are_years(packed // 10 ** (width - 4)):
        text = [f"{value:.0f}" for value in packed]
        found = pd.to_datetime(text, format=_COMPACT[width], errors="coerce")
        if not found.hasnans:
            return found.to_numpy().astype("M8[us]")
    # A spreadsheet's days, or Unix time: by their heading, or as they fall on months or hours.
    for unit in [unit for unit, (a, b) in _COUNTS.items() if a < values.min() <= values.max() < b]:
        found = pd.to_datetime(values, unit=unit, origin="1899-12-30" if unit == "D" else "unix")
        if unit == "D":
            exact = len(values) > 2 and (found.is_month_start.all() or found.is_month_end.all())
        else:  # Fewer seconds under "time" are just that.
            exact = heading.lower() in ("time", "ts", "epoch") or found.equals(found.floor("h"))
        if exact or _SERIAL.search(heading):
            return found.round("s" if unit == "D" else "us").to_numpy()
    return values


def are_years(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and bool(1700 <= values.min() <= values.max() <= 2200)
