"""Turn what users pass into float arrays, and refuse what cannot be."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ukpjax._door.columns import TIMES, Column, counted
from ukpjax._door.tables import Table, array_table, as_table
from ukpjax._door.tensors import tensor_values

AnyArray = jax.Array | np.ndarray


def is_concrete(*trees: Any) -> bool:
    """Whether this process can read every array in `trees`, so that values can be checked."""
    arrays = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array | Tracer))
    return all(
        not isinstance(a, Tracer) and (a.is_fully_addressable or a.is_fully_replicated)
        for a in arrays
    )


def fetched(tree: Any) -> Any:
    """`tree` on the host, unless it is traced."""
    return jax.device_get(tree) if is_concrete(tree) else tree


def opened(x: Any, name: str) -> AnyArray | Table:
    """An array of real numbers, with NaN where it was masked; or a table, if it may hold more."""
    if (table := as_table(x)) is not None:
        return table
    if hasattr(x, "detach"):
        x = tensor_values(x)
    if isinstance(x, list | tuple) and not is_concrete(x):
        x = jnp.asarray(x)
    if not isinstance(x, jax.Array):
        x = _on_host(x, name)
        if x.dtype.kind in "OSUTMm":
            return array_table(x)
    _check_real(x, name)
    if isinstance(x, np.ma.MaskedArray):
        return np.where(x.mask, np.nan, _widened(x.data)) if x.mask.any() else np.asarray(x)
    return x


def as_floats(x: Any, name: str) -> AnyArray:
    """`x` in float32 or float64, with NaN for gaps. Host data stays where float64 survives."""
    x = opened(x, name)
    if not isinstance(x, Table):
        return _widened(x)
    if x.matrix is not None:
        return np.ascontiguousarray(_widened(x.matrix))  # Sums then round as an array's do.
    columns = [numbers_of(x.column(i, name), x, i, name) for i in range(x.width)]
    return side_by_side(columns).reshape(x.shape)


def as_spelled(
    x: Any, name: str, unit: str | None = None, kinds: Sequence[str] | None = None
) -> AnyArray | Table:
    """`x` by scikit-learn's convention: a column of text that spells numbers holds those numbers.

    Whole numbers in a column declared categorical, such as postcodes, stay text. Given the `kinds`
    that a model was fitted on, they decide. With a `unit`, such as "us", dates and durations are
    counts of it.
    """

    def read(position: int) -> Column:
        column = table.read(position)
        if kinds and kinds[position] != "number":
            return column
        if unit and column.kind in TIMES:
            return Column(counted(column.values, unit))
        if column.kind == "text":
            with contextlib.suppress(TypeError, ValueError):
                numbers = column.values.astype(float)
                if kinds or column.levels is None or (np.nan_to_num(numbers) % 1).any():
                    return Column(numbers)
        return column

    table: Any = opened(x, name)
    return table._replace(read=read) if isinstance(table, Table) else table


def time_unit(x: Any) -> str | None:
    """The unit of a frame that holds nothing but dates or durations."""
    table = as_table(x)
    if table and table.width and all(table.kind(i) in TIMES for i in range(table.width)):
        return np.datetime_data(table.read(0).values.dtype)[0]
    return None


def numbers_of(column: Column, table: Table, position: int, name: str) -> np.ndarray:
    """The values of a column that must hold numbers."""
    if column.kind == "number":
        _check_real(column.values, name, f" in {table.title(position)}")
        return column.values
    present = np.flatnonzero(~column.missing)
    if not len(present):
        return np.full(len(column.values), np.nan)
    # Among numbers saved as text, the cell to show is the one that kept them from being read.
    row = int(next((i for i in present if not spells_a_number(column.values[i])), present[0]))
    what = "text" if column.kind == "text" else f"{column.kind}s"
    raise TypeError(
        f"`{name}` holds {what}, such as {str(column.values[row])[:40]!r} in "
        f"{table.place(row, position)}. Drop that column or encode it as numbers."
    )


def side_by_side(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Vectors of numbers as the columns of a float matrix."""
    return _widened(np.stack(columns, axis=1) if columns else np.empty(0))


def spells_a_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _widened(x: Any) -> Any:
    if x.dtype in (np.float32, np.float64):
        return x
    return x.astype(np.float32 if x.dtype.itemsize < 4 else float)


