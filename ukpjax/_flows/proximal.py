"""The proximal step of an L1 penalty, for optax: on any parameters, and on a dictionary's θ."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ukpjax._door import check_not_negative

Optimizer: TypeAlias = optax.GradientTransformation

_SMALL = 2.0**-9
SLOPES = 1.0, _SMALL, 2 * _SMALL, 3 * _SMALL  # Those that the gauges are shown.


class _ProximalState(NamedTuple):
    steps: Int[Array, ""]


class _SparsifyState(NamedTuple):
    steps: Int[Array, ""]
    inner: PyTree
    gauges: tuple[Array, ...]


def soft_threshold(values: Array, threshold: Any) -> Array:
    """Move each value towards zero by `threshold`, and stop at exactly zero."""
    return values - jnp.clip(values, -threshold, threshold).astype(values.dtype)


def proximal_l1(
    l1: ArrayLike,
    learning_rate: ArrayLike | optax.Schedule,
    *,
    mask: PyTree[bool] | Callable[[PyTree], PyTree[bool]] | None = None,
) -> Optimizer:
    """Soft-threshold the updated parameters by `learning_rate * l1`. Put it last in a chain.

        optax.chain(optax.sgd(rate), proximal_l1(l1, rate))

    After plain SGD this is proximal gradient descent on loss + l1·‖parameters‖₁. After Adam,
    whose steps do not grow with the gradient, `l1` is instead a bar between 0 and 1 that the
    gradient's mean over its root mean square must clear. For a dictionary's θ, use `sparsify`.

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
        _check_given(params, "proximal_l1")
        threshold = jnp.multiply(_at(learning_rate, state.steps), l1)
        # Where the result is zero the update is −p, and p + (−p) is exactly zero.
        updates = jax.tree.map(lambda u, p: soft_threshold(p + u, threshold) - p, updates, params)
        return updates, _ProximalState(optax.safe_increment(state.steps))

    transformation = optax.GradientTransformation(init, update)  # type: ignore[arg-type]
    return transformation if mask is None else optax.masked(transformation, mask)


def sparsify(optimizer: Optimizer, l1: ArrayLike | optax.Schedule = 0.1) -> Optimizer:
    """`optimizer`, followed by Sparse Kernel Flows' step on each `Dictionary` in the parameters.

    θ is soft-thresholded by `l1` times the learning rate, which is measured, and rescaled to unit
    length. A θ that reaches zero stays there, and the last term is never dropped.

    Args:
        optimizer: Any optax optimiser.
        l1: As in `learn_kernel`, or a schedule. A dropped term never returns, so begin at 0.
    """
    check_optimizer(optimizer)
    if not callable(l1):
        check_not_negative(l1, "l1")
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> _SparsifyState:
        if not thetas(params):
            raise ValueError(
                "`sparsify` acts on the weights θ, but the parameters hold none to train. Include "
                "a `kernels.Dictionary` whose θ is not frozen."
            )
        gauges = first_gauges(params, optimizer)
        return _SparsifyState(jnp.zeros((), jnp.int32), optimizer.init(params), gauges)

    def update(grads: PyTree, state: Any, params: PyTree = None, **more: Any) -> tuple[PyTree, Any]:
        _check_given(params, "sparsify")
        updates, moments = inner.update(grads, state.inner, params, **more)
        rates, gauges = measured_rates(params, optimizer, state.gauges)
        updates, _ = sparse_updates(updates, params, rates, _at(l1, state.steps))
        return updates, _SparsifyState(optax.safe_increment(state.steps), moments, gauges)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def sparse_updates(
    updates: PyTree, params: PyTree, rates: PyTree, l1: ArrayLike
) -> tuple[PyTree, list[Float[Array, ""]]]:
    """`updates`, with each θ's ending in the proximal step of `l1·‖θ‖₁` on the unit sphere.

    This minimises equation 14 of the MDL paper. It also gives each θ's ‖θ‖² before the rescaling.
    """
    squares = []

    def proximal(update: Array, before: Array, rate: Array) -> Array:
        # Momentum would carry a dropped term back out of zero, where it has no gradient.
        moved = jnp.where(before == 0, 0, before + update.astype(jnp.result_type(before)))
        theta = soft_threshold(moved, l1 * rate)
        largest = jnp.arange(len(moved)) == jnp.argmax(jnp.abs(moved))
        theta = jnp.where(jnp.any(theta != 0), theta, largest)
        squares.append(jnp.sum(theta**2))
        theta /= jnp.max(jnp.abs(theta))
        return theta / jnp.linalg.norm(theta) - before

    return map_theta(proximal, updates, params, rates), squares


