"""Radial kernels as functions of the squared distance `t`.

Autodiff through `sqrt(t)` is NaN at `t = 0`, and clamping gives wrong second derivatives there.
Each Matérn profile's derivative in `t` is the next rougher profile, so the rules below are exact
wherever the kernel is differentiable. At a cusp the slope is taken to be 0.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ukpjax._linalg.programs import compiled


def safe_sqrt(t: Array) -> Array:
    """The square root, with slope 0 at 0. NaN stays NaN."""
    return jnp.where(t <= 0, 0, jnp.sqrt(jnp.where(t <= 0, 1, t)))


compiled_sqrt = compiled(safe_sqrt)


@jax.custom_jvp
def matern12(t: Array) -> Array:
    return jnp.exp(-jnp.sqrt(t))


@jax.custom_jvp
def matern32(t: Array) -> Array:
    r = jnp.sqrt(t)
    return (1 + r) * jnp.exp(-r)


@jax.custom_jvp
def matern52(t: Array) -> Array:
    r = jnp.sqrt(t)
    return (1 + r + t / 3) * jnp.exp(-r)


def _matern12_slope(t: Array) -> Array:
    return jnp.where(t == 0, 0, -0.5 * matern12(t) / jnp.sqrt(jnp.where(t == 0, 1, t)))


matern12.defjvps(lambda dt, _, t: _matern12_slope(t) * dt)
matern32.defjvps(lambda dt, _, t: matern12(t) * (-1 / 2) * dt)
matern52.defjvps(lambda dt, _, t: matern32(t) * (-1 / 6) * dt)
