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
from ukpjax._flows.losses import NUGGET, Loss, Scalar, rho
from ukpjax._flows.proximal import soft_threshold
from ukpjax._flows.units import as_scalar, without_offset
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax.kernels import trainable
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.kernels._parameters import LOG_LIMIT

Optimizer: TypeAlias = optax.GradientTransformation
Objective = Callable[[Kernel, Scalar], Scalar]

ADAM = optax.adam(0.03)

_SMALL = 2.0**-9
_SLOPES = np.array([1, _SMALL, 2 * _SMALL, 3 * _SMALL])  # Those that the gauges are shown.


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
            fields["_gauges"] = _copies(fields.pop("_gauge"), fields["kernel"])
        return fields


def flow_init(kernel: Kernel, *, optimizer: Optimizer = ADAM) -> FlowState:
    """The state from which `flow_step` starts. Each dictionary's θ is scaled to unit length."""
    check_optimizer(optimizer)
    return _start(as_kernel(kernel), optimizer)


def check_optimizer(optimizer: Any) -> None:
    """Refuse an optimiser's name or factory in its place."""
    if not hasattr(optimizer, "update"):
        raise TypeError(f"`optimizer` is {optimizer!r}. Pass one such as `optax.adam(0.03)`.")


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
    x, y = as_examples(x, y)
    check_loss(loss)
    x = without_offset(x, state.kernel)
    return _step(state, x, y, as_scalar(l1), as_scalar(nugget), optimizer, loss)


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
    params = _map_theta(lambda theta: theta / jnp.linalg.norm(theta), params)
    return first_state(eqx.combine(params, fixed), optimizer)


def first_state(kernel: Kernel, optimizer: Optimizer, rate: float | None = None) -> FlowState:
    """The state before any step. `rate` is as in `descend`."""
    moments = tuple(jax.tree.leaves(optimizer.init(eqx.filter(kernel, trainable(kernel)))))
    gauges = _copies(moments, kernel) if rate is None else ()
    return FlowState(kernel, kernel, moments, gauges, jnp.ones((), float), jnp.zeros((), jnp.int32))


def _copies(moments: tuple[Any, ...], kernel: Kernel) -> tuple[Any, ...]:
    """The gauges. Only a threshold on θ needs them."""
    return tuple(
        (np if isinstance(leaf, np.ndarray) else jnp).stack([leaf] * len(_SLOPES))
        for leaf in (moments if _has_theta(kernel) else ())
    )


@compiled
def _step(
    state: FlowState, x: Array, y: Array, l1: Array, nugget: Array, optimizer: Optimizer, loss: Loss
) -> tuple[FlowState, Scalar]:
    return descend(state, lambda k, grown: loss(k, x, y, nugget=grown), optimizer, l1, nugget)


def descend(
    state: FlowState,
    objective: Objective,
    optimizer: Optimizer,
    l1: ArrayLike,
    nugget: Array,
    pace: ArrayLike = 1.0,
    rate: float | None = None,
) -> tuple[FlowState, Scalar]:
    """`flow_step` on any function of kernel and nugget, with the update multiplied by `pace`.

    `rate` is the optimiser's learning rate, where that is known and need not be measured.
    """
    mask = trainable(state.kernel)
    params, fixed = eqx.partition(state.kernel, mask)
    grown = nugget * state.growth
    value, updates, moments = propose(
        lambda p: objective(eqx.combine(p, fixed), grown), params, optimizer, state._moments
    )
    moved = optax.apply_updates(params, jax.tree.map(lambda u: pace * u, updates))
    gauges, growth = state._gauges, state.growth
    if _thetas(params):
        if rate is None:
            rates, gauges = _measured_rates(params, optimizer, gauges)
        else:
            rates = _map_theta(lambda _: rate, params)
        moved = _map_theta(
            lambda new, old, size: _shrink(new, old, pace * l1 * size), moved, params, rates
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
    state = FlowState(kernel, last_good, moments, gauges, growth, state.failures + ~sound)
    return state, jnp.where(jnp.isnan(value), jnp.inf, value)


def propose(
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


def _measured_rates(params: PyTree, optimizer: Optimizer, gauges: tuple) -> tuple[PyTree, tuple]:
    """The learning rate of each θ, which optax does not expose, and the gauges' new leaves.

    It is the step that a copy of the optimiser takes on a constant unit gradient, schedule and
    momentum included. But a clip that no real gradient reaches may cut that one short. So where
    the steps on three small gradients lie on a steeper line, the rate is that line's slope.
    """

    def on_slope(slope: Array, gauge: tuple) -> tuple[PyTree, tuple]:
        def bowl(there: PyTree) -> Scalar:  # Unlike a plane, it also stops a line search.
            offsets = jnp.concatenate(_thetas(there)) - jnp.concatenate(_thetas(params))
            return jnp.sum((offsets + slope.astype(offsets.dtype)) ** 2) / 2

        return propose(bowl, params, optimizer, gauge)[1:]

    def rate(steps: Array) -> Array:
        unit, low, middle, high = steps
        straight = jnp.abs(low - 2 * middle + high) <= 1e-4 * jnp.abs(high - low)
        slope = jnp.abs(high - low) / (2 * _SMALL)
        return jnp.where(straight & (slope > 1.01 * jnp.abs(unit)), slope, jnp.abs(unit))

    steps, gauges = jax.vmap(on_slope)(jnp.asarray(_SLOPES), gauges)
    return _map_theta(rate, steps), gauges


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


def _has_theta(kernel: Kernel) -> bool:
    return bool(_thetas(eqx.filter(kernel, trainable(kernel))))


def _map_theta(function: Callable[..., Any], *trees: PyTree) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, *leaves: function(*leaves) if _name(path) == "raw_theta" else leaves[0], *trees
    )


def _in_range(params: PyTree) -> Array:
    checks = [
        jnp.all(jnp.abs(leaf) < (LOG_LIMIT if _name(path).startswith("log_") else jnp.inf))
        for path, leaf in jax.tree.leaves_with_path(params)
    ]
    return jnp.all(jnp.array(checks, dtype=bool))


def _choose(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), chosen, otherwise)
