"""A dictionary and its noise level in the form that `fit` trains, and where training starts.

Compiling takes longer than training on a thousand rows. So a subset of terms is never a new
structure: a dropped term keeps its place with θ at 0, and every program serves every subset.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from ukpjax._flows.losses import NUGGET, floored, gaussian_code
from ukpjax._flows.proximal import leaf_name
from ukpjax._flows.sample import Sample, count_of, measured
from ukpjax._flows.step import FlowState
from ukpjax.kernels import Dictionary, Kernel, Periodic, trainable
from ukpjax.kernels._base import is_built_in, within
from ukpjax.kernels._measured import nugget_scale
from ukpjax.kernels._units import step_factors
from ukpjax.solvers import Cholesky

UNIT = 1e-8  # The nugget that θ's rescaling acts on. It may grow by the inverse of this.

_NO_NOISE = 1e-30  # So far below the floor that it has no gradient, and stays there.
_NETWORK = 0.1  # The factor on the steps of a network's weights, of which many act together.
_FINE = 0.2  # Steps that are scaled by less belong to a period, or the like.
_NUDGES = np.arange(-32, 33) / 4  # Of such a parameter, in its own steps: up to three cycles.
_LENGTHS = "log_lengthscale", "log_decay"
_STRETCHES = np.log(3) * np.arange(-2, 3)


class Trial(eqx.Module):
    """The numbers that are trained. As three vectors they compile far sooner than as a tree."""

    raw_theta: Float[Array, " terms"]
    raw_nugget: Float[Array, " groups"]
    beta: Float[Array, " parameters"]


class Noise(NamedTuple):
    nuggets: Float[Array, " groups"]
    scales: Float[Array, " groups"]  # The kernel's variance where declared noise fixes it, or 0.


class Frame(eqx.Module):
    """What turns a trial into a kernel. Over `sizes`, their mean diagonals, terms weigh alike."""

    dictionary: Dictionary
    sizes: Float[Array, " terms"]
    factors: Float[Array, " parameters"]  # On the steps of β.
    floor: Float[Array, ""]  # The least nugget that rounding allows.

    def kernel(self, trial: Any) -> Dictionary:
        """`Σ θᵢ² kᵢ(β) / sizeᵢ`."""
        params, fixed = eqx.partition(self.dictionary.terms, trainable(self.dictionary.terms))
        terms = eqx.combine(ravel_pytree(params)[1](trial.beta), fixed)
        theta = jnp.abs(trial.raw_theta) * lax.rsqrt(self.sizes)
        return eqx.tree_at(lambda k: (k.terms, k.raw_theta), self.dictionary, (terms, theta))

    def noise(self, trial: Any, declared: Array, unit: Any = UNIT, failures: Any = 0) -> Noise:
        """`unit` is as it has grown. Each step that rounding spoiled raises the floor."""
        free = unit * jnp.exp(trial.raw_nugget)
        scales = jnp.where(declared > 0, declared, 0) / jnp.where(declared > 0, free, 1)
        return Noise(self.floor * (1 + jnp.asarray(failures, free.dtype) / 4) + free, scales)

    def noise_of(self, state: FlowState, declared: Array) -> Noise:
        return self.noise(state.kernel, declared, UNIT * state.growth, state.failures)


def begun(
    dictionary: Dictionary, sample: Sample, floor: Array, searched: bool
) -> tuple[Frame, Trial, Trial]:
    """The frame, the trial to train from, and that of the dictionary as it is.

    If `searched`, the first is the best of a few starts, and each has the nugget that suits it.
    """
    x, terms = sample.x, dictionary.terms
    sizes = jnp.stack([(k.diag(x) / nugget_scale(k, x)).mean() for k in terms])
    params = eqx.filter(terms, trainable(terms))
    factors = jax.tree.map_with_path(
        lambda path, p, factor: jnp.full_like(p, _NETWORK if _in_network(path) else 1) * factor,
        params,
        step_factors(dictionary, x).terms,
    )
    frame = Frame(dictionary, jnp.where(sizes > 0, sizes, 1), ravel_pytree(factors)[0], floor)
    nugget = jnp.maximum(jnp.nan_to_num(sample.noise, nan=NUGGET), _NO_NOISE)
    theta = dictionary.theta / jnp.linalg.norm(dictionary.theta)
    given = Trial(theta.astype(x.dtype), jnp.log(nugget / UNIT), ravel_pytree(params)[0])
    start, given = _best_start(frame, given, sample) if searched else (given, given)
    return frame, start, given


def _best_start(frame: Frame, given: Trial, sample: Sample) -> tuple[Trial, Trial]:
    """No one start serves: a period's basin is narrow, and the flow collapses from a bad length.

    The candidates are not trained. Periods are nudged first; then all the lengthscales are
    stretched together, from where they are and from the spread of the rows.
    """
    terms, dtype = frame.dictionary.terms, given.beta.dtype
    learned = jnp.isnan(sample.noise)
    nuggets = jnp.log(jnp.geomspace(100 * frame.floor, 0.3, 3) / UNIT)[:, None]
    nuggets = jnp.where(learned[None], nuggets, given.raw_nugget[None])

    def lengths(beta: Array) -> Float[Array, " nuggets"]:
        kernel = frame.kernel(Trial(given.raw_theta, given.raw_nugget, beta))
        own, values = measured(kernel, sample), kernel(sample.x)

        def of_group(y: Array, roots: Array, nugget: Array, scale: Array) -> Array:
            factor = Cholesky().factor(values * roots[:, None] * roots[None], nugget)
            return nats_of(factor, y, roots, scale)[0]

        def at(raw: Array) -> Array:
            noise = frame.noise(Trial(given.raw_theta, raw, beta), sample.noise)
            return lax.map(lambda group: of_group(*group), (own.y, own.roots, *noise)).sum()

        return jnp.nan_to_num(lax.map(at, nuggets), nan=jnp.inf, posinf=jnp.inf)

    def best(betas: Array) -> tuple[Trial, Trial]:
        table = lax.map(lengths, betas)
        start, nugget = jnp.unravel_index(table.argmin(), table.shape)
        own = Trial(given.raw_theta, nuggets[table[0].argmin()], betas[0])
        return Trial(given.raw_theta, nuggets[nugget], betas[start]), own

    def around(beta: Array, direction: Array, offsets: Any) -> Array:
        return beta[None] + jnp.append(0, offsets)[:, None].astype(dtype) * direction[None]

    start, stretched = given, _marked(terms, lambda path: leaf_name(path) in _LENGTHS)
    if has_periods := any(map(_may_be_periodic, terms)):
        fine = (frame.factors < _FINE) & ~_marked(terms, _in_network)
        direction = jnp.where(fine, frame.factors, 0)
        start, given = best(around(given.beta, direction, _NUDGES.astype(dtype)))
        stretched &= ~fine
    spreads, stretches = sample.x.std(axis=0), jnp.asarray(_STRETCHES.tolist(), dtype)
    typical = jnp.log(jnp.where(spreads > 0, spreads, 1)).mean()
    gap = typical - (start.beta * stretched).sum() / jnp.maximum(stretched.sum(), 1)
    start, own = best(around(start.beta, stretched, jnp.append(stretches, gap + stretches)))
    return start, given if has_periods else own


def nats_of(factor: Any, y: Array, roots: Array, scale: Array) -> tuple[Array, Array]:
    """−log p(y) of one group at `gaussian_code`'s `scale`, and the whitened targets."""
    n, whitened = count_of(roots), factor.whiten(y)
    stretch = 2 * jnp.log(jnp.where(roots > 0, roots, 1)).sum()
    logdet = factor.logdet() - (len(y) - n) * jnp.log(factor.ridge) - stretch
    nats = n * y.shape[1] * gaussian_code(floored((whitened**2).sum(axis=0)), logdet, n, scale)
    return jnp.where(jnp.isfinite(logdet), nats, jnp.inf), whitened


def _in_network(path: tuple[Any, ...]) -> bool:
    return any(getattr(part, "name", "") == "network" for part in path)


def _may_be_periodic(term: Kernel) -> bool:
    return any(isinstance(part, Periodic) or not is_built_in(part) for part in within(term))


def _marked(terms: Any, test: Callable[[tuple[Any, ...]], bool]) -> Array:
    """The entries of β whose path passes `test`."""
    params = jax.tree.leaves_with_path(eqx.filter(terms, trainable(terms)))
    return jnp.concatenate([np.zeros(0, bool), *(np.full(p.size, test(at)) for at, p in params)])
