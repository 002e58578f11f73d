"""Distances between all pairs of rows, without an n × n × width array in either direction."""

import copy
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.batching import batch_size
from ukpjax._linalg.devices import by_platform
from ukpjax._linalg.products import diagonal, matmul, unfused

Rows = Float[Array, "_ d"]

_NARROW = 4  # Up to this width, subtracting is as fast as a product, and does not cancel.
_SUBTRACTED = 32  # Up to this width, float32 subtracts even though that is slower.
_UNROLLED = 16  # Terms of the L1 distance that are added in one pass over memory.


class Pairs:
    """Two sets of rows, with the matrices that the terms of a kernel share.

    `y` is None where the rows are paired with themselves. `centred` rows have no offset to remove.
    """

    def __init__(self, x: Rows, y: Rows | None, centred: bool = False) -> None:
        self.x, self.y, self.centred = x, y, centred
        self.other = x if y is None else y
        self._subsets: dict[tuple[int, ...], Pairs] = {}

    def map(self, function: Any) -> "Pairs":
        """The pairs of `function(x)` and `function(y)`."""
        return Pairs(function(self.x), None if self.y is None else function(self.y))

    def fork(self) -> "Pairs":
        """A copy for use inside a branch, whose results cannot be shared outside it."""
        own = copy.copy(self)
        own._subsets = {}
        if "anchored" in vars(self):
            own.anchored = self.anchored.fork()
        return own

    def subset(self, columns: tuple[int, ...]) -> "Pairs":
        """The pairs on some columns; terms that use the same columns share the result."""
        if columns not in self._subsets:
            self._subsets[columns] = self.map(lambda rows: rows[:, np.array(columns)])
        return self._subsets[columns]

    @cached_property
    def anchored(self) -> "Pairs":
        """The same differences with the offset removed, which would otherwise cost digits.

        Measured from a real row, equal rows stay exactly equal. From the mean they need not: XLA
        may round it differently at each use.
        """
        anchor = lax.stop_gradient(self.other[:1].sum(axis=0, keepdims=True))
        return self if self.centred else self.map(lambda rows: rows - anchor)

    @cached_property
    def dots(self) -> Float[Array, "n m"]:
        return matmul(self.x, self.other.T)

    @cached_property
    def squared(self) -> Float[Array, "n m"]:
        pairs = self.anchored
        if self.x.shape[1] > _NARROW and not self.centred:
            # The product cancels least about the mean.
            mean = lax.stop_gradient(pairs.other.mean(axis=0, keepdims=True))
            pairs = pairs.map(lambda rows: rows - mean)
        # A product loses rows that are near each other and far from the mean, as in clusters. That
        # can leave a Gram matrix indefinite, which a solve cannot bear but a training step can.
        return _squared(pairs.x, pairs.y, _SUBTRACTED if pairs.x.dtype == np.float32 else _NARROW)

    @cached_property
    def manhattan(self) -> Float[Array, "n m"]:
        return _manhattan(self.x, self.y)


def gap(u: Array, v: Array) -> Array:
    """`u − v`, exactly 0 at a tie even if XLA fuses the scaling of `u` into the subtraction."""
    return jnp.where(u == v, 0, u - v)


def _zeros(x: Array, y: Array) -> Array:
    """One for each pair. Inside `shard_map`, a loop's start must vary by device as its end does."""
    return jnp.zeros_like(x[:0].sum() + y[:0].sum(), shape=(len(x), len(y)))


@jax.custom_jvp
def _manhattan(x: Array, y: Array | None) -> Array:
    other = x if y is None else y

    def add(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.abs(columns[0][:, None] - columns[1][None, :]), None

    zeros = _zeros(x, other)
    return by_platform(
        cpu=lambda: lax.scan(add, zeros, (x.T, other.T), unroll=_UNROLLED)[0],
        default=lambda: jnp.abs(x[:, None] - other[None]).sum(axis=-1),  # One fused reduction.
    )


@_manhattan.defjvp
def _manhattan_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Taken a row at a time, the backward pass only adds up arrays of the rows' own shape. A CPU
    # fuses that, and not a sum along an axis. The slope at a tie is 0.
    def moving(still: Array, rows: Array, slopes: Array) -> Array:
        rows, slopes, batch = rows.T, slopes.T, batch_size(rows.size or 1)

        @partial(jax.checkpoint, prevent_cse=False)
        def from_row(row: Array) -> Array:
            return (jnp.sign(gap(rows, row[:, None])) * slopes).sum(axis=0)

        return by_platform(
            cpu=lambda: lax.scan(lambda c, r: (c, from_row(r)), None, still, unroll=_UNROLLED)[1],
            default=lambda: lax.map(from_row, still, batch_size=batch),
        )

    (x, y), (dx, dy) = primals, tangents
    half = moving(x if y is None else y, x, dx)
    tangent = half.T + (half if y is None else moving(x, y, dy))
    return _manhattan(x, y), lax.optimization_barrier(tangent)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _squared(x: Array, y: Array | None, widest: int) -> Array:
    other = x if y is None else y
    if x.shape[1] <= _NARROW:
        return subtracted(gap, x.T, other.T)
    if x.shape[1] <= widest:
        # A loop keeps the sum apart from what follows it. Fused, the two are not vectorised.
        half, odd = -(-x.shape[1] // 2), ((0, x.shape[1] % 2), (0, 0))
        halves = [jnp.pad(rows.T, odd).reshape(2, half, len(rows)) for rows in (x, other)]
        zeros = _zeros(x, other)
        return lax.scan(
            lambda total, part: (total + subtracted(jnp.subtract, *part), None), zeros, halves
        )[0]
    dots = matmul(x, other.T)
    if y is None:  # Norms read off the same product make the diagonal exactly zero.
        norms = diagonal(dots)[:, None] + unfused(diagonal(dots))[None, :]
    else:
        norms = unfused((x * x).sum(1))[:, None] + unfused((y * y).sum(1))[None, :]
    out = norms - 2 * dots
    # What is left of equal rows is rounding, which a square root would magnify.
    # Reading this 0 from `dots` keeps XLA from working in place, where a CPU may not vectorise.
    zero = (dots[:1, :1] > jnp.inf).astype(out.dtype)
    return jnp.where(out < 4 * jnp.finfo(out.dtype).eps * norms, zero, out)


def subtracted(minus: Any, columns: Array, others: Array) -> Any:
    pairs = zip(columns, others, strict=True)
    return sum(jnp.square(minus(u[:, None], v[None, :])) for u, v in pairs)


@_squared.defjvp
def _squared_jvp(_: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The derivative of the unclamped formula, so second derivatives are right at x = y. The extra
    # column turns the backward pass's row sums into part of the product.
    (x, y), (dx, dy) = primals, tangents
    u, du = _squared_factors(x, dx)
    v, dv = (u, du) if y is None else _squared_factors(y, dy)
    half = matmul(du, v.T)
    wide = y is None and x.shape[1] > 64  # Only then is a transpose cheaper than a product.
    return _squared(x, y, _NARROW), half + (half.T if wide else matmul(u, dv.T))


def _squared_factors(x: Array, dx: Array) -> tuple[Array, Array]:
    ones = jnp.ones((len(x), 1), x.dtype)
    return jnp.hstack([x, ones]), 2 * jnp.hstack([-dx, (x * dx).sum(1, keepdims=True)])
