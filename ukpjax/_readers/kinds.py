"""Whether a column holds numbers, categories or dates, and the values of the last two."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from ukpjax._door.alignment import folded
from ukpjax._door.spellings import IN_DIGITS, from_text, year_first
from ukpjax._readers.layout import holds_text, kind, tidy

UNORDERED = "has dates in an order that is in doubt. Pass --date-order, or write 2024-03-31."
# Of gaps. Fewer than among numbers: "None" and "-" are often levels, and "Na" is sodium.
MARKS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?", "<NA>", r"\N")
_WHOLE = re.compile(r"^(-?\d+)[.,]0$")
_PACKED = re.compile(r"^(19\d\d|20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([.,]0)?$")


def kind_of(cells: np.ndarray, order: str | None) -> str | None:
    """One of "number", "category", "dmy" and "mdy"; "date" if they fit both; None for gaps."""
    sample = np.array([cell for cell in cells if kind(cell) != "missing"][:50], object)
    if len({*sample}) > 2 and all(map(_PACKED.match, sample)):
        return "dmy"
    if not holds_text(sample):
        return "number" if len(sample) else None
    if 2 * sum(bool(year_first(cell, "dmy")) for cell in sample) <= len(sample):
        return "category"
    parts = [*filter(None, map(IN_DIGITS.fullmatch, cells))]
    day_first = sum(int(part[1]) > 12 for part in parts) - sum(int(part[3]) > 12 for part in parts)
    ends = {int(part["year"]) for part in parts}
    if not order and max(ends, default=0) <= 31 and len(ends) > len({part[1] for part in parts}):
        return "date"  # More years than days: 24-03-08 may put the year first.
    if order or day_first:
        return order or ("dmy" if day_first > 0 else "mdy")
    return "date" if any(part[2] != "." for part in parts) else "dmy"


def dates(cells: np.ndarray, order: str) -> np.ndarray:
    """NaT for a cell that is no date."""
    return from_text([_PACKED.sub(r"\1-\2-\3", cell) for cell in cells], order)


def levels(cells: np.ndarray, literal: Iterable[str] = ()) -> np.ndarray:
    """The cells, with None for a gap. One gap makes pandas write a column's 7 as 7.0."""
    gaps = {"", *MARKS} - {*literal}
    found = [None if cell in gaps else _WHOLE.sub(r"\1", tidy(cell)) for cell in cells]
    return np.array(found, object)


def respellings(cells: list[Any]) -> dict[str, str]:
    """The commonest spelling of a level that has several: yes, Yes and YES, but not Aa and aa."""
    spellings: dict[str, list[str]] = {}
    for cell, _ in Counter(cell for cell in cells if isinstance(cell, str)).most_common():
        cases = cell.lower(), cell.upper(), cell.title(), cell.capitalize()
        if len({*folded(cell)}) > 1 and cell in cases:
            spellings.setdefault(folded(cell), []).append(cell)
    return {rare: usual for usual, *others in spellings.values() for rare in others}
