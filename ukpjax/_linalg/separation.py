"""Squared distances between very long vectors, at the speed of a matrix product.

`‖e‖² + ‖f‖² − 2 e·f` cancels when `e` is near `f`, so those pairs are redone by subtraction.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.batching import batch_size
from ukpjax._linalg.devices import by_platform
from ukpjax._linalg.products import diagonal, matmul
from ukpjax._linalg.programs import compiled

_SLAB = 8192  # Columns per product: short sums round less, and a slab stays in cache.
_FEW = 4  # So few pairs are quicker to subtract.
NEAR = 0.02  # Below this share of the norms, the product has lost two digits of its six.


def _norms_and_dots(e: Array, f: Array | None, slabs: int) -> Float[Array, "2 m k"]:
    """`‖eᵢ‖² + ‖fⱼ‖²` and `eᵢ·fⱼ` about the mean of `e`, from this many slabs at a time."""
    other = e if f is None else f
    # Narrower slabs stay in cache with more rows.
    narrowed = min(max(len(e) ** 2 // 256, 1), 8) if slabs == 1 else 1
    size = min(slabs * _SLAB // narrowed, e.shape[1])

    def of_slab(x: Array, y: Array) -> Array:
        if f is None:
            dots = matmul(x, x.T)
            return jnp.stack([diagonal(dots)[:, None] + diagonal(dots)[None, :], dots])
        return jnp.stack([(x * x).sum(1)[:, None] + (y * y).sum(1)[None, :], matmul(x, y.T)])

    def add(sums: Array, first: Any) -> tuple[Array, None]:
        start = jnp.minimum(first, e.shape[1] - size)  # The last step overlaps the one before.
        x, y = (lax.dynamic_slice_in_dim(rows, start, size, axis=1) for rows in (e, other))
        centre = x.mean(axis=0, keepdims=True)
        fresh = start + jnp.arange(size, dtype=np.uint32)[None] >= first
        x, y = (jnp.where(fresh, rows - centre, 0) for rows in (x, y))
        if slabs == 1:
            return sums + of_slab(x, y), None
        x, y = (rows.reshape(len(rows), slabs, _SLAB) for rows in (x, y))
        return sums + jax.vmap(of_slab, 1)(x, y).sum(axis=0), None

    zeros = jnp.zeros((2, len(e), len(other)), e.dtype)
    return lax.scan(add, zeros, np.arange(0, e.shape[1], size, dtype=np.uint32))[0]


@jax.custom_jvp
@compiled
def squared_separation(e: Float[Array, "m p"], f: Array | None = None) -> Float[Array, "m k"]:
    """`‖eᵢ − fⱼ‖²` for all pairs; without `f`, exactly symmetric with a zero diagonal."""
    other = e if f is None else f
    if len(e) * len(other) <= _FEW:
        return jnp.square(e[:, None] - other[None]).sum(axis=-1)

    # An accelerator takes a batch of slabs. It copies them, so they are a small part of the whole.
    slabs = min(max(e.shape[1] // (8 * _SLAB), 1), batch_size(max(len(e), len(other)) * _SLAB))
    on_cpu, elsewhere = (partial(_norms_and_dots, slabs=count) for count in (1, slabs))
    sums = by_platform(e, f, cpu=on_cpu, default=elsewhere) if slabs > 1 else on_cpu(e, f)
    out = sums[0] - 2 * sums[1]
    near = out < NEAR * sums[0]
    if f is None:
        near = jnp.triu(near, 1)
    order = jnp.argsort(~near.ravel(), stable=False).astype(np.uint32)

    def subtract(k: Array, out: Array) -> Array:
        i, j = jnp.divmod(order[k], len(other))
        return lax.dynamic_update_slice(out, jnp.square(e[i] - other[j]).sum()[None, None], (i, j))

    out = lax.fori_loop(0, near.sum(), subtract, out)
    return out if f is not None else jnp.triu(out, 1) + jnp.triu(out, 1).T


@squared_separation.defjvp
def _separation_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (e, f), (de, df) = primals, tangents
    centre = lax.stop_gradient(e.mean(axis=0, keepdims=True))

    def half(x: Array, dx: Array, y: Array) -> Array:
        return 2 * (((x - centre) * dx).sum(1)[:, None] - matmul(dx, (y - centre).T))

    if f is None:
        one = half(e, de, e) * (1 - jnp.eye(len(e), dtype=e.dtype))
        return squared_separation(e, f), one + one.T
    return squared_separation(e, f), half(e, de, f) + half(f, df, e).T
