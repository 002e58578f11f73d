"""Error bars, from the errors that a fit makes on rows that it leaves out."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from ukpjax._flows.spread import LEVEL_QUANTILES, Spread, fitted_steps, step_count
from ukpjax.kernels._levels import Levels

_FEWEST_ROWS = 50  # From which to learn how the noise varies.
_ENTRIES = 2**24  # In the matrix of rows and steps.


class Errors(NamedTuple):
    """On the first rows of a sample, in the kernel's own scale. `latent` leaves out the noise."""

    mean: Float[np.ndarray, "n k"]
    residuals: Float[np.ndarray, "n k"]
    latent: Float[np.ndarray, "n k"]
    used: Bool[np.ndarray, "n k"]


def calibrated(
    errors: Errors,
    x: Float[Array, "n d"],
    levels: Levels,
    nugget: Float[np.ndarray, " k"],
    scales: Float[np.ndarray, " k"],
    parameters: float,
    *,
    varying: bool,
) -> tuple[Float[np.ndarray, " k"], Spread]:
    """The factor from the kernel's deviation to y's, and the `Spread`.

    `scales` are the kernel's variance where declared noise fixes it, and otherwise 0.
    """
    if len(x) > (most := _ENTRIES // step_count(levels) + _FEWEST_ROWS):
        errors, x = Errors(*(a[:most] for a in errors)), x[:most]
    k, used, declared = len(nugget), errors.used, scales > 0
    variance = errors.latent + nugget
    knots = _quantiles(errors.mean, used, LEVEL_QUANTILES)
    bounds, flat = _quantiles(variance, used, [0.01, 0.99]), np.zeros((k, step_count(levels)))
    doubt = _doubt(used.sum(axis=0), parameters)
    spread = Spread(levels, *(a.astype(x.dtype) for a in (knots, bounds, flat, nugget, doubt)))
    z, factors = np.abs(errors.residuals) / np.sqrt(variance), np.ones_like(variance)
    if varying and used.sum(axis=0).min() >= _FEWEST_ROWS:
        known = (a.astype(x.dtype) for a in (errors.mean, variance, z))
        steps, factors = jax.device_get(fitted_steps(spread, x, *known, used & ~declared))
        spread = dataclasses.replace(spread, coefficients=steps)

    # The least scale at which the z-scores have variance ≤ 1, and 95% of them lie in ±1.96.
    z = z / factors
    tail = _quantiles(z, used, [0.95], "higher")[:, 0] / 1.96
    fitted = np.maximum(np.sqrt(np.mean(z**2, axis=0, where=used)), tail)
    return np.where(declared, np.sqrt(scales), fitted), spread


def _doubt(n: np.ndarray, parameters: float) -> np.ndarray:
    """How much larger σ² is at new rows than leave-one-out says: each row helped tune the kernel.

    It is Akaike's final prediction error, times what Student's t adds to a 95% interval.
    """
    p = np.minimum(parameters + 1, n / 2)
    return (n + p) / (n - p) * (1 + 1.25 / (n - p)) ** 2


def _quantiles(values: np.ndarray, used: np.ndarray, at: Any, method: Any = "linear") -> np.ndarray:
    pairs = zip(values.T, used.T, strict=True)
    return np.stack([np.quantile(column[kept], at, method=method) for column, kept in pairs])
