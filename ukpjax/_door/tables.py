"""Frames and series of any library behind one view: names, row labels and columns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukpjax._door.columns import Column, from_array, from_series

_LIBRARIES = {"pandas", "polars", "pyarrow", "narwhals", "modin", "cudf"}


class Table(NamedTuple):
    """A table whose columns are converted on demand, so that unused ones may hold anything."""

    names: tuple[str, ...] | None  # None for an array, or a series without a name.
    shape: tuple[int, ...]  # (rows,) for a series.
    read: Callable[[int], Column]
    index: Any = None  # The row labels of a pandas object.
    matrix: np.ndarray | None = None  # All the values, if they are numbers of one NumPy dtype.

    @property
    def width(self) -> int:
        return int(np.prod(self.shape[1:]))

    def column(self, position: int, name: str) -> Column:
        try:
            return self.read(position)
        except TypeError as error:
            raise TypeError(
                f"`{name}` must be a rectangular array of numbers, but {self.title(position)} "
                f"cannot be read, as {error}. Drop that column or encode it as numbers."
            ) from None

    def kind(self, position: int) -> str | None:
        """That of a column; None if it cannot be read, which matters only if it is used."""
        try:
            return self.read(position).kind
        except TypeError:
            return None

    def selected(self, positions: Sequence[int]) -> "Table":
        names = self.names and tuple(self.names[i] for i in positions)
        matrix = None if self.matrix is None else self.matrix[:, positions]
        shape = self.shape[0], len(positions)
        return Table(names, shape, lambda i: self.read(positions[i]), self.index, matrix)

    def title(self, position: int) -> str:
        """What a message calls a column."""
        return f"column {self.names[position]!r}" if self.names else f"column {position}"

    def place(self, row: int, position: int) -> str:
        """What a message calls a cell."""
        label = "" if self.index is None else str(self.index[row])
        label = f" (index {label})" if label not in ("", str(row)) else ""
        column = f", {self.title(position)}" if self.names or self.width > 1 else ""
        return f"row {row}{label}{column}"


def is_table(x: Any) -> bool:
    return as_table(x) is not None


def as_table(x: Any) -> Table | None:
    """The view of a frame or series; None for anything else."""
    if isinstance(x, Table):
        return x
    libraries = {cls.__module__.partition(".")[0] for cls in type(x).__mro__} & _LIBRARIES
    if "narwhals" in libraries:
        return as_table(x.to_native())
    if not libraries:
        return None
    if hasattr(type(x), "collect"):
        raise TypeError(f"A {type(x).__name__} holds no data yet. Call `.collect()` on it first.")
    if "pyarrow" in libraries:
        return _arrow(x)
    if "polars" in libraries:
        columns = x.get_columns() if hasattr(x, "get_columns") else [x]
        if any(column.dtype.is_nested() for column in columns) and len(columns) == 1:
            return None  # One vector in each cell, which NumPy reads as a matrix.
        names = _names([column.name for column in columns])
        return Table(names, x.shape, lambda i: from_series(columns[i]))
    if not hasattr(x, "iloc"):
        is_index = hasattr(x, "to_series")
        return Table(None, x.shape, lambda _: from_series(x.to_series())) if is_index else None
    if x.ndim == 1:
        return Table(_names([x.name]), x.shape, lambda _: from_series(x), x.index)
    dtype, *others = set(x.dtypes) or [None]
    plain = not others and isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    matrix = x.to_numpy() if plain else None
    return Table(_names(x.columns), x.shape, lambda i: from_series(x.iloc[:, i]), x.index, matrix)


def array_table(array: Any) -> Table:
    """The view of an array of any dtype, with its later axes flattened."""
    flat = (*array.shape, 1)[0], int(np.prod(array.shape[1:]))
    return Table(None, array.shape, lambda i: from_array(np.asanyarray(array).reshape(flat)[:, i]))


def _arrow(x: Any) -> Table | None:
    import pyarrow as pa

    if isinstance(x, pa.Table | pa.RecordBatch):
        names, shape, columns = _names(x.column_names), x.shape, x.columns
    elif isinstance(x, pa.Array | pa.ChunkedArray):
        names, shape, columns = None, (len(x),), [x]
    else:
        return None
    return Table(names, shape, lambda i: from_series(pa.table({"": columns[i]}).column(0)))


def _names(names: Sequence[Any]) -> tuple[str, ...] | None:
    spelled = tuple(map(str, names))
    return None if spelled == ("",) or (len(names) == 1 and names[0] is None) else spelled
