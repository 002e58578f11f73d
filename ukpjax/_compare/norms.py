"""Ways to reduce a difference of smoothers to one number."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.factorisations import eigh

_NAMED = {"nuclear": 1.0, "frobenius": 2.0, "operator": math.inf}


def schatten_order(norm: Any) -> float:
    order = _NAMED.get(norm) if isinstance(norm, str) else norm
    if not isinstance(order, numbers.Real) or not float(order) >= 1:
        raise ValueError(
            f"`norm` must be {', '.join(map(repr, _NAMED))} or a Schatten order of at least 1, "
            f"not {norm!r}."
        )
    return float(order)


def squared_gap(a: Any, b: Any, order: float = 2) -> Float[Array, ""]:
    """The squared Schatten norm of `H_a − H_b`, with slope 0 where they are equal."""
    if order == 2:
        return a.squared_gap(b)
    values = eigh(a.minus(b))[0]
    sizes = values * jnp.sign(values)
    if order == math.inf:
        return sizes.max() ** 2
    largest = lax.stop_gradient(sizes.max())
    zero = sizes == 0
    powers = jnp.where(zero, 0, jnp.where(zero, 1, sizes / jnp.where(zero, 1, largest)) ** order)
    return largest**2 * jnp.where(largest == 0, 1, powers.sum()) ** (2 / order)


def integrated(squares: Float[Array, "L ..."], lam: Float[Array, " L"]) -> Float[Array, "..."]:
    """The mean over `log λ`, from the smallest λ to the largest, by the trapezoid rule."""
    order = jnp.argsort(lam)
    position = jnp.log(lam[order])
    return jnp.trapezoid(squares[order], position, axis=0) / (position[-1] - position[0])
