"""Each kernel as a pure function, compiled on first use. `y` defaults to `x`."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import AnyArray
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import _dot_product, _stationary
from ukpjax.kernels._base import Constant, checked_pair, common_pairs
from ukpjax.kernels._pairs import Pairs

Gram = Float[Array, "n m"]


def gaussian(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Gaussian`."""
    return _stationary.Gaussian(lengthscale)(x, y)


def laplace(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Laplace`."""
    return _stationary.Laplace(lengthscale)(x, y)


def matern12(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Matern12`."""
    return _stationary.Matern12(lengthscale)(x, y)


def matern32(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Matern32`."""
    return _stationary.Matern32(lengthscale)(x, y)


def matern52(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Matern52`."""
    return _stationary.Matern52(lengthscale)(x, y)


def triangular(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Triangular`."""
    return _stationary.Triangular(lengthscale)(x, y)


def rational_quadratic(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    lengthscale: ArrayLike = 1.0,
    alpha: ArrayLike = 1.0,
) -> Gram:
    """The Gram matrix of `RationalQuadratic`."""
    return _stationary.RationalQuadratic(lengthscale, alpha)(x, y)


def periodic(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    lengthscale: ArrayLike = 1.0,
    period: ArrayLike = 1.0,
) -> Gram:
    """The Gram matrix of `Periodic`."""
    return _stationary.Periodic(lengthscale, period)(x, y)


def locally_periodic(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    lengthscale: ArrayLike = 1.0,
    period: ArrayLike = 1.0,
    decay: ArrayLike | None = None,
) -> Gram:
    """The Gram matrix of `LocallyPeriodic`."""
    return _stationary.LocallyPeriodic(lengthscale, period, decay)(x, y)


def constant(x: ArrayLike, y: ArrayLike | None = None, *, value: ArrayLike = 1.0) -> Gram:
    """The Gram matrix of `Constant`."""
    return Constant(value)(x, y)


def linear(
    x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike | None = None
) -> Gram:
    """The Gram matrix of `Linear`."""
    return _dot_product.Linear(lengthscale)(x, y)


def polynomial(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    degree: int = 2,
    offset: ArrayLike = 1.0,
    lengthscale: ArrayLike = 1.0,
) -> Gram:
    """The Gram matrix of `Polynomial`."""
    return _dot_product.Polynomial(degree, offset, lengthscale)(x, y)


class _Parabola(_stationary.Stationary):
    def _evaluate(self, pairs: Pairs) -> Gram:
        return jnp.maximum(0, 1 - _stationary.scaled_squared(pairs, self.lengthscale))


def parabola(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """`max(0, 1 − r²)`, which the MDL paper calls triangular. It is **not positive definite**.

    Factorisations of it can fail, so it has no Module. `Triangular` is the valid kernel.
    """
    return _Parabola(lengthscale)(x, y)


def squared_distances(x: ArrayLike, y: ArrayLike | None = None) -> Gram:
    """`‖xᵢ − yⱼ‖²` through a matrix product, for kernels of your own.

    It is never negative, is 0 for equal rows, and loses no digits to an offset in the data.
    """
    return _squared_distances(*checked_pair(x, y, Constant()))


@compiled
def _squared_distances(x: AnyArray, y: AnyArray | None) -> Gram:
    return common_pairs(x, y).squared
