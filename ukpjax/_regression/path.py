"""The path of `fit`'s flow through subsets of the dictionary, and the choice along it."""

import dataclasses
import itertools
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ukpjax._door import fetched
from ukpjax._flows.loop import CHUNK, mixed, scanned
from ukpjax._flows.losses import late_share, parameter_count
from ukpjax._flows.precision import smallest_nugget
from ukpjax._flows.sample import Sample, count_of, measured
from ukpjax._flows.step import FlowState, chosen, first_state
from ukpjax._flows.units import namespace
from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.devices import by_platform
from ukpjax._linalg.programs import compiled, effort_for
from ukpjax._regression.flow import POOL, Flow, Stretch
from ukpjax._regression.model import Candidate
from ukpjax._regression.settings import CRITERIA, Settings
from ukpjax._regression.solution import best_rung
from ukpjax._regression.trial import Frame, begun, nats_of
from ukpjax.kernels import Dictionary, trainable
from ukpjax.solvers import Cholesky

# The half-batch loss predicts best, but keeps terms that the code would not pay for. So it has only
# this share while terms are dropped.
_SHARE = 0.1
_FOREVER = 2**30
# How a state is judged: as the end of a stretch without a term, as any rival, or not at all.
_TRY, _COMPARE, _TAKE = range(3)


class Position(NamedTuple):
    """The shortest description so far, and what the next stretch tries."""

    state: FlowState
    kernel: Dictionary
    nuggets: Float[Array, " groups"]
    scales: Float[Array, " groups"]
    length: Float[Array, ""]
    tried: Bool[Array, " terms"]  # The terms that a stretch has left out.
    dropped: Bool[Array, " terms"]  # The one that the next leaves out, if any is left to try.
    stop: Int[Array, ""]
    seed: UInt32[Array, ""]


