"""Error bars, from the errors that a fit makes on rows that it leaves out."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ukpjax._flows.proximal import leaf_name
from ukpjax._flows.sample import Sample, measured, ungrouped
from ukpjax._flows.spread import LEVEL_QUANTILES, Spread, fitted_steps, step_count
from ukpjax._linalg.programs import compiled
from ukpjax._regression.solution import LeftOut
from ukpjax.kernels import Dictionary, Kernel, trainable
from ukpjax.kernels._levels import Levels

_FEWEST_ROWS = 50  # From which to learn how the noise varies.
_ENTRIES = 2**24  # In the matrix of rows and steps.


class Calibration(NamedTuple):
    """By output, in the kernel's own scale."""

    factor: Float[Array, " k"]  # From the kernel's deviation to standardised y's.
    spread: Spread
    error: Float[Array, " k"]  # The root mean square of the errors.
    noise_share: Float[Array, " k"]  # The nugget's mean share in their variances.


@partial(compiled, hurried=True)
def calibrated(
    kernel: Dictionary,
    sample: Sample,
    left_out: LeftOut,
    levels: Levels,
    noise: tuple[Array, Array, Array],
    held: Array,
    varying: Array,
) -> Calibration:
    """From the first `held` rows, which the kernel was not trained on; from all if that is 0.

    `noise` holds each group's nugget; the kernel's variance where declared noise fixes it, and
    otherwise 0; and the mean weight of a row. If `varying`, the bars follow the noise.
    """
    size = min(left_out.variances.shape[1], _ENTRIES // step_count(levels) + _FEWEST_ROWS)
    sample = Sample(sample.x[:size], sample.y[:, :size], sample.roots[:, :size], sample.noise)
    y, x = ungrouped(measured(kernel, sample).y), sample.x
    roots = jnp.broadcast_to(sample.roots.T, y.shape)
    nugget, scales = (jnp.broadcast_to(a, y.shape[1:]) for a in noise[:2])
    used = (roots > 0) & ((held == 0) | (jnp.arange(size) < held))[:, None]
    n, declared, roots = used.sum(axis=0, dtype=y.dtype), scales > 0, jnp.where(roots > 0, roots, 1)

    residuals: Any = ungrouped(left_out.residuals[:, :size]) / roots
    mean: Any = y / roots - residuals - left_out.intercept.reshape(1, -1)
    latent = jnp.maximum(left_out.variances.T[:size] - nugget[None], 0) / roots**2
    # Declared noise is that of a row of weight 1, and learned noise that of the mean row.
    nugget = jnp.where(declared, nugget * noise[2], nugget)
    variance = latent + nugget[None]
    doubt = _doubt(n, jnp.where(held == 0, _tuned(kernel, n.max()), 0)).astype(y.dtype)
    knots = _quantiles(mean, used, LEVEL_QUANTILES)
    bounds = _quantiles(variance, used, [0.01, 0.99])
    spread = Spread(levels, knots, bounds, jnp.zeros((len(n), step_count(levels))), nugget, doubt)
    z = jnp.abs(residuals) / jnp.sqrt(variance)
    learning = used & (varying & ~declared & (n >= _FEWEST_ROWS))[None]
    steps, factors = fitted_steps(spread, x, mean, variance, z, learning)

    def average(values: Array) -> Array:
        return jnp.where(used, values, 0).sum(axis=0) / n

    # The least scale at which the z-scores have variance ≤ 1, and 95% of them lie in ±1.96.
    z = z / factors
    fitted = jnp.maximum(jnp.sqrt(average(z**2)), _quantiles(z, used, [0.95])[:, 0] / 1.96)
    factor = jnp.where(declared, jnp.sqrt(scales), fitted)
    error, share = jnp.sqrt(average(residuals**2)), average(nugget[None] / variance)
    return Calibration(factor, dataclasses.replace(spread, coefficients=steps), error, share)


def _tuned(kernel: Dictionary, n: Array) -> Array:
    """How many numbers the rows decided. A lengthscale that is cheap to describe counts in full."""

    def of_term(term: Kernel) -> Array:
        leaves = jax.tree.leaves_with_path(eqx.filter(term, trainable(term)))
        lengths = sum(leaf.size for path, leaf in leaves if leaf_name(path) == "log_lengthscale")
        return 1.0 + jnp.maximum(term._free_numbers(n), lengths)

    return jnp.where(kernel.theta != 0, jnp.stack(list(map(of_term, kernel.terms))), 0).sum()


def _doubt(n: Array, parameters: Array) -> Array:
    """How much larger σ² is at new rows than leave-one-out says: each row helped tune the kernel.

    It is Akaike's final prediction error, times what Student's t adds to a 95% interval.
    """
    p = jnp.minimum(parameters + 1, n / 2)
    return (n + p) / (n - p) * (1 + 1.25 / (n - p)) ** 2


def _quantiles(values: Array, used: Bool[Array, "n k"], at: Any) -> Float[Array, "k q"]:
    """Each is a value that was seen: the next higher one."""
    ranks = jnp.ceil(np.array([at], np.float32) * (used.sum(axis=0, dtype=np.float32)[:, None] - 1))
    ordered = jnp.sort(jnp.where(used, values, jnp.inf).T, axis=1, stable=False)
    return jnp.take_along_axis(ordered, ranks.astype(np.int32), axis=1, mode="clip")
