"""Rules that are linear in their weights: a polynomial plus a kernel on a few centres.

A Gram matrix squares the condition number, which stops a kernel at errors near 1e-8. These are
fitted by orthogonal factors of their features, and reach the precision of the data.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import lapack, qr, solve_triangular

from ukpjax._flows.precision import in_float64
from ukpjax._flows.sample import padded_size
from ukpjax._flows.units import shift_and_scale
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Dictionary, Polynomial

Matrix = Float[np.ndarray, "_ _"]

_CENTRES = 256
_CHUNK = 64  # Rows of a learned kernel at once.


def monomials(z: Float[Any, "n p"], degree: int, xp: Any = np) -> Float[Any, "n q"]:
    """Every product of up to `degree` columns of z/2, by rising degree. Most lie within ±1."""
    z = z.T / 2
    blocks = [xp.ones((1, z.shape[1]), z.dtype), z][: degree + 1]
    for order in range(2, degree + 1):
        earlier, column = _factors(len(z), order)
        blocks.append(blocks[-1][earlier] * z[column])
    return xp.concatenate(blocks).T


class PlainPolynomial(Polynomial):
    """The polynomial kernel without its multinomial coefficients: every monomial weighs alike."""

    def __init__(self, degree: int) -> None:
        Polynomial.__init__(self, degree, 1.0, 2.0)

    def gram(self, x: Float[Array, "n p"], y: Float[Array, "m p"]) -> Float[Array, "n m"]:
        x, y = (monomials(2 * rows / self.lengthscale, self.degree, jnp) for rows in (x, y))
        return matmul(x, y.T)


def monomial_count(width: int, degree: int) -> int:
    return math.comb(width + degree, degree)


@functools.cache
def _factors(width: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Each monomial of this degree as one of the degree below, times a column."""
    last = np.arange(width) if degree == 2 else _factors(width, degree - 1)[1]
    earlier, column = np.nonzero(last[:, None] <= np.arange(width))
    return earlier.astype(np.int32), column.astype(np.int32)


def spread_out(z: Matrix, count: int) -> Matrix:
    """Up to `count` rows, each the farthest from those before it, so that rare states have one."""
    if len(z) <= count:
        return z
    rows, nearest, squares = [0], np.full(len(z), np.inf), np.square(z).sum(axis=1)
    while len(rows) < count:
        nearest = np.minimum(nearest, squares - 2 * z @ z[rows[-1]] + squares[rows[-1]])
        rows.append(int(nearest.argmax()))
    return z[rows]


@dataclasses.dataclass(frozen=True)
class Basis:
    """Functions of `(z − shift) / scale`: its monomials, then its kernel with each centre."""

    shift: Float[np.ndarray, " p"]
    scale: Float[np.ndarray, " p"]
    degree: int
    kernel: Dictionary | float | None  # A learned one, or the lengthscale of a Gaussian in NumPy.
    centres: Matrix

    @classmethod
    def around(
        cls, z: Matrix, degree: int, lengthscale: float | None = None, centres: int = _CENTRES
    ) -> "Basis":
        """For these rows. `lengthscale` is in units of the distance between them, standardised."""
        shift, scale = shift_and_scale(z)
        scale = np.where(scale > 0, scale, np.inf)
        z = (z - shift) / scale
        if lengthscale is None:
            return cls(shift, scale, degree, None, z[:0])
        return cls(shift, scale, degree, lengthscale * z.shape[1] ** 0.5, spread_out(z, centres))

    @property
    def monomials(self) -> int:
        return monomial_count(len(self.shift), self.degree)

    def values(self, z: Matrix) -> Matrix:
        z = (z - self.shift) / self.scale
        powers = monomials(z, self.degree)
        return powers if self.kernel is None else np.hstack([powers, self._cross(z)])

    def features(self, z: Matrix) -> Matrix:
        """`values` in coordinates where a ridge penalises the kernel's own norm."""
        values, count = self.values(z), self.monomials
        return np.hstack([values[:, :count], values[:, count:] @ self._whitening])

    def weights(self, coefficients: Float[np.ndarray, "c m d"]) -> Float[np.ndarray, "c _ d"]:
        """Those of `values`, from the coefficients of `features`."""
        powers, rest = np.split(coefficients, [self.monomials], axis=1)
        return np.concatenate([powers, self._whitening @ rest], axis=1)

    def changes(self, weights: Float[np.ndarray, "c m d"], z: Matrix) -> Matrix:
        """Several rules at once, each on its own equal share of the rows."""
        values = self.values(z).reshape(len(weights), -1, weights.shape[1])
        return (values @ weights).reshape(len(z), -1)

    @functools.cached_property
    def _whitening(self) -> Matrix:
        if self.kernel is None:
            return np.zeros((0, 0))
        values, vectors = np.linalg.eigh(self._cross(self.centres))
        kept = values > 1e-15 * max(values[-1], 0)
        return vectors[:, kept] / np.sqrt(values[kept])

    def _cross(self, z: Matrix) -> Matrix:
        if isinstance(self.kernel, float):
            z, centres = z / self.kernel, self.centres / self.kernel
            exponent = z @ centres.T - np.square(centres).sum(axis=1) / 2
            exponent -= np.square(z).sum(axis=1, keepdims=True) / 2
            return np.exp(np.clip(exponent, -700, 0, out=exponent), out=exponent)
        chunks = np.resize(z, (-(-len(z) // _CHUNK), _CHUNK, z.shape[1]))
        centres = np.resize(self.centres, (padded_size(len(self.centres)), z.shape[1]))
        with in_float64():
            blocks = [_cross(self.kernel, centres, chunk) for chunk in chunks]
        return np.concatenate(jax.device_get(blocks))[: len(z), : len(self.centres)]


@compiled
def _cross(kernel: Dictionary, centres: Array, z: Array) -> Array:
    return kernel(centres, z).T


def least_squares(
    features: Matrix, y: Matrix, ridges: Sequence[float], counts: Sequence[int]
) -> Float[np.ndarray, "ridges*counts m d"]:
    """The coefficients for each ridge, on the first `count` features for each of `counts`.

    The first feature is the constant, which is free. One triangle serves every count.
    """
    m, both = features.shape[1], np.hstack([features, y])
    upper = qr(both, mode="raw", overwrite_a=True, check_finite=False)[1]
    upper = np.pad(upper, ((0, both.shape[1] - len(upper)), (0, 0)))
    penalty = np.eye(m, len(upper)) * (np.arange(len(upper)) > 0)
    found = np.zeros((len(ridges), len(counts), m, y.shape[1]))
    for i, ridge in enumerate(ridges):
        factor = lapack.dtpqrt(m, min(32, m), upper, np.sqrt(ridge) * penalty)[0]
        for j, count in enumerate(counts):
            square, sides = factor[:count, :count], factor[:count, m:]
            found[i, j, :count] = solve_triangular(square, sides, check_finite=False)
    return found.reshape(-1, m, y.shape[1])
