"""Each main job as its textbook has it, in plain JAX or PyTorch on the same device."""

import itertools
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from experiments.bench.rho import two_solves


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    @wraps(function)
    def at_full_precision(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return jax.jit(at_full_precision, **options)


def _each(function: Callable[[Any], Any], batch: jax.Array) -> Any:
    # Batched LAPACK calls can deadlock a CPU.
    return lax.platform_dependent(batch, cpu=partial(lax.map, function), default=jax.vmap(function))


def _gaussian(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.exp(x @ y.T - (x * x).sum(axis=1)[:, None] / 2 - (y * y).sum(axis=1) / 2)


@partial(_compiled, static_argnames="linear")
def published(reps: jax.Array, lams: jax.Array, linear: bool = False) -> jax.Array:
    """UKP for each λ and pair: an eigen-solve for each model, and an n³ product for each pair."""

    def decompose(x: jax.Array) -> Any:
        x = x - x.mean(axis=0)
        x = x / jnp.sqrt((x * x).sum(axis=1).mean())
        values, vectors = jnp.linalg.eigh((x @ x.T if linear else _gaussian(x, x)) / len(x))
        return values / (values + lams[:, None]), vectors

    def between(pair: jax.Array) -> jax.Array:
        (f, g), (u, v) = filtered[pair], vectors[pair]
        return (f * f).sum(1) + (g * g).sum(1) - 2 * ((f @ jnp.square(u.T @ v)) * g).sum(1)

    filtered, vectors = _each(decompose, reps)
    pairs = jnp.array(list(itertools.combinations(range(len(reps)), 2)))
    return jnp.sqrt(lax.map(between, pairs)).T


@partial(_compiled, static_argnames="linear")
def published_batch(pairs: jax.Array, lams: jax.Array, linear: bool = False) -> jax.Array:
    return _each(partial(published, lams=lams, linear=linear), pairs)


@_compiled
def rho_step(log_scales: jax.Array, x: jax.Array, y: jax.Array, nugget: float) -> Any:
    """ρ of the mean of Gaussian kernels, and a unit step down its gradient."""

    def rho(log_scales: jax.Array) -> jax.Array:
        grams = [_gaussian(x / scale, x / scale) for scale in jnp.exp(log_scales)]
        return two_solves(sum(grams) / len(grams), y, nugget)

    value, gradient = jax.value_and_grad(rho)(log_scales)
    return value, -gradient


@_compiled
def ridge(x: jax.Array, y: jax.Array, queries: jax.Array, nugget: float) -> Any:
    """The mean and standard deviation of Gaussian kernel ridge regression."""
    lower = jnp.linalg.cholesky(_gaussian(x, x) + nugget * jnp.eye(len(x)))
    cross = _gaussian(x, queries)
    explained = jnp.square(solve_triangular(lower, cross, lower=True)).sum(axis=0)
    return cross.T @ cho_solve((lower, True), y), jnp.sqrt(1 - explained)


def in_torch(torch: Any, a: Any, b: Any, lam: float) -> Any:
    """The squared distance between two tensors."""

    def smoother(x: Any) -> Any:
        x = x - x.mean(0)
        x = x / x.square().sum(1).mean().sqrt()
        norms = x.square().sum(1)
        gram = torch.exp(x @ x.T - norms[:, None] / 2 - norms / 2)
        return torch.linalg.solve(gram + len(x) * lam * torch.eye(len(x), device=x.device), gram)

    return (smoother(a) - smoother(b)).square().sum()
