"""`(I + A)⁻¹` for a positive semi-definite `A`: the step that UKP spends its time in.

On CPU, LAPACK's worker threads keep spinning after each call and halve the speed of XLA's own
products. At middling sizes it is much faster to factor tile by tile with products alone, giving
LAPACK only blocks too small to wake its threads. That multiplies by inverse factors where LAPACK
would solve, which loses digits as `A` grows, so a large `A` still goes to LAPACK.
"""

from functools import partial, reduce
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.batching import looped_on_cpu
from ukpjax._linalg.devices import assumed_platform, by_platform
from ukpjax._linalg.factorisations import Square, potrf, potri
from ukpjax._linalg.products import add_diagonal, block_edges, diagonal, matmul
from ukpjax._linalg.programs import is_plain

TILED_SIZES = range(200, 3000)
_TILED_IN_A_STEP = range(64, 3000)  # In a caller's program, the spinning slows its products too.
_LARGEST_TILED = 8.0  # Up to this diagonal of A, the digits lost are within A's own rounding.
_HALVED_STEPS = 6  # From this many, skipping zeros repays a second loop.
_UNTHREADED_BYTES = 508  # OpenBLAS factors a matrix with rows this short on the calling thread.


def resolvent(s: Square, lam: Float[Array, ""]) -> Square:
    """`(I + S/λ)⁻¹`. It has no derivative rule: callers bring their own."""
    return looped_on_cpu(_resolvent)(s, lam)


def _resolvent(s: Square, lam: Array) -> Square:
    def by_lapack(s: Square, lam: Array) -> Square:
        return potri(add_diagonal(s / lam, 1))

    def on_cpu(s: Square, lam: Array) -> Square:
        return lax.cond(diagonal(s).max() <= _LARGEST_TILED * lam, _by_tiles, by_lapack, s, lam)

    sizes = TILED_SIZES if assumed_platform() else _TILED_IN_A_STEP
    if len(s) not in sizes or (assumed_platform() and is_plain()):
        return by_lapack(s, lam)
    return by_platform(s, lam, cpu=on_cpu, default=by_lapack)


def _by_tiles(s: Square, lam: Array) -> Square:
    """Cholesky `L`, then `W = L⁻¹`, then `WᵀW`, each on the tiles of one triangle."""
    bands = [slice(*edge) for edge in pairwise(block_edges(len(s)))]
    tiles = range(len(bands))
    lower: dict[tuple[int, int], Array] = {}
    wt: dict[tuple[int, int], Array] = {}  # wt[i, j] is tile (i, j) of W, transposed.

    def total(products: list[tuple[Array, Array]]) -> Array:
        return reduce(jnp.add, [matmul(a, b.T) for a, b in products])

    for i in tiles:
        for j in range(i + 1):
            rest = s[bands[i], bands[j]] / lam
            if j:
                rest -= total([(lower[i, k], lower[j, k]) for k in range(j)])
            if j < i:
                lower[i, j] = matmul(rest, wt[j, j])
        wt[i, i] = _inverse_factor(add_diagonal(rest, 1))
        for j in range(i):
            wt[i, j] = -matmul(total([(wt[k, j], lower[i, k]) for k in range(j, i)]), wt[i, i])
    out = {
        (i, j): total([(wt[k, i], wt[k, j]) for k in tiles[i:]])
        for i in tiles
        for j in range(i + 1)
    }
    return jnp.block([[out[i, j] if j <= i else out[j, i].T for j in tiles] for i in tiles])


@partial(jax.jit, static_argnums=1)
def _inverse_factor(a: Square, halve: bool = True) -> Square:
    """`L⁻ᵀ` for `a = L Lᵀ ⪰ I`, grown by a narrow band of columns at a time."""
    n = len(a)
    steps = -(-n // ((_UNTHREADED_BYTES // a.dtype.itemsize + 1) // 2))
    halve = steps == 2 or (halve and steps >= _HALVED_STEPS)
    width = -(-n // (2 if halve else steps))
    size = (2 if halve else steps) * width
    a = add_diagonal(jnp.pad(a, (0, size - n)), jnp.arange(size) >= n)
    inner = partial(_inverse_factor, halve=False) if halve and steps > 2 else _small_inverse_factor

    def columns(upper: Array, rows: Array, own: Square) -> tuple[Array, Square]:
        known = matmul(rows, upper)
        corner = inner(own - matmul(known, known.T))
        return -matmul(matmul(upper, known.T), corner), corner

    if halve:  # Written out, its products skip the zeros that the loop multiplies.
        first = inner(a[:width, :width])
        above, corner = columns(first, a[width:, :width], a[width:, width:])
        return jnp.block([[first, above], [jnp.zeros_like(first), corner]])[:n, :n]

    def grow(step: Array, upper: Square) -> Square:
        start = step * width
        rows = lax.dynamic_slice_in_dim(a, start, width)
        above, corner = columns(upper, rows, lax.dynamic_slice_in_dim(rows, start, width, axis=1))
        band = lax.dynamic_update_slice_in_dim(above, corner, start, axis=0)
        return lax.dynamic_update_slice_in_dim(upper, band, start, axis=1)

    return lax.fori_loop(np.uint32(0), np.uint32(steps), grow, jnp.zeros_like(a))[:n, :n]


def _small_inverse_factor(a: Square) -> Square:
    """The factor of [[A, I], [I, cI]] holds `L⁻ᵀ`, which so needs no triangular solve.

    Its last row is one number, and leaving that out lets a power of two fit on one thread.
    """
    n = len(a)
    border: Any = np.eye(n - 1, n, dtype=a.dtype)
    lower = potrf(jnp.block([[a, border.T], [border, 1e6 * border[:, :-1]]]))
    last = jnp.pad(1 / lower[n - 1 : n, n - 1 : n], ((0, 0), (n - 1, 0)))
    return jnp.vstack([lower[n:, :n], last])
