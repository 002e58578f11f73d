"""One step of Sparse Kernel Flows, as a pure function of an explicit state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ukpjax._door import as_examples, check_loss, check_not_negative, is_concrete
from ukpjax._flows import proximal
from ukpjax._flows.losses import NUGGET, Loss, Scalar, rho
from ukpjax._flows.proximal import SLOPES, Optimizer, leaf_name, map_theta, thetas
from ukpjax._flows.units import as_scalar, without_offset
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax.kernels import trainable
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.kernels._parameters import LOG_LIMIT
from ukpjax.kernels._units import step_factors

Rate = float | None  # The optimiser's learning rate, where it need not be measured.

ADAM = optax.adam(0.03)


class Step(NamedTuple):
    """What one step descends: a function of the kernel and of `nugget` as θ's rescaling grew it."""

    objective: Callable[[Any, Scalar], Scalar]
    nugget: Any
    l1: Any
    factors: PyTree | None = None  # One on each parameter's update.


class FlowState(Stored):
    """All that training carries from one step to the next. It holds only kernels and arrays.

    Attributes:
        kernel: The current kernel.
        last_good: The latest kernel whose loss was finite.
        growth: The factor by which the nugget has been rescaled along with θ; see `flow_step`.
        failures: How many steps were undone because the loss or the update was not finite.
    """

    kernel: Kernel
    last_good: Kernel
    _moments: tuple[Array, ...]  # The leaves of the optimiser's state.
    _gauges: tuple[Array, ...]  # Those of a stack of copies, which measure its step size.
    growth: Scalar
    failures: Int[Array, ""]

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "_gauge" in fields:
            leaves, needed = fields.pop("_gauge"), _has_theta(fields["kernel"])
            fields["_gauges"] = tuple(np.stack([leaf] * len(SLOPES)) for leaf in leaves if needed)
        return fields


def flow_init(kernel: Kernel, *, optimizer: Optimizer = ADAM) -> FlowState:
    """The state from which `flow_step` starts. Each dictionary's θ is scaled to unit length."""
    proximal.check_optimizer(optimizer)
    return _start(as_kernel(kernel), optimizer)


def flow_step(
    state: FlowState,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    l1: ArrayLike = 0.0,
    optimizer: Optimizer = ADAM,
    nugget: ArrayLike = NUGGET,
    loss: Loss = rho,
) -> tuple[FlowState, Scalar]:
    """Take one step on a shuffled batch. Returns the new state, and the loss before the step.

    The optimiser updates every parameter that is not frozen. Each dictionary's θ is then
    soft-thresholded by `l1` times the optimiser's learning rate and rescaled to unit length.
    If there is just one dictionary, the nugget is rescaled with it, which leaves ρ as it was; it
    stays between `nugget` and 1. A θ that reaches zero stays there, and the last term is never
    dropped. A step whose loss or update is not finite goes back to `state.last_good` and is
    counted in `state.failures`; such a loss is returned as infinity.

    `optimizer` must be the one given to `flow_init`. The other options are `learn_kernel`'s.
    """
    check_penalty(l1, state.kernel)
    check_not_negative(nugget, "nugget")
    check_loss(loss)
    shaped = state.kernel._for_rows(x)
    x, y = as_examples(x, y)
    x = without_offset(x, shaped)
    return _step(state, shaped, (x, y, as_scalar(l1), as_scalar(nugget)), optimizer, loss)


def check_penalty(l1: ArrayLike, kernel: Kernel) -> None:
    """Refuse a negative penalty, and one with nothing to act on."""
    check_not_negative(l1, "l1")
    if is_concrete(l1) and np.any(l1) and not _has_theta(kernel):
        raise ValueError(
            "`l1` acts on the weights θ, but `kernel` has none to train. Pass "
            "`kernels.Dictionary([...])` with θ not frozen, or leave `l1` at 0."
        )


@compiled
def _start(kernel: Kernel, optimizer: Optimizer) -> FlowState:
    params, fixed = eqx.partition(kernel, trainable(kernel))
    # astype drops weak types, which would make the second step compile again.
    params = jax.tree.map(lambda p: p.astype(p.dtype), params)
    params = map_theta(lambda theta: theta / jnp.linalg.norm(theta), params)
    return first_state(eqx.combine(params, fixed), optimizer)


