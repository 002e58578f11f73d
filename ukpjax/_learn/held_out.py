"""The last solve of `fit` on more rows than can be factored.

Leave-one-out needs the inverse's diagonal, which an iterative solve does not give. So rows are
held out of a first solve, to choose the ridge and scale the error bars; a second takes them all.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ukpjax._door import Schema
from ukpjax._learn.predictor import Predictor
from ukpjax._learn.ridge import KernelRidge, ridge_from
from ukpjax._learn.solution import LeftOut, Solution
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Dictionary, Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.iterative import MOST_STEPS, Iterative

LOOSEST_TOL = 2.0**-7
_SHARE = 0.1  # A residual of this share of the model's own error adds half a percent to that.
_HELD_OUT = 2000  # Enough to set 95% coverage to within 1%.
_RIDGES = np.array([1.0, 4.0, 32.0])  # Times the trained nugget. They share their passes.


def solved_iteratively(
    solver: Iterative, kernel: Dictionary, x: Array, y: Array, nugget: float, sample: LeftOut
) -> Solution:
    """The fit to shuffled rows, at whichever ridge converges and predicts held-out rows best.

    The errors of an exact fit to a `sample` of them say how small a residual is worth reaching.
    """
    error = np.sqrt(np.square(jax.device_get(sample.residuals)).mean(axis=0))
    worth = _SHARE / 2 * error.min(initial=1, where=error > 0)  # All the rows may halve the error.
    floor = 0.1 * float(np.finfo(x.dtype).eps) ** (1 / 3)  # About what rounding lets it reach.
    tol = 2.0 ** round(np.log2(np.clip(worth, floor, LOOSEST_TOL)))  # Each is compiled anew.
    solver = dataclasses.replace(solver, tol=tol)
    kernel, ridges = kernel.pruned(), (nugget * _RIDGES).astype(x.dtype)
    held = max(min(_HELD_OUT, len(x) // 5), 1)
    residuals, variances = jax.device_get(_tried(solver, kernel, x, y, ridges, held))
    errors = np.square(residuals).mean(axis=(1, 2))
    for best in np.argsort(errors)[: np.isfinite(errors).sum()]:
        ridge, sound = _whole(solver, kernel, x, y, ridges[best])
        if jax.device_get(sound):
            found = LeftOut(jnp.zeros(y.shape[1]), residuals[best], variances[best])
            return Solution(ridge, found, sound)
    raise ValueError(
        f"The {len(x):,} rows are too many to factor, and conjugate gradients did not converge in "
        f"{MOST_STEPS} steps. Raise `memory_limit`, pass `rank`, or check that `kernel` is valid."
    )


@compiled
def _tried(
    solver: Iterative, kernel: Kernel, x: Array, y: Array, ridges: Array, held: int
) -> tuple[Array, Array]:
    """At each ridge, the residuals and the variances of the first `held` rows given the others."""
    shared = solver.decompose(solver.read(Gram(kernel, x[held:])))
    weights = jax.vmap(lambda ridge: solver.factor(shared, ridge).solve(y[held:]))(ridges)

    def at(ridge: Array, weights: Array) -> tuple[Array, Array]:
        predictor = Predictor(kernel, x[held:], weights, solver.factor(shared, ridge).whitener())
        mean, variance = predictor.in_chunks(x[:held])
        return y[:held] - mean, variance[:, 0] + ridge

    return batch_map(at, ridges, weights, entries=len(x) * solver.columns(len(x)))


@compiled
def _whole(
    solver: Iterative, kernel: Kernel, x: Array, y: Array, ridge: Array
) -> tuple[KernelRidge, Array]:
    found = ridge_from(kernel, x, solver(Gram(kernel, x), ridge), y, Schema.numeric(x.shape[1]))
    return found, jnp.isfinite(found.weights).all()
