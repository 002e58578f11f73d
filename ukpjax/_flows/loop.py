"""The one training loop, under `learn_kernel` and `fit`, and the batches that it draws."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, PyTree, UInt32

from ukpjax._flows.proximal import Optimizer
from ukpjax._flows.step import FlowState, Rate, Step, chosen, descend
from ukpjax._linalg.devices import by_platform
from ukpjax._linalg.programs import compiled, is_traced

CHUNK = 10  # Steps in one program, so that their number never causes a compilation.

_ROUNDS = 24  # Each moves a row with probability 1/2.
_GOLDEN = np.uint32(0x9E3779B9)


class Plan(eqx.Module):
    """The data of a run, and what each of its steps before `stop` does with them."""

    stop: Int[ArrayLike, ""]

    @abc.abstractmethod
    def rows(self, i: Array) -> Int[Array, "..."]:
        """The batch of step `i`."""

    @abc.abstractmethod
    def step(self, state: FlowState, i: Array, rows: Array) -> Step: ...


def train(
    state: FlowState, plan: Plan, steps: range, optimizer: Optimizer, rate: Rate, *, recorded: bool
) -> tuple[FlowState, Any]:
    """The state after `steps`, and if `recorded` the loss before each."""

    def advance(carry: tuple[FlowState, Any], _: Any) -> tuple[Any, Any]:
        *carry, values = chunk(*carry, plan, optimizer, rate)  # type: ignore[assignment]
        return tuple(carry), values if recorded else None

    start, chunks = np.array(steps.start, np.int32), np.arange(-(-len(steps) // CHUNK) or 1)
    (state, _), values = scanned(advance, (state, start), chunks, plan)
    return state, values.ravel()[: len(steps)] if recorded else None


@partial(compiled, hurried=True)
def chunk(
    state: FlowState, first: Array, plan: Plan, optimizer: Optimizer, rate: Rate
) -> tuple[FlowState, Array, Array]:
    """`CHUNK` steps. Their batches are drawn beforehand, so a step holds no loop or branch."""
    arrays, static = eqx.partition(state, eqx.is_array)

    def step(arrays: FlowState, batch: tuple[Array, Array]) -> tuple[FlowState, Array]:
        before = eqx.combine(arrays, static)
        after, value = descend(before, plan.step(before, *batch), optimizer, rate)
        after = chosen(batch[0] < plan.stop, eqx.filter(after, eqx.is_array), arrays)
        return after, value.astype(float)

    @jax.jit  # Traced once, though asked for each platform.
    def run(arrays: FlowState) -> tuple[FlowState, Array]:
        steps = first + jnp.arange(CHUNK, dtype=np.int32)
        return lax.scan(step, arrays, (steps, jax.vmap(plan.rows)(steps)))

    def unless_done(arrays: FlowState) -> tuple[FlowState, Array]:
        return lax.cond(first < plan.stop, run, lambda same: (same, jnp.zeros(CHUNK)), arrays)

    arrays, values = by_platform(arrays, cpu=unless_done, default=run)
    return eqx.combine(arrays, static), first + CHUNK, values


def scanned(function: Callable[..., tuple], carry: PyTree, items: np.ndarray, *read: Any) -> Any:
    """`lax.scan`. Unless `carry` or what else is `read` is traced, the host loops instead.

    The programs that `function` calls are then compiled once, for every loop that uses them.
    """
    if not is_traced(carry, read):
        results = []
        for item in items:
            carry, result = function(carry, item)
            results.append(result)
        return carry, jax.tree.map(lambda *each: np.stack(each), *jax.device_get(results))
    arrays, static = eqx.partition(carry, eqx.is_array)

    def body(arrays: PyTree, item: Any) -> tuple[PyTree, Any]:
        carry, result = function(eqx.combine(arrays, static), item)
        return eqx.filter(carry, eqx.is_array), result

    arrays, results = lax.scan(body, arrays, items)
    return eqx.combine(arrays, static), results


def shuffled_rows(seed: UInt32[Array, ""], n: ArrayLike, size: int) -> Int[Array, " size"]:
    """The first `size` rows of a random order of `n`, at a cost that does not depend on `n`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). Each round pairs the rows
    off around a random pivot and tosses a coin for each pair, so a row's place needs no other's.
    """
    count, origin = jnp.asarray(n, np.uint32), mixed(seed)

    def swap(i: Array, rows: Array) -> Array:
        salt = mixed(origin + _GOLDEN * i.astype(np.uint32))
        pivot = lax.rem(salt, count)
        partners = jnp.where(rows > pivot, pivot + count, pivot) - rows
        return jnp.where(mixed(salt ^ jnp.maximum(rows, partners)) >> 31, partners, rows)

    return lax.fori_loop(0, _ROUNDS, swap, jnp.arange(size, dtype=np.uint32)).astype(np.int32)


def mixed(bits: Array) -> Array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
