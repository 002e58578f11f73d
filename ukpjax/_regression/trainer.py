"""How `fit` trains its trials. One program serves the L1 path and every refit of the search."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, UInt32

from ukpjax._door import AnyArray
from ukpjax._flows.loop import Step, shuffled_rows, train
from ukpjax._flows.losses import ON_GRAM, Loss, Scalar, blended_code, marginal_likelihood
from ukpjax._flows.sample import Sample, count_of, padded_size, ungrouped
from ukpjax._flows.sparse import training_gram
from ukpjax._flows.step import FlowState, Optimizer, first_state
from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.products import add_diagonal
from ukpjax._linalg.programs import compiled
from ukpjax._regression.trial import FIRST_NUGGET, Slots, Trial, in_slots, with_terms
from ukpjax.kernels import Dictionary, trainable

STAGES = 13  # The most penalties in one run.

_PATH, _REFIT, _BLEND = range(3)  # Which loss is descended.
_POOL = 4  # Neighbours are as dense as in a random batch this many times larger.
_SHARE = 0.6  # That of the leave-one-out error in a blend.
_CLOSE_WIDTH = 12  # In more columns the nearest rows are not near, and only skew a batch.
_RATE = 0.06
_ADAM = optax.adam(_RATE, b1=0.8, b2=0.95)
_FALLING = optax.cosine_decay_schedule(2.0, 1)  # A refit's pace, by the share of it that is done.


class _Plan(NamedTuple):
    phase: Int[AnyArray, ""]
    close: Bool[AnyArray, ""]
    penalties: Float[AnyArray, " stages"]
    steps: Int[AnyArray, " stages"]
    seed: UInt32[AnyArray, ""]
    rows: Int[AnyArray, ""]

    @property
    def refitting(self) -> Any:
        return self.phase != _PATH


@dataclasses.dataclass
class Trainer:
    """Trains on batches of the first `rows` rows. `losses` are those of the path and of a refit.

    The rows past those are padding, so that tables of about one length share a program.
    """

    sample: Sample
    rows: int
    rng: np.random.Generator
    batch_size: int
    losses: tuple[Loss, Loss]
    optimizer: Optimizer | None

    def rehearse(self, trial: Trial) -> None:
        """Call the program for no steps, and without drawing a seed."""
        (slots,) = in_slots([trial])
        dataclasses.replace(self, rng=np.random.default_rng(0))._start(slots, _PATH, [])

    def flow(self, trial: Trial, stages: Sequence[tuple[float, int]]) -> list[Trial]:
        """The trial after each stage of (penalty, steps). Once one term is left it stands still."""
        (slots,) = in_slots([trial])
        reached = jax.device_get(self._start(slots, _PATH, stages))
        return [eqx.combine(member(reached, (0, i, ...)), slots.fixed) for i in range(len(stages))]

    def refit(
        self, trials: Sequence[Trial], steps: int, *, close: bool = False, phase: int = _REFIT
    ) -> list[Trial]:
        """Tune each trial's surviving terms and nugget, with a falling learning rate.

        With `close`, three batches in four are of near neighbours.
        """
        groups = list(in_slots(trials))
        reached = jax.device_get(
            [self._start(slots, phase, [(0.0, steps)], close) for slots in groups]
        )
        return [
            eqx.combine(member(params, (i, 0, ...)), slots.fixed)
            for slots, params in zip(groups, reached, strict=True)
            for i in np.flatnonzero(slots.filled)
        ]

    def polished(self, trial: Trial, steps: int, *, blended: bool) -> Trial:
        """The last refit. Small batches hold few neighbours, and mistake fine structure for noise.

        Larger batches need a program of their own, which would take much of a small table's time.
        Batches of neighbours do not, but fall short on the noise-free data that float64 is for.

        If `blended`, the likelihood shares the loss with the leave-one-out error, which minds
        the few large errors that heavy tails give, as RMSE does.
        """
        phase = _BLEND if blended and self.losses[1] is marginal_likelihood else _REFIT
        exact = self.sample.x.dtype == np.float64 and (
            not blended or trial.settled()[1].min() < 1e-5
        )
        if self.rows <= _POOL * self.batch_size and not exact:
            # A batch of most of the rows has its neighbours, and would only lose the outlying rows.
            close = self.sample.x.shape[1] <= _CLOSE_WIDTH and self.rows > 2 * self.batch_size
            return self.refit([trial], 2 * steps, close=close, phase=phase)[0]
        size, losses = _POOL * self.batch_size, (self.losses[1], self.losses[1])
        larger = dataclasses.replace(self, batch_size=size, losses=losses)
        (slots,) = in_slots([trial], 1)
        reached = jax.device_get(larger._start(slots, phase, [(0.0, -(-2 * steps // 3))]))
        return eqx.combine(member(reached, (0, 0, ...)), slots.fixed)

    def _start(
        self,
        slots: Slots,
        phase: int,
        stages: Sequence[tuple[float, int]],
        close: bool = False,
    ) -> Trial:
        penalties, steps = np.transpose([*stages, *[(0, 0)] * (STAGES - len(stages))])
        plan = _Plan(
            np.array(phase, np.int32),
            np.array(close),
            np.minimum(penalties, 1e30).astype(self.sample.x.dtype),
            steps.astype(np.int32),
            np.array(self.rng.integers(2**32), np.uint32),
            np.array(self.rows, np.int32),
        )
        # A user's loss knows nothing of padding.
        size = min(padded_size(self.rows) if are_ours(self.losses) else self.rows, self.batch_size)
        return _run(slots, plan, self.sample, size, self.losses, self.optimizer)


class _Flat(eqx.Module):
    """The trainable numbers of a trial. As two vectors they compile far sooner than as a tree."""

    raw_theta: Float[Array, " terms"]
    rest: Float[Array, " parameters"]


@partial(compiled, hurried=True)
def _run(
    slots: Slots,
    plan: _Plan,
    sample: Sample,
    size: int,
    losses: tuple[Loss, Loss],
    optimizer: Optimizer | None,
) -> Trial:
    """The trainable arrays of each slot's trial after each stage."""
    optimizer, rate = (_ADAM, _RATE) if optimizer is None else (optimizer, None)
    x, outputs = sample.x, sample.y.shape[0] * sample.y.shape[2]
    # Real rows are spread evenly among the padding, so that each half of a batch gets its share.
    ranks = jnp.arange(size + 1) * jnp.minimum(plan.rows, size) // size
    real = ranks[1:] > ranks[:-1]

    def through_stages(start: Trial, filled: Array) -> Trial:
        terms, fixed = eqx.partition(start.dictionary.terms, trainable(start.dictionary.terms))
        rest, unravel = ravel_pytree((start.log_gain, start.raw_nugget, terms))
        # The path leaves the gains and the nugget alone, and a refit leaves θ.
        moves = plan.refitting | (jnp.arange(len(rest)) > len(start.log_gain))

        def trial_of(flat: Any) -> Trial:
            log_gain, raw_nugget, terms = unravel(jnp.where(moves, flat.rest, rest))
            theta = jnp.where(plan.refitting, start.dictionary.theta, flat.raw_theta)
            dictionary = with_terms(start.dictionary, eqx.combine(terms, fixed), theta)
            return Trial(dictionary, log_gain, raw_nugget, start.sizes, start.floor)

        def loss_on(rows: Array, flat: Any, grown: Array) -> Scalar:
            trial = trial_of(flat)
            kernel, nuggets = trial.settled(jnp)
            nuggets = jnp.where(plan.refitting, nuggets, grown)
            y, roots = real[None, :, None] * sample.y[:, rows], real[None] * sample.roots[:, rows]
            batch = Sample(x[rows], y, roots, plan.refitting * trial.scales(sample.noise, jnp))
            prior = sum(
                jnp.where(theta != 0, term._prior_nats(), 0)
                for theta, term in zip(kernel.theta, kernel.terms, strict=True)
            )
            loss = _one_of(losses, plan.phase, kernel, batch, nuggets)
            return loss + prior / (plan.rows * outputs).astype(x.dtype)

        def stage(state: FlowState, settings: Any) -> tuple[FlowState, Any]:
            l1, steps, first = settings

            def step(i: Array) -> Step:
                seed = plan.seed + (first + i).astype(np.uint32)
                rows = _batch(seed, x, plan.rows, size, plan.close & (i % 4 > 0))[ranks[:-1]]
                pace = jnp.where(plan.refitting, _FALLING(i / steps), 1).astype(x.dtype)
                return Step(partial(loss_on, rows), l1, pace)

            kept: Any = state.last_good
            ended = (first > 0) & (jnp.count_nonzero(kept.raw_theta) == 1)
            count = jnp.where(filled & ~ended, steps, 0)
            nugget: Any = FIRST_NUGGET + start.floor
            state = train(state, step, count, optimizer, nugget, rate=rate)[0]
            return state, state.last_good

        flat: Any = _Flat(start.dictionary.theta, rest)
        settings = plan.penalties, plan.steps, jnp.cumsum(plan.steps) - plan.steps
        reached = lax.scan(stage, first_state(flat, optimizer, rate), settings)[1]
        return jax.vmap(lambda flat: eqx.filter(trial_of(flat), trainable(start)))(reached)

    return slots.map(through_stages, len(sample.y) * size**2)


