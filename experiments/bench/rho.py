"""One Kernel Flows step on a dictionary of 12 kernels, against autodiff through two solves."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from ukpjax import kernels

_SCALE, _PERIOD = 4.0, 5.0


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int = 0
    batch_size: Count = 512
    columns: Count = 15
    nugget: Positive = 1e-2
    repeats: Count = 10


def dictionary(scale: Any) -> kernels.Dictionary:
    """One of each kernel in the library."""
    return kernels.Dictionary(
        [
            kernels.Gaussian(scale),
            kernels.Matern12(scale),
            kernels.Matern32(scale),
            kernels.Matern52(scale),
            kernels.RationalQuadratic(scale),
            kernels.Triangular(4 * scale),
            kernels.Laplace(4 * scale),
            kernels.Periodic(scale, _PERIOD),
            kernels.LocallyPeriodic(scale, _PERIOD),
            kernels.Linear(scale),
            kernels.Polynomial(2, 1.0, scale),
            kernels.Constant(),
        ]
    )


def plain_parameters(scale: Any) -> dict[str, Any]:
    factors = [1, 1, 1, 1, 1, 4, 4, 1, 1, 1, 1]
    return {
        "theta": jnp.full(12, 12**-0.5),
        "scales": jnp.log(jnp.array([factor * scale for factor in factors])),
        "others": jnp.log(jnp.array([1.0, _PERIOD, _PERIOD, 1.0, 1.0])),
    }


def plain_gram(p: dict[str, Any], x: jax.Array) -> jax.Array:
    """The same dictionary in plain JAX: distances by matrix product, shared where possible."""
    scales, (alpha, period, local_period, offset, value) = (
        jnp.exp(p["scales"]),
        jnp.exp(p["others"]),
    )

    def squared(z: jax.Array) -> jax.Array:
        norms = (z * z).sum(axis=1)
        return jnp.maximum(norms[:, None] + norms - 2 * z @ z.T, 1e-12)

    def wound(scale: jax.Array, period: jax.Array) -> jax.Array:
        angle = 2 * jnp.pi * x / period
        return squared(jnp.hstack([jnp.cos(angle) / scale, jnp.sin(angle) / scale]))

    differences = jnp.abs(x[:, None] - x)
    if scales.ndim == 1:
        shared, products = squared(x), x @ x.T
        t, dots = [shared / s**2 for s in scales], [products / s**2 for s in scales]
        manhattan = differences.sum(axis=-1) / scales[6]
    else:
        t, dots = [squared(x / s) for s in scales], [(x / s**2) @ x.T for s in scales]
        manhattan = differences @ (1 / scales[6])
    r3, r5 = jnp.sqrt(3 * t[2]), jnp.sqrt(5 * t[3])
    terms = [
        jnp.exp(-t[0] / 2),
        jnp.exp(-jnp.sqrt(t[1])),
        (1 + r3) * jnp.exp(-r3),
        (1 + r5 + r5**2 / 3) * jnp.exp(-r5),
        (1 + t[4] / (2 * alpha)) ** -alpha,
        jnp.maximum(1 - jnp.sqrt(t[5]), 0) ** (x.shape[1] // 2 + 1),
        jnp.exp(-manhattan),
        jnp.exp(-wound(scales[7], period) / 2),
        jnp.exp(-(wound(scales[8], local_period) + t[8]) / 2),
        dots[9],
        (offset + dots[10]) ** 2,
        value,
    ]
    return sum(theta**2 * term for theta, term in zip(p["theta"], terms, strict=True))


def two_solves(gram: jax.Array, y: jax.Array, nugget: float) -> jax.Array:
    gram, half = gram + nugget * jnp.eye(len(y)), len(y) // 2
    on_half = y[:half] @ jnp.linalg.solve(gram[:half, :half], y[:half])
    return 1 - on_half / (y @ jnp.linalg.solve(gram, y))


def run(config: Config, out: Output) -> dict[str, Any]:
    rng = np.random.default_rng(config.seed)
    x = jnp.asarray(rng.standard_normal((config.batch_size, config.columns), np.float32))
    y = jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    optimizer = optax.adam(1e-2)

    @jax.jit
    def plain_step(p: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        with jax.default_matmul_precision("highest"):
            value, grads = jax.value_and_grad(
                lambda p: two_solves(plain_gram(p, x), y, config.nugget)
            )(p)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(p, updates), state), value

    step = jax.jit(partial(ukpjax.flow_step, l1=1e-3, optimizer=optimizer, nugget=config.nugget))
    results = {}
    for name, scale in {"scalar": _SCALE, "per-column": np.full(config.columns, _SCALE)}.items():
        p, state = plain_parameters(scale), ukpjax.flow_init(dictionary(scale), optimizer=optimizer)
        calls = {
            "autodiff through two solves": partial(plain_step, p, optimizer.init(p), x, y),
            "flow_step": partial(step, state, x, y),
        }
        title = f"A ρ step, 12 kernels, {config.batch_size} × {config.columns}, {name} lengthscales"
        results[name] = timing.compare(title, calls, repeats=config.repeats)
        np.testing.assert_allclose(*(call()[1] for call in calls.values()), rtol=1e-2)
    return results
