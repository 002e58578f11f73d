"""Positive definite kernels, each as an equinox Module and as a pure function."""

# ruff: noqa: F401

from ukpjax.kernels._additive import Additive, SmoothAdditive
from ukpjax.kernels._base import Constant, Kernel, Product, Sum
from ukpjax.kernels._composition import Columns, Dictionary, Warped
from ukpjax.kernels._defaults import default_dictionary
from ukpjax.kernels._dot_product import Linear, Polynomial
from ukpjax.kernels._functions import (
    constant,
    gaussian,
    laplace,
    linear,
    locally_periodic,
    matern12,
    matern32,
    matern52,
    parabola,
    periodic,
    polynomial,
    rational_quadratic,
    squared_distances,
    triangular,
)
from ukpjax.kernels._measured import Measured
from ukpjax.kernels._parameters import freeze, trainable
from ukpjax.kernels._projected import Projected
from ukpjax.kernels._stationary import (
    Gaussian,
    Laplace,
    LocallyPeriodic,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    Triangular,
)

__all__ = [name for name in dir() if not name.startswith("_")]
