"""How `fit` runs Kernel Flows: the batches, the loss and the pace of a stretch of steps."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ukpjax._flows.loop import Plan, chunk, shuffled_rows, train
from ukpjax._flows.losses import ON_GRAM, Loss, Scalar, flow_loss, marginal_likelihood
from ukpjax._flows.proximal import Optimizer
from ukpjax._flows.sample import Sample, count_of, measured, padded_size, ungrouped
from ukpjax._flows.step import FlowState, Rate, Step
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.products import add_diagonal
from ukpjax._regression.trial import UNIT, Frame, Noise, Trial
from ukpjax.kernels._measured import constant_at

POOL = 4  # Neighbours are as dense as in a random batch this many times larger.
RATE = 0.1
ADAM = optax.adam(RATE, b1=0.8, b2=0.95)

_CLOSE_WIDTH = 12  # In more columns the nearest rows are not near, and only skew a batch.
_NUGGET_PACE = 3.0  # Its logarithm may have ten units to travel.
_LEAST_THETA = 0.1  # Of the noise's deviation. A smaller θ moves as one of this size does.


class Stretch(NamedTuple):
    """Some steps under one penalty, over which the pace falls from `pace` by the share `fall`."""

    steps: int
    pace: float = 1.0
    fall: float = 1.0
    l1: float = 0.0  # On every θ.
    noise_l1: float = 0.0  # The same, in units of the noise.
    first: int = 0  # Stretches of one seed number their steps apart, and so differ in batches.
    share: float = 1.0  # As in `flow_loss`.


class Batches(Plan):
    """Each of `size` rows of `sample`. Rows past the first `count` are padding."""

    frame: Frame
    sample: Sample
    count: Int[Array, ""]
    seed: UInt32[Array, ""]
    close: Bool[Array, ""]  # Whether three batches in four are of near neighbours.
    settings: Float[Array, " numbers"]  # A `Stretch`.
    dropped: Bool[Array, " terms"]  # Their penalty is infinite.
    size: int
    loss: Loss | None

    def rows(self, i: Array) -> Array:
        # Small random batches hold few neighbours, and so mistake fine structure for noise.
        n, x = jnp.maximum(self.count, self.size), self.sample.x
        pool = shuffled_rows(self.seed + i.astype(np.uint32), n, POOL * self.size)
        if len(x) <= 2 * self.size or x.shape[1] > _CLOSE_WIDTH:
            return pool[: self.size]
        places = jnp.arange(len(pool), dtype=np.float32)
        distances = jnp.square(x[pool] - x[pool[:1]]).sum(axis=1).astype(np.float32)
        distances = jnp.where(self.close & (i % 4 > 0), distances, places)
        nearest = lax.top_k(-jnp.where(places < n, distances, jnp.inf), self.size)[1]
        return pool[jnp.sort(nearest)]  # Back in random order.

    def step(self, state: FlowState, i: Array, rows: Array) -> Step:
        steps, pace, fall, l1, noise_l1, first, share = self.settings
        done = (i - first) / jnp.maximum(steps, 1)
        pace *= (done < 1) * (1 - fall * jnp.sin(np.pi / 2 * done) ** 2)
        trial: Any = state.kernel
        nuggets = self.frame.noise_of(state, self.sample.noise).nuggets
        noise = jnp.sqrt(jnp.minimum(nuggets.min(), 1))
        # θ moves in units of its own size, so a weight of 1e-4 is tuned as finely as one of 1.
        factors = jnp.abs(trial.raw_theta) + _LEAST_THETA * noise, _NUGGET_PACE, self.frame.factors
        penalty = jnp.where(self.dropped, 1e30, pace * (l1 + noise_l1 * noise))

        def objective(trial: Trial, unit: Array) -> Scalar:
            noise = self.frame.noise(trial, self.sample.noise, unit, state.failures)
            return self._loss(trial, noise, rows, share)

        return Step(objective, UNIT, penalty, Trial(*(pace * factor for factor in factors)))

    def _loss(self, trial: Trial, noise: Noise, rows: Array, share: Array) -> Scalar:
        whole, kernel = self.sample, self.frame.kernel(trial)
        nuggets, scales = noise
        batch = Sample(whole.x[rows], whole.y[:, rows], whole.roots[:, rows], whole.noise)
        pairs = zip(kernel.theta, kernel.terms, strict=True)
        prior = sum(jnp.where(theta != 0, term._prior_nats(), 0) for theta, term in pairs)
        prior /= (self.count * whole.y.shape[0] * whole.y.shape[2]).astype(whole.x.dtype)
        if not is_ours(self.loss):
            y = ungrouped(batch.y / jnp.where(batch.roots > 0, batch.roots, 1)[..., None])
            return prior + self.loss(kernel, batch.x, y, nugget=nuggets[0])  # type: ignore[misc]
        values, constant = kernel(batch.x), constant_at(kernel, batch.x)
        batch = measured(kernel, batch)

        def of_group(y: Array, roots: Array, nugget: Array, scale: Array) -> Scalar:
            n, ones = jnp.maximum(count_of(roots), 1), roots * constant
            # The constant is the intercept's prior; see `solution.left_out`.
            gram = values * (roots[:, None] * roots[None]) + ones[:, None] * (ones / n)[None]
            gram = add_diagonal(gram, jnp.where(roots > 0, nugget, 1))
            stretch = jnp.log(jnp.where(roots > 0, roots, 1)).sum() / n
            if self.loss is None or self.loss is marginal_likelihood:
                real = (roots > 0).astype(y.dtype)
                return flow_loss(gram, y, real, scale, share * (self.loss is None)) - stretch
            return ON_GRAM[self.loss](gram, y)

        return prior + batch_map(of_group, *batch[1:3], nuggets, scales, entries=values.size).mean()


def is_ours(loss: Loss | None) -> bool:
    return loss is None or any(loss is ours for ours in ON_GRAM)  # Others may have no hash.


@dataclasses.dataclass(frozen=True)
class Flow:
    """Trains on the first `count` rows of `sample`, padded so that tables share programs."""

    frame: Frame
    sample: Sample
    count: int
    batch_size: int
    close: bool
    optimizer: Optimizer
    rate: Rate

    @property
    def is_one_batch(self) -> bool:
        return self.count <= self.batch_size

    def __call__(
        self, state: FlowState, stretch: Stretch, loss: Loss | None, seed: Any, *limits: Any
    ) -> FlowState:
        plan = self.plan(stretch, loss, seed, *limits)
        steps = range(stretch.first, stretch.first + stretch.steps)
        return train(state, plan, steps, self.optimizer, self.rate, recorded=False)[0]

    def plan(
        self, stretch: Stretch, loss: Loss | None, seed: Any, dropped: Any = None, stop: Any = None
    ) -> Batches:
        """That of `stretch`, or of `stop` of its steps, without the `dropped` terms."""
        # A user's loss knows nothing of padding.
        size = min(padded_size(self.count) if is_ours(loss) else self.count, self.batch_size)
        numbers = np.minimum(stretch, 1e30).astype(self.sample.x.dtype)
        dropped = np.zeros(len(self.frame.sizes), bool) if dropped is None else dropped
        close = np.array(self.close and self.count > 2 * size)
        stop = np.int32(stretch.first + stretch.steps) if stop is None else stop
        stop, *arrays = jax.device_put((stop, np.int32(self.count), seed, close, numbers, dropped))
        return Batches(stop, self.frame, self.sample, *arrays, size, loss)  # type: ignore[call-arg]

    def rehearse(self, state: FlowState, loss: Loss | None, seed: Any) -> None:
        """Call the program as `train` will."""
        plan = self.plan(Stretch(1), loss, seed)
        chunk(state, np.zeros((), np.int32), plan, self.optimizer, self.rate)
