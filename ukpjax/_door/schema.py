"""What a model remembers of its training columns, and how it reads new rows by that."""

import dataclasses
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from ukpjax._door import arrays
from ukpjax._door.alignment import folded
from ukpjax._door.arrays import AnyArray, as_rows, check_finite, is_concrete, opened, side_by_side
from ukpjax._door.columns import TIMES, Column, counted
from ukpjax._door.notices import listed, warn
from ukpjax._door.tables import Table, array_table
from ukpjax._pickles import Portable

_FLOATS = ("float16", "bfloat16", "float32")
_listed = partial(listed, most=8, text=repr)


@dataclasses.dataclass(frozen=True, repr=False)
class Schema(Portable):
    """The columns of a table. Each tuple has one entry for each column.

    A date is read as days since 1970 in UTC, and a duration in days. A level is read as its
    position among the `categories`, and an unseen one as their count.
    """

    names: tuple[str, ...] | None
    kinds: tuple[str, ...]  # "number", "category", "date" or "duration".
    categories: tuple[tuple[str | float, ...], ...]
    zones: tuple[str | None, ...]
    precisions: tuple[str, ...]  # The float type to whose precision the values were known.
    clock: str | None = None  # Of a series: "dates" or "numbers" for `times`, or its calendar's.

    @classmethod
    def numeric(
        cls, width: int, names: tuple[str, ...] | None = None, precision: str = "float64"
    ) -> "Schema":
        """Columns of numbers. Without `names` they are matched by position."""
        return cls(names, ("number",) * width, ((),) * width, (None,) * width, (precision,) * width)

    @property
    def width(self) -> int:
        return len(self.kinds)

    @property
    def eps(self) -> np.ndarray:
        """Each column's relative rounding error as it came, (width,)."""
        of = {precision: float(jnp.finfo(precision).eps) for precision in set(self.precisions)}
        return np.array([of[precision] for precision in self.precisions])

    def __repr__(self) -> str:
        return f"Schema({_listed(self.names) if self.names else f'{self.width} columns'})"

    def place(self, column: str | int) -> int:
        """The position of a column, given by its name or its index."""
        if isinstance(column, numbers.Integral) and -self.width <= int(column) < self.width:
            return int(column) % self.width
        if str(column) not in (self.names or ()):
            known = f"one of {_listed(self.names)}, or " if self.names else ""
            raise ValueError(f"`column` is {column!r}. Pass {known}an index below {self.width}.")
        return (self.names or ()).index(str(column))

    def rows(self, x: Any, *, missing: bool = False) -> AnyArray:
        """`x` as a float matrix of these columns, matched by name where both sides have names.

        With `missing`, a missing value is NaN.
        """
        name = "x"
        table, numeric = opened(x, name), set(self.kinds) == {"number"}
        if not numeric and not is_concrete(table):
            raise TypeError(f"`{name}` is traced, so it can hold no categories or dates.")
        if isinstance(table, Table) or not numeric:
            whole = table if isinstance(table, Table) else array_table(table)
            x = table = self.matched(whole, name)
        rows: AnyArray
        if isinstance(table, Table) and not (numeric and table.matrix is not None):
            rows = self._encoded([table.column(i, name) for i in range(self.width)], table, name)
        else:
            rows = as_rows(table, name, finite=False)
            self._check_width(rows.shape[1], name)
        check_finite(rows, name, source=x, missing=missing)
        return rows

    def matched(self, table: Table, name: str) -> Table:
        """The columns of `table` that stand for these, in this order."""
        ours, theirs = self.names, table.names
        # 0, 1, 2… are what pandas calls the columns of an array, whatever they hold.
        numbered = tuple(map(str, range(self.width))) in (ours, theirs)
        if not ours or not theirs or ours == theirs or (numbered and {*ours}.isdisjoint(theirs)):
            self._check_width(table.width, name)
            return table
        if len(table.shape) == 1:
            self._check_width(1, name)
        position = {column: i for i, column in enumerate(theirs)}
        if len({*map(folded, ours)}) == self.width:
            position |= {own: position[alike] for own, alike in _respelled(ours, theirs).items()}
        if absent := [column for column in ours if column not in position]:
            raise ValueError(
                f"`{name}` lacks the column(s) {_listed(absent)}, which the model was fitted on. "
                f"It has {_listed(theirs)}. Rename them, or pass an array to go by position."
            )
        counts = Counter(ours) | Counter(theirs)
        if twice := [column for column in ours if counts[column] > 1]:
            raise ValueError(
                f"Several columns are named {twice[0]!r}, so those of `{name}` cannot be matched "
                "by name. Pass exactly the training columns in their order, or rename them."
            )
        return table.selected([position[column] for column in ours])

    def _check_width(self, width: int, name: str) -> None:
        if width != self.width:
            raise ValueError(
                f"`{name}` has {width} column(s), but the model was fitted on {self.width}. "
                f"Pass shape (rows, {self.width}); a single row is {name}[None], or "
                f"{name}.iloc[[i]] of a frame."
            )

    def _encoded(self, columns: Sequence[Column], table: Table, name: str) -> np.ndarray:
        return side_by_side([self._numbers(own, table, i, name) for i, own in enumerate(columns)])

    def _numbers(self, column: Column, table: Table, i: int, name: str) -> np.ndarray:
        kind, levels = self.kinds[i], self.categories[i]
        if kind == "number":
            return arrays.numbers_of(column, table, i, name)
        absent = column.missing
        if absent.all():
            return np.full(len(absent), np.nan)
        was = kind
        if kind == "category":
            was = "text" if any(isinstance(level, str) for level in levels) else "number"
        was += " with a time zone" * (self.zones[i] is not None)
        now = column.kind + " with a time zone" * (column.zone is not None)
        if now != was:
            raise TypeError(
                f"`{name}` is of the kind '{now}' in {table.place(int(absent.argmin()), i)}, where "
                f"the model was fitted on '{was}'. Convert that column."
            )
        if kind != "category":
            return counted(column.values)
        code = {level: i for i, level in enumerate(levels)}
        cells = _levels(column)
        for new, old in _respelled(dict.fromkeys(cells), levels).items():
            warn(f"{new!r} in {table.title(i)} is read as the level {old!r}.", UserWarning)
            code[new] = code[old]
        codes = [code.get(level, len(levels)) for level in cells]
        return np.where(absent, np.nan, codes)


