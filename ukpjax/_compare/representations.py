"""Weigh and normalise the rows of a representation."""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._door import AnyArray, is_concrete
from ukpjax.kernels import Kernel

ROUNDING = 32  # Rows that differ by fewer units of rounding are equal.


def is_host64(x: AnyArray) -> TypeGuard[np.ndarray]:
    return isinstance(x, np.ndarray) and x.dtype == np.float64


def for_device(
    x: AnyArray, mask: AnyArray | None, kernel: Kernel, normalize: bool | str
) -> AnyArray:
    """Take offset and scale off float64 host data, before a cast to float32 destroys it."""
    if not (is_host64(x) and is_concrete(mask)):
        return x
    if mask is not None:
        keep = jax.device_get(mask)
        x = np.where(keep[:, None], x, x[keep.argmax()])
    if not normalize:
        return x - kernel._shiftable(x.shape[1]) * x[0]
    origin = least_row(x, len(x), np)
    x = x - origin
    sizes = np.maximum(x.max(axis=1), -x.min(axis=1))
    if sizes.max() > 1e6 * (noise := ROUNDING * np.spacing(np.abs(origin).max())):
        x[sizes <= noise] = 0  # Once the offset is gone, they would pass for a bulk of their own.
    x /= sizes.max() or 1
    return x


def least_row(x: AnyArray, count: Any, xp: Any) -> AnyArray:
    """The smallest of the first `count` rows. Subtracting a huge one would cost the rest digits."""
    sizes = xp.maximum(x.max(axis=1), -x.min(axis=1))
    return x[xp.where((xp.arange(len(x)) < count) & xp.isfinite(sizes), sizes, xp.inf).argmin()]


def common_dtype(*arrays: Any) -> Any:
    """The type that JAX, in its present mode, computes these arrays in."""
    return jax.dtypes.canonicalize_dtype(np.result_type(*(x.dtype for x in arrays)))


def row_weights(mask: AnyArray | None, n: int, dtype: Any) -> Float[Array, " n"]:
    """Each row's share of the sample: 0 if masked, and NaN if fewer than two rows remain."""
    if mask is None:
        return jnp.full(n, 1 / n, dtype)
    keep = jnp.asarray(mask, dtype)
    return keep / jnp.where(keep.sum() >= 2, keep.sum(), jnp.nan)


def filled(x: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "n d"]:
    """`x` with a real row in place of each masked one, which may hold anything."""
    return jnp.where(weights[:, None] == 0, x[jnp.argmax(weights)][None], x)


def normalized(x: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "n d"]:
    """Centred rows of mean squared norm 1; all zeros if the rows are equal."""
    # Subtracting a row is exact where the offset is large, and dividing by the largest entry keeps
    # squares in range. The result depends on neither, so neither needs a gradient.
    x = x - lax.stop_gradient(x[:1])
    largest = lax.stop_gradient(jnp.abs(x).max())
    x = x / jnp.where(largest == 0, 1, largest)
    x = x - (weights[:, None] * x).sum(axis=0, keepdims=True)
    return unit(x, (weights * (x * x).sum(axis=1)).sum())


def unit(x: Array, square: Array) -> Array:
    """`x / √square`, or 0 where `square` is."""
    return x * jnp.where(square == 0, 0, lax.rsqrt(jnp.where(square == 0, 1, square)))
