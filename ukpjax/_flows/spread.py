"""How a model's error bars widen and narrow, with the input and with the level that it predicts.

The log of the factor is a sum of a few smooth steps, fitted to the leave-one-out z-scores. A step
must pay for its own description, so a table of even noise gets none.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ukpjax._door import AnyArray
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.products import matmul
from ukpjax._pytrees import Stored
from ukpjax.kernels._levels import Levels

_COLUMN_KNOTS = np.array([-1, 0, 1], np.float32)
LEVEL_QUANTILES = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
_UPDATES = 64
_LARGEST_LOG = 3.0


class Spread(Stored):
    """A new observation has variance `factor² · (doubt · σ² + nugget)`, for each of k outputs."""

    levels: Levels  # The features of a row.
    knots: Float[AnyArray, "k 7"]  # Quantiles of the predictions.
    # The least and greatest σ² + nugget in training. Past them, bars follow the kernel.
    bounds: Float[AnyArray, "k 2"]
    coefficients: Float[AnyArray, "k steps"]  # With the constant last.
    nugget: Float[AnyArray, " k"]
    doubt: Float[AnyArray, " k"]  # Above 1, because the kernel itself was estimated.

    def factor(self, x: Float[Array, "q d"], mean: Array, latent: Array) -> Float[Array, "q k"]:
        shared, own = _by_input(self.levels, x), self._by_output(mean, latent + self.nugget[None])
        first, rest = jnp.split(self.coefficients.astype(x.dtype), [shared.shape[1]], axis=1)
        logs = matmul(shared, first.T) + (own * rest[:, None]).sum(axis=2).T
        return jnp.exp(jnp.clip(logs, -_LARGEST_LOG, _LARGEST_LOG))

    def observed(self, x: Array, mean: Array, latent: Array) -> Float[Array, "q k"]:
        """The variance of a new observation."""
        total = self.doubt[None] * latent + self.nugget[None]
        return (jnp.square(self.factor(x, mean, latent)) * total).astype(x.dtype)

    def _by_output(self, mean: Array, variance: Array) -> Float[Array, "k q 7"]:
        knots, bounds = self.knots[:, None], jnp.log(self.bounds)[:, None]
        widths = jnp.maximum(knots[..., 2:] - knots[..., :-2], 1e-3) / 2
        steps = jnp.tanh((mean.T[..., None] - knots[..., 1:-1]) / widths)
        logs = jnp.clip(jnp.log(variance.T[..., None]), bounds[..., :1], bounds[..., 1:])
        parts = steps, logs - bounds[..., :1], jnp.ones_like(logs)
        return jnp.concatenate(parts, axis=2, dtype=mean.dtype)


def step_count(levels: Levels) -> int:
    return len(_COLUMN_KNOTS) * len(levels.columns) + len(LEVEL_QUANTILES)


def _by_input(levels: Levels, x: Array) -> Float[Array, "q steps"]:
    offsets = levels.expanded(x)[:, :, None] - _COLUMN_KNOTS[None, None].astype(x.dtype)
    return jnp.tanh(1.5 * offsets).reshape(len(x), -1)


def fitted_steps(
    spread: Spread, x: Array, mean: Array, variance: Array, z: Array, used: Bool[Array, "n k"]
) -> tuple[Float[Array, "k steps"], Float[Array, "n k"]]:
    """The coefficients that explain the size of the z-scores, and each row's factor."""
    shared = _by_input(spread.levels, x)

    def of_output(own: Array, z: Array, used: Array) -> tuple[Array, Array]:
        return _stagewise(jnp.hstack([shared, own[:, :-1]]), jnp.abs(z), used.astype(x.dtype))

    own = spread._by_output(mean, variance)
    coefficients, logs = batch_map(of_output, own, z.T, used.T, entries=shared.size)
    return coefficients, jnp.exp(jnp.clip(logs.T, -_LARGEST_LOG, _LARGEST_LOG))


def _stagewise(steps: Array, sizes: Array, used: Array) -> tuple[Array, Array]:
    """Fisher scoring for a Laplace likelihood, which heavy tails sway little, step by step."""
    n = jnp.maximum(used.sum(), 1)
    centres = matmul(used, steps) / n
    steps = steps - centres[None]
    # A step that few rows feel is shrunk as if a few more had shown nothing.
    information = matmul(used, jnp.square(steps)) + 4
    price = jnp.log(n) / 2 + np.log(steps.shape[1])

    def update(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, logs = state
        ratios = used * sizes * jnp.exp(-logs)
        ratios = used * (jnp.minimum(n * ratios / jnp.maximum(ratios.sum(), 1e-30), 8) - 1)
        slopes = matmul(ratios, steps)
        gains = slopes**2 / (2 * information * jnp.maximum(jnp.square(ratios).sum() / n, 0.1))
        gains -= jnp.where(coefficients == 0, price, 0)
        best = gains.argmax()
        move = jnp.where(gains[best] > 0, jnp.clip(slopes[best] / information[best], -0.3, 0.3), 0)
        return coefficients.at[best].add(move), logs + move * steps[:, best]

    start = jnp.zeros_like(centres), jnp.zeros_like(sizes)
    coefficients, logs = lax.fori_loop(0, _UPDATES, update, start)
    return jnp.append(coefficients, -matmul(centres, coefficients)), logs