def check_optimizer(optimizer: Any) -> None:
    """Refuse an optimiser's name or factory in its place."""
    if not hasattr(optimizer, "update"):
        raise TypeError(f"`optimizer` is {optimizer!r}. Pass one such as `optax.adam(0.03)`.")


def first_moments(params: PyTree, optimizer: Optimizer) -> tuple[Array, ...]:
    """The leaves of the optimiser's first state."""
    state = optimizer.init(params)
    parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.LookaheadState))
    if any(isinstance(part, optax.LookaheadState) for part in parts):
        raise TypeError(
            "`optimizer` holds `optax.lookahead`, which trains two copies of the parameters. Pass "
            "its inner optimiser."
        )
    return tuple(parts)


def propose(
    function: Callable[[PyTree], Array], params: PyTree, optimizer: Optimizer, leaves: tuple
) -> tuple[Array, PyTree, tuple[Array, ...]]:
    """The value of `function`, the optimiser's update for it, and the optimiser's new leaves."""
    structure: Any = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    if structure.num_leaves != len(leaves):
        raise ValueError("`optimizer` is not the one that this state began with. Pass that one.")
    value, grad = jax.value_and_grad(function)(params)
    # Adam takes the root of a gradient's square, which has no derivative where that is 0.
    grad = jax.tree.map(lambda g: jnp.where(jnp.abs(g) < 1e-17, jax.lax.stop_gradient(g), g), grad)
    updates, moments = optax.with_extra_args_support(optimizer).update(
        grad, structure.unflatten(leaves), params, value=value, grad=grad, value_fn=function
    )
    return value, updates, tuple(jax.tree.leaves(moments))


def first_gauges(params: PyTree, optimizer: Optimizer) -> tuple[Array, ...]:
    """The leaves of a stack of copies of the optimiser, which measure its step size on θ."""
    leaves = first_moments(_miniature(params), optimizer) if thetas(params) else ()
    return tuple(jnp.stack([leaf] * len(SLOPES)) for leaf in leaves)


def measured_rates(params: PyTree, optimizer: Optimizer, gauges: tuple) -> tuple[PyTree, tuple]:
    """The learning rate of each θ, which optax does not expose, and the gauges' new leaves.

    It is the step that a copy of the optimiser takes on a constant unit gradient, schedule and
    momentum included. But a clip that no real gradient reaches may cut that one short. So where
    the steps on three small gradients lie on a steeper line, the rate is that line's slope.
    """
    params = jax.lax.stop_gradient(_miniature(params))

    def on_slope(slope: Array, gauge: tuple) -> tuple[PyTree, tuple]:
        def bowl(there: PyTree) -> Array:  # Unlike a plane, it also stops a line search.
            offsets = jnp.concatenate(thetas(there)) - jnp.concatenate(thetas(params))
            return jnp.sum((offsets + slope.astype(offsets.dtype)) ** 2) / 2

        return propose(bowl, params, optimizer, gauge)[1:]

    def rate(steps: Array) -> Array:
        unit, low, middle, high = steps
        straight = jnp.abs(low - 2 * middle + high) <= 1e-4 * jnp.abs(high - low)
        slope = jnp.abs(high - low) / (2 * _SMALL)
        return jnp.where(straight & (slope > 1.01 * jnp.abs(unit)), slope, jnp.abs(unit))

    steps, gauges = jax.vmap(on_slope)(jnp.asarray(SLOPES), gauges)
    return map_theta(rate, steps), gauges


def _miniature(params: PyTree) -> PyTree:
    """One entry of each leaf but θ. Masks and labels still fit, and a network takes no memory."""
    return jax.tree.map_with_path(
        lambda path, p: p if leaf_name(path) == "raw_theta" else p[(slice(1),) * jnp.ndim(p)],
        jax.tree.map(jnp.asarray, params),
    )


def leaf_name(path: tuple[Any, ...]) -> str:
    return getattr(path[-1], "name", "") if path else ""


def thetas(params: PyTree) -> list[Array]:
    return [p for path, p in jax.tree.leaves_with_path(params) if leaf_name(path) == "raw_theta"]


def map_theta(function: Callable[..., Any], *trees: PyTree) -> PyTree:
    """The first tree, with `function` of each tree's θ in place of its own."""
    return jax.tree.map_with_path(
        lambda path, *own: function(*own) if leaf_name(path) == "raw_theta" else own[0], *trees
    )


def _at(setting: Any, step: Array) -> Any:
    return setting(step) if callable(setting) else setting


def _check_given(params: PyTree, name: str) -> None:
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(grads, state, params).")
