"""Whether a computed distance means anything: how the estimate can collapse."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._linalg.products import diagonal, matmul, sampled
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.smoothers import Moments

_SATURATED = 0.8  # Effective dimension over n.
_ISOLATED = 0.01  # Squared similarity of a row to all others, over that to itself.
_FLAT = 1e-5  # How far the mean of K falls below its diagonal.
_HUGE = 1.8  # A row's squared norm, over the mean. A third of the rows, all alike, reach 2.
# The share of the variance below which the other rows are flattened. Under a median, that takes
# the loss of their digits.
_FLATTENED = {True: 0.1, "median": 1e-4}


class Huge(NamedTuple):
    """How many rows are so large that they flatten the others, and the largest one's index."""

    rows: Array
    largest: Array


class Health(NamedTuple):
    """What factoring one representation at one λ revealed about it."""

    dimension: Array  # The effective dimension, tr H.
    rounding: Array  # The likely Frobenius norm of the rounding error in H.
    stiffness: Array  # tr S / λ, a bound on the condition number.
    overlap: Array
    contrast: Array
    huge: Huge | None = None
    moments: Moments | None = None  # Of H, for relative distances. They alone have derivatives.

    def with_moments(self, smoother: Any, weights: Float[Array, " n"]) -> "Health":
        return self._replace(moments=smoother.moments(jnp.sign(weights)))


class Shape(NamedTuple):
    """`tr S`, and two numbers that are near 0 when K is the identity, and when it is constant."""

    trace: Array
    overlap: Array
    contrast: Array
    huge: Huge | None = None


def gram_shape(gram: Gram) -> Shape:
    """The shape of a weighted Gram matrix, from a few of its rows."""
    some, own_sizes = gram.take(sampled(len(gram))), gram.diagonal()
    assert gram.roots is not None and some.roots is not None
    rows = some.against(gram)
    own = diagonal(rows[:, sampled(len(gram))])
    # Rounding in the distances can put a row beyond a tiny lengthscale of itself.
    isolated = (own.sum() == 0) & (own_sizes[sampled(len(gram))].sum() > 0)
    overlap = jnp.where(isolated, 0, jnp.square(rows).sum() / jnp.square(own).sum() - 1)
    contrast = 1 - matmul(some.roots, matmul(rows, gram.roots)) / own.sum()
    return Shape(own_sizes.sum(), overlap, jnp.where((gram.x != gram.x[:1]).any(), contrast, 1))


def huge_rows(
    given: Any, centred: Float[Array, "n d"], weights: Float[Array, " n"], normalize: bool | str
) -> Huge | None:
    """The rows that hold nearly all the variance, where `normalize` lets them flatten the rest."""
    if normalize not in _FLATTENED:
        return None
    norms = jnp.where(weights == 0, 0, jnp.square(centred).sum(axis=1))
    variance = matmul(weights, norms)
    huge = norms > _HUGE * variance
    rest = jnp.where(huge, 0, weights)
    left = matmul(rest, norms) - jnp.square(matmul(rest, centred)).sum() / rest.sum()
    # Rows that were equal as given have nothing to lose.
    differ = ((given != jnp.asarray(given)[rest.argmax()][None]).any(axis=1) & (rest > 0)).any()
    count = jnp.where(differ & (left < _FLATTENED[normalize] * variance), huge.sum(), 0)
    return Huge(count.astype(norms.dtype), norms.argmax().astype(norms.dtype))


def flattened(huge: Huge, names: list[str], n: int) -> list[str]:
    """The first representation whose huge rows flatten the rest, if there is one."""
    return [
        f"`{names[hit[0]]}` has nearly all its variance in {int(huge.rows[*hit])} of {n} rows (row "
        f"{int(huge.largest[*hit])} is the largest), so the others look alike and barely count. "
        "Leave those rows out with `mask`."
        for hit in np.argwhere(huge.rows > 0)[:1]
    ]


def collapses(health: Health, names: list[str], n: int, lam: np.ndarray) -> list[str]:
    """Why the estimate collapses, if it does. Fields of `health` have shape (len(names), L)."""
    found = [] if health.huge is None else flattened(health.huge, names, n)
    found = [f"{problem} Or pass `normalize='robust'`." for problem in found]
    if (hits := np.argwhere(health.overlap < _ISOLATED)).size:
        found.append(
            f"The Gram matrix of `{names[hits[0, 0]]}` is nearly the identity, so all such "
            "representations look alike. Use a larger lengthscale, or `normalize=True`."
        )
    elif (hits := np.argwhere(health.dimension > _SATURATED * n)).size:
        i, j = hits[0]
        found.append(
            f"At lam={lam[j]:.3g}, `{names[i]}` has effective dimension "
            f"{health.dimension[i, j]:.1f} on {n} rows: it fits any labels, so the distance is "
            "far too small. Use a larger `lam` or more rows."
        )
    if (hits := np.argwhere(np.abs(health.contrast) < _FLAT)).size:
        found.append(
            f"The Gram matrix of `{names[hits[0, 0]]}` is nearly constant, so all such "
            "representations look alike. Use a smaller lengthscale, or `normalize=True`."
        )
    return found


def check_factored(squares: np.ndarray, health: Health, names: list[str]) -> None:
    """Refuse the NaN that a failed factorisation leaves."""
    if not np.isfinite(squares).all():
        broken = np.argwhere(~np.isfinite(health.dimension))
        name = f"`{names[broken[0, 0]]}`" if broken.size else "a representation"
        raise ValueError(
            f"The Gram matrix of {name} cannot be factored: `kernel` overflows on it or is not "
            "positive definite, or `lam` is too small. Check the kernel, use `normalize=True`, "
            "or raise `lam`."
        )
