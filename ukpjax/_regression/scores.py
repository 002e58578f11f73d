"""The description length of the data under each subset of a dictionary."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._flows.losses import gaussian_code, late_share
from ukpjax._flows.sample import Sample, count_of
from ukpjax._flows.sparse import Sparse
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.programs import compiled
from ukpjax._regression.ladder import Rung, best_rung
from ukpjax._regression.model import Candidate
from ukpjax._regression.solution import smallest_ridge
from ukpjax._regression.trial import Slots, Trial, in_slots
from ukpjax.kernels import Additive, Dictionary
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._parameters import Frozen
from ukpjax.kernels._stationary import Stationary
from ukpjax.solvers import Cholesky, Solver

_RATIO = 10**0.25  # Between the ridges at which a thin solver's code length is tried.
_FILLS_A_DEVICE = 2**22  # Entries in a matrix past which a batch, with its empty slots, is waste.


@dataclasses.dataclass
class Scorer:
    """Scores trials on a shuffled sample, of which `rows` rows are no padding."""

    solver: Solver
    sample: Sample
    rows: int

    def __call__(self, trials: Sequence[Trial]) -> list[Candidate]:
        """A candidate for each trial, with infinite lengths if no ridge made its solve succeed."""
        groups = self.start(trials)
        scores, price = np.concatenate(jax.device_get(groups)).tolist(), np.log(self.rows) / 2
        candidates = []
        for trial, (nats, rho, nugget) in zip(trials, scores, strict=False):
            kernel, terms = trial.settled()[0], int(trial.support.sum())
            count = parameter_count(kernel, self.rows) - _spared(kernel, self.rows)
            lengths = nats + price * count, rho + price * terms
            candidates.append(Candidate(kernel, nugget, None, terms, *map(float, lengths)))
        return candidates

    def start(self, trials: Sequence[Trial]) -> list[Array]:
        n = len(self.sample.x)
        size = 1 if n * self.solver.columns(n) > _FILLS_A_DEVICE else None
        return [_scores(self.solver, slots, self.sample) for slots in in_slots(trials, size)]


def parameter_count(kernel: Dictionary, n: int) -> float:
    """One weight for each surviving term, plus the numbers that describe the term."""
    terms = [term for term, theta in zip(kernel.terms, kernel.theta, strict=True) if theta]
    return len(terms) + sum(term._free_numbers(n) for term in terms)


def _spared(kernel: Dictionary, n: int) -> float:
    """The numbers saved by writing each column's lengthscale only as precisely as it matters.

    A column takes one bit to say whether it is read, and digits by its share of the distance. At
    full price a wide table cannot afford to ignore columns; with no bit, noise would be fitted.
    """
    saved, terms = 0.0, [t for t, theta in zip(kernel.terms, kernel.theta, strict=True) if theta]
    for part in jax.tree.leaves(terms, is_leaf=lambda a: isinstance(a, Stationary | Frozen)):
        if isinstance(part, Stationary) and not isinstance(part, Additive):
            logs = part.log_lengthscale
            if not isinstance(logs, Frozen) and logs.size > 1:
                shares = np.exp(2 * (logs.min() - np.asarray(logs, float)))
                nats = np.log(2) + np.log1p(n * (shares / shares.sum()) ** 2) / 2
                saved += max(logs.size - nats.sum() / (np.log(n) / 2), 0)
    return saved


@partial(compiled, hurried=True)
def _scores(solver: Solver, slots: Slots, sample: Sample) -> Float[Array, "slots 3"]:
    x, entries = sample.x, len(sample.x) * solver.columns(len(sample.x))

    def score(trial: Trial) -> Array:
        kernel, nuggets = trial.settled(jnp)

        def of_group(y: Array, roots: Array, nugget: Array, scale: Array) -> Array:
            return evidence(solver, Gram(Sparse(kernel), x, roots), y, nugget, scale)

        scales = trial.scales(sample.noise, jnp)
        nats, rho, ridge = batch_map(of_group, *sample[1:3], nuggets, scales, entries=entries).T
        return jnp.stack([nats.sum(), rho.mean(), ridge.max()])

    def if_filled(trial: Trial, filled: Array) -> Array:
        return lax.cond(filled, lambda: score(trial), lambda: jnp.zeros(3, x.dtype))

    return slots.map(if_filled, entries * len(sample.y))


def evidence(
    solver: Solver, gram: Gram, y: Array, nugget: Array, scale: Array
) -> Float[Array, "3"]:
    """−log p(y) at `scale`, as in `gaussian_code`; ρ; and the ridge at which they were found.

    That is the first from `nugget` upwards that rounding allows. To a thin solver, what it leaves
    out of the kernel is more noise, so it takes its best ridge; its ρ is that of as many rows as
    it has columns.
    """
    rung = _most_likely(solver, gram, y, nugget, scale)
    nats, rho = rung.found
    if not isinstance(solver, Cholesky):  # ρ needs a factor that nests the half's.
        few = slice(solver.columns(len(gram)))
        rho = _most_likely(Cholesky(), gram.take(few), y[few], nugget, scale).found[1]
    lengths = jnp.where(jnp.isfinite(rung.error), jnp.stack([nats, rho]), jnp.inf)
    return jnp.append(lengths, rung.ridge)


def _most_likely(solver: Solver, gram: Gram, y: Array, nugget: Array, scale: Array) -> Rung:
    assert gram.roots is not None
    shared, n = solver.decompose(solver.read(gram)), count_of(gram.roots)
    stretch = 2 * jnp.log(jnp.where(gram.roots > 0, gram.roots, 1)).sum()

    def at(ridge: Array) -> tuple[Array, tuple[Array, Array]]:
        factor = solver.factor(shared, ridge)
        whitened = factor.whiten(y)
        logdet = factor.logdet() - (len(y) - n) * jnp.log(ridge) - stretch
        nats = gaussian_code(jnp.square(whitened).sum(axis=0), logdet, n, scale)
        nats = jnp.where(jnp.isfinite(logdet), nats, jnp.inf)
        # The ladder wants a positive error, in which a relative change counts.
        return jnp.exp(2 * jnp.clip(nats, -40, 40)) + 0 * nats, (
            n * y.shape[1] * nats,
            late_share(whitened, n),
        )

    start = nugget + jnp.sum(solver.missed(gram, shared)) / n
    return best_rung(at, start, smallest_ridge(solver, gram), _RATIO, walks=solver.thin)
