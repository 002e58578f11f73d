"""The proximal step of an L1 penalty, for optax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Int, PyTree

from ukpjax._door import check_not_negative


class _ProximalState(NamedTuple):
    steps: Int[Array, ""]


def soft_threshold(values: Array, threshold: Array) -> Array:
    """Move each value towards zero by `threshold`, and stop at exactly zero."""
    return values - jnp.clip(values, -threshold, threshold).astype(values.dtype)


def proximal_l1(
    l1: ArrayLike,
    learning_rate: ArrayLike | optax.Schedule,
    *,
    mask: PyTree[bool] | Callable[[PyTree], PyTree[bool]] | None = None,
) -> optax.GradientTransformation:
    """Soft-threshold the updated parameters by `learning_rate * l1`. Put it last in a chain.

        optax.chain(optax.sgd(rate), proximal_l1(l1, rate))

    After plain SGD this is proximal gradient descent on loss + l1·‖parameters‖₁. After Adam,
    whose steps do not grow with the gradient, `l1` is instead a bar between 0 and 1 that the
    gradient's mean over its root mean square must clear for a parameter to stay away from zero.

    Args:
        l1: The strength of the penalty.
        learning_rate: The optimiser's rate or schedule.
        mask: The leaves to penalise, as for `optax.masked`. All of them by default.
    """
    check_not_negative(l1, "l1")
    if not callable(learning_rate):
        check_not_negative(learning_rate, "learning_rate")

    def init(params: PyTree) -> _ProximalState:
        return _ProximalState(jnp.zeros((), jnp.int32))

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError("proximal_l1 needs the parameters: call update(grads, state, params).")
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        threshold = jnp.multiply(rate, l1)
        # Where the result is zero the update is −p, and p + (−p) is exactly zero.
        updates = jax.tree.map(lambda u, p: soft_threshold(p + u, threshold) - p, updates, params)
        return updates, _ProximalState(optax.safe_increment(state.steps))

    transformation = optax.GradientTransformation(init, update)  # type: ignore[arg-type]
    return transformation if mask is None else optax.masked(transformation, mask)
