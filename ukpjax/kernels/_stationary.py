"""Kernels of `x − y`. `r` is the Euclidean distance in units of the lengthscale."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax.kernels import _profiles
from ukpjax.kernels._base import Kernel, SharingKernel
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import Frozen, from_log, positive, rescaled, to_log


def per_column(value: Array, name: str, pairs: Pairs) -> Float[Array, "1 _"]:
    """A scalar or per-column parameter, shaped to divide rows."""
    width = pairs.x.shape[1]
    if value.size not in (1, width):
        raise ValueError(
            f"`{name}` has {value.size} entries, but the data has {width} columns. "
            "Pass a scalar or one entry per column."
        )
    return value.reshape(1, -1)


def scaled_squared(pairs: Pairs, scale: Array, name: str = "lengthscale") -> Float[Array, "n m"]:
    """`r²`. A scalar scale reuses the distances that other terms computed."""
    if scale.size == 1:
        return pairs.squared * scale.reshape(()) ** -2
    return pairs.anchored.map(lambda rows: rows / per_column(scale, name, pairs)).squared


class Stationary(SharingKernel):
    """A kernel of `x − y` with a lengthscale: a scalar, or one per column."""

    log_lengthscale: Any
    lengthscale = positive("lengthscale")

    def __init__(self, lengthscale: ArrayLike = 1.0) -> None:
        self.log_lengthscale = to_log(lengthscale, "lengthscale")

    def _scaled(self, pairs: Pairs) -> Pairs:
        """The rows in units of the lengthscale."""
        scale = per_column(self.lengthscale, "lengthscale", pairs)
        return pairs.anchored.map(lambda rows: rows / scale)

    def _evaluate_diagonal(self, x: Array) -> Array:
        return jnp.ones(len(x), x.dtype)

    def _shiftable(self, width: int) -> np.ndarray:
        return np.ones(width, bool)

    def _free_numbers(self, n: Any) -> Any:
        # A column takes one bit to say whether it is read, and digits by its share of the distance.
        # At full price a wide table could not ignore columns; with no bit, noise would be fitted.
        logs, count = self.log_lengthscale, super()._free_numbers(n)
        if isinstance(logs, Frozen) or logs.size == 1:
            return count
        nats = np.log(2) + jnp.log1p(n * jax.nn.softmax(-2 * logs) ** 2) / 2
        return count - jnp.maximum(logs.size - nats.sum() / (jnp.log(n) / 2), 0)


class Radial(Stationary):
    """A function of `r²` alone."""

    @abc.abstractmethod
    def _of_squared(self, t: Array) -> Array: ...

    def _evaluate(self, pairs: Pairs) -> Array:
        return self._of_squared(scaled_squared(pairs, self.lengthscale))


class Gaussian(Radial):
    """`exp(−r²/2)`, with `r = ‖(x − y)/lengthscale‖₂`."""

    def _of_squared(self, t: Array) -> Array:
        return jnp.exp(-0.5 * t)


class Laplace(Stationary):
    """`exp(−‖(x − y)/lengthscale‖₁)`. For the Euclidean norm, see `Matern12`."""

    _derivatives = 0

    def _evaluate(self, pairs: Pairs) -> Array:
        if self.lengthscale.size == 1:
            return jnp.exp(-pairs.manhattan / self.lengthscale.reshape(()))
        return jnp.exp(-self._scaled(pairs).manhattan)


class Matern12(Radial):
    """`exp(−r)`, with `r = ‖(x − y)/lengthscale‖₂`."""

    _derivatives = 0

    def _of_squared(self, t: Array) -> Array:
        return _profiles.matern12(t)


class Matern32(Radial):
    """`(1 + √3 r) exp(−√3 r)`, with `r = ‖(x − y)/lengthscale‖₂`."""

    _derivatives = 1

    def _of_squared(self, t: Array) -> Array:
        return _profiles.matern32(3 * t)


class Matern52(Radial):
    """`(1 + √5 r + 5r²/3) exp(−√5 r)`, with `r = ‖(x − y)/lengthscale‖₂`."""

    _derivatives = 2

    def _of_squared(self, t: Array) -> Array:
        return _profiles.matern52(5 * t)


class RationalQuadratic(Radial):
    """`(1 + r²/2α)^−α`, with `r = ‖(x − y)/lengthscale‖₂`: a mixture of Gaussians."""

    log_alpha: Any
    alpha = positive("alpha")

    def __init__(self, lengthscale: ArrayLike = 1.0, alpha: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale)
        self.log_alpha = to_log(alpha, "alpha", per_column=False)

    def _of_squared(self, t: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(t * (0.5 / self.alpha)))


class Triangular(Stationary):
    """`(1 − r)₊^(⌊d/2⌋ + 1)` on `d` columns: the least power that is positive definite (Askey)."""

    _derivatives = 0

    def _evaluate(self, pairs: Pairs) -> Array:
        r = _profiles.safe_sqrt(scaled_squared(pairs, self.lengthscale))
        return jnp.where(r >= 1, 0, 1 - r) ** (pairs.x.shape[1] // 2 + 1)


class Periodic(Stationary):
    """`exp(−2 Σⱼ sin²(π (xⱼ − yⱼ)/period) / lengthscale²)`.

    It is a product over columns, because the form on a Euclidean norm is not positive definite
    beyond one column. `period` is a scalar or one per column.
    """

    log_period: Any
    period = positive("period")
    _has_units = True

    def __init__(self, lengthscale: ArrayLike = 1.0, period: ArrayLike = 1.0) -> None:
        super().__init__(lengthscale)
        self.log_period = to_log(period, "period")

    def _on_circle(self, pairs: Pairs) -> Array:
        """Squared chord lengths once each column is wound round a circle: one matrix product."""
        frequency = 2 * jnp.pi / per_column(self.period, "period", pairs)
        scale = per_column(self.lengthscale, "lengthscale", pairs)

        def wind(rows: Array) -> Array:
            angle = rows * frequency
            return jnp.hstack([jnp.cos(angle) / scale, jnp.sin(angle) / scale])

        return pairs.anchored.map(wind).squared

    def _evaluate(self, pairs: Pairs) -> Array:
        return jnp.exp(-0.5 * self._on_circle(pairs))

    def _in_units(self, scale: Any) -> Kernel:
        return rescaled(self, "log_period", scale)


class LocallyPeriodic(Periodic):
    """`Periodic(lengthscale, period) * Gaussian(decay)`. Without `decay`, it is `lengthscale`."""

    log_decay: Any

    def __init__(
        self, lengthscale: ArrayLike = 1.0, period: ArrayLike = 1.0, decay: ArrayLike | None = None
    ) -> None:
        super().__init__(lengthscale, period)
        self.log_decay = None if decay is None else to_log(decay, "decay")

    @property
    def decay(self) -> Float[Array, "..."]:
        return self.lengthscale if self.log_decay is None else from_log(self.log_decay)

    def _evaluate(self, pairs: Pairs) -> Array:
        return jnp.exp(-0.5 * (self._on_circle(pairs) + scaled_squared(pairs, self.decay, "decay")))

    def _in_units(self, scale: Any) -> Kernel:
        decay = self.log_lengthscale if self.log_decay is None else self.log_decay
        apart = eqx.tree_at(lambda k: k.log_decay, self, decay, is_leaf=lambda a: a is None)
        return rescaled(rescaled(apart, "log_decay", scale), "log_period", scale)
