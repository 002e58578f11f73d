"""Delimited text, workbooks and Parquet files, read a batch of rows at a time."""

import csv
import dataclasses
import gzip
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ukpjax._readers import check_expansion, layout, named
from ukpjax._readers.kinds import UNORDERED, dates, kind_of, levels, respellings
from ukpjax._readers.layout import Row, kind

_BATCH_CHARACTERS, _ROW_CHARACTERS, _COLUMNS = 2**21, 2**24, 10**6
_SUMMARY = re.compile(r"(?i)((.+ |sub)?totals?|sum|mean|average|median|std|stdev):?")
_SUBTOTAL = re.compile(r".+ Total|(?i:subtotal):?")  # Spreadsheets put these among the rows.


@dataclasses.dataclass
class Table:
    """A file and its layout, where None is left for its first rows, `head`, to show."""

    path: Path
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None  # 0: there is no header
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    date_order: str | None = None  # "dmy" or "mdy"
    categories: Sequence[int] = ()  # columns that are categories whatever they hold
    literal: dict[int, Sequence[str]] = dataclasses.field(default_factory=dict)  # marks, not gaps

    def __post_init__(self) -> None:
        line = 1 if self.path.suffix.lower() == ".parquet" else self.header_line
        with named(self.path):
            rows = _batch(islice(self._rows(line or 0), 300))
            top, header = layout.find_header(rows) if rows and line is None else (0, bool(line))
            if len(rows) <= top + header or (line and rows[0][0] != line):
                raise ValueError(f"there are no data rows, or no header on line {line or 1}.")
            body = [row for row in rows[top + header :] if not _is_remark(row[1])] or rows[-1:]
            self.names = layout.find_names(rows[top] if header else None, layout.grid(body))
            self.decimal = self.decimal or layout.find_decimal(body, self.delimiter)
            if self.path.suffix.lower() == ".gz":
                with gzip.open(self.path) as file:
                    while file.read(2**22):
                        check_expansion(self.path, file.tell())
        self._start, self._width = rows[top][0] + header, max(self.names) + 1
        self.head, self.has_header = layout.grid(body, self._width), header
        if header and self._width > len(names := rows[top][1]):
            self.note(f"the header is one name short, so {names[0]!r} is taken for column 2.")
        for line, cells in rows[:top]:
            self.note(f"skipped line {line}, above the table: {max(cells)[:40]!r}.")

    def note(self, message: str) -> None:
        warnings.warn(f"{self.path}: {message}", stacklevel=2)

    def scan(self, columns: list[int]) -> Iterator[np.ndarray]:
        """Batches of these columns in float64. Any other cell, or a gap, is refused."""
        for batch, cells, values in self._measured(columns):
            kinds = dict.fromkeys(columns, "number")
            self._refuse(self._faults(batch, cells, kinds, np.isnan(values)))
            yield values

    def labels(self, column: int) -> list[str]:
        """A whole column as text."""
        return [cell for _, cells in self._batches() for cell in levels(cells[:, column], ["NA"])]

    def read(self, columns: list[int], *, gaps: bool = False, lines: bool = False) -> Any:
        """A pandas frame of numbers, categories and dates, indexed by `lines` or else from 0.

        Without `gaps`, a gap is refused.
        """
        import pandas as pd

        kinds, parts = self.kinds(columns), []
        for frame, _, faults in self.frames(kinds, gaps=gaps):
            self._refuse(faults)
            parts.append(frame)
        frame = pd.concat(parts, ignore_index=not lines)
        for i in np.flatnonzero([kinds[j] == "category" for j in columns]):
            cells, name = frame.iloc[:, i].tolist(), frame.columns[i]
            same = {} if columns[i] in self.categories else respellings(cells)
            for rare, usual in islice(same.items(), 3):
                self.note(f"read {rare!r} as {usual!r}. --categories {name} keeps them apart.")
            frame.isetitem(i, pd.Categorical([same.get(cell, cell) for cell in cells]))
        return frame

    def kinds(self, columns: list[int]) -> dict[int, str]:
        """What `kind_of` makes of each column, from the first rows that show it."""
        found = {j: "category" if j in self.categories else None for j in columns}
        for cells in chain([self.head], (cells for _, cells in self._batches())):
            for j in [j for j in columns if found[j] in (None, "date")]:
                found[j] = kind_of(cells[:, j], self.date_order) or found[j]
            if not {None, "date"} & {*found.values()}:
                break
        return {j: kind or "number" for j, kind in found.items()}

    def frames(self, kinds: dict[int, str], *, gaps: bool) -> Iterator[tuple[Any, Any, Any]]:
        """Batches of: a frame of these columns, all cells, and what is wrong with faulty rows."""
        import pandas as pd

        if doubt := [self.names[j] for j in kinds if kinds[j] == "date"]:
            raise ValueError(f"{self.path}: column {doubt[0]!r} {UNORDERED}")
        columns = [*kinds]
        numeric, text = ([j for j in kinds if kinds[j] == own] for own in ("number", "category"))
        for batch, cells, numbers in self._measured(numeric):
            others = {j: levels(cells[:, j], self.literal.get(j, ())) for j in text}
            others |= {j: dates(cells[:, j], kinds[j]) for j in kinds.keys() - {*numeric, *text}}
            frame = pd.DataFrame(numbers, columns=numeric)
            frame = pd.concat([frame] * bool(numeric) + [pd.DataFrame(others)], axis=1)[columns]
            frame.index = pd.Index([line for line, _ in batch])
            bad = frame.isna().to_numpy(copy=True)
            if gaps:
                bad[bad] = [kind(cell) != "missing" for cell in cells[:, columns][bad]]
            yield frame.rename(columns=self.names), cells, self._faults(batch, cells, kinds, bad)

    def _measured(self, columns: list[int]) -> Iterator[tuple[list[Row], np.ndarray, np.ndarray]]:
        """Batches, with these columns as finite numbers or NaN. A last row of totals is refused."""
        halves, last, line, count = 0, np.zeros(0), 0, 0
        for batch, cells in self._batches():
            values = _numbers(cells[:, columns], self.decimal)
            yield batch, cells, (values := np.where(np.isfinite(values), values, np.nan))
            with np.errstate(over="ignore", invalid="ignore"):
                halves, last = halves + np.nansum(values / 2, axis=0), values[-1]
            line, count = batch[-1][0], count + len(batch)
        summed = np.isclose(last, halves, rtol=1e-4, atol=0)[np.abs(last) > 1]
        alone = len(last) > 1 == np.isfinite(last).sum()
        if count >= 10 and summed.sum() > max(not alone, len(summed) / 2):
            raise ValueError(f"{self.path}: line {line} sums the rows above it. Delete it.")

    def _batches(self) -> Iterator[tuple[list[Row], np.ndarray]]:
        rows = self._data()
        while batch := _batch(rows, self._width):
            yield batch, layout.grid(batch, self._width)

    def _faults(
        self, batch: list[Row], cells: np.ndarray, kinds: dict[int, str], bad: np.ndarray
    ) -> dict[int, str]:
        width, columns, faults = self._width, np.array([*kinds]), {}
        for i in np.flatnonzero(bad.any(1)).tolist():
            faults[i] = "; ".join(
                f"line {batch[i][0]}, column {self.names[j]!r}: {_fault(cells[i, j], kinds[j])}"
                for j in columns[bad[i]][:3]
            )
        empty = {*range(width)} - {*self.names}
        for i, (line, row) in enumerate(batch):
            if len(row) < width or any(row[width:]) or any(row[j] for j in empty):
                faults[i] = f"line {line} has {len(row)} cells, not {len(self.names)}"
        return faults

    def _refuse(self, faults: dict[int, str]) -> None:
        if listed := "".join(f"\n  {faults[i]}" for i in sorted(faults)[:8]):
            raise ValueError(f"{self.path}: mend or delete rows, or --drop columns.{listed}")

    def _data(self) -> Iterator[Row]:
        last, labels = self._start - 1, dict[str, int | None]()  # None: shared, so a category
        remarks: list[Row] = []  # a footer, unless more data follows
        with named(self.path):
            for line, cells in self._rows(self._start):
                apart = len(self.names) > 1 and (len(cells) == 1 or line > last + 1)
                if apart and len(remarks) < 1000 and _is_remark(cells):
                    remarks.append((line, cells))
                    continue
                if len(self.names) == 1 and line > last + 1 >= self._start + 1:
                    self.note("skipped empty lines, which in one column may be missing values.")
                if _SUMMARY.fullmatch(label := next(filter(None, cells), "")):
                    shared = label in labels and "subt" not in label.lower()
                    labels[label] = None if shared else line
                yield from (*remarks, (line, cells))
                last, remarks = line, []
            lone = {label: at for label, at in labels.items() if at}
            for label, at in lone.items():
                on_top = at == self._start and "total" in label.lower()
                below = at >= last - 2 * (last > 10) or len(lone) > 1  # or in a block of them
                if on_top or below or _SUBTOTAL.fullmatch(label):
                    raise ValueError(f"line {at} is a summary ({label!r}), not data. Delete it.")
        for line, cells in remarks:
            self.note(f"skipped line {line}, below the table: {cells[0][:40]!r}.")

    def _rows(self, first: int) -> Iterator[Row]:
        """The rows that hold anything, from line `first` on."""
        suffix = self.path.suffix.lower()
        reader = {".xlsx": self._workbook, ".parquet": self._parquet}.get(suffix)
        rows = enumerate((map(self._text, row) for row in reader()), 1) if reader else self._csv()
        for line, row in rows:
            if (any(cells := [*map(str.strip, row)]) or suffix == ".parquet") and line >= first:
                yield line, cells

    def _text(self, value: object) -> str:
        mark = self.decimal if isinstance(value, float | Decimal) else None
        return "" if value is None else str(value).replace(".", mark or ".")

    def _csv(self) -> Iterator[tuple[int, Any]]:
        """`csv` cuts the rows, since pandas pads a short one and so hides that its cells moved."""
        line, size, opener = 1, 0, gzip.open if self.path.suffix.lower() == ".gz" else open

        def lines(top: bool = True) -> Iterator[str]:
            nonlocal size
            while text := file.readline(_ROW_CHARACTERS + 1):
                if (size := size + len(text)) > _ROW_CHARACTERS:
                    raise csv.Error(f"longer than the limit of {_ROW_CHARACTERS:,} characters")
                top = top and text.startswith("#")  # NumPy writes a header as a comment.
                yield text[2:] if top and re.match(r"# [^\W\d]", text) else text

        with opener(self.path, "rt", encoding=self.encoding) as file:
            self.delimiter = self.delimiter or layout.find_delimiter(file)
            file.seek(0)
            reader = csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True)
            try:
                for cells in reader:
                    if len(cells) > _COLUMNS:
                        raise ValueError(f"line {line} is past the limit of {_COLUMNS:,} cells.")
                    yield line, cells
                    line, size = reader.line_num + 1, 0
            except csv.Error as error:
                raise ValueError(f"line {line}: {error}. Is a quote not closed?") from error

    def _workbook(self) -> Iterator[Sequence[Any]]:
        import openpyxl

        with self.path.open("rb") as file:
            check_expansion(self.path, sum(m.file_size for m in zipfile.ZipFile(file).infolist()))
            book, width = openpyxl.load_workbook(file, read_only=True, data_only=True), 0
            if not self.sheet and len(book.sheetnames) > 1:
                self.note(f"read the first of the sheets {book.sheetnames}; --sheet names another.")
            sheet = book[self.sheet] if self.sheet else book.worksheets[0]
            sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the table.
            for row in sheet.values:
                yield [*row, *[None] * ((width := max(width, len(row))) - len(row))]

    def _parquet(self) -> Iterator[Sequence[Any]]:
        from pyarrow.parquet import ParquetFile

        with ParquetFile(self.path, pre_buffer=False, buffer_size=2**13) as file:
            parts = map(file.metadata.row_group, range(file.num_row_groups))
            check_expansion(self.path, sum(max(p.total_byte_size, p.num_rows) for p in parts))
            yield (names := file.schema_arrow.names)
            for batch in file.iter_batches(1 + _BATCH_CHARACTERS // 32 // len(names)):
                yield from zip(*(column.to_pylist() for column in batch), strict=True)


def _batch(rows: Iterator[Row], width: int = 0) -> list[Row]:
    """The next rows, so few that they stay small even when padded to `width`."""
    batch, size = list[Row](), 0
    while (size < _BATCH_CHARACTERS or len(batch) < 8) and (row := next(rows, None)):
        batch.append(row)
        size += 8 * max(width, len(row[1])) + sum(map(len, row[1]))
    return batch


def _numbers(cells: np.ndarray, mark: str | None) -> np.ndarray:
    import pandas as pd

    text = "\n".join(["cells", *cells.flat, ""])
    text = text.translate(str.maketrans(",.", ".,")) if mark == "," else text
    options: dict[str, Any] = {"sep": "\a", "dtype": float, "skip_blank_lines": False}
    if pd.__version__ < "3.1":  # which made this the default
        options["float_precision"] = "round_trip"
    try:
        return pd.read_csv(io.StringIO(text), **options).to_numpy().reshape(cells.shape)
    except ValueError:  # pandas would take thousands separators in any place, and 8.5 for 85.
        return np.vectorize(layout.number, [float])(cells, mark)


def _fault(cell: str, wanted: str) -> str:
    fault = "is not a finite number" if wanted == "number" else "is not a date"
    fault = "is missing" if kind(cell) == "missing" else fault
    return f"{cell[:40]!r} {'needs --decimal' if kind(cell) == 'number' and ',' in cell else fault}"


def _is_remark(cells: list[str]) -> bool:
    return not any(cells[1:]) and kind(cells[0]) == "text"
