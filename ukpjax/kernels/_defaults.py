"""The dictionary that `fit` chooses from when it is given none."""

import numpy as np
from jaxtyping import ArrayLike, Float

from ukpjax._door import as_rows
from ukpjax.kernels._additive import Additive, SmoothAdditive
from ukpjax.kernels._base import Kernel
from ukpjax.kernels._composition import Dictionary
from ukpjax.kernels._dot_product import Linear
from ukpjax.kernels._projected import Projected
from ukpjax.kernels._stationary import Gaussian, Laplace, Matern12, Matern32, RationalQuadratic

_ROWS_A_COLUMN = 10  # With fewer, the data pay for neither a projection nor a function of each.
_PROJECTED_ROWS = 320  # With no more, a projection fits the easy rows at the cost of the hard ones.
SMOOTH_ROWS = 32  # So few can lie on a smooth term by chance, which then claims to be exact.
_FULL_RANK = 24  # Features past which the projection has a low rank.
_RANK = 4
_NARROW = 12  # Features past which the L1 distance costs more time than it gains accuracy.


def default_dictionary(x: Float[ArrayLike, "n ..."]) -> Dictionary:
    """The terms that `fit` starts from, for standardised rows of the shape of `x`.

    They run from linear to rough. Each rough term has a smooth rival: `Gaussian`, or for `Additive`
    `SmoothAdditive`. Tables with few rows a column get fewer terms.
    """
    rows, width = as_rows(x, "x", finite=False).shape
    return default_terms(rows, width, width)


def default_terms(rows: int, width: int, features: int) -> Dictionary:
    """The same for `width` columns that categories expand to `features`."""
    scales, ones = np.full(width, width**0.5), np.ones(width)  # Rows lie about √width apart.
    # Rounded as `fit` pads them, so that tables that share programs share the dictionary too.
    ample = -(-rows // 32) * 32 >= _ROWS_A_COLUMN * width
    terms: list[Kernel] = [
        Linear(),
        Gaussian(2 * scales),
        Matern32(width**0.5),
        Matern12(2 * scales),
        Projected(Matern32(scales), width, None if features <= _FULL_RANK else _RANK)
        if ample and width > 1 and rows > _PROJECTED_ROWS
        else RationalQuadratic(scales),
    ]
    if width > 1 and (ample or features > width):  # These alone tell all levels apart.
        terms += [Additive(ones, ones)] + [SmoothAdditive(ones, ones)] * (rows > SMOOTH_ROWS)
    if ample and 1 < features <= _NARROW:
        terms.append(Laplace(2 * scales**2))
    return Dictionary(terms)
