"""Offsets and scales of training data."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ukpjax.kernels import Kernel


def offset_of(x: Any, kernel: Kernel) -> Float[np.ndarray, " d"]:
    """What to subtract from float64 host data, if `kernel` allows, before it is cast to float32."""
    if isinstance(x, np.ndarray) and x.dtype == np.float64:
        return np.where(kernel._shiftable(x.shape[1]), x.mean(axis=0), 0).astype(np.float32)
    return np.zeros(x.shape[1], np.float32)


def without_offset(x: Any, kernel: Kernel) -> Any:
    """`x` less its `offset_of`."""
    return x - offset_of(x, kernel)[None] if isinstance(x, np.ndarray) else x


def shift_and_scale(
    rows: Float[np.ndarray, "n d"],
) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, " d"]]:
    """Each column's mean and standard deviation in float64; 0 if it varies only by rounding."""
    # Measuring from the first row makes a constant column exactly zero.
    offsets = rows - rows[0]
    reach = np.abs(offsets).max(axis=0)
    # Dividing by the reach first keeps the squares from overflowing or vanishing.
    spread = reach * (offsets / np.where(reach > 0, reach, 1)).std(axis=0)
    real = reach > 4 * np.finfo(np.float64).eps * np.abs(rows[0])
    return rows[0] + offsets.mean(axis=0), np.where(real, spread, 0)
