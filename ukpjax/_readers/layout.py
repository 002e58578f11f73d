"""What a table's first rows show of its delimiter, its numbers and its header."""

import re
import statistics
import unicodedata
from typing import IO

import numpy as np

Row = tuple[int, list[str]]  # the line, counted from 1, and the cells

_FORM = r"[-+−]?(?=[D]?\d)(\d*|[1-9]\d?\d?([T'’ \xa0\u202f]\d{3})+)([D]\d*)?([eE][-+−]?\d+)?"
_MARKS = {".": ",", ",": ".", None: ""}  # a decimal mark D, and what then separates thousands, T
_NUMBER = {d: re.compile(_FORM.replace("D", d or ".").replace("T", t)) for d, t in _MARKS.items()}
_MISSING = re.compile(r"(?i)|n/?a|n\.a\.|#n/a|<na>|(?-i:NaT)|-?nan|null|\\n|none|[?–.]|--?")
_ERROR = re.compile(r"^(#[A-Z/0]+[!?]|#{3,})$")  # What a spreadsheet shows for a failed formula.
_DATED = re.compile(r"(?i)\d|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d\d")
_BOOLEANS = {"true": 1.0, "false": 0.0}


def kind(cell: str) -> str:
    if _NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell) or cell.lower() in _BOOLEANS:
        return "number"
    return "missing" if _MISSING.fullmatch(cell) else "text"


def holds_text(cells: np.ndarray) -> bool:
    kinds = [*map(kind, cells[:50])]
    return kinds.count("text") > kinds.count("number")


def number(cell: str, mark: str | None) -> float:
    """The cell's value, or NaN. With no decimal `mark`, a point is one and a comma is refused."""
    if not _NUMBER[mark].fullmatch(cell):
        return _BOOLEANS.get(cell.lower(), np.nan)
    return float(re.sub(rf"[^-\deE{mark or '.'}]", "", cell.replace("−", "-")).replace(",", "."))


def find_delimiter(file: IO[str]) -> str:
    """The delimiter that yields the most numbers; on a tie the rarer, as 1,5;2,5 needs."""
    top = filter(str.strip, (file.readline(2**16).lstrip(" ") for _ in range(300)))
    lines = [re.sub('"[^"]*"', "0", line) for line in top][-20:]

    def score(delimiter: str) -> int:
        rows = [line.split(delimiter) for line in lines if delimiter in line]
        found = sum(kind(cell.strip()) == "number" for row in rows for cell in row)
        return found + len(rows) if 2 * len(rows) >= len(lines) else 0

    def words(delimiter: str) -> int:
        return sum(kind(cell.strip()) == "text" for cell in lines[-1].split(delimiter))

    best = next(filter(score, [max("\t;|,", key=score), " "]), ",")
    # The commas of 1,5 2,5 yield as many numbers as its spaces, but leave "5 2" as well.
    spaced = best == "," and score(" ") >= score(",") > 0 and words(" ") < words(",")
    spaced = spaced and ", " not in lines[-1] and all(" " in line for line in lines if "," in line)
    return " " if spaced else best


def find_decimal(rows: list[Row], delimiter: str | None) -> str | None:
    """None if no number shows it. 1.234 is in doubt only beside semicolons, which go with 1,5."""
    seen: dict[str, str] = {}
    for line, cell in ((line, cell) for line, cells in rows for cell in cells):
        marks = "".join(mark for mark in ".," if _NUMBER[mark].fullmatch(cell))
        if marks and ("," in cell or ("." in cell and (marks == "." or delimiter == ";"))):
            seen.setdefault(marks, f"{cell!r} on line {line}")
    if "." in seen and "," in seen:
        raise ValueError(f"{seen['.']} has a decimal point but {seen[',']} a comma. Use --decimal.")
    if list(seen) == [".,"]:
        raise ValueError(f"{seen['.,']} could hold decimals or thousands. Use --decimal . or ,")
    return next((mark for mark in ".," if mark in seen), None)


