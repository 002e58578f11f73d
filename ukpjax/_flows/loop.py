"""The one training loop, under `learn_kernel` and `fit`, and the batches that it draws."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from ukpjax._flows.step import FlowState, Objective, Optimizer, descend

_ROUNDS = 24  # Each moves a row with probability 1/2.
_GOLDEN = np.uint32(0x9E3779B9)


class Step(NamedTuple):
    """What one step descends, under which penalty, and the factor on its update."""

    objective: Objective
    l1: ArrayLike
    pace: ArrayLike = 1.0


def train(
    state: FlowState,
    plan: Callable[[Array], Step],
    count: ArrayLike,
    optimizer: Optimizer,
    nugget: Array,
    *,
    recorded: int = 1,
    rate: float | None = None,
) -> tuple[FlowState, Float[Array, " recorded"]]:
    """Take the steps `plan(0)` to `plan(count − 1)`, and give the first `recorded` losses.

    `count` is traced, so one program runs any number of steps. `rate` is as in `descend`.
    """
    arrays, static = eqx.partition(state, eqx.is_array)

    def step(i: Array, carry: tuple[FlowState, Array]) -> tuple[FlowState, Array]:
        objective, l1, pace = plan(i)
        before = eqx.combine(carry[0], static)
        after, value = descend(before, objective, optimizer, l1, nugget, pace, rate)
        return eqx.filter(after, eqx.is_array), carry[1].at[i].set(value, mode="drop")

    arrays, values = lax.fori_loop(0, count, step, (arrays, jnp.zeros(recorded)))
    return eqx.combine(arrays, static), values


def shuffled_rows(seed: UInt32[Array, ""], n: ArrayLike, size: int) -> Int[Array, " size"]:
    """The first `size` rows of a random order of `n`, at a cost that does not depend on `n`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). Each round pairs the rows
    off around a random pivot and tosses a coin for each pair, so a row's place needs no other's.
    """
    count, origin = jnp.asarray(n, np.uint32), _mixed(seed)

    def swap(i: Array, rows: Array) -> Array:
        salt = _mixed(origin + _GOLDEN * i.astype(np.uint32))
        pivot = lax.rem(salt, count)
        partners = jnp.where(rows > pivot, pivot + count, pivot) - rows
        return jnp.where(_mixed(salt ^ jnp.maximum(rows, partners)) >> 31, partners, rows)

    return lax.fori_loop(0, _ROUNDS, swap, jnp.arange(size, dtype=np.uint32)).astype(np.int32)


def ranked_rows(key: PRNGKeyArray, n: int, shape: tuple[int, ...]) -> Int[Array, "..."]:
    """Batches of distinct rows in random order: those with the largest of `n` uniform draws."""
    return lax.top_k(jax.random.uniform(key, (*shape[:-1], n), jnp.float32), shape[-1])[1]


def _mixed(bits: Array) -> Array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
