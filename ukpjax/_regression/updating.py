"""Conditioning a fitted predictor on more rows, each in time O(n²).

Its arrays end in spare places that hold zeros, so that a new row changes no shape.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._flows.ridge import KernelRidge
from ukpjax._flows.sample import grouped, padded_size, ungrouped
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.devices import check_memory, device_of
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels._measured import nugget_scale

_AT_ONCE = 16
_DOUBT = 128  # Units of rounding. With 32 it is stable too, but may claim too small an error.


def updated(
    ridge: KernelRidge, used: int, x: np.ndarray, y: np.ndarray, nugget: Float[np.ndarray, " k"]
) -> KernelRidge:
    """With the rows `x` after the first `used`. A NaN in `y` is no observation."""
    if (needed := used + len(x)) > len(ridge.x):
        size = max(padded_size(needed + min(needed // 2, 256)), 128)
        entries = ridge.whitener.size * (size / len(ridge.x)) ** 2
        what, remedy = f"A model of {needed:,} rows", "Fit it again, with `rank=`."
        check_memory(int(3 * entries * ridge.x.dtype.itemsize), what, remedy, device_of(ridge))
        ridge = _grown(ridge, size - len(ridge.x))
    with np.errstate(over="ignore"):
        x, y, nugget = (a.astype(ridge.x.dtype) for a in (x, y, nugget))
    for first in range(0, len(x), _AT_ONCE):
        batch = (np.resize(a[first : first + _AT_ONCE], (_AT_ONCE, a.shape[1])) for a in (x, y))
        counts = np.array([used + first, min(len(x) - first, _AT_ONCE)], np.int32)
        ridge = _absorbed(ridge, counts, *batch, nugget)
    return ridge


@compiled
def _grown(ridge: KernelRidge, more: int) -> KernelRidge:
    x = jnp.pad(ridge.x, ((0, more), (0, 0)), mode="edge")
    weights = jnp.pad(ridge.weights, ((0, more), (0, 0)))
    whitener = jnp.pad(ridge.whitener, [(0, 0)] * (ridge.whitener.ndim - 2) + [(0, more)] * 2)
    return dataclasses.replace(ridge, x=x, weights=weights, whitener=whitener)


@partial(compiled, hurried=True)
def _absorbed(ridge: KernelRidge, counts: Array, x: Array, y: Array, nugget: Array) -> KernelRidge:
    """Each row adds a row to the whitener: a step of Cholesky's method, on the inverse factor."""
    (used, count), size = counts, len(ridge.x)
    whiteners = ridge.whitener.reshape(-1, *ridge.whitener.shape[-2:])
    groups, offset = len(whiteners), whiteners.shape[1] - size
    places = jnp.where(jnp.arange(len(x)) < count, used + jnp.arange(len(x)), size)
    support, kernel = jnp.asarray(ridge.x).at[places].set(x, mode="drop"), ridge.kernel  # type: ignore[arg-type]
    crosses, priors = kernel(x, support), kernel.diag(x)
    sizes, diagonal = nugget_scale(kernel, x), kernel.diag(support)

    def of_group(whitener: Array, weights: Array, energy: Array, y: Array, nugget: Array) -> tuple:
        def absorb(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            whitener, weights, energy = state
            seen = matmul(whitener, crosses[i])
            # The new row sums earlier ones, which are huge and cancel where rows crowd. Rounding
            # leaves a variance this uncertain, and dividing by less would magnify it at each step.
            summed = matmul(jnp.square(seen), matmul(jnp.square(whitener), diagonal))
            rounding = jnp.finfo(x.dtype).eps * (4 * priors[i] + _DOUBT * summed)
            latent = jnp.maximum(priors[i] - jnp.square(seen).sum(), rounding)
            variance = latent + sizes[i] * nugget[0]
            present = ~jnp.isnan(y[i]).any()
            scale = jnp.where(present, lax.rsqrt(variance), 0)
            row = scale * (-matmul(seen, whitener)).at[used + i].add(1)
            surprise = jnp.where(present, scale * (y[i] - matmul(crosses[i], weights)), 0)
            weights += row[:, None] * surprise[None]
            return whitener.at[offset + used + i].set(row), weights, energy + surprise**2

        return lax.fori_loop(0, count, absorb, (whitener, weights, energy))

    parts = grouped(ridge.weights, groups), jnp.square(ridge.norm).reshape(groups, -1)
    new = grouped(y, groups), nugget.reshape(groups, -1)
    whiteners, weights, energy = batch_map(of_group, whiteners, *parts, *new)
    weights, whitener = ungrouped(weights), whiteners.reshape(ridge.whitener.shape)
    norm = jnp.sqrt(energy).ravel()
    return dataclasses.replace(ridge, x=support, weights=weights, whitener=whitener, norm=norm)
