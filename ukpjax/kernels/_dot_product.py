"""Kernels that depend on `x·y`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import check_count, is_concrete
from ukpjax.kernels._base import SharingKernel
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import positive, stored, to_log, unfrozen
from ukpjax.kernels._stationary import per_column


def _scaled_dots(pairs: Pairs, scale: Array) -> Float[Array, "n m"]:
    if scale.size == 1:
        return pairs.dots * scale.reshape(()) ** -2
    return pairs.map(lambda rows: rows / per_column(scale, "lengthscale", pairs)).dots


class Linear(SharingKernel):
    """`x·y`. It has no parameter unless given a `lengthscale`, which divides each column."""

    log_lengthscale: Any
    lengthscale = positive("lengthscale")

    def __init__(self, lengthscale: ArrayLike | None = None) -> None:
        self.log_lengthscale = None if lengthscale is None else to_log(lengthscale, "lengthscale")

    def _features(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Rows whose dot products are the kernel."""
        if self.lengthscale is None:
            return x
        return x / per_column(jnp.asarray(self.lengthscale, x.dtype), "lengthscale", Pairs(x, None))

    def _evaluate(self, pairs: Pairs) -> Array:
        return pairs.dots if self.lengthscale is None else _scaled_dots(pairs, self.lengthscale)


class Polynomial(SharingKernel):
    """`(offset + x·y / lengthscale²)^degree`. The degree is fixed; the offset may be 0."""

    log_lengthscale: Any
    raw_offset: Any  # Its square is the offset.
    degree: int = eqx.field(static=True)
    lengthscale = positive("lengthscale")

    def __init__(
        self, degree: int = 2, offset: ArrayLike = 1.0, lengthscale: ArrayLike = 1.0
    ) -> None:
        check_count(degree, "degree")
        value = stored(offset, "offset", per_column=False)
        if is_concrete(value) and not 0 <= value < np.inf:
            raise ValueError(f"`offset` must be finite and not negative, but is {value}.")
        self.log_lengthscale = to_log(lengthscale, "lengthscale")
        self.raw_offset = np.asarray(np.sqrt(value)) if is_concrete(value) else jnp.sqrt(value)
        self.degree = int(degree)

    @property
    def offset(self) -> Float[Array, ""]:
        return unfrozen(self.raw_offset) ** 2

    def _evaluate(self, pairs: Pairs) -> Array:
        return (self.offset + _scaled_dots(pairs, self.lengthscale)) ** self.degree