def _check_real(x: AnyArray, name: str, where: str = "") -> None:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` is complex{where}. Pass real and imaginary parts as columns.")


def _on_host(x: Any, name: str) -> np.ndarray:
    if type(x).__module__.startswith("ukpjax.") and not isinstance(x, np.ndarray):
        raise TypeError(f"`{name}` is a {type(x).__name__}, which cannot go here. Pass an array.")
    try:
        array = x if isinstance(x, np.ma.MaskedArray) else np.asarray(_unwrapped(x, name))
        if array.dtype.names:
            raise TypeError("it is a structured array; make a data frame of it")
        if array.dtype.kind in "SU" and isinstance(x, list | tuple):
            return np.array(x, object)  # NumPy has turned any numbers among the text into text.
        if array.dtype == object and not array.ndim:
            return np.asarray(float(array[()]))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a rectangular array of numbers with no missing value, but this "
            f"{type(x).__name__} cannot be read as one: {error}"
        ) from None
    return array


def _unwrapped(x: Any, name: str) -> Any:
    """Nested lists without masked arrays, whose masks NumPy would drop, and without tensors."""
    if isinstance(x, list | tuple):
        plain = set(map(type, x)) <= {float, int}
        return x if plain else [_unwrapped(item, name) for item in x]
    return as_floats(x, name) if isinstance(x, np.ma.MaskedArray) or hasattr(x, "detach") else x


def as_rows(x: Any, name: str, *, finite: bool = True) -> AnyArray:
    """`x` as a float matrix with one row per input; later axes are flattened."""
    values = as_floats(x, name)
    if values.ndim == 0:
        raise ValueError(f"`{name}` is a scalar. Pass an array with one row per input.")
    if not (width := math.prod(values.shape[1:])):
        raise ValueError(f"`{name}` has shape {values.shape}, with no columns. Pass at least one.")
    rows = values.reshape(len(values), width)
    if finite:
        check_finite(rows, name, source=x)
    return rows


def check_finite(
    x: AnyArray, name: str, mask: Any = None, *, source: Any = None, missing: bool = False
) -> None:
    """Refuse NaN and infinity in the rows of a concrete matrix that `mask` keeps.

    `source`, what the user passed, lends the message its names. With `missing`, NaN may stay.
    """
    if not is_concrete(x, mask) or not x.size:
        return
    if isinstance(x, jax.Array) and x.is_fully_replicated:
        x = x.addressable_data(0)
    keep = jax.device_get(mask)
    if isinstance(x, np.ndarray) or _in_host_memory(x):
        found = _first_fault(np, missing, np.asarray(x), keep)
    else:
        program = _on_device(x.shape, x.dtype, x.sharding, missing, mask is not None)
        with jax.transfer_guard_host_to_device("allow"):
            found = jax.device_get(program(x, keep))
    count, row, column = found.tolist()
    if count:
        table = as_table(source) or array_table(x)
        masked = isinstance(source, np.ma.MaskedArray) and not missing
        masked = masked and np.ma.getmaskarray(source).reshape(x.shape)[row, column]
        what = "masked entries" if masked else "infinity" if missing else "NaN or infinity"
        raise ValueError(
            f"`{name}` holds {what}, first in {table.place(row, column)} "
            f"({count} of {len(x)} rows). Drop or fill those rows."
        )


def _in_host_memory(x: jax.Array) -> bool:
    """Whether NumPy can read `x` where it lies, which takes neither a copy nor a compilation."""
    return [device.platform for device in x.devices()] == ["cpu"]


def _first_fault(xp: Any, missing: bool, x: Any, mask: Any) -> Any:
    """How many rows are at fault, and the row and column of the first fault."""
    fine = ~xp.isinf(x) if missing else xp.isfinite(x)
    bad = ~fine.all(axis=1) if mask is None else ~fine.all(axis=1) & mask
    row = bad.argmax()
    # A reduction, since one row cannot be taken from an array that is sharded by rows.
    cells = fine[row] if xp is np else (fine | (xp.arange(len(x)) != row)[:, None]).all(axis=0)
    return xp.stack([bad.sum(), row, cells.argmin()])


@functools.lru_cache(maxsize=32)
def _on_device(shape: Any, dtype: Any, sharding: Any, missing: bool, masked: bool) -> Any:
    """A program that is freed when it is evicted, and runs at once even inside a `jit`."""
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    mask = jax.ShapeDtypeStruct(shape[:1], bool) if masked else None
    return jax.jit(functools.partial(_first_fault, jnp, missing)).lower(x, mask).compile()
