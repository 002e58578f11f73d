"""Offsets and scales of data: found and applied in float64 on the host, or on the data's device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import AnyArray, fetched, is_concrete
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel


def as_scalar(value: ArrayLike) -> Any:
    """A setting as an array, so that a new value compiles nothing."""
    return value if isinstance(value, jax.Array) else np.asarray(value, float)


def namespace(*arrays: Any) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def offset_of(x: Any, kernel: Kernel) -> Float[np.ndarray, " d"]:
    """What to subtract from float64 host data, if `kernel` allows, before it is cast to float32."""
    if isinstance(x, np.ndarray) and x.dtype == np.float64:
        return np.where(kernel._shiftable(x.shape[1]), x.mean(axis=0), 0).astype(np.float32)
    return np.zeros(x.shape[1], np.float32)


def without_offset(x: Any, kernel: Kernel) -> Any:
    return x - offset_of(x, kernel)[None] if isinstance(x, np.ndarray) else x


def shift_and_scale(rows: Float[AnyArray, "n d"], eps: Any = 0.0, weights: Any = None) -> Any:
    """Each column's mean and standard deviation; the second is 0 if it varies only by rounding.

    They are in float64 unless traced. `eps` is the precision of the type that each column came in,
    as in `Schema.eps`. A NaN takes no part.
    """
    weights = np.ones(len(rows)) if weights is None else weights / weights.max()
    if namespace(rows, weights) is np:
        moments = _moments(rows.astype(np.float64, copy=False), weights, np)
    else:
        moments = fetched(_device_moments(rows, weights.astype(rows.dtype), jnp))
    xp = namespace(*moments)
    first, mean, spread, reach = (moment.astype(float) for moment in moments)
    rounding = np.maximum(2 * np.asarray(eps), 4 * np.finfo(np.float64).eps) * xp.abs(first)
    return first + mean, xp.where(reach > rounding, spread, 0)


def _moments(rows: Any, weights: Any, xp: Any) -> tuple[Any, ...]:
    present = ~xp.isnan(rows)
    shares = xp.where(present, weights[:, None], 0)
    shares /= xp.maximum(shares.sum(axis=0, keepdims=True), xp.finfo(rows.dtype).tiny)
    # Measuring from the first value makes a constant column exactly zero.
    first = xp.take_along_axis(xp.where(present, rows, 0), present.argmax(axis=0)[None], axis=0)
    offsets = xp.where(present, rows - first, 0)
    reach = xp.abs(offsets).max(axis=0)
    # Dividing by the reach first keeps the sums and squares from overflowing or vanishing.
    unit = offsets / xp.where(reach > 0, reach, 1)[None]
    mean = (shares * unit).sum(axis=0)
    spread = xp.sqrt((shares * xp.square(unit - mean[None])).sum(axis=0))
    return first[0], reach * mean, reach * spread, reach


_device_moments = compiled(_moments)


def standardised(rows: Any, shift: Any, scale: Any) -> Any:
    """`(rows − shift) / scale`, where the rows are. An offset costs them no digits."""
    if not is_concrete(shift, scale):
        return (rows - shift[None]) / scale[None]
    shift, scale = (np.asarray(a, np.float64) for a in jax.device_get((shift, scale)))
    if isinstance(rows, np.ndarray):
        return (rows - shift) / scale
    coarse = shift.astype(np.float32)
    return _standardised(rows, coarse, shift - coarse, scale)


@compiled
def _standardised(rows: Array, coarse: Any, fine: Any, scale: Any) -> Array:
    return ((rows - coarse[None]) - fine[None]) / scale[None]