def grid(rows: list[Row], width: int = 0) -> np.ndarray:
    """The cells, cut or padded to `width`, or to the commonest width in the lower half."""
    width = width or max(statistics.multimode(len(cells) for _, cells in rows[len(rows) // 2 :]))
    return np.array([(cells + [""] * width)[:width] for _, cells in rows], object)


def find_header(rows: list[Row]) -> tuple[int, bool]:
    """The row where the table starts, below any titles, and whether that row is a header."""
    cells, lower = grid(rows), slice(len(rows) // 2, len(rows) // 2 + 20)
    kinds = np.vectorize(lambda cell: kind(_ERROR.sub("0", cell)))(cells[: lower.stop])
    numeric = (kinds[lower] == "number").sum(0) >= (kinds[lower] == "text").sum(0).clip(1)
    if not numeric.any():
        if rows[1:] and len(numeric) > 1 and len(rows[0][1]) == len(numeric) and all(cells[0, 1:]):
            return 0, True  # Categories alone, under their names.
        fault = "no column holds plain numbers" if rows[1:] else "there are no data rows"
        raise ValueError(f"{fault}. If {rows[-1][1][:3]} is cut wrongly, pass --delimiter.")
    numbers, words = ((kinds[:, numeric] == name).sum(1) for name in ("number", "text"))
    widths, filled = np.array([len(row) for _, row in rows]), (cells != "")[:, cells[lower].any(0)]
    data = (numbers > 0) & (words == 0) & (widths[: lower.stop] > numeric.nonzero()[0][-1])
    early = range(np.argmax([*data, True]))
    above = [i for i in early if words[i] and (filled[i].mean() > 0.5 or filled[i, 1:].all())]
    fullness = {i: (widths[i] == len(numeric), filled[i].sum()) for i in above}
    top = max(above, key=fullness.__getitem__, default=int(np.argmax(numbers > 0)))
    line, whole = rows[top][0], [int(cell) for cell in cells[top, numeric] if cell.isdecimal()]
    counts = whole == list(range(numbers[top]))  # 0, 1, 2... as pandas names columns
    if rivals := [i for i in above if i > top and fullness[i] == fullness[top] and not numbers[i]]:
        raise ValueError(
            f"lines {line} and {rows[rivals[0]][0]} both look like the --header-line. If the "
            f"second is data, {cells[rivals[0], numeric][0][:40]!r} is no number."
        )
    if above and (len(whole) == numbers[top] < words[top] or (counts and len(whole) > 1)):
        return top, True
    # A first row of integers is a header on three signs, and in doubt on two, as years show.
    below = cells[top + 1 :, numeric & (cells[top] != "")].T
    even = len(whole) == len(below) and len({*np.diff(whole)}) < 2 and whole == sorted({*whole})
    fractions = not any(all(cell.lstrip("+-").isdecimal() for cell in column) for column in below)
    corner = counts and not cells[top, 0] and all(cells[top + 1 :, 0])
    signs = 3 if corner else even * (counts + fractions + (len(whole) > 2))
    if above or signs == 2:
        raise ValueError(
            f"line {line}, {cells[top, numeric][:3].tolist()}, could be the header or data. Pass "
            f"--header-line {line} or --no-header."
        )
    if signs < 3 and len(numeric) == 2 and top and widths[top - 1] == 1:
        raise ValueError("this may be one column with decimal commas. If so, pass --delimiter ';'.")
    return top, signs == 3


def find_names(header: Row | None, head: np.ndarray) -> dict[int, str]:
    """Names by place in the file, without the empty columns. With no header: 1, 2, and so on."""
    used = {i: str(n) for n, i in enumerate(np.flatnonzero(head.any(0)).tolist(), 1)}
    if header is None:
        return used
    names, first = list(map(tidy, header[1])), head[:, 0].tolist()
    words = all(kind(cell) == "text" and not _DATED.match(cell) for cell in first)
    counts = all(cell == str(i) for i, cell in enumerate(first, int(first[0] != "0")))
    labels = counts or (words and len({*first}) == len(first))
    names = [""] * (labels and len(names) == max(used)) + names  # R leaves row names unnamed
    if len(names) <= max(used):
        raise ValueError(
            f"the header on line {header[0]} has {len(names)} cells, but the rows have "
            f"{max(used) + 1}. Give each column a name."
        )
    return {i: name for i, name in enumerate(names) if name or i in used}


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())
