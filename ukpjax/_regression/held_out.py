"""The last solve of `fit` on more rows than can be factored.

Leave-one-out needs the inverse's diagonal, which an iterative solve does not give. So rows are
held out of a first solve, to choose the ridge and scale the error bars; a second takes them all.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ukpjax._flows.predictor import Predictor
from ukpjax._flows.ridge import KernelRidge, unweighted
from ukpjax._flows.sample import Sample, measured
from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.programs import compiled
from ukpjax._regression.solution import LeftOut, Solution, of_groups
from ukpjax.kernels import Dictionary, Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.iterative import MOST_STEPS, Iterative

LOOSEST_TOL = 2.0**-7
_SHARE = 0.1  # A residual of this share of the model's own error adds half a percent to that.
_HELD_OUT = 2000  # Enough to set 95% coverage to within 1%.
_RIDGES = np.array([1.0, 4.0, 32.0])  # Times the trained nugget. They share their passes.


def solved_iteratively(
    solver: Iterative, kernel: Dictionary, sample: Sample, nugget: float, exact: LeftOut
) -> Solution:
    """The fit to one group's shuffled rows, at the ridge that converges and predicts the best.

    The errors of an `exact` fit to some of them say how small a residual is worth reaching.
    """
    residuals, noise = jax.device_get((exact.residuals, sample.noise))
    error, dtype, n = np.sqrt(np.square(residuals[0]).mean(axis=0)), sample.x.dtype, len(sample.x)
    worth = _SHARE / 2 * error.min(initial=1, where=error > 0)  # All the rows may halve the error.
    floor = 0.1 * float(np.finfo(dtype).eps) ** (1 / 3)  # About what rounding lets it reach.
    tol = 2.0 ** round(np.log2(np.clip(worth, floor, LOOSEST_TOL)))  # Each is compiled anew.
    solver = dataclasses.replace(solver, tol=tol)
    kernel, ridges = jax.device_get(kernel).pruned(), (nugget * _RIDGES).astype(dtype)
    held = max(min(_HELD_OUT, n // 5), 1)
    residuals, variances = jax.device_get(_tried(solver, kernel, sample, ridges, held))
    errors = np.square(residuals).mean(axis=(1, 2))
    ranking = errors if np.isnan(noise[0]) else ridges + 0 * errors
    for best in np.argsort(ranking)[: np.isfinite(errors).sum()]:
        ridge, sound = _whole(solver, kernel, sample, ridges[best])
        if jax.device_get(sound):
            found = np.zeros(residuals.shape[2]), residuals[best], variances[best]
            return Solution(ridge, LeftOut(*member(found, None)), sound)
    raise ValueError(
        f"The {n:,} rows are too many to factor, and conjugate gradients did not converge in "
        f"{MOST_STEPS} steps. Raise `memory_limit`, pass `rank`, or check that `kernel` is valid."
    )


@compiled
def _tried(
    solver: Iterative, kernel: Kernel, sample: Sample, ridges: Array, held: int
) -> tuple[Array, Array]:
    """At each ridge, the residuals and the variances of the first `held` rows given the others."""
    x, (y,), (roots,), _ = measured(kernel, sample)
    shared = solver.decompose(solver.read(Gram(kernel, x[held:], roots[held:])))
    weights = jax.vmap(lambda ridge: solver.factor(shared, ridge).solve(y[held:]))(ridges)

    def at(ridge: Array, weights: Array) -> tuple[Array, Array]:
        whitener = solver.factor(shared, ridge).whitener() * roots[None, held:]
        predictor = Predictor(kernel, x[held:], roots[held:, None] * weights, whitener)
        mean, variance = predictor.in_chunks(x[:held])
        return y[:held] - roots[:held, None] * mean, roots[:held] ** 2 * variance[:, 0] + ridge

    return batch_map(at, ridges, weights, entries=len(x) * solver.columns(len(x)))


@compiled
def _whole(
    solver: Iterative, kernel: Kernel, sample: Sample, ridge: Array
) -> tuple[KernelRidge, Array]:
    x, (y,), (roots,), _ = measured(kernel, sample)
    posterior = unweighted(solver(Gram(kernel, x, roots), ridge).posterior(y), roots)
    found = of_groups(kernel, x, *member((posterior, ridge), None))
    return found, jnp.isfinite(found.weights).all()
