"""A dictionary and its noise level, as `fit` trains them.

Compiling takes longer than training on a thousand rows. So one program serves the L1 path and
every refit, for any number of rows, and it carries the parameters as a single vector.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from ukpjax._door import AnyArray
from ukpjax._learn.losses import Loss, one_of
from ukpjax._learn.step import FlowState, descend
from ukpjax.kernels import Dictionary, trainable

_ADAM = optax.flatten(optax.adam(0.06, b1=0.8, b2=0.95))
_RUN = 25  # Steps in one call to the device.
_FIRST_NUGGET = 1e-2
# On noise-free data the nugget must fall by ten decades, so it moves faster than the rest.
_NUGGET_SPEED = 4.0


class Trial(eqx.Module):
    """The kernel Σ (θᵢ·gainᵢ)² kᵢ / sizeᵢ, with unit-length weights, and a nugget.

    The L1 path moves θ, which can reach zero. A refit moves the nugget and the gains, which are
    logarithms and so can tune a weight of 1e-4 as finely as a weight of 1.
    """

    dictionary: Dictionary
    log_gain: Float[AnyArray, " terms"]
    raw_nugget: Float[AnyArray, ""]
    sizes: Float[AnyArray, " terms"]
    floor: Float[AnyArray, ""]

    @property
    def support(self) -> Bool[np.ndarray, " terms"]:
        return np.asarray(self.dictionary.theta) != 0

    def restricted(self, support: Bool[np.ndarray, " terms"]) -> "Trial":
        """The terms of `support` alone, with equal θ: ρ often leaves a useful term almost none."""
        theta = support.astype(self.sizes.dtype)
        return dataclasses.replace(self, dictionary=_with_theta(self.dictionary, theta))

    def without(self, place: int) -> "Trial":
        """One term fewer. The others keep their size against the nugget."""
        theta = np.where(np.arange(len(self.sizes)) == place, 0, self.dictionary.theta)
        gains = np.exp(2 * self.log_gain)
        kept = np.sum(theta**2 * gains) / np.sum(self.dictionary.theta**2 * gains)
        raw_nugget = np.asarray(self.raw_nugget - np.log(kept) / _NUGGET_SPEED, theta.dtype)
        dictionary = _with_theta(self.dictionary, theta)
        return dataclasses.replace(self, dictionary=dictionary, raw_nugget=raw_nugget)

    def revived(self, start: "Trial", lost: Bool[np.ndarray, " terms"]) -> "Trial":
        """With the `lost` terms back as they were at the `start`, each at a small weight."""
        pairs = zip(lost, start.dictionary.terms, self.dictionary.terms, strict=True)
        terms = [first if back else now for back, first, now in pairs]
        theta = np.where(lost, self.dictionary.theta.max(), self.dictionary.theta)
        log_gain = np.where(lost, self.log_gain[self.support].max() - 1, self.log_gain)
        dictionary = with_terms(self.dictionary, terms, theta)
        return dataclasses.replace(self, dictionary=dictionary, log_gain=log_gain)

    def pruned(self) -> "Trial":
        """The same trial without the dropped terms' places."""
        kept = self.support
        dictionary = _with_theta(self.dictionary.pruned(), self.dictionary.theta[kept])
        return Trial(dictionary, self.log_gain[kept], self.raw_nugget, self.sizes[kept], self.floor)

    def settled(self, xp: Any = np) -> tuple[Dictionary, Any]:
        """The plain kernel and the nugget that this stands for, computed with `xp`."""
        weights = xp.abs(self.dictionary.theta) * xp.exp(self.log_gain)
        theta = weights / xp.sqrt(xp.sum(weights**2) * self.sizes)
        nugget = self.floor + xp.exp(_NUGGET_SPEED * self.raw_nugget)
        return _with_theta(self.dictionary, theta), nugget


class _Packed(eqx.Module):
    """The trainable numbers of a trial."""

    raw_theta: Float[AnyArray, " terms"]
    noise: Float[AnyArray, " terms+1"]  # The gains, then the nugget.
    shapes: Float[AnyArray, " parameters"]  # Those of the terms themselves.


def _pack(trial: Trial) -> _Packed:
    terms = trial.dictionary.terms
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(eqx.filter(terms, trainable(terms)))]
    shapes = np.concatenate([np.zeros(0, trial.sizes.dtype), *leaves])
    return _Packed(trial.dictionary.theta, np.append(trial.log_gain, trial.raw_nugget), shapes)


def _unpack(packed: _Packed, like: Trial) -> Trial:
    params, fixed = eqx.partition(like.dictionary.terms, trainable(like.dictionary.terms))
    leaves, structure = jax.tree.flatten(params)
    edges = np.cumsum([0, *(leaf.size for leaf in leaves)])
    leaves = [packed.shapes[i : i + a.size].reshape(a.shape) for i, a in zip(edges, leaves)]  # noqa: B905
    terms = eqx.combine(jax.tree.unflatten(structure, leaves), fixed)
    dictionary = with_terms(like.dictionary, terms, packed.raw_theta)
    noise = packed.noise
    return Trial(dictionary, noise[:-1], noise[-1:].reshape(()), like.sizes, like.floor)


