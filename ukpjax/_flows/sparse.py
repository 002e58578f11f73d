"""A dictionary whose dropped terms cost nothing, in a program that serves every subset."""

import copy
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._flows.radial import Radials, is_radial
from ukpjax.kernels import Dictionary
from ukpjax.kernels._pairs import _NARROW, Pairs
from ukpjax.kernels._parameters import for_evaluation

_WIDE = 32  # Past this width distances cost more than the rest of a term, so terms share them.

Weighted = tuple[Array, Any]  # A θ and its term.


class Sparse(Dictionary):
    """The same kernel as `dictionary`. It skips each term whose weight is 0 when it runs."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.terms, self.raw_theta = dictionary.terms, dictionary.raw_theta

    def _evaluate(self, pairs: Pairs) -> Array:
        radials, others = _split(self, pairs)
        total = _summed(others, pairs)
        return total if radials is None else radials.added_to(total, pairs)

    def _evaluate_diagonal(self, x: Array) -> Array:
        pairs = zip(self.theta, self.terms, strict=True)
        parts = [jnp.where(t != 0, t**2 * term._evaluate_diagonal(x), 0) for t, term in pairs]
        return sum(parts[1:], parts[0])


def training_gram(dictionary: Dictionary, x: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """`Sparse(dictionary)(x)` to within the rounding of a product, with a gradient in the kernel.

    The backward pass evaluates each term again, which is faster than keeping its matrices.
    """
    pairs = Pairs(x, None)
    radials, others = _split(for_evaluation(dictionary, x.dtype), pairs, x.shape[1] > _NARROW)
    total = _training_gram(others, x)
    return total if radials is None else radials.added_in_training(total, x)


def _split(
    dictionary: Dictionary, pairs: Pairs, grouped: bool = True
) -> tuple[Radials | None, list[Weighted]]:
    """The radial terms as a group, if there are several, and the others."""
    terms: Any = dictionary.terms
    places = [
        place
        for place, term in enumerate(terms)
        if grouped and is_radial(term)
        if pairs.x.shape[1] <= _WIDE or np.size(getattr(term, "log_lengthscale", ())) != 1
    ]
    if len(places) < 2:
        return None, list(zip(dictionary.theta, terms, strict=True))
    radials = Radials(dictionary.theta[np.array(places)] ** 2, [terms[i] for i in places])
    return radials, [(dictionary.theta[i], k) for i, k in enumerate(terms) if i not in places]


def _summed(terms: list[Weighted], pairs: Pairs) -> Array:
    shared = _shared(pairs)

    def add(term: Weighted, total: Array) -> Array:
        return total + _weighted(shared, term)

    total = jnp.zeros((len(pairs.x), len(pairs.other)), pairs.x.dtype)
    for term in terms:
        total = lax.cond(term[0] != 0, partial(add, term), lambda total: total, total)
    return total


def _shared(pairs: Pairs) -> Pairs:
    pairs = Pairs(pairs.x, pairs.y)
    if pairs.x.shape[1] > _WIDE:
        _ = pairs.squared, pairs.dots, pairs.manhattan  # XLA drops those that no term reads.
    return pairs


def _weighted(shared: Pairs, term: Weighted) -> Array:
    pairs = copy.copy(shared)  # What a branch adds to the caches cannot be used outside it.
    pairs._subsets = {}
    return term[0] ** 2 * term[1]._evaluate(pairs)


@eqx.filter_custom_vjp
def _training_gram(terms: list[Weighted], x: Array) -> Array:
    return _summed(terms, Pairs(x, None))


@_training_gram.def_fwd
def _forward(_: Any, terms: list[Weighted], x: Array) -> tuple[Array, None]:
    return _summed(terms, Pairs(x, None)), None


@_training_gram.def_bwd
def _backward(_: None, slope: Array, moving: Any, terms: list[Weighted], x: Array) -> Any:
    shared = _shared(Pairs(x, None))

    def pulled(fixed: Any, params: Any) -> Any:
        return jax.vjp(lambda p: _weighted(shared, eqx.combine(p, fixed)), params)[1](slope)[0]

    slopes = []
    for term, mask in zip(terms, moving, strict=True):
        params, fixed = eqx.partition(term, mask)
        zeros = partial(jax.tree.map, jnp.zeros_like)
        slopes.append(lax.cond(term[0] != 0, partial(pulled, fixed), zeros, params))
    return slopes
