"""A dictionary and its noise level, as `fit` trains them.

Compiling takes about as long as training on a thousand rows. So a subset of terms is never a new
structure: a dropped term keeps its place with θ at 0, and every program serves every subset.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ukpjax._door import AnyArray
from ukpjax._flows.precision import smallest_nugget
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Dictionary, trainable

FIRST_NUGGET = 1e-2
_NO_NOISE = 1e-30  # So far below the floor that it has no gradient, and stays there.
# On noise-free data the nugget must fall by ten decades, so it moves faster than the rest.
_NUGGET_SPEED = 4.0
_MOST_SLOTS = 8


class Trial(eqx.Module):
    """The kernel Σ (θᵢ·gainᵢ)² kᵢ / sizeᵢ, with unit-length weights, and a nugget for each group.

    The L1 path moves θ, which can reach zero. A refit moves the nugget and the gains, which are
    logarithms and so can tune a weight of 1e-4 as finely as a weight of 1.
    """

    dictionary: Dictionary
    log_gain: Float[AnyArray, " terms"]
    raw_nugget: Float[AnyArray, " groups"]
    sizes: Float[AnyArray, " terms"]
    floor: Float[AnyArray, ""]

    @property
    def support(self) -> Bool[np.ndarray, " terms"]:
        return np.asarray(self.dictionary.theta) != 0

    def restricted(self, support: Bool[np.ndarray, " terms"]) -> "Trial":
        """The terms of `support` alone, with equal θ: ρ often leaves a useful term almost none."""
        return self.with_theta(support.astype(self.sizes.dtype))

    def without(self, place: int) -> "Trial":
        """One term fewer. The others keep their size against the nugget."""
        theta = np.where(np.arange(len(self.sizes)) == place, 0, self.dictionary.theta)
        gains = np.exp(2 * self.log_gain)
        kept = np.sum(theta**2 * gains) / np.sum(self.dictionary.theta**2 * gains)
        raw_nugget = np.asarray(self.raw_nugget - np.log(kept) / _NUGGET_SPEED, theta.dtype)
        return dataclasses.replace(self.with_theta(theta), raw_nugget=raw_nugget)

    def revived(self, start: "Trial", lost: Bool[np.ndarray, " terms"]) -> "Trial":
        """With the `lost` terms back as they were at the `start`, each at a small weight."""
        pairs = zip(lost, start.dictionary.terms, self.dictionary.terms, strict=True)
        terms = [first if back else now for back, first, now in pairs]
        theta = np.where(lost, self.dictionary.theta.max(), self.dictionary.theta)
        log_gain = np.where(lost, self.log_gain[self.support].max() - 1, self.log_gain)
        dictionary = with_terms(self.dictionary, terms, theta)
        return dataclasses.replace(self, dictionary=dictionary, log_gain=log_gain)

    def with_theta(self, theta: Any) -> "Trial":
        dictionary = with_terms(self.dictionary, self.dictionary.terms, theta)
        return dataclasses.replace(self, dictionary=dictionary)

    def settled(self, xp: Any = np) -> tuple[Dictionary, Any]:
        """The plain kernel and the nugget that this stands for, computed with `xp`."""
        weights = xp.abs(self.dictionary.theta) * xp.exp(self.log_gain)
        theta = weights / xp.sqrt(xp.sum(weights**2) * self.sizes)
        nugget = self.floor + xp.exp(_NUGGET_SPEED * self.raw_nugget)
        return self.with_theta(theta).dictionary, nugget

    def scales(self, noise: Any, xp: Any = np) -> Any:
        """The kernel's variance at which each nugget is the declared `noise`, or else 0."""
        return xp.where(noise > 0, noise, 0) * xp.exp(-_NUGGET_SPEED * self.raw_nugget)


def with_terms(dictionary: Dictionary, terms: Any, theta: Any) -> Dictionary:
    """A dictionary of these terms and weights. Unlike the constructor, it keeps their dtype."""
    return eqx.tree_at(lambda k: (k.terms, k.raw_theta), dictionary, (tuple(terms), theta))


def first_trial(
    dictionary: Dictionary, sample: Float[Array, "m d"], n: int, noise: np.ndarray
) -> Trial:
    """Where training on `n` rows starts. Over its mean diagonal, each term costs L1 the same."""
    dictionary, sizes = jax.device_get((dictionary, _mean_diagonals(dictionary, sample)))
    trial = Trial(
        dictionary,
        np.zeros(len(sizes)),
        np.log(np.maximum(np.nan_to_num(noise, nan=FIRST_NUGGET), _NO_NOISE)) / _NUGGET_SPEED,
        np.where(sizes > 0, sizes, 1),
        np.array(smallest_nugget(n, sample.dtype)),
    ).with_theta(dictionary.theta / np.linalg.norm(dictionary.theta))
    return jax.tree.map(
        lambda a: np.asarray(a, sample.dtype) if eqx.is_inexact_array(a) else a, trial
    )


@partial(compiled, hurried=True)
def _mean_diagonals(dictionary: Dictionary, x: Array) -> Array:
    return jnp.stack([term.diag(x) for term in dictionary.terms]).mean(axis=1)


class Slots(eqx.Module):
    """A fixed number of places for trials, so that one program takes any number up to that."""

    params: Trial  # The trainable arrays, with a leading axis.
    fixed: Trial
    filled: Bool[AnyArray, " slots"]

    def map(self, function: Callable[[Trial, Array], Any], entries: int) -> Any:
        """`function(trial, filled)` on each: in turn on a CPU, and together on an accelerator."""
        return batch_map(
            lambda params, filled: function(eqx.combine(params, self.fixed), filled),
            self.params,
            self.filled,
            entries=entries,
        )


def in_slots(trials: Sequence[Trial], size: int | None = None) -> Iterator[Slots]:
    """The trials in groups of `size`, which by default is the same for one dictionary."""
    size = size or min(len(trials[0].sizes), _MOST_SLOTS)
    mask = trainable(trials[0])
    for first in range(0, len(trials), size):
        group = [eqx.filter(trial, mask) for trial in trials[first : first + size]]
        fixed = eqx.filter(trials[0], mask, inverse=True)
        yield Slots(padded_stack(group, size), fixed, np.arange(size) < len(group))


def padded_stack(trees: Sequence[Any], size: int) -> Any:
    """Pytrees of one structure as one of NumPy arrays, filled up to `size` with the last."""
    filled = [*trees, *[trees[-1]] * (size - len(trees))]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *filled)
