"""Which of a table's columns are meant, and which are features."""

import difflib
import re
from collections.abc import Iterable

import numpy as np

from ukpjax._door.spellings import are_years
from ukpjax._readers.kinds import kind_of
from ukpjax._readers.layout import holds_text, number, tidy
from ukpjax._readers.tables import Table

_ID = re.compile(r"(?i:(.*[\W_])?id([\W_].*)?|(__)?index(_level.*)?|idx|unnamed: \d+)|.*[a-z]I[dD]")
_QUANTITY = re.compile(r"(?i)[txyz]|(.*[\W_])?(time|year|month|week|day|hour|age|step)s?([\W_].*)?")
_COUNTED = re.compile(
    r"(?i)(.*[\W_])?(key|no|nr|row|item|sample|subject|participant|patient|case)\.?"
)
_DATED = re.compile(r"(?i)(.*[\W_])?date([\W_].*)?")
_AMOUNT = re.compile(
    r"\d[\d.,]*-|[-−(]?[$€£¥] ?[-−\d.,' ]+\)?|[-+−(\d.,'\s]+([%$€£¥)]|\s[^\W\d]{1,4}|°\w?)"
)


def find_columns(table: Table, names: Iterable[str]) -> list[int]:
    """The place of the column with each name, or failing that, with the name in another case."""
    places: dict[str, list[int]] = {}
    for i, name in table.names.items():
        places.setdefault(name.casefold(), []).append(i)

    def find(name: str) -> int:
        alike = places.get(name.casefold(), [])
        if len(found := [i for i in alike if table.names[i] == name] or alike) > 1:
            raise ValueError(f"{table.path}: {len(found)} columns are named {name!r}. Rename them.")
        if not found:
            near = difflib.get_close_matches(name, table.names.values(), n=8, cutoff=0)
            lacks = "no column" if table.has_header else "no header, so no column"
            raise ValueError(f"{table.path} has {lacks} {name!r}. The closest names are {near}.")
        return found[0]

    return [find(tidy(name)) for name in names]


def feature_columns(
    table: Table, *, exclude: Iterable[int] = (), text: bool = False, flag: str = "--features"
) -> list[int]:
    """The columns that hold measurements, and with `text` categories and dates too.

    Each other one is left out with a note that says why, and that `flag` can name it.
    """
    features, first = [], min(table.names)
    for i in sorted({*range(first, table.head.shape[1])} - {*exclude}):
        name, cells = table.names.get(i, ""), table.head[:, i]
        label = f"column {name!r}" if name else f"column {i + 1} (unnamed)"
        if i not in table.names:
            table.note(f"left out column {i + 1} of the file, which is empty.")
        elif i in table.categories:
            features.append(i)
        elif holds_text(cells):
            if unit := with_unit(cells):
                fault = f"holds numbers with units or marks, such as {unit!r}"
                raise ValueError(f"{table.path}: {label} {fault}. Remove them, or --drop it.")
            if text:
                features.append(i)
            else:
                table.note(f"left out {label}, which holds text.")
        elif (role := _role(table, i)) == "id":
            table.note(f"left out {label}, which looks like an id. {flag} can name it.")
        else:
            features.append(i)
            if text and _DATED.fullmatch(name) and kind_of(cells, None) == "number":
                table.note(f"took {label} for plain numbers. If dates, write them as 2024-03-31.")
            elif role == "distinct":
                table.note(f"used {label}, whose integers never repeat. --drop it if an id.")
    if not features:
        raise ValueError(f"{table.path}: no feature column is left. Name some with {flag}.")
    return features


def _role(table: Table, i: int) -> str | None:
    """Of a column of numbers: "id", "distinct" if it may be one, or None."""
    name, cells = table.names[i], table.head[:, i]
    if kind_of(cells, None) == "dmy":
        return None
    values = np.sort([number(cell, table.decimal) for cell in cells if cell])
    whole, steps = (values == values.round()).all(), {*np.diff(values)}
    counts = whole and len(values) >= 5 and steps == {1}
    distinct = counts or (whole and len(values) >= 10 and 0 not in steps)
    named = (i == min(table.names) and not name) or (whole and _ID.fullmatch(name))
    numbered = counts and not are_years(values) and not _QUANTITY.fullmatch(name)
    if named or numbered or (distinct and _COUNTED.fullmatch(name)):
        return "id"
    return "distinct" if distinct else None


def label_column(table: Table, exclude: Iterable[int]) -> int | None:
    """The column that names the rows: an id, or text that never repeats. A mere count is last."""
    found = {}
    for i in sorted({*table.names} - {*exclude}):
        cells, named = table.head[:, i], bool(_ID.fullmatch(table.names[i]))
        unique = len({*cells}) == len(cells)
        if (named or unique) if holds_text(cells) else _role(table, i) == "id":
            counts = cells.tolist() == [*map(str, range(len(cells)))]
            found[i] = (not unique, counts, not named)
    return min(found, key=found.__getitem__, default=None)


def with_unit(cells: np.ndarray) -> str | None:
    """One of the cells, if most are amounts such as 12% or $3."""
    amounts = [*filter(_AMOUNT.fullmatch, cells)]
    return amounts[0] if len(amounts) > np.count_nonzero(cells) / 2 else None
