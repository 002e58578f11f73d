"""The last solve of `fit`. Leave-one-out residuals choose its ridge and scale its error bars."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ukpjax._door import Schema
from ukpjax._flows.precision import smallest_nugget
from ukpjax._flows.ridge import KernelRidge, unweighted
from ukpjax._flows.sample import Sample, count_of, measured, ungrouped
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.programs import compiled
from ukpjax._regression.ladder import best_rung
from ukpjax.kernels import Dictionary, Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._measured import constant_at
from ukpjax.solvers import Factorisation, Nystrom, Solver
from ukpjax.solvers.interface import Posterior

_RATIO = 10**0.5  # Between neighbouring ridges.


class LeftOut(NamedTuple):
    """A group's intercept, and each row's residual and variance when it is left out.

    The last two are those of the row times its root, so that the nugget is the noise of every row.
    """

    intercept: Float[Array, "*groups k"]
    residuals: Float[Array, "*groups n k"]
    variances: Float[Array, "*groups n"]


class Solution(NamedTuple):
    """A predictor of y less the intercept, and whether any ridge gave one."""

    ridge: KernelRidge
    left_out: LeftOut
    sound: Bool[Array, ""]


def left_out(factor: Factorisation, y: Float[Array, "n k"], constant: Array, n: Array) -> LeftOut:
    """Leave-one-out in closed form, with an intercept of prior variance 1/n inside the solve.

    Centred rows sum to zero, so those that are kept give away the one that is left out. On wide
    data a kernel can use that to seem exact. The intercept gives the mean back the uncertainty
    that centring took from it. `constant` is what y would be if the function were 1.
    """
    solved = factor.solve(jnp.hstack([y, constant[:, None]]))
    weights, ones = solved[:, :-1], solved[:, -1:]
    precision = n + (constant * ones[:, 0]).sum()
    intercept = (constant[:, None] * weights).sum(axis=0) / precision
    variances = 1 / (factor.inverse_diagonal() - ones[:, 0] ** 2 / precision)
    return LeftOut(intercept, (weights - ones * intercept[None]) * variances[:, None], variances)


@partial(compiled, hurried=True)
def solved(
    solver: Solver, kernel: Dictionary, sample: Sample, nuggets: Any, judged: Any
) -> Solution:
    """Each group's fit at the ridge near its nugget with the least leave-one-out error.

    That of the first `judged` rows counts. Where the noise was declared, the ridge is raised only
    as far as rounding demands.
    """
    sample, constant = measured(kernel, sample), constant_at(kernel, sample.x)
    on_all = Gram(kernel, sample.x, sample.roots.max(axis=0))
    counted = (jnp.arange(len(sample.x)) < judged)[:, None]

    def of_group(y: Array, roots: Array, noise: Array, nugget: Array) -> tuple[Any, ...]:
        gram = Gram(on_all.kernel, sample.x, roots)
        shared = solver.decompose(solver.read(gram))

        def at(ridge: Array) -> tuple[Array, LeftOut]:
            found = left_out(solver.factor(shared, ridge), y, roots * constant, count_of(roots))
            error = jnp.mean(counted * found.residuals**2)
            return jnp.where((found.variances > 0).all(), error, jnp.inf), found

        floor = smallest_ridge(solver, gram)
        ridge, error, found = best_rung(at, nugget, floor, _RATIO, walks=jnp.isnan(noise))
        centred = y - (roots * constant)[:, None] * found.intercept[None]
        posterior = solver.factor(shared, ridge).posterior(centred)
        if not isinstance(solver, Nystrom):  # Its support is landmarks, which carry no weight.
            posterior = unweighted(posterior, roots)
        variances = found.variances + solver.missed(gram, shared)
        return posterior, ridge, found._replace(variances=variances), error

    entries = len(sample.x) * solver.columns(len(sample.x))
    posteriors, ridges, found, errors = batch_map(of_group, *sample[1:], nuggets, entries=entries)
    predictor = of_groups(kernel, solver.support(on_all), posteriors, ridges)
    sound = jnp.isfinite(errors).all() & jnp.isfinite(predictor.weights).all()
    return Solution(predictor, found, sound)


def of_groups(kernel: Kernel, support: Array, posteriors: Posterior, ridges: Array) -> KernelRidge:
    """One predictor of all the outputs. Several groups' whiteners and nuggets are stacked."""
    weights, whitener, norm = posteriors
    if len(ridges) == 1:
        whitener, ridges = whitener[0], ridges[0]
    width, float64 = support.shape[1], bool(support.dtype == jnp.float64)
    rest = norm.ravel(), jnp.zeros(width, jnp.float32), float64, Schema.numeric(width)
    return KernelRidge(kernel, support, ungrouped(weights), whitener, ridges, *rest)


def smallest_ridge(solver: Solver, gram: Gram) -> float:
    """The least that rounding leaves meaningful. A thin solver sums over rows, and loses more."""
    return smallest_nugget(len(gram), gram.x.dtype) * (16 if solver.thin else 1)
