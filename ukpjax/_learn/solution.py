"""The last solve of `fit`. Leave-one-out residuals choose its ridge and scale its error bars."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ukpjax._door import Schema
from ukpjax._learn.ladder import best_rung
from ukpjax._learn.precision import smallest_nugget
from ukpjax._learn.ridge import KernelRidge, ridge_from
from ukpjax._learn.sparse import Sparse
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Dictionary
from ukpjax.kernels._gram import Gram
from ukpjax.solvers import Factorisation, Solver

_RATIO = 10**0.5  # Between neighbouring ridges.


class LeftOut(NamedTuple):
    """The intercept, and each row's residual and variance when that row is left out."""

    intercept: Float[Array, " k"]
    residuals: Float[Array, "n k"]
    variances: Float[Array, " n"]


class Solution(NamedTuple):
    """A predictor of y less the intercept, and whether any ridge gave one."""

    ridge: KernelRidge
    left_out: LeftOut
    sound: Bool[Array, ""]


def left_out(factor: Factorisation, y: Float[Array, "n k"]) -> LeftOut:
    """Leave-one-out in closed form, with an intercept of prior variance 1/n inside the solve.

    Centred rows sum to zero, so those that are kept give away the one that is left out. On wide
    data a kernel can use that to seem exact. The intercept gives the mean back the uncertainty
    that centring took from it.
    """
    n = len(y)
    solved = factor.solve(jnp.hstack([y, jnp.ones((n, 1), y.dtype)]))
    weights, ones = solved[:, :-1], solved[:, -1:]
    precision = n + ones.sum()
    intercept = weights.sum(axis=0) / precision
    variances = 1 / (factor.inverse_diagonal() - ones[:, 0] ** 2 / precision)
    return LeftOut(intercept, (weights - ones * intercept[None]) * variances[:, None], variances)


@partial(compiled, hurried=True)
def solved(solver: Solver, kernel: Dictionary, x: Array, y: Array, nugget: Any) -> Solution:
    """The fit at the ridge near `nugget` with the least leave-one-out error."""
    gram = Gram(Sparse(kernel), x)
    shared = solver.decompose(solver.read(gram))

    def at(ridge: Array) -> tuple[Array, LeftOut]:
        found = left_out(solver.factor(shared, ridge), y)
        error = jnp.mean(found.residuals**2)
        return jnp.where((found.variances > 0).all(), error, jnp.inf), found

    missed = solver.missed(gram, shared)
    ridge, error, found = best_rung(at, nugget, smallest_ridge(solver, gram), _RATIO)
    factor, schema = solver.factor(shared, ridge), Schema.numeric(x.shape[1])
    predictor = ridge_from(kernel, solver.support(gram), factor, y - found.intercept[None], schema)
    sound = jnp.isfinite(error) & jnp.isfinite(predictor.weights).all()
    return Solution(predictor, found._replace(variances=found.variances + missed), sound)


def smallest_ridge(solver: Solver, gram: Gram) -> float:
    """The least that rounding leaves meaningful. A thin solver sums over rows, and loses more."""
    return smallest_nugget(len(gram), gram.x.dtype) * (16 if solver.thin else 1)