def described(
    x: Any, name: str, *, categories: bool = False, dates: bool = False, missing: bool = False
) -> tuple[AnyArray, Schema]:
    """`x` as a float matrix with one row per input, and the description of its columns.

    Text, dates and missing values are refused with their column and row, unless asked for.
    """
    table = opened(x, name)
    if not (isinstance(table, Table) and table.matrix is None and table.width and table.shape):
        rows = as_rows(table, name, finite=False)
        precision = precision_of(getattr(table, "matrix", x), rows)
        schema = Schema.numeric(rows.shape[1], getattr(table, "names", None), precision)
    else:
        columns = [table.column(i, name) for i in range(table.width)]
        kinds = tuple(_kind(column, categories, dates) for column in columns)
        pairs = list(zip(columns, kinds, strict=True))
        schema = Schema(
            table.names,
            kinds,
            tuple(_seen(column) if kind == "category" else () for column, kind in pairs),
            tuple(column.zone if kind == "date" else None for column, kind in pairs),
            tuple(precision_of(column.values) for column in columns),
        )
        rows = schema._encoded(columns, table, name)
    check_finite(rows, name, source=x, missing=missing)
    return rows, schema


def _respelled(wanted: Iterable[Any], known: Sequence[Any]) -> dict[str, str]:
    """For each text that `known` lacks, the only one there that differs in case or spacing."""
    alike: dict[str, list[str]] = {}
    for text in known:
        alike.setdefault(folded(str(text)), []).append(text)
    found = {text: alike.get(folded(text), []) for text in wanted if isinstance(text, str)}
    return {text: own[0] for text, own in found.items() if len(own) == 1 and own[0] != text}


def _kind(column: Column, categories: bool, dates: bool) -> str:
    if column.kind in TIMES:
        return column.kind if dates else "number"
    declared = column.levels is not None or (column.kind == "text" and not _is_measured(column))
    return "category" if categories and declared else "number"


def _is_measured(column: Column) -> bool:
    """Whether text is a quantity: many different numbers, with fractions or a few stray words."""
    cells = {*_levels(column)} - {None}
    numbers = [float(cell) for cell in cells if arrays.spells_a_number(cell)]
    stray = len(cells) - len(numbers)
    return len(numbers) >= 20 and stray <= 3 and (stray > 0 or any(n % 1 for n in numbers))


def _levels(column: Column) -> list[Any]:
    """Each cell as a Python value that can be stored."""
    text = column.kind == "text"
    return [str(cell) if text and cell is not None else cell for cell in column.values.tolist()]


def _seen(column: Column) -> tuple[Any, ...]:
    """The levels that occur: in their declared order, or else sorted."""
    seen = {level for level, out in zip(_levels(column), column.missing, strict=True) if not out}
    spelled = str if column.kind == "text" else float
    rank = {spelled(level): i for i, level in enumerate(column.levels or ())}
    return tuple(sorted(seen, key=lambda level: (rank.get(level, 0), level)))


def precision_of(*values: Any) -> str:
    """The first of the arrays' types that is coarser than float64."""
    types = (str(getattr(array, "dtype", "")).removeprefix("torch.") for array in values)
    return next((dtype for dtype in types if dtype in _FLOATS), "float64")