@dataclasses.dataclass(frozen=True)
class Path:
    """Runs stretches of `flow`, scores where each ends on `sample`, and keeps the best."""

    flow: Flow
    sample: Sample
    settings: Settings
    bar: Any
    stretch: int  # The steps in which the other terms make up for one that is dropped.

    def judged(self, best: Position, state: FlowState, how: int) -> tuple[Position, Candidate]:
        rest = self.flow.frame, self.sample, np.array(how), self.settings.criterion
        with effort_for(len(self.sample.x) ** 2):
            return _judged(best, state, *rest)

    def followed(self, start: Position) -> tuple[Position, Candidate]:
        """The shortest description along the path, and a stack of all its candidates."""
        flow, (loss, refit), steps = self.flow, self.settings.losses, self.settings.steps
        l1, short = self.settings.l1, -(-steps // 3)
        # A dropped term never returns, so the first steps have no penalty.
        state = flow(start.state, Stretch(steps - short, fall=0), loss, start.seed)
        state = flow(state, Stretch(short, first=steps, share=_SHARE), refit, start.seed)
        whole, first = self.judged(start, state, _TAKE)
        self.bar.update()
        if l1 == 0 or len(flow.frame.sizes) == 1:
            return whole, _joined([first], [0.0])
        if l1 is not None:
            state = flow(state, Stretch(steps, fall=0.5, l1=l1, share=_SHARE), loss, whole.seed)
            best, found = self.judged(whole, state, _TAKE)
            return best, _joined([first, found], [0.0, l1])
        search = self._over_subsets if self.settings.search == "exact" else self._term_by_term
        best, rest = search(whole)
        return best, _joined([first], [0.0], rest)

    def _term_by_term(self, whole: Position) -> tuple[Position, Candidate]:
        """Under a light penalty, which removes idle terms, each stretch has a heavy one on another.

        If the code is then no shorter, the next goes on from where that one began.
        """
        refit = self.settings.refit
        stretch = Stretch(max(self.stretch, CHUNK), pace=0.7, noise_l1=0.3, share=_SHARE)

        def without_one(best: Position, _: Any) -> tuple[Position, Candidate]:
            state = self.flow(best.state, stretch, refit, best.seed, best.dropped, best.stop)
            self.bar.update()
            return self.judged(best, state, _TRY)

        return scanned(without_one, whole, np.arange(len(whole.tried)))

    def _over_subsets(self, whole: Position) -> tuple[Position, Candidate]:
        stretch = Stretch(self.settings.steps, share=_SHARE)

        def without(best: Position, dropped: Any) -> tuple[Position, Candidate]:
            state = self.flow(whole.state, stretch, self.settings.refit, best.seed, dropped)
            self.bar.update()
            return self.judged(best, state, _COMPARE)

        masks = np.array(list(itertools.product([False, True], repeat=len(whole.tried))))
        return scanned(without, whole, masks[1:-1])

    def refitted(self, winner: Position, larger: bool) -> Position:
        """The last refit of the terms that were chosen; if `larger`, on fewer, larger batches."""
        flow, steps = self.flow, self.settings.steps
        if larger:
            flow = dataclasses.replace(flow, batch_size=POOL * flow.batch_size, close=False)
        # On a table that is one batch, ρ can be lowered by a prior that only the first half pays.
        one = self.flow.is_one_batch
        count = -(-steps // 2) if larger or one else 2 * steps
        stretch = Stretch(count, share=_SHARE if one else 1)
        state = flow(winner.state, stretch, self.settings.refit, winner.seed)
        return self.judged(winner, state, _TAKE)[0]

    def no_worse_than(self, given: FlowState, refitted: Position, winner: Position) -> Position:
        """`refitted`; or if `given` has a shorter code, the better of that and `winner`."""
        best = self.judged(refitted, given, _COMPARE)[0]
        now, before = fetched((best.length, refitted.length))
        bar = namespace(now).where(now < before, now, -np.inf).astype(now.dtype)
        return self.judged(best._replace(length=bar), winner.state, _COMPARE)[0]


def _joined(single: list[Candidate], penalties: list[float], *stack: Candidate) -> Candidate:
    """Candidates as `Model` holds them. Those of `stack` had a penalty on one term alone."""
    parts = [member(fetched(candidate), None) for candidate in single] + list(stack)
    path = jax.tree.map(lambda *each: namespace(*each).concatenate(each), *parts)
    l1 = np.append(penalties, np.full(len(path.terms) - len(single), -1.0))
    return dataclasses.replace(path, l1=l1)


@partial(compiled, hurried=True)
def origin(
    dictionary: Dictionary, sample: Sample, floor: Array, seed: Array, search: bool, *training: Any
) -> tuple[Frame, Position, FlowState]:
    """The frame, the position before anything is scored, and the state of `dictionary` as it is."""
    frame, *trials = begun(dictionary, sample, floor, search)
    state, given = (first_state(trial, *training) for trial in trials)
    none, kernel = jnp.zeros(len(frame.sizes), bool), frame.kernel(state.kernel)
    first, *_, last = seed.ravel()
    numbers = *frame.noise_of(state, sample.noise), jnp.full((), jnp.inf, floor.dtype)
    ahead = none, none, jnp.array(_FOREVER, np.int32), mixed(mixed(first) + last)
    return frame, Position(state, kernel, *numbers, *ahead), given


@partial(compiled, hurried=True)
def _judged(
    best: Position, state: FlowState, frame: Frame, sample: Sample, how: Array, criterion: str
) -> tuple[Position, Candidate]:
    kernel, n = frame.kernel(state.kernel), count_of(sample.roots.max(axis=0))
    nuggets, scales = frame.noise_of(state, sample.noise)
    idle, terms = (best.stop == 0) & (how == _TRY), jnp.count_nonzero(kernel.theta).astype(np.int32)

    @jax.jit
    def scored() -> Array:
        return evidence(kernel, sample, nuggets, scales)

    unless_idle = partial(lax.cond, idle, lambda: jnp.zeros(3, n.dtype), scored)
    nats, rho, nugget = by_platform(cpu=unless_idle, default=scored)
    lengths = nats + jnp.log(n) / 2 * parameter_count(kernel, n), rho + jnp.log(n) / 2 * terms
    trained = eqx.filter(kernel, trainable(kernel))
    found = Candidate(trained, nugget, None, jnp.where(idle, 0, terms), *lengths)  # type: ignore[arg-type]
    length = getattr(found, CRITERIA[criterion]).astype(best.length.dtype)
    shorter = jnp.where(how == _TAKE, jnp.isfinite(length), ~idle & (length < best.length))
    kept = chosen(shorter, (state, kernel, nuggets, scales, length), best[:5])

    # The term with the most parameters for its weight goes first, so that cheap ones can stand in.
    theta, tried = jnp.abs(kept[0].kernel.raw_theta), best.tried | best.dropped & (how == _TRY)
    prices = jnp.array([term._free_numbers(n) + 1e-6 for term in kernel.terms]) / theta
    left = (theta != 0) & ~tried & (jnp.count_nonzero(theta) > 1)
    dropped = left & (jnp.arange(len(theta)) == jnp.where(left, prices, 0).argmax())
    stop = jnp.where(left.any(), _FOREVER, 0).astype(np.int32)
    return Position._make([*kept, tried, dropped, stop, mixed(best.seed + 1)]), found


def evidence(kernel: Dictionary, sample: Sample, nuggets: Array, scales: Array) -> Array:
    """−log p(y), ρ, and the first ridge from the nugget upwards that rounding allows."""
    values, sample = kernel(sample.x), measured(kernel, sample)

    def of_group(y: Array, roots: Array, nugget: Array, scale: Array) -> Array:
        gram = values * (roots[:, None] * roots[None])

        def at(ridge: Array) -> tuple[Array, Array]:
            nats, whitened = nats_of(Cholesky().factor(gram, ridge), y, roots, scale)
            return 1 + 0 * nats, jnp.stack([nats, late_share(whitened, count_of(roots))])

        rung = best_rung(at, nugget, smallest_nugget(len(y), y.dtype), 10, walks=False)
        return jnp.append(jnp.where(jnp.isfinite(rung.error), rung.found, jnp.inf), rung.ridge)

    nats, rho, ridge = batch_map(of_group, *sample[1:3], nuggets, scales, entries=values.size).T
    return jnp.stack([nats.sum(), rho.mean(), ridge.max()])
