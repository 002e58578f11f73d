"""The tasks and the inputs on which two representations disagree."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ukpjax._compare.comparisons import Comparison, Reference, checked, comparison
from ukpjax._compare.factors import compressed_difference
from ukpjax._compare.resolution import Health
from ukpjax._compare.routes import Embedding
from ukpjax._compare.smoothers import Smoother
from ukpjax._door import check_count
from ukpjax._linalg.krylov import leading_eigenvectors
from ukpjax._linalg.products import matmul
from ukpjax.kernels import Kernel
from ukpjax.kernels._profiles import safe_sqrt


class Explanation(NamedTuple):
    """What `explain` returns. A vector of `lam` adds a leading axis to each field.

    Attributes:
        tasks: shape (k, n). Orthonormal label vectors, the one with the largest gap first.
        gaps: shape (k,). `‖H_a y − H_b y‖` for each task `y`. The first is the operator norm.
        per_input: shape (n,). Each input's share of the squared distance, which they sum to.
    """

    tasks: Float[Array, "... k n"]
    gaps: Float[Array, "... k"]
    per_input: Float[Array, "... n"]


def explain(
    a: ArrayLike | Reference,
    b: ArrayLike | Reference,
    *,
    k: int = 5,
    kernel: Kernel | None = None,
    lam: ArrayLike | None = None,
    normalize: bool | None = None,
    method: str = "auto",
    mask: ArrayLike | None = None,
    filter: str | None = None,
    rank: int | None = None,
) -> Explanation:
    """Find the `k` tasks on which kernel ridge predictions from `a` and `b` differ most.

    The tasks are the leading eigenvectors of `H_a − H_b`, found iteratively when n is large. Fewer
    than `k` come back if there are fewer rows, or fewer columns on a low-rank route. Gaps and
    shares have gradients; tasks count as constants. Other arguments are those of `distance`.
    """
    check_count(k, "k")
    both = comparison(
        {"a": a, "b": b}, kernel=kernel, lam=lam, normalize=normalize, method=method, mask=mask,
        filter=filter, rank=rank,
    )  # fmt: skip
    return checked(partial(_explain, k=int(k)), both)


@eqx.filter_jit
def _explain(both: Comparison, k: int) -> tuple[Explanation, Array, Health]:
    out, health = both.over_grid(partial(_between, k=k), both.weights())
    squares = out.per_input.sum(axis=-1)
    return out if both.grid else jax.tree.map(lambda x: x[0], out), squares, health


def _between(a: Embedding, b: Embedding, k: int) -> Explanation:
    if isinstance(a, Smoother) and isinstance(b, Smoother):
        rows = a.minus(b)
        tasks = leading_eigenvectors(rows, k)
        images = matmul(rows, tasks)
        per_input = jnp.square(rows).sum(axis=1)
    else:
        assert not isinstance(a, Smoother) and not isinstance(b, Smoother)
        basis, small = compressed_difference(a, b)
        tasks = matmul(basis, leading_eigenvectors(small, k))

        def apply(columns: Array) -> Array:
            return matmul(a, matmul(a.T, columns)) - matmul(b, matmul(b.T, columns))

        # Rows of the difference lie in the span of the basis, so their norms survive projection.
        images, per_input = apply(tasks), jnp.square(apply(basis)).sum(axis=1)
    peaks = jnp.take_along_axis(tasks, jnp.abs(tasks).argmax(axis=0, keepdims=True), axis=0)
    gaps = safe_sqrt(jnp.square(images).sum(axis=0))
    return Explanation((tasks * jnp.sign(peaks)).T, gaps, per_input)
