"""Where work in float64 runs, and what rounding allows in either precision."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from ukpjax._linalg.devices import device_of, float64_device


def working_dtype() -> np.dtype:
    """Float64 inside `jax.enable_x64()`, and otherwise float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Compute in float64: on `float64_device`, unless the user has turned it on for their own."""
    device = device_of(None) if working_dtype() == np.float64 else float64_device()
    moved = device != device_of(None)  # Naming the default device would trace everything again.
    with jax.enable_x64(), jax.default_device(device) if moved else contextlib.nullcontext():
        yield


def smallest_nugget(n: int, dtype: np.dtype) -> float:
    """About what rounding takes from the eigenvalues of n rows' Gram matrix with unit diagonal."""
    return float(np.finfo(dtype).eps) * max(32, n / 16)
