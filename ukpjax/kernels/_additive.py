"""Sums of one-column kernels, each at the cost of one term."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.products import matmul
from ukpjax.kernels._base import by_name
from ukpjax.kernels._pairs import Pairs, gap
from ukpjax.kernels._parameters import from_log, to_log
from ukpjax.kernels._stationary import Stationary, per_column

Profile = Callable[[Array], tuple[Array, Array]]


class Additive(Stationary):
    """`Σⱼ wⱼ exp(−|xⱼ − yⱼ|/lengthscaleⱼ)`: a rough function of each column, added up.

    `lengthscale` and `weight` are each a scalar or one per column. The weights are scaled to sum
    to 1, so give one per column if they are to be learned.
    """

    log_weight: Any
    _derivatives = 0.0

    def __init__(self, lengthscale: ArrayLike = 1.0, weight: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale)
        self.log_weight = to_log(weight, "weight")

    @property
    def weight(self) -> Float[Array, "..."]:
        weight = from_log(self.log_weight)
        return weight / weight.sum()

    @staticmethod
    def _profile(apart: Array) -> tuple[Array, Array]:
        """The value at a scaled difference, and how fast its logarithm falls: 0 at a tie."""
        return jnp.exp(-jnp.abs(apart)), jnp.sign(apart)

    def _evaluate(self, pairs: Pairs) -> Array:
        scaled = self._scaled(pairs)
        weight = per_column(self.weight, "weight", pairs)[0]
        weight = jnp.broadcast_to(weight, pairs.x.shape[1:])
        return _summed(self._profile, scaled.x, scaled.y, weight / weight.sum())

    def _free_numbers(self, n: Any) -> Any:
        # A column of no weight needs no description, nor does its lengthscale.
        needed = jnp.log1p(n * self.weight**2) / jnp.log1p(n)
        return super(Stationary, self)._free_numbers(n) * needed.mean()

    def formula(self, names: Sequence[str] | None = None) -> str:
        weight, scale = by_name(self.weight, names), by_name(self.lengthscale, names)
        return f"{type(self).__name__}(lengthscale={scale}, weight={weight})"


class SmoothAdditive(Additive):
    """`Σⱼ wⱼ exp(−(xⱼ − yⱼ)²/2 lengthscaleⱼ²)`: `Additive`, smooth in each column."""

    _derivatives = math.inf

    @staticmethod
    def _profile(apart: Array) -> tuple[Array, Array]:
        return jnp.exp(-0.5 * jnp.square(apart)), apart


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(profile: Profile, x: Array, y: Array | None, weight: Array) -> Array:
    # A row at a time stays in the cache and is vectorised: four times as fast as by columns.
    columns = (x if y is None else y).T

    def of_row(row: Array) -> Array:
        return matmul(weight, profile(gap(row[:, None], columns))[0])

    return batch_map(of_row, x, entries=max(columns.size, 1))


@_summed.defjvp
def _summed_jvp(profile: Profile, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, y, weight), (dx, dy, dweight) = primals, tangents

    def moving(rows: Array, slopes: Array, still: Array) -> Array:
        """The change as `rows` move, and half of that with the weights."""
        columns = still.T

        @partial(jax.checkpoint, prevent_cse=False)
        def of_row(row: Array, slope: Array) -> Array:
            values, falling = profile(gap(row[:, None], columns))
            return matmul(dweight / 2, values) - matmul(weight * slope, falling * values)

        return batch_map(of_row, rows, slopes, entries=max(columns.size, 1))

    half = moving(x, dx, x if y is None else y)
    return _summed(profile, x, y, weight), half + (half if y is None else moving(y, dy, x)).T
