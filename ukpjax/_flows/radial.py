"""Several radial terms as one loop: compiling costs by the operation, and these share most."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.batching import stacked
from ukpjax._linalg.products import matmul
from ukpjax.kernels import Projected
from ukpjax.kernels._levels import OneHot
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._stationary import Radial

Square = Float[Array, "n n"]

_RADIAL = tuple(Radial.__subclasses__())  # Ours alone: a user's subclass may override anything.


def _innermost(term: Any) -> Any:
    return _innermost(term.kernel) if type(term) in (OneHot, Projected) else term


def is_radial(term: Any) -> bool:
    """Whether it is one of our radial kernels, perhaps projected or on categories."""
    return type(_innermost(term)) in _RADIAL


class Radials(NamedTuple):
    """`Σ weightsᵢ · termsᵢ`, each a function of the distance between its own scaled rows."""

    weights: Float[Array, " terms"]
    terms: Sequence[Any]  # Each passes `is_radial`, and all have as many features.

    @property
    def profiles(self) -> tuple[Radial, ...]:
        """The functions of r²: the terms without their lengthscales."""
        radials = map(_innermost, self.terms)
        return tuple(eqx.tree_at(lambda k: k.log_lengthscale, k, None) for k in radials)

    def _scaled(self, pairs: Pairs) -> tuple[Float[Array, "terms n d"], Any]:
        return stacked([(own.x, own.y) for own in (term._scaled(pairs) for term in self.terms)])

    def added_to(self, total: Float[Array, "n m"], pairs: Pairs) -> Float[Array, "n m"]:
        """`total` plus the terms whose weight is not 0."""
        rows = self._scaled(pairs)
        return _summed(total, self.weights, rows, self.profiles, lambda own: Pairs(*own).squared)

    def added_in_training(self, total: Square, x: Float[Array, "n d"]) -> Square:
        """The same for `x` against itself, with r² from a product and a quick reverse rule."""
        scaled = self._scaled(Pairs(x, None))[0]
        scaled -= lax.stop_gradient(scaled.mean(axis=1, keepdims=True))
        # What is left of equal rows is rounding, which a square root would magnify. Norms that
        # are too small by as much make it negative.
        norms = (1 - 2 * jnp.finfo(x.dtype).eps) * jnp.square(scaled).sum(axis=2, keepdims=True)
        factors = jnp.concatenate([scaled, norms, jnp.ones_like(norms)], axis=2)
        return _from_factors(total, self.weights, factors, self.profiles)


def _summed(total: Array, weights: Array, inputs: Any, profiles: Any, squared: Any) -> Array:
    def add(total: Array, which: Array, weight: Array, own: Array) -> Array:
        branches = [partial(_added, profile) for profile in profiles]
        return lax.switch(which, branches, total, weight, squared(own))

    def step(total: Array, term: tuple[Array, ...]) -> tuple[Array, None]:
        return lax.cond(term[1] != 0, add, lambda total, *_: total, total, *term), None

    return lax.scan(step, total, (jnp.arange(len(weights)), weights, inputs))[0]


def _added(profile: Radial, total: Any, weight: Array, squared: Array) -> Array:
    return total + weight * profile._of_squared(squared)


def _partner(factor: Array) -> Array:
    """For rows `[z, ‖z‖², 1]`, those whose products with them are the squared distances."""
    return jnp.hstack([-2 * factor[:, :-2], factor[:, -1:], factor[:, -2:-1]])


def _squares(factors: Array) -> Callable[[Array], Square]:
    """From a factor to its r². The diagonal's mask is made once: in the loop it would be slow."""
    apart = 1 - jnp.eye(factors.shape[1], dtype=factors.dtype)
    return lambda factor: apart * jnp.maximum(matmul(factor, _partner(factor).T), 0)


@jax.custom_vjp
def _from_factors(total: Square, weights: Array, factors: Array, profiles: Any) -> Square:
    return _summed(total, weights, factors, profiles, _squares(factors))


def _forward(total: Square, weights: Array, factors: Array, profiles: Any) -> tuple[Square, Any]:
    out = _summed(total, weights, factors, profiles, _squares(factors))
    return out, (weights, factors, profiles)


def _backward(terms: Any, slope: Square) -> tuple[Any, ...]:
    weights, factors, profiles = terms
    zeros, squares = jax.tree.map(jnp.zeros_like, profiles), _squares(factors)
    symmetric = slope + slope.T  # A factor stands on both sides of its product.

    def pulled(which: Array, weight: Array, factor: Array) -> tuple[Any, ...]:
        def through(place: int, squared: Array) -> tuple[Any, ...]:
            pull = jax.vjp(lambda k, w, t: _added(k, 0, w, t), profiles[place], weight, squared)[1]
            own, *others = pull(symmetric)
            return (*zeros[:place], own, *zeros[place + 1 :]), *others

        branches = [partial(through, place) for place in range(len(profiles))]
        by_profile, by_weight, by_squared = lax.switch(which, branches, squares(factor))
        return by_weight, matmul(by_squared, _partner(factor)), by_profile

    def idle(which: Array, weight: Array, factor: Array) -> tuple[Any, ...]:
        return jnp.zeros_like(weight), jnp.zeros_like(factor), zeros

    by_weight, by_factor, by_profile = lax.map(
        lambda term: lax.cond(term[1] != 0, pulled, idle, *term),
        (jnp.arange(len(weights)), weights, factors),
    )
    return slope, by_weight / 2, by_factor, jax.tree.map(lambda a: a.sum(axis=0) / 2, by_profile)


_from_factors.defvjp(_forward, _backward)
