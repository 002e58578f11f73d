"""What a kernel states in the data's units, and what follows for its training."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax.kernels._base import Combination, Kernel, is_built_in, within
from ukpjax.kernels._composition import Columns
from ukpjax.kernels._parameters import trainable
from ukpjax.kernels._stationary import Periodic

_PROBES, _PROBED_ROWS = 8, 48


def states_units(kernel: Kernel) -> bool:
    """Whether standardising the columns would change what the user meant by it."""
    return any(part._states_units() for part in within(kernel))


def step_factors(kernel: Kernel, x: Float[Array, "n d"]) -> Any:
    """A factor of at most 1 on the step of each entry of `eqx.filter(kernel, trainable(kernel))`.

    A unit step should change the Gram matrix by no more than its own spread. That holds as it is
    for lengthscales. For a period it is a factor of about 1/cycles, which is measured, so that it
    also serves in a class of the user's.
    """
    params, fixed = eqx.partition(kernel, trainable(kernel))
    if all(is_built_in(part) and not isinstance(part, Periodic) for part in within(kernel)):
        return jax.tree.map(lambda _: 1.0, params)
    if is_built_in(kernel) and isinstance(kernel, Combination | Columns):  # Terms differ in size.
        rows = x[:, np.array(kernel.columns)] if isinstance(kernel, Columns) else x
        return jax.tree.map(
            lambda free, own: step_factors(own, rows) if isinstance(own, Kernel) else 1.0,
            params,
            kernel,
            is_leaf=lambda node: isinstance(node, Kernel) and node is not params,
        )
    rows = x[np.linspace(0, len(x) - 1, min(len(x), _PROBED_ROWS)).astype(int)]
    gram, pull = jax.vjp(lambda p: eqx.combine(p, fixed)(rows), params)
    signs = np.random.default_rng(0).choice([-1, 1], (_PROBES, *gram.shape)).astype(gram.dtype)
    spread = jnp.maximum(gram.std() * len(rows), jnp.finfo(gram.dtype).tiny)
    return jax.tree.map(
        lambda slopes: 1 / jnp.fmax(1, jnp.sqrt(jnp.square(slopes / spread).mean(axis=0))),
        jax.lax.stop_gradient(jax.vmap(pull)(signs)[0]),
    )
