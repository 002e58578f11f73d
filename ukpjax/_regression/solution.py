"""The last solve of `fit`. Errors on rows left out choose its ridge and scale its error bars."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from ukpjax._door import Schema
from ukpjax._flows.precision import smallest_nugget
from ukpjax._flows.predictor import Predictor
from ukpjax._flows.ridge import KernelRidge, unweighted
from ukpjax._flows.sample import Sample, count_of, measured, ungrouped
from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Dictionary, Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._measured import constant_at, is_measured
from ukpjax.solvers import Factorisation, Nystrom, Posterior, Solver
from ukpjax.solvers.iterative import MOST_STEPS, Iterative

_RATIO = 10**0.5  # Between neighbouring ridges.
_LARGEST_RIDGE = 1e4
_GAIN = 1e-3  # The relative change in the error that counts as one.
LOOSEST_TOL = 2.0**-7
_RESIDUAL = 0.1  # A residual of this share of the model's own error adds half a percent to that.
_HELD_OUT = 2000  # Enough to set 95% coverage to within 1%.
_RIDGES = np.array([1.0, 4.0, 32.0])  # Times the trained nugget. They share their passes.


class Rung(NamedTuple):
    """A ridge, its error, and whatever else was found there."""

    ridge: Array
    error: Array
    found: Any


def best_rung(
    at: Callable[[Array], tuple], start: Array, floor: ArrayLike, ratio: float, *, walks: Any = True
) -> Rung:
    """Walk from `start` by steps of `ratio`, down or else up, while the positive error falls.

    Where rounding spoils the solve, the ridge is first raised tenfold until the error is finite;
    if it never is, the result's is infinite. Unless it `walks`, the search ends there. Of ridges
    with the same error it takes the largest, so that the result does not depend on the start.
    """
    at = jax.jit(at)  # Traced once, though asked twice.
    found = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(at, start)[1])

    def step(state: tuple[Rung, Array, Array, Array]) -> tuple[Rung, Array, Array, Array]:
        best, ridge, rising, moved = state
        tried = Rung(ridge, *at(ridge))
        first, better = jnp.isinf(best.error), tried.error < (1 - _GAIN) * best.error
        # A ridge far below the spectrum changes nothing, which says nothing of larger ones.
        level = rising & (ridge < 1) & (tried.error < (1 + _GAIN) * best.error)
        tried = tried._replace(error=jnp.minimum(tried.error, best.error))
        best = jax.tree.map(lambda a, b: jnp.where(better | level, a, b), tried, best)
        failed = jnp.isinf(best.error)
        moved |= better & ~first
        turns = ~rising & ~moved & (~better | (ridge / ratio < floor))
        ridges = [10 * ridge, best.ridge * ratio, ridge * ratio, ridge / ratio, 10 * ridge]
        after = jnp.select([failed, turns, better & rising, better, level], ridges, jnp.inf)
        return best, jnp.where(walks | failed, after, jnp.inf), rising | turns | failed, moved

    def goes_on(state: tuple[Rung, Array, Array, Array]) -> Any:
        return (floor <= state[1]) & (state[1] <= _LARGEST_RIDGE)

    start = jnp.clip(jnp.nan_to_num(start), floor, _LARGEST_RIDGE)
    nothing, no = Rung(start, jnp.full_like(start, jnp.inf), found), jnp.array(False)
    return lax.while_loop(goes_on, step, (nothing, start, no, no))[0]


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
def solved(solver: Solver, kernel: Kernel, sample: Sample, nuggets: Any, judged: Any) -> Solution:
    """Each group's fit at the ridge near its nugget with the least leave-one-out error.

    That of the first `judged` rows counts. Where the noise was declared, the ridge is raised only
    as far as rounding demands. So it is under operators: without a boundary's row, an equation has
    many solutions, and that one error would decide.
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

        # A thin solver sums over rows, and so loses more to rounding.
        floor = smallest_nugget(len(gram), gram.x.dtype) * (16 if solver.thin else 1)
        walks = jnp.isnan(noise) & (not is_measured(kernel))
        ridge, error, found = best_rung(at, nugget, floor, _RATIO, walks=walks)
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


def solved_iteratively(
    solver: Iterative, kernel: Dictionary, sample: Sample, nugget: float, exact: LeftOut
) -> Solution:
    """The fit to one group's shuffled rows, at the ridge that converges and predicts the best.

    Leave-one-out needs the inverse's diagonal, which an iterative solve does not give. So rows are
    held out of a first solve, to choose the ridge and scale the error bars; a second takes all.
    The errors of an `exact` fit to some of them say how small a residual is worth reaching.
    """
    residuals, noise = jax.device_get((exact.residuals, sample.noise))
    error, dtype, n = np.sqrt(np.square(residuals[0]).mean(axis=0)), sample.x.dtype, len(sample.x)
    worth = _RESIDUAL / 2 * error.min(initial=1, where=error > 0)  # All rows may halve the error.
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
