"""Value and gradient of `squared_distance`, against autodiff through `eigh`."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.activations import random_layers


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int = 0
    rows: tuple[Count, ...] = (256, 1024)
    width: Count = 128
    lam: Positive = 1e-2
    repeats: Count = 10


def through_eigh(a: jax.Array, b: jax.Array, lam: float) -> jax.Array:
    def smoother(x: jax.Array) -> jax.Array:
        x = x - x.mean(axis=0)
        x = x / jnp.sqrt((x * x).sum(axis=1).mean())
        half_norms = (x * x).sum(axis=1) / 2
        values, vectors = jnp.linalg.eigh(jnp.exp(x @ x.T - half_norms[:, None] - half_norms))
        return (vectors * (values / (values + len(x) * lam))) @ vectors.T

    with jax.default_matmul_precision("highest"):
        return jnp.square(smoother(a) - smoother(b)).sum()


def run(config: Config, out: Output) -> dict[str, Any]:
    results = {}
    for n in config.rows:
        a, b = map(jnp.asarray, random_layers(2, n, config.width, config.seed))
        losses = {
            "autodiff through eigh": through_eigh,
            "squared_distance": ukpjax.squared_distance,
        }
        calls = {
            name: partial(jax.jit(jax.value_and_grad(partial(loss, lam=config.lam), (0, 1))), a, b)
            for name, loss in losses.items()
        }
        title = f"Value and both gradients, {n} × {config.width}"
        results[str(n)] = timing.compare(title, calls, repeats=config.repeats)
        np.testing.assert_allclose(*(call()[0] for call in calls.values()), rtol=1e-2)
    return results
