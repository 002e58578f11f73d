"""One column of any frame library, or of Python objects, as a plain NumPy vector."""

import datetime
from typing import Any, NamedTuple

import numpy as np

TIMES = ("date", "duration")


class Column(NamedTuple):
    """Numbers, dates, durations or text, with NaN, NaT or None for a missing value."""

    values: np.ndarray  # Text has the dtype object. Dates with a time zone are in UTC.
    zone: str | None = None
    wall: np.ndarray | None = None  # What the clocks in that zone showed.
    levels: tuple[Any, ...] | None = None  # If declared categorical: their order, or () for none.

    @property
    def kind(self) -> str:
        """One of "number", "date", "duration" and "text"."""
        return {"M": "date", "m": "duration", "O": "text"}.get(self.values.dtype.kind, "number")

    @property
    def missing(self) -> np.ndarray:
        return np.equal(self.values, np.array(None)) | (self.values != self.values)


def counted(values: np.ndarray, unit: Any = "D") -> np.ndarray:
    """Dates since 1970, or durations, as float64 counts of days or of another unit."""
    return (values - np.zeros((), values.dtype)) / np.timedelta64(1, unit)


def from_series(native: Any) -> Column:
    """A pandas, Polars or Arrow column."""
    if isinstance(getattr(native, "dtype", None), np.dtype) and native.dtype.kind in "biuf":
        return Column(native.to_numpy())  # Wide frames are mostly these.
    import narwhals as nw

    series = nw.from_native(native, series_only=True)
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        wall = series.dt.replace_time_zone(None).to_numpy()
        return Column(from_array(utc).values, str(dtype.time_zone), from_array(wall).values)
    if dtype not in (nw.Categorical, nw.Enum):
        return from_array(np.asarray(native))
    levels = dtype.categories if isinstance(dtype, nw.Enum) else ()
    if hasattr(native, "iloc") and len(getattr(native.dtype, "categories", ())):
        # Through the codes, because pandas changes the type of the levels if one value is missing.
        values = np.asarray(native.dtype.categories)[native.cat.codes]
    else:
        values = np.asarray(native)
    column = from_array(np.ma.array(values, mask=series.is_null().to_numpy()))
    return column._replace(levels=tuple(levels))


def from_array(array: np.ndarray) -> Column:
    """A vector of any dtype, which may be masked."""
    values, hidden = np.asarray(array), np.ma.getmaskarray(array)
    if values.ndim != 1:
        raise TypeError("its cells are arrays")
    if values.dtype == object and set(map(type, values)) <= {float, int, bool}:
        values = values.astype(np.float64)
    if values.dtype.kind in "OSUT":
        return _from_objects(values.astype(object), hidden)
    if values.dtype.kind in "Mm":
        if np.datetime_data(values.dtype)[0] in ("Y", "M", "W"):
            values = values.astype(f"{values.dtype.kind}8[s]")
        return Column(np.where(hidden, np.array("NaT", values.dtype), values))
    return Column(np.where(hidden, np.nan, values) if hidden.any() else values)


def _from_objects(values: np.ndarray, hidden: np.ndarray) -> Column:
    import pandas as pd

    hidden = hidden | pd.isna(values) | np.array([cell is np.ma.masked for cell in values], bool)
    cells = np.where(hidden, np.array(None), values).tolist()
    cells = [cell.to_timestamp() if hasattr(cell, "to_timestamp") else cell for cell in cells]
    present = [cell for cell in cells if cell is not None]

    def all_are(kind: Any) -> bool:
        return bool(present) and all(isinstance(cell, kind) for cell in present)

    if all_are(datetime.timedelta | np.timedelta64):
        return Column(np.array(cells, "m8[us]"))
    if all_are(datetime.date | np.datetime64):
        zoned = [getattr(cell, "tzinfo", None) is not None for cell in present]
        if not any(zoned):
            return Column(np.array(cells, "M8[us]"))
        if not all(zoned):
            raise TypeError("only some of its dates have a time zone")
        wall = np.array([cell and cell.replace(tzinfo=None) for cell in cells], "M8[us]")
        ahead = np.array([cell and cell.utcoffset() for cell in cells], "m8[us]")
        return Column(wall - ahead, str(present[0].tzinfo), wall)
    if present and type(present[0]).__name__ == "Interval":  # The bins of `pandas.cut`.
        cells = [cell if cell is None else str(cell) for cell in cells]
    if any(isinstance(cell, str | bytes) for cell in cells):
        return Column(np.fromiter(cells, object, len(cells)))
    numbers = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            numbers[row] = np.nan if cell is None else float(cell)
        except (TypeError, ValueError) as error:
            raise TypeError(f"row {row} holds a {type(cell).__name__}: {error}") from None
    return Column(numbers)
