"""Turn what users pass into float arrays, and refuse what cannot be."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

AnyArray = jax.Array | np.ndarray


def is_concrete(*trees: Any) -> bool:
    """Whether this process can read every array in `trees`, so that values can be checked."""
    return not any(
        isinstance(leaf, jax.core.Tracer)
        or (
            isinstance(leaf, jax.Array)
            and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
        )
        for leaf in jax.tree.leaves(trees)
    )


def as_floats(x: Any, name: str) -> AnyArray:
    """`x` in float32 or float64. Host data stays on the host, where float64 survives."""
    if hasattr(x, "detach"):  # A torch tensor. NumPy takes neither its graph nor its bfloat16.
        x = x.detach().cpu()
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    if isinstance(x, list | tuple) and not is_concrete(x):
        x = jnp.asarray(x)
    if not isinstance(x, jax.Array):
        x = _host_numbers(x, name)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` is complex. Pass real and imaginary parts as separate columns.")
    if x.dtype in (np.float32, np.float64):
        return x
    if x.dtype.itemsize < 4:
        return x.astype(np.float32)
    return x.astype(float)


def _host_numbers(x: Any, name: str) -> np.ndarray:
    if type(x).__module__.startswith("ukpjax."):
        raise TypeError(f"`{name}` is a {type(x).__name__}, which cannot go here. Pass an array.")
    try:
        array = np.asarray(x)
        # Data frames with mixed column types arrive as objects.
        if array.dtype == object and not any(isinstance(v, str | bytes) for v in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a rectangular array of numbers with no missing value, but this "
            f"{type(x).__name__} cannot be read as one: {error}"
        ) from None
    if array.dtype.kind in "OSUTMm" or array.dtype.names:
        raise TypeError(
            f"`{name}` holds text or other values that are not numbers ({array.dtype}). "
            "Drop those columns or encode them as numbers."
        )
    return array


def as_rows(x: Any, name: str, *, finite: bool = True) -> AnyArray:
    """`x` as a float matrix with one row per input; later axes are flattened."""
    x = as_floats(x, name)
    if x.ndim == 0:
        raise ValueError(f"`{name}` is a scalar. Pass an array with one row per input.")
    width = int(np.prod(x.shape[1:]))
    if width == 0:
        raise ValueError(f"`{name}` has shape {x.shape}, with no columns. Pass at least one.")
    x = x.reshape(x.shape[0], width)
    if finite:
        check_finite(x, name)
    return x


def check_finite(x: AnyArray, name: str, mask: AnyArray | None = None) -> None:
    """Refuse NaN and infinity in the rows of a concrete matrix that `mask` keeps."""
    if not is_concrete(x, mask):
        return
    bad = ~np.isfinite(np.asarray(x)).all(axis=1)
    if mask is not None:
        bad &= np.asarray(mask)
    if bad.any():
        raise ValueError(
            f"`{name}` holds NaN or infinity, first in row {bad.argmax()} "
            f"({bad.sum()} of {len(bad)} rows). Drop or fill those rows."
        )
