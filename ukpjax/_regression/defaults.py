"""The dictionary that `fit` chooses from when it is given none."""

import numpy as np

from ukpjax import kernels
from ukpjax.kernels import Dictionary, Kernel

_ROWS_A_COLUMN = 10  # With fewer, the data pay for neither a projection nor a function of each.
_PROJECTED_ROWS = 384  # With fewer, a projection fits the easy rows at the cost of the hard ones.
_FULL_RANK = 24  # Features past which the projection has a low rank.
_RANK = 4
_NARROW = 12  # Features past which the L1 distance costs more time than it gains accuracy.


def default_dictionary(width: int, features: int, rows: int) -> Dictionary:
    """Terms from linear to rough, for `width` columns that categories expand to `features`."""
    scales, ones = np.full(width, width**0.5), np.ones(width)  # Rows lie about √width apart.
    ample, rank = rows >= _ROWS_A_COLUMN * width, None if features <= _FULL_RANK else _RANK
    terms: list[Kernel] = [
        kernels.Linear(),
        kernels.Gaussian(2 * scales),
        kernels.Matern32(width**0.5),
        kernels.Matern12(2 * scales),
        kernels.Projected(kernels.Matern32(scales), width, rank)
        if ample and width > 1 and rows >= _PROJECTED_ROWS
        else kernels.RationalQuadratic(scales),
    ]
    if width > 1 and (ample or features > width):  # `Additive` alone tells all levels apart.
        terms.append(kernels.Additive(ones, ones))
    if ample and 1 < features <= _NARROW:
        terms.append(kernels.Laplace(2 * scales**2))
    return Dictionary(terms)
