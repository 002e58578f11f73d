"""One step of Sparse Kernel Flows, as a pure function of an explicit state."""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ukpjax._door import as_examples, check_loss, check_not_negative, is_concrete
from ukpjax._learn.losses import NUGGET, Loss, Scalar, rho
from ukpjax._learn.proximal import soft_threshold
from ukpjax._learn.units import without_offset
from ukpjax.kernels import trainable
from ukpjax.kernels._base import Kernel, as_kernel

Optimizer: TypeAlias = optax.GradientTransformation
Objective = Callable[[Kernel, Scalar], Scalar]

ADAM = optax.adam(0.03)

# Kernels clip their log-parameters here, so one that gets this far has run away.
_LARGEST_LOG = 35.0


class FlowState(eqx.Module):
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
    _gauge: tuple[Array, ...]  # Those of a second copy, which measures the optimiser's step size.
    growth: Scalar
    failures: Int[Array, ""]


def flow_init(kernel: Kernel, *, optimizer: Optimizer = ADAM) -> FlowState:
    """The state from which `flow_step` starts. Each dictionary's θ is scaled to unit length."""
    if not hasattr(optimizer, "update"):
        raise TypeError(f"`optimizer` is {optimizer!r}. Pass one such as `optax.adam(0.03)`.")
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
    counted in `state.failures`.

    `optimizer` must be the one given to `flow_init`. The other options are `learn_kernel`'s.
    """
    check_penalty(l1, state.kernel)
    check_not_negative(nugget, "nugget")
    x, y = as_examples(x, y)
    check_loss(loss)
    x = without_offset(x, state.kernel)
    return _step(state, x, y, jnp.asarray(l1), jnp.asarray(nugget), optimizer, loss)


def check_penalty(l1: ArrayLike, kernel: Kernel) -> None:
    """Refuse a negative penalty, and one with nothing to act on."""
    check_not_negative(l1, "l1")
    if is_concrete(l1) and np.any(l1) and not _thetas(eqx.filter(kernel, trainable(kernel))):
        raise ValueError(
            "`l1` acts on the weights θ, but `kernel` has none to train. Pass "
            "`kernels.Dictionary([...])` with θ not frozen, or leave `l1` at 0."
        )


@eqx.filter_jit
def _start(kernel: Kernel, optimizer: Optimizer) -> FlowState:
    params, fixed = eqx.partition(kernel, trainable(kernel))
    # astype drops weak types, which would make the second step compile again.
    params = jax.tree.map(lambda p: p.astype(p.dtype), params)
    params = _map_theta(lambda theta: theta / jnp.linalg.norm(theta), params)
    kernel, moments = eqx.combine(params, fixed), tuple(jax.tree.leaves(optimizer.init(params)))
    return FlowState(
        kernel, kernel, moments, moments, jnp.ones((), float), jnp.zeros((), jnp.int32)
    )


@eqx.filter_jit
def _step(
    state: FlowState, x: Array, y: Array, l1: Array, nugget: Array, optimizer: Optimizer, loss: Loss
) -> tuple[FlowState, Scalar]:
    return descend(state, lambda k, grown: loss(k, x, y, nugget=grown), optimizer, l1, nugget)


def descend(
    state: FlowState,
    objective: Objective,
    optimizer: Optimizer,
    l1: Array,
    nugget: Array,
    pace: ArrayLike = 1.0,
) -> tuple[FlowState, Scalar]:
    """`flow_step` on any function of kernel and nugget, with the update multiplied by `pace`."""
    mask = trainable(state.kernel)
    params, fixed = eqx.partition(state.kernel, mask)
    grown = nugget * state.growth
    value, updates, moments = _propose(
        lambda p: objective(eqx.combine(p, fixed), grown), params, optimizer, state._moments
    )
    moved = optax.apply_updates(params, jax.tree.map(lambda u: pace * u, updates))
    gauge, growth = state._gauge, state.growth
    if _thetas(params):
        # optax does not expose a learning rate. The step that a copy of the optimiser takes on
        # a constant unit gradient is that rate, schedule and momentum included.
        _, rates, gauge = _propose(_unit_slope(params), params, optimizer, gauge)
        moved = _map_theta(
            lambda new, old, rate: _shrink(new, old, pace * l1 * jnp.abs(rate)),
            moved,
            params,
            rates,
        )
        if len(thetas := _thetas(moved)) == 1:
            # At a fixed nugget, a term that ρ ignores would survive as the one way to lower the
            # others against it: it would soak up θ's unit length.
            most = jnp.where((nugget > 0) & (nugget < 1), 1 / nugget, 1)
            growth = jnp.clip(growth / jnp.sum(thetas[0] ** 2), 1, most)
        moved = _map_theta(_unit_length, moved)

    good = _choose(jnp.isfinite(value), params, eqx.filter(state.last_good, mask))
    sound = jnp.isfinite(value) & _in_range(moved)
    params, moments, growth = _choose(
        sound, (moved, moments, growth), (good, state._moments, state.growth)
    )
    kernel, last_good = eqx.combine(params, fixed), eqx.combine(good, fixed)
    return FlowState(kernel, last_good, moments, gauge, growth, state.failures + ~sound), value


def _propose(
    function: Callable[[PyTree], Scalar], params: PyTree, optimizer: Optimizer, leaves: tuple
) -> tuple[Scalar, PyTree, tuple[Array, ...]]:
    """The value of `function`, the optimiser's update for it, and the optimiser's new leaves."""
    structure: Any = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    if structure.num_leaves != len(leaves):
        raise ValueError("`optimizer` is not the one that this state began with. Pass that one.")
    value, grad = jax.value_and_grad(function)(params)
    updates, moments = optax.with_extra_args_support(optimizer).update(
        grad, structure.unflatten(leaves), params, value=value, grad=grad, value_fn=function
    )
    return value, updates, tuple(jax.tree.leaves(moments))


def _unit_slope(here: PyTree) -> Callable[[PyTree], Scalar]:
    """A bowl with slope 1 in every θ at `here`. Unlike a plane, it also stops a line search."""

    def bowl(params: PyTree) -> Scalar:
        offsets = jnp.concatenate(_thetas(params)) - jnp.concatenate(_thetas(here))
        return jnp.sum((offsets + 1) ** 2) / 2

    return bowl


def _shrink(moved: Array, before: Array, threshold: Array) -> Array:
    # Momentum would carry a dropped term back out of zero, where it has no gradient.
    moved = jnp.where(before == 0, 0, moved)
    theta = soft_threshold(moved, threshold)
    largest = jnp.arange(len(moved)) == jnp.argmax(jnp.abs(moved))
    return jnp.where(jnp.any(theta != 0), theta, largest)


def _unit_length(theta: Array) -> Array:
    theta = theta / jnp.max(jnp.abs(theta))
    return theta / jnp.linalg.norm(theta)


def _name(path: tuple[Any, ...]) -> str:
    return getattr(path[-1], "name", "")


def _thetas(params: PyTree) -> list[Array]:
    return [leaf for path, leaf in jax.tree.leaves_with_path(params) if _name(path) == "raw_theta"]


def _map_theta(function: Callable[..., Array], *trees: PyTree) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, *leaves: function(*leaves) if _name(path) == "raw_theta" else leaves[0], *trees
    )


def _in_range(params: PyTree) -> Array:
    checks = [
        jnp.all(jnp.abs(leaf) < (_LARGEST_LOG if _name(path).startswith("log_") else jnp.inf))
        for path, leaf in jax.tree.leaves_with_path(params)
    ]
    return jnp.all(jnp.array(checks, dtype=bool))


def _choose(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), chosen, otherwise)
