"""RSA and mutual nearest neighbours: measures on how the distances between rows are ordered."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ukpjax._compare.blocks import Measure
from ukpjax._compare.representations import filled, normalized, unit
from ukpjax._door import AnyArray
from ukpjax._linalg.products import packed
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._profiles import safe_sqrt

METRICS = ("correlation", "cosine", "euclidean")

_TIED = 16  # Squared distances within this many units of rounding are equal.
_TURNED = 4


def unit_rows(x: Float[AnyArray, "n d"], metric: str, xp: Any = jnp) -> Float[AnyArray, "n d"]:
    """Rows of unit length or zero, whose inner products are cosines or correlations."""
    if metric == "correlation":
        x = x - x[:, :1]  # Exact where the offset is large, and for a constant row.
        x = x - x.mean(axis=1, keepdims=True)
    largest = xp.abs(x).max(axis=1, keepdims=True)
    largest = lax.stop_gradient(largest) if xp is jnp else largest
    x = x / xp.where(largest == 0, 1, largest)
    return x / xp.sqrt(xp.where(largest == 0, 1, (x * x).sum(axis=1, keepdims=True)))


class _Ordering(Measure):
    """The cosine between two vectors, each a function of the distances between rows."""

    metric: str = eqx.field(static=True)

    def footprint(self, n: int) -> tuple[int, int]:
        return n * n, n * n

    def prepare(self, x: Array, weights: Array) -> Float[Array, "n n"]:
        """Squared distances; between rows of unit length, these are `2 (1 − cosine)`."""
        x = filled(x, weights)
        if self.metric == "euclidean":
            return Pairs(normalized(x, weights), None).squared
        rows = unit_rows(x, self.metric)
        # A row of zeros has no direction. It gets one of its own, at right angles to the rest.
        squares = Pairs(jnp.hstack([rows, ~rows.any(axis=1, keepdims=True)]), None).squared
        # The rounding of a row's offset turns its direction. Within that, two rows are the same.
        fixed = lax.stop_gradient(x)
        size = jnp.abs(fixed).max(axis=1)
        span = jnp.ptp(fixed, axis=1) if self.metric == "correlation" else size
        turn = jnp.where(span == 0, 0, _TURNED * jnp.finfo(x.dtype).eps * (1 + size / span))
        return jnp.where(squares <= jnp.square(turn[:, None] + turn[None, :]), 0, squares)


def _real_pairs(weights: Array) -> Bool[Array, "n n"]:
    keep = weights != 0
    return keep[:, None] & keep[None, :] & ~jnp.eye(len(weights), dtype=bool)


def _tied_with(squares: Array) -> tuple[Array, Array]:
    slack = _TIED * jnp.finfo(squares.dtype).eps * squares
    return squares - slack, squares + slack


def _direction(values: Array, squares: Array, weights: Array) -> Array:
    """`values` at unit length. Ordering would hide a NaN in what they came from."""
    sound = jnp.isfinite(squares.sum() + weights.sum())
    return jnp.where(sound, unit(values, jnp.square(values).sum()), jnp.nan)


class RSA(_Ordering):
    ranked: bool = eqx.field(static=True)

    def embed(self, prepared: Any, weights: Array) -> tuple[Any, Any]:
        values, real = packed(prepared), packed(_real_pairs(weights))
        if self.ranked:
            values = lax.stop_gradient(values)
            order, (low, high) = jnp.where(real, values, jnp.inf).sort(), _tied_with(values)
            ranks = jnp.searchsorted(order, low), jnp.searchsorted(order, high, side="right")
            values = ranks[0].astype(order.dtype) + ranks[1].astype(order.dtype)
        elif self.metric == "euclidean":
            values = safe_sqrt(values)
        least = lax.stop_gradient(jnp.where(real, values, jnp.inf).min())
        values = jnp.where(real & (values > _tied_with(least)[1]).any(), values - least, 0)
        values = jnp.where(real, values - values.sum() / real.sum(dtype=values.dtype), 0)
        return _direction(values, prepared, weights), None


class MutualNeighbours(_Ordering):
    k: int = eqx.field(static=True)

    def embed(self, prepared: Any, weights: Array) -> tuple[Any, Any]:
        real = _real_pairs(weights)
        squares = jnp.where(real, lax.stop_gradient(prepared), jnp.inf)
        last = -lax.top_k(-squares, self.k)[0][:, -1:]
        low, high = _tied_with(last)
        inside = squares < low
        tied = ~inside & (squares <= high)
        places, rivals = (x.sum(axis=1, keepdims=True, dtype=last.dtype) for x in (inside, tied))
        shares = jnp.where(tied, (self.k - places) / jnp.maximum(rivals, 1), inside)
        shares = jnp.where(real & prepared.any(), shares, 0)  # Equal rows have no neighbours.
        enough = jnp.where((weights != 0).sum() > self.k, weights, jnp.nan)
        return _direction(shares.ravel(), prepared, enough), None
