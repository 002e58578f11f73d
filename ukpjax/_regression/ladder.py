"""The search for a ridge, as a loop on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

LARGEST_RIDGE = 1e4
_GAIN = 1e-3  # The relative change in the error that counts as one.


class Rung(NamedTuple):
    """A ridge, its error, and whatever else was found there."""

    ridge: Array
    error: Array
    found: Any


def best_rung(
    at: Callable[[Array], tuple[Array, Any]],
    start: Array,
    floor: ArrayLike,
    ratio: float,
    *,
    walks: Any = True,
) -> Rung:
    """Walk from `start` by steps of `ratio`, down or else up, while the positive error falls.

    Where rounding spoils the solve, the ridge is first raised tenfold until the error is finite;
    if it never is, the result's is infinite. Unless it `walks`, the search ends there. Of ridges
    with the same error it takes the largest, so that the result does not depend on the start.
    """
    at = jax.jit(at)  # Traced once, though asked twice.
    found = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(at, start)[1])

    def step(state: tuple[Rung, Array, Array, Array]) -> tuple[Rung, Array, Array, Array]:
        best, ridge, rising, moved = state
        tried = Rung(ridge, *at(ridge))
        first, better = jnp.isinf(best.error), tried.error < (1 - _GAIN) * best.error
        # A ridge far below the spectrum changes nothing, which says nothing of larger ones.
        level = rising & (ridge < 1) & (tried.error < (1 + _GAIN) * best.error)
        tried = tried._replace(error=jnp.minimum(tried.error, best.error))
        best = jax.tree.map(lambda a, b: jnp.where(better | level, a, b), tried, best)
        failed = jnp.isinf(best.error)
        moved |= better & ~first
        turns = ~rising & ~moved & (~better | (ridge / ratio < floor))
        after = jnp.select(
            [failed, turns, better & rising, better, level],
            [10 * ridge, best.ridge * ratio, ridge * ratio, ridge / ratio, 10 * ridge],
            jnp.inf,
        )
        return best, jnp.where(walks | failed, after, jnp.inf), rising | turns | failed, moved

    def goes_on(state: tuple[Rung, Array, Array, Array]) -> Any:
        return (floor <= state[1]) & (state[1] <= LARGEST_RIDGE)

    start = jnp.clip(jnp.nan_to_num(start), floor, LARGEST_RIDGE)
    nothing, no = Rung(start, jnp.full_like(start, jnp.inf), found), jnp.array(False)
    return lax.while_loop(goes_on, step, (nothing, start, no, no))[0]