def _batch(seed: Any, x: Array, n: Any, size: int, close: Any) -> Int[Array, " size"]:
    """Random rows; with `close`, those of a larger random pool that lie nearest to its first."""

    def nearest() -> Array:
        pool = shuffled_rows(seed, n, _POOL * size)
        distances = jnp.square(x[pool] - x[pool[:1]]).sum(axis=1).astype(np.float32)
        distances = jnp.where(jnp.arange(len(pool)) < n, distances, jnp.inf)
        return pool[jnp.sort(lax.top_k(-distances, size)[1])]  # Back in random order.

    return lax.cond(close, nearest, lambda: shuffled_rows(seed, n, size))


def are_ours(losses: tuple[Loss, Loss]) -> bool:
    return all(any(loss is ours for ours in ON_GRAM) for loss in losses)  # Others may have no hash.


def _one_of(
    losses: tuple[Loss, Loss], phase: Any, kernel: Dictionary, batch: Sample, nuggets: Array
) -> Scalar:
    """The loss of a phase, as a mean over groups. `batch.noise` holds the kernel's scales."""

    def chosen(branches: list[Any]) -> Scalar:
        skipped = int(losses[0] is losses[1])
        return lax.switch(phase - skipped, branches[skipped:])

    if not are_ours(losses):
        y = ungrouped(batch.y / jnp.where(batch.roots > 0, batch.roots, 1)[..., None])
        return chosen([partial(loss, kernel, batch.x, y, nugget=nuggets[0]) for loss in losses])

    values = training_gram(kernel, batch.x)

    def of_group(y: Array, roots: Array, scale: Array, nugget: Array) -> Scalar:
        n = jnp.maximum(count_of(roots), 1)
        # The constant is the intercept's prior; see `solution.left_out`.
        gram = (values + 1 / n) * (roots[:, None] * roots[None])
        gram = add_diagonal(gram, jnp.where(roots > 0, nugget, 1))
        likelihood = partial(blended_code, gram, y, n, scale, (phase == _BLEND) * _SHARE)
        return chosen(
            [
                likelihood if f is marginal_likelihood else partial(ON_GRAM[f], gram, y)
                for f in losses
            ]
        )

    return batch_map(of_group, *batch[1:], nuggets, entries=values.size).mean()