def first_state(kernel: Any, optimizer: Optimizer, rate: Rate = None) -> FlowState:
    params = eqx.filter(kernel, trainable(kernel))
    gauges = proximal.first_gauges(params, optimizer) if rate is None else ()
    rest = jnp.ones((), float), jnp.zeros((), jnp.int32)
    return FlowState(kernel, kernel, proximal.first_moments(params, optimizer), gauges, *rest)


@compiled
def resumed(state: FlowState, optimizer: Optimizer) -> FlowState:
    """A stored state may hold gauges of every parameter. Only the optimiser knows their shapes."""
    needed = proximal.first_gauges(eqx.filter(state.kernel, trainable(state.kernel)), optimizer)
    if len(needed) != len(state._gauges):
        return state
    pairs = zip(state._gauges, needed, strict=True)
    gauges = tuple(held[tuple(map(slice, own.shape))] for held, own in pairs)
    return dataclasses.replace(state, _gauges=gauges)


@compiled
def _step(
    state: FlowState, shaped: Kernel, arrays: tuple[Array, ...], optimizer: Optimizer, loss: Loss
) -> tuple[FlowState, Scalar]:
    x, y, l1, nugget = arrays

    def objective(kernel: Kernel, grown: Scalar) -> Scalar:
        return loss(like(shaped, kernel), x, y, nugget=grown)

    factors = like(eqx.filter(state.kernel, trainable(state.kernel)), step_factors(shaped, x))
    return descend(resumed(state, optimizer), Step(objective, nugget, l1, factors), optimizer)


def like(model: PyTree, tree: PyTree) -> PyTree:
    """The leaves of `tree` in the structure of `model`, which may know the shape of a row."""
    return jax.tree.structure(model).unflatten(jax.tree.leaves(tree))  # type: ignore[attr-defined]


def descend(
    state: FlowState, step: Step, optimizer: Optimizer, rate: Rate = None
) -> tuple[FlowState, Scalar]:
    """`flow_step` on any objective."""
    mask, nugget = trainable(state.kernel), step.nugget
    params, fixed = eqx.partition(state.kernel, mask)
    value, updates, moments = proximal.propose(
        lambda p: step.objective(eqx.combine(p, fixed), nugget * state.growth),
        params,
        optimizer,
        state._moments,
    )
    if step.factors is not None:
        updates = jax.tree.map(jnp.multiply, updates, step.factors)
    rates, gauges, growth = map_theta(lambda _: rate, params), state._gauges, state.growth
    if rate is None and thetas(params):
        rates, gauges = proximal.measured_rates(params, optimizer, gauges)
    updates, squares = proximal.sparse_updates(updates, params, rates, step.l1)
    if len(squares) == 1:
        # At a fixed nugget, a term that ρ ignores would survive as the one way to lower the
        # others against it: it would soak up θ's unit length.
        growth = jnp.clip(growth / squares[0], 1, 1 / jnp.where(nugget > 0, jnp.fmin(nugget, 1), 1))
    moved = optax.apply_updates(params, updates)

    good = chosen(jnp.isfinite(value), params, eqx.filter(state.last_good, mask))
    sound = jnp.isfinite(value) & _in_range(moved)
    undone = good, state._moments, state.growth
    params, moments, growth = chosen(sound, (moved, moments, growth), undone)
    kernel, last_good = eqx.combine(params, fixed), eqx.combine(good, fixed)
    state = FlowState(kernel, last_good, moments, gauges, growth, state.failures + ~sound)
    return state, jnp.where(jnp.isnan(value), jnp.inf, value)


def _has_theta(kernel: Kernel) -> bool:
    return bool(thetas(eqx.filter(kernel, trainable(kernel))))


def _in_range(params: PyTree) -> Array:
    checks = [
        jnp.all(jnp.abs(leaf) < (LOG_LIMIT if leaf_name(path).startswith("log_") else jnp.inf))
        for path, leaf in jax.tree.leaves_with_path(params)
    ]
    return jnp.all(jnp.array(checks, dtype=bool))


def chosen(condition: Array, then: PyTree, otherwise: PyTree) -> PyTree:
    """One of two pytrees, without a branch."""
    return jax.tree.map(
        lambda a, b: jnp.where(condition, a, b).astype(b.dtype) if eqx.is_array(b) else b,
        then,
        otherwise,
    )
