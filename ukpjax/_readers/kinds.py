"""Whether a column holds numbers, categories or dates, and the values of the last two."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np

from ukpjax._readers.layout import holds_text, kind

UNORDERED = "has dates that may put the day or the month first. Pass --date-order dmy or mdy."
# Fewer than among numbers: "None" and "-" are often levels, and "Na" is sodium.
_GAPS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
_MONTHS = "january february march april may june july august september october november december"
_MONTH = {name[:n]: i for i, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, None)}
_TIME = r"(?P<time>[ T]\d\d?:\d\d.*)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_IN_DIGITS = re.compile(rf"(?!\d\.\d+\.\d\d$)(\d\d?)([-/.])(\d\d?)\2{_YEAR},?{_TIME}")
_IN_WORDS = re.compile(rf"(?i)(\d\d?)?[-. ]*([a-z]+)\.?( \d\d?(?=[, ]))?,?[- ]?{_YEAR}{_TIME}")
_YEAR_FIRST = re.compile(rf"[12]\d{{3}}([-/.])(0[1-9]|1[0-2]|\d\d?\1\d\d?{_TIME})")
_WHOLE = re.compile(r"^(-?\d+)[.,]0$")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])")


def kind_of(cells: np.ndarray, order: str | None) -> str | None:
    """One of "number", "category", "dmy" and "mdy"; "date" if they fit both; None for gaps."""
    sample = np.array([cell for cell in cells if kind(cell) != "missing"][:50], object)
    if not holds_text(sample):
        return "number" if len(sample) else None
    if 2 * sum(bool(_year_first(cell, "dmy")) for cell in sample) <= len(sample):
        return "category"
    parts = [*filter(None, map(_IN_DIGITS.fullmatch, cells))]
    day_first = sum(int(part[1]) > 12 for part in parts) - sum(int(part[3]) > 12 for part in parts)
    if order or day_first:
        return order or ("dmy" if day_first > 0 else "mdy")
    return "date" if any(part[2] != "." for part in parts) else "dmy"


def levels(cells: np.ndarray, keep_na: bool = False) -> np.ndarray:
    """The cells, with None for a gap. One gap makes pandas write a column's 7 as 7.0."""
    gaps = {*_GAPS} - ({"NA"} if keep_na else set())
    found = [None if cell in gaps else _WHOLE.sub(r"\1", normalize("NFC", cell)) for cell in cells]
    return np.array(found, object)


def dates(cells: np.ndarray, order: str) -> Any:
    """NaT for what is no date. Times that state their offset are moved to UTC."""
    import pandas as pd

    spelled = [_year_first(cell, order) for cell in cells]
    found = pd.to_datetime(spelled, format="mixed", utc=True, errors="coerce")
    return found.tz_localize(None).to_numpy().astype("M8[us]")


def _year_first(cell: str, order: str) -> str | None:
    """Left to itself, pandas would take "May" for a date, and swap day and month cell by cell."""
    if part := _QUARTER.fullmatch(cell):
        return f"{part[1]}-{3 * int(part[2]) - 2:02}"
    if not (part := _IN_DIGITS.fullmatch(cell) or _IN_WORDS.fullmatch(cell)):
        return cell if _YEAR_FIRST.fullmatch(cell) else None
    year, time = part["year"], part["time"] or ""
    year = year if len(year) == 4 else f"{19 if year >= '69' else 20}{year}"  # as POSIX does
    if part.re is _IN_WORDS:
        if not (month := _MONTH.get(part[2].lower())):
            return None
        day = int(part[1] or part[3] or 1)
    else:
        day, month = map(int, part.group(1, 3) if order == "dmy" else part.group(3, 1))
    return f"{year}-{month:02}-{day:02}{time}"
