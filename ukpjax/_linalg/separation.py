"""Squared distances between very long vectors, at the speed of a matrix product.

`‖e‖² + ‖f‖² − 2 e·f` cancels when `e` is near `f`, so those pairs are redone by subtraction.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.products import matmul

_SLAB = 8192  # Columns per product: short sums round less, and a slab stays in cache.
NEAR = 0.02  # Below this share of the norms, the product has lost two digits of its six.


def squared_separation(
    e: Float[Array, "m p"], f: Float[Array, "k p"] | None = None
) -> Float[Array, "m k"]:
    """`‖eᵢ − fⱼ‖²` for all pairs; without `f`, exactly symmetric with a zero diagonal."""
    return _separation(e, f)


@jax.custom_jvp
@jax.jit
def _separation(e: Array, f: Array | None) -> Array:
    other = e if f is None else f

    def expand(start: Any, size: int) -> Array:
        x = lax.dynamic_slice_in_dim(e, start, size, axis=1)
        centre = x.mean(axis=0, keepdims=True)
        x = x - centre
        if f is None:
            dots = matmul(x, x.T)
            return jnp.stack([jnp.diagonal(dots)[:, None] + jnp.diagonal(dots)[None, :], dots])
        y = lax.dynamic_slice_in_dim(f, start, size, axis=1) - centre
        return jnp.stack([(x * x).sum(1)[:, None] + (y * y).sum(1)[None, :], matmul(x, y.T)])

    slabs, rest = divmod(e.shape[1], _SLAB)
    sums = expand(slabs * _SLAB, rest)
    if slabs:
        sums = lax.fori_loop(0, slabs, lambda i, s: s + expand(i * _SLAB, _SLAB), sums)
    out = sums[0] - 2 * sums[1]
    near = out < NEAR * sums[0]
    if f is None:
        near = jnp.triu(near, 1)
    rows, columns = jnp.nonzero(near, size=near.size)

    def subtract(k: Array, out: Array) -> Array:
        i, j = rows[k], columns[k]
        return out.at[i, j].set(jnp.square(e[i] - other[j]).sum())

    out = lax.fori_loop(0, near.sum(), subtract, out)
    return out if f is not None else jnp.triu(out, 1) + jnp.triu(out, 1).T


@_separation.defjvp
def _separation_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (e, f), (de, df) = primals, tangents
    centre = lax.stop_gradient(e.mean(axis=0, keepdims=True))

    def half(x: Array, dx: Array, y: Array) -> Array:
        return 2 * (((x - centre) * dx).sum(1)[:, None] - matmul(dx, (y - centre).T))

    if f is None:
        one = half(e, de, e) * (1 - jnp.eye(len(e), dtype=e.dtype))
        return _separation(e, f), one + one.T
    return _separation(e, f), half(e, de, f) + half(f, df, e).T