def with_terms(dictionary: Dictionary, terms: Any, theta: Any) -> Dictionary:
    """A dictionary of these terms and weights. Unlike the constructor, it keeps their dtype."""
    return eqx.tree_at(lambda k: (k.terms, k.raw_theta), dictionary, (tuple(terms), theta))


def _with_theta(dictionary: Dictionary, theta: Any) -> Dictionary:
    return with_terms(dictionary, dictionary.terms, theta)


def smallest_nugget(n: int, dtype: np.dtype) -> float:
    """About what rounding takes from the eigenvalues of n rows' Gram matrix with unit diagonal."""
    return float(np.finfo(dtype).eps) * max(32, n / 16)


def first_trial(dictionary: Dictionary, x: Float[np.ndarray, "n d"]) -> Trial:
    """Where training starts. Dividing by its mean diagonal makes each term cost L1 the same."""
    sizes = np.asarray(_mean_diagonals(dictionary, np.resize(x, (1024, x.shape[1]))))
    trial = Trial(
        _with_theta(dictionary, dictionary.theta / np.linalg.norm(dictionary.theta)),
        np.zeros(len(sizes)),
        np.array(np.log(_FIRST_NUGGET) / _NUGGET_SPEED),
        np.where(sizes > 0, sizes, 1),
        np.array(smallest_nugget(len(x), x.dtype)),
    )
    return jax.tree.map(lambda a: np.asarray(a, x.dtype) if eqx.is_inexact_array(a) else a, trial)


@eqx.filter_jit
def _mean_diagonals(dictionary: Dictionary, x: AnyArray) -> Array:
    return jnp.stack([term.diag(x).mean() for term in dictionary.terms])


@dataclasses.dataclass
class Trainer:
    """Trains trials on batches drawn on the host. `losses` are those of the path and of a refit."""

    x: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n k"]
    rng: np.random.Generator
    batch_size: int
    losses: tuple[Loss, Loss]

    def flow(self, trial: Trial, stages: list[tuple[float, int]]) -> Iterator[Trial]:
        """The trial after each stage of (penalty, steps), for as long as several terms are left."""
        state = _start(trial)
        for l1, steps in stages:
            state = self._advance(state, trial, False, l1, np.ones(steps))
            yield (latest := _unpack(jax.tree.map(np.asarray, state.last_good), trial))
            if latest.support.sum() == 1:
                return

    def refit(self, trial: Trial, steps: int) -> Trial:
        """Tune the surviving terms and the nugget, with a falling learning rate."""
        paces = 1 + np.cos(np.pi * np.arange(steps) / steps)
        state = self._advance(_start(trial), trial, True, 0.0, paces)
        return _unpack(jax.tree.map(np.asarray, state.last_good), trial)

    def _advance(
        self, state: FlowState, like: Trial, refitting: bool, l1: float, paces: np.ndarray
    ) -> FlowState:
        n, dtype = len(self.x), self.x.dtype
        for first in range(0, len(paces), _RUN):
            part = paces[first : first + _RUN].astype(dtype)
            drawn = [self.rng.choice(n, min(n, self.batch_size), replace=False) for _ in part]
            rows = np.resize(drawn, (_RUN, len(drawn[0])))
            stage: Any = np.array(refitting), np.array(l1, dtype), np.array(len(part), np.int32)
            data: Any = self.x[rows], self.y[rows], np.resize(part, _RUN)
            state = _run(state, like, *data, *stage, losses=self.losses)
        return state


def _start(trial: Trial) -> FlowState:
    packed: Any = _pack(trial)
    shapes = jax.tree.leaves(jax.eval_shape(_ADAM.init, packed))
    zeros: Any = tuple(np.zeros(leaf.shape, leaf.dtype) for leaf in shapes)
    growth: Any = np.ones((), trial.sizes.dtype)
    return FlowState(packed, packed, zeros, zeros, growth, np.zeros((), np.int32))  # type: ignore[arg-type]


@eqx.filter_jit
def _run(
    state: FlowState,
    like: Trial,
    x: Float[AnyArray, "run batch d"],
    y: Float[AnyArray, "run batch k"],
    paces: Float[AnyArray, " run"],
    refitting: Array,
    l1: Array,
    count: Array,
    *,
    losses: tuple[Loss, Loss],
) -> FlowState:
    def step(i: Array, state: FlowState) -> FlowState:
        def objective(packed: Any, grown: Array) -> Array:
            held = jax.lax.stop_gradient(packed)
            theta = jnp.where(refitting, held.raw_theta, packed.raw_theta)
            noise = jnp.where(refitting, packed.noise, held.noise)
            kernel, nugget = _unpack(_Packed(theta, noise, packed.shapes), like).settled(jnp)
            nugget = jnp.where(refitting, nugget, grown)
            return one_of(losses, refitting, kernel, x[i], y[i], nugget)

        return descend(state, objective, _ADAM, l1, like.settled(jnp)[1], paces[i])[0]

    return jax.lax.fori_loop(0, count, step, state)
