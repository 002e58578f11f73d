"""Normalise by the bulk of the rows, where huge ones such as first tokens would flatten it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ukpjax._compare.representations import ROUNDING, unit
from ukpjax._door import AnyArray
from ukpjax._linalg.products import matmul

_CORE = 3  # Rows within this many median distances of a typical row give the bulk's radius.
_REACH = 4  # In that radius, which is above the root mean square where tails are heavy.
_HARMLESS = 1.5  # Rows beyond the reach stay as they are until they inflate the variance this much.
_FAR = 1e6  # In median distances. Of a row beyond it only the direction counts, to rounding.


class Whole(NamedTuple):
    """What is known of all the rows, when the weighted ones are only a sample."""

    mean: Float[AnyArray, " d"]
    spread: Float[AnyArray, ""]  # The root mean squared distance from that.
    diameter: Float[AnyArray, ""]  # Between half the largest distance of two rows and all of it.


def clipped(
    x: Float[Array, "n d"], weights: Float[Array, " n"], whole: Whole | None = None
) -> tuple[Float[Array, "n d"], Float[Array, ""]]:
    """`x` with its bulk centred and of mean squared norm 1, and other rows pulled in to its reach.

    Also how much of that was done, from 0 to 1. At 0 the rows are `normalized`, and the passage
    between the two is continuous. Any number of rows below half may be huge.
    """
    z, core, origin, step = _from_a_typical_row(x, weights)
    middle = matmul(core, z)
    z = z - middle[None]
    squares = (z * z).sum(axis=1)
    # Weighted by their own variance, rows that are equal or nearly so do not shrink the radius.
    limit = _REACH**2 * _ratio(matmul(core, squares**2), matmul(core, squares))
    excess = jnp.maximum(_ratio(squares, limit), 1)
    shares = weights * jnp.maximum(2 - excess, 0)
    both = jnp.stack([weights, shares / shares.sum()])
    (mean, centre), (total, bulk) = matmul(both, z), matmul(both, squares)
    if whole is not None:
        mean = (whole.mean - origin) / step - middle
        total = jnp.minimum((whole.spread / step) ** 2 + matmul(mean, mean), _FAR**2)
        total = jnp.where((whole.diameter / step) ** 2 > limit, total, bulk)
    pull = jnp.clip(_ratio(total, bulk) - _HARMLESS, 0, 1)

    def between(plain: Array, robust: Array) -> Array:
        return jnp.where(pull == 1, robust, (1 - pull) * plain + pull * robust)

    variance = between(total - matmul(mean, mean), bulk - matmul(centre, centre))
    z = z * between(jnp.ones_like(excess), lax.rsqrt(excess))[:, None]
    return unit(z - between(mean, centre)[None], variance), pull


def _from_a_typical_row(x: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
    """`(x − origin) / step`, the weights of the core, `origin` and `step`.

    No result depends on the last two, so they need no gradient.
    """
    fixed, real, info = lax.stop_gradient(x), weights != 0, jnp.finfo(x.dtype)
    # A power of two rounds nothing. This one leaves squares the most room below the largest.
    scale = jnp.maximum(jnp.abs(fixed).max() / 2.0**40, info.tiny)
    scale = lax.reduce_precision(scale, info.nexp, 0)
    fixed = fixed / scale
    # Huge rows drag the mean out of the bulk, but the bulk is still all about as far from it.
    from_mean = jnp.square(fixed - matmul(weights, fixed)[None]).sum(axis=1)
    atypical = jnp.where(real, jnp.abs(from_mean - _median(from_mean, real)), jnp.inf)
    origin = fixed[atypical.argmin()]
    radii = jnp.sqrt(jnp.square(fixed - origin[None]).sum(axis=1))
    apart = real & (radii > ROUNDING * info.eps * jnp.sqrt(matmul(origin, origin)))
    step = jnp.where(apart.any(), _median(radii, apart), jnp.maximum(radii.max(), 1))
    core = jnp.where(radii <= _CORE * step, weights, 0)
    z = (x / scale - origin[None]) / jnp.maximum(step, radii / _FAR)[:, None]
    return z, core / core.sum(), origin * scale, step * scale


def _median(values: Float[Array, " n"], counted: Bool[Array, " n"]) -> Float[Array, ""]:
    return jnp.sort(jnp.where(counted, values, jnp.inf), stable=False)[counted.sum() // 2]


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
