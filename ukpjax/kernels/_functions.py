"""Each kernel as a pure function, compiled on first use. `y` defaults to `x`."""

import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ukpjax.kernels import _dot_product, _stationary
from ukpjax.kernels._base import Constant, Kernel
from ukpjax.kernels._pairs import Pairs

Gram = Float[Array, "n m"]
P = ParamSpec("P")


class _Function(Protocol[P]):
    def __call__(
        self, x: ArrayLike, y: ArrayLike | None = None, *_: P.args, **parameters: P.kwargs
    ) -> Gram: ...


def _function_of(kind: Callable[P, Kernel]) -> _Function[P]:
    """`f(x, y, **parameters)`, with the parameters, defaults and checks of the class."""

    def function(x: ArrayLike, y: ArrayLike | None = None, **parameters: Any) -> Gram:
        return kind(**parameters)(x, y)  # type: ignore[call-arg]

    made: Any = function
    own, theirs = inspect.signature(function), inspect.signature(kind).parameters.values()
    listed = [*own.parameters.values()][:2] + [p.replace(kind=p.KEYWORD_ONLY) for p in theirs]
    made.__name__ = made.__qualname__ = re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower()
    made.__doc__ = f"The Gram matrix of `{kind.__name__}`."
    made.__signature__ = own.replace(parameters=listed)
    return made


gaussian = _function_of(_stationary.Gaussian)
laplace = _function_of(_stationary.Laplace)
matern12 = _function_of(_stationary.Matern12)
matern32 = _function_of(_stationary.Matern32)
matern52 = _function_of(_stationary.Matern52)
triangular = _function_of(_stationary.Triangular)
rational_quadratic = _function_of(_stationary.RationalQuadratic)
periodic = _function_of(_stationary.Periodic)
locally_periodic = _function_of(_stationary.LocallyPeriodic)
constant = _function_of(Constant)
linear = _function_of(_dot_product.Linear)
polynomial = _function_of(_dot_product.Polynomial)


class _Parabola(_stationary.Stationary):
    def _evaluate(self, pairs: Pairs) -> Gram:
        return jnp.maximum(0, 1 - _stationary.scaled_squared(pairs, self.lengthscale))


class _Squared(_stationary.Stationary):
    def _evaluate(self, pairs: Pairs) -> Gram:
        return pairs.squared


def parabola(x: ArrayLike, y: ArrayLike | None = None, *, lengthscale: ArrayLike = 1.0) -> Gram:
    """`max(0, 1 − r²)`, which the MDL paper calls triangular. It is **not positive definite**.

    Factorisations of it can fail, so it has no Module. `Triangular` is the valid kernel.
    """
    return _Parabola(lengthscale)(x, y)


def squared_distances(x: ArrayLike, y: ArrayLike | None = None) -> Gram:
    """`‖xᵢ − yⱼ‖²` through a matrix product, for kernels of your own.

    It is never negative, is 0 for equal rows, and loses no digits to an offset in the data.
    """
    return _Squared(1.0)(x, y)
