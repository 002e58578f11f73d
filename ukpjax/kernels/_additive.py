"""A sum of one-column kernels, at the cost of one term."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.products import matmul
from ukpjax.kernels._base import by_name
from ukpjax.kernels._pairs import Pairs, gap
from ukpjax.kernels._parameters import from_log, to_log
from ukpjax.kernels._stationary import Stationary, per_column


class Additive(Stationary):
    """`Σⱼ wⱼ exp(−|xⱼ − yⱼ|/lengthscaleⱼ)`: a rough function of each column, added up.

    `lengthscale` and `weight` are each a scalar or one per column. The weights are scaled to sum
    to 1, so give one per column if they are to be learned.
    """

    log_weight: Any
    _derivatives = 0

    def __init__(self, lengthscale: ArrayLike = 1.0, weight: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale)
        self.log_weight = to_log(weight, "weight")

    @property
    def weight(self) -> Float[Array, "..."]:
        weight = from_log(self.log_weight)
        return weight / weight.sum()

    def _evaluate(self, pairs: Pairs) -> Array:
        scaled = self._scaled(pairs)
        weight = per_column(self.weight, "weight", pairs)[0]
        weight = jnp.broadcast_to(weight, pairs.x.shape[1:])
        return _summed(scaled.x, scaled.y, weight / weight.sum())

    def _free_numbers(self, n: int) -> float:
        # A column of no weight needs no description, nor does its lengthscale.
        needed = np.log1p(n * np.asarray(self.weight) ** 2) / np.log1p(n)
        return super()._free_numbers(n) * float(needed.mean())

    def formula(self, names: Sequence[str] | None = None) -> str:
        weight, scale = by_name(self.weight, names), by_name(self.lengthscale, names)
        return f"Additive(lengthscale={scale}, weight={weight})"


@jax.custom_jvp
def _summed(x: Array, y: Array | None, weight: Array) -> Array:
    # A row at a time stays in the cache and is vectorised: four times as fast as by columns.
    columns = (x if y is None else y).T

    def of_row(row: Array) -> Array:
        return matmul(weight, jnp.exp(-jnp.abs(gap(row[:, None], columns))))

    return batch_map(of_row, x, entries=max(columns.size, 1))


@_summed.defjvp
def _summed_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (x, y, weight), (dx, dy, dweight) = primals, tangents

    def moving(rows: Array, slopes: Array, still: Array) -> Array:
        """The change as `rows` move, and half of that with the weights. A tie has slope 0."""
        columns = still.T

        @partial(jax.checkpoint, prevent_cse=False)
        def of_row(row: Array, slope: Array) -> Array:
            apart = gap(row[:, None], columns)
            values = jnp.exp(-jnp.abs(apart))
            return matmul(dweight / 2, values) - matmul(weight * slope, jnp.sign(apart) * values)

        return batch_map(of_row, rows, slopes, entries=max(columns.size, 1))

    half = moving(x, dx, x if y is None else y)
    return _summed(x, y, weight), half + (half if y is None else moving(y, dy, x)).T
