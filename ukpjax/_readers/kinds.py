"""Whether a column holds numbers, categories or dates, and the values of the last two."""

import re
from unicodedata import normalize

import numpy as np

from ukpjax._door.spellings import IN_DIGITS, year_first
from ukpjax._readers.layout import holds_text, kind

UNORDERED = "has dates that may put the day or the month first. Pass --date-order dmy or mdy."
# Fewer than among numbers: "None" and "-" are often levels, and "Na" is sodium.
_GAPS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
_WHOLE = re.compile(r"^(-?\d+)[.,]0$")


def kind_of(cells: np.ndarray, order: str | None) -> str | None:
    """One of "number", "category", "dmy" and "mdy"; "date" if they fit both; None for gaps."""
    sample = np.array([cell for cell in cells if kind(cell) != "missing"][:50], object)
    if not holds_text(sample):
        return "number" if len(sample) else None
    if 2 * sum(bool(year_first(cell, "dmy")) for cell in sample) <= len(sample):
        return "category"
    parts = [*filter(None, map(IN_DIGITS.fullmatch, cells))]
    day_first = sum(int(part[1]) > 12 for part in parts) - sum(int(part[3]) > 12 for part in parts)
    if order or day_first:
        return order or ("dmy" if day_first > 0 else "mdy")
    return "date" if any(part[2] != "." for part in parts) else "dmy"


def levels(cells: np.ndarray, keep_na: bool = False) -> np.ndarray:
    """The cells, with None for a gap. One gap makes pandas write a column's 7 as 7.0."""
    gaps = {*_GAPS} - ({"NA"} if keep_na else set())
    found = [None if cell in gaps else _WHOLE.sub(r"\1", normalize("NFC", cell)) for cell in cells]
    return np.array(found, object)
