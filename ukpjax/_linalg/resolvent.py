"""`(I + A)⁻¹` for a positive semi-definite `A`: the step that UKP spends its time in.

On CPU, LAPACK's worker threads keep spinning after each call and halve the speed of XLA's own
products. At middling sizes it is much faster to factor tile by tile with products alone, giving
LAPACK only blocks too small to wake its threads. That multiplies by inverse factors where LAPACK
would solve, which loses digits as `A` grows, so a large `A` still goes to LAPACK.
"""

from functools import partial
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

_TILED_SIZES = range(200, 3000)
_LARGEST_TILED = 8.0  # Up to this diagonal of A, the digits lost are within A's own rounding.
_UNTHREADED_BYTES = 508  # OpenBLAS factors a matrix with rows this short on the calling thread.


def resolvent(s: Square, lam: Float[Array, ""]) -> Square:
    """`(I + S/λ)⁻¹`. It has no derivative rule: callers bring their own."""
    return looped_on_cpu(_resolvent)(s, lam)


def _resolvent(s: Square, lam: Array) -> Square:
    def by_lapack(s: Square, lam: Array) -> Square:
        return potri(add_diagonal(s / lam, 1))

    def on_cpu(s: Square, lam: Array) -> Square:
        # A plain call may be the only one, so it is made quick to compile; a caller's jit, to run.
        tiled = _looped if assumed_platform() == "cpu" and len(s) >= 384 else _unrolled
        return lax.cond(diagonal(s).max() <= _LARGEST_TILED * lam, tiled, by_lapack, s, lam)

    if len(s) not in _TILED_SIZES:
        return by_lapack(s, lam)
    return by_platform(s, lam, cpu=on_cpu, default=by_lapack)


def _schedule(t: int) -> tuple[list[tuple[int, ...]], list[int]]:
    """Cholesky `L`, then `W = L⁻¹`, then `WᵀW`, as products of t × t tiles; and where stages start.

    A step `(to, a, b, keep, minus)` sets `pool[to] = keep·pool[to] ± pool[a] pool[b]ᵀ`. Stage i
    ends with tile (i, i) ready to invert, and one more stage finishes. The pool holds, at:

        i·t + j         tile (i, j) of A for j ≤ i, and at last that of its inverse
        j·t + i         tile (i, j) of L, for j < i
        t² + i·t + j    tile (i, j) of W, transposed
        2t² + i         tile (i, i) of W
    """
    a, w = np.arange(2 * t * t).reshape(2, t, t)
    lower, corners = a.T, 2 * t * t + np.arange(t)
    steps: list[tuple[int, ...]] = []
    starts = [0]

    def total(to: int, pairs: list[tuple[int, int]], keep: int = 0, minus: int = 0) -> None:
        steps.extend((to, *pair, keep or i > 0, minus) for i, pair in enumerate(pairs))

    for i in range(t):
        for j in range(i + 1):
            total(a[i, j], [(lower[i, k], lower[j, k]) for k in range(j)], keep=1, minus=1)
            total(lower[i, j], [(a[i, j], corners[j])] if j < i else [])
        starts.append(len(steps))
        for j in range(i):
            total(w[i, j], [(w[k, j], lower[i, k]) for k in range(j, i)])
            total(w[i, j], [(w[i, j], corners[i])], minus=1)
    for i, j in np.transpose(np.tril_indices(t)).tolist():
        total(a[i, j], [(w[k, i], w[k, j]) for k in range(i, t)])
    return steps, [*starts, len(steps)]


def _unrolled(s: Square, lam: Array) -> Square:
    bands = [slice(*edge) for edge in pairwise(block_edges(len(s)))]
    t = len(bands)
    steps, starts = _schedule(t)
    pool = {i * t + j: s[bands[i], bands[j]] / lam for i in range(t) for j in range(i + 1)}
    for i, (start, stop) in enumerate(pairwise(starts)):
        for to, a, b, keep, minus in steps[start:stop]:
            term = -matmul(pool[a], pool[b].T) if minus else matmul(pool[a], pool[b].T)
            pool[to] = pool[to] + term if keep else term
        if i < t:
            corner = _inverse_factor(add_diagonal(pool[i * (t + 1)], 1))
            pool[t * t + i * (t + 1)], pool[2 * t * t + i] = corner, corner.T
    return jnp.block(
        [[pool[i * t + j] if j <= i else pool[j * t + i].T for j in range(t)] for i in range(t)]
    )


def _looped(s: Square, lam: Array) -> Square:
    """`_unrolled` with one compiled product in place of dozens, for a copy of each operand."""
    n, t = len(s), len(block_edges(len(s))) - 1
    size = -(-n // t)
    # Unsigned indices need no code to wrap negative ones.
    steps, starts = (jnp.asarray(np.array(part, np.uint32)) for part in _schedule(t))
    i, j = np.tril_indices(t)
    places = np.stack([i * t + j, i * size, j * size], axis=1).astype(np.uint32)
    put = partial(lax.dynamic_update_index_in_dim, axis=0)
    whole = jnp.pad(s, (0, t * size - n))

    def load(pool: Array, place: Any) -> tuple[Array, None]:
        return put(pool, lax.dynamic_slice(whole, place[1:], (size, size)) / lam, place[0]), None

    def product(step: Array, pool: Array) -> Array:
        to, a, b, keep, minus = steps[step]
        term = matmul(pool[a], pool[b].T)
        return put(pool, jnp.where(keep, pool[to], 0) + jnp.where(minus, -term, term), to)

    def invert(i: Array, pool: Array) -> Array:
        corner = _inverse_factor(add_diagonal(pool[i * (t + 1)], 1))
        return put(put(pool, corner, t * t + i * (t + 1)), corner.T, 2 * t * t + i)

    def stage(pool: Array, i: Any) -> tuple[Array, None]:
        pool = lax.fori_loop(starts[i], starts[i + 1], product, pool)
        return lax.fori_loop(i, jnp.minimum(i + 1, t), invert, pool), None

    def store(out: Square, place: Any) -> tuple[Square, None]:
        out = lax.dynamic_update_slice(out, pool[place[0]].T, (place[2], place[1]))
        return lax.dynamic_update_slice(out, pool[place[0]], place[1:]), None

    pool = lax.scan(load, lax.empty((2 * t * t + t, size, size), s.dtype), places)[0]
    pool = lax.scan(stage, pool, np.arange(t + 1, dtype=np.uint32))[0]
    return lax.scan(store, lax.empty(whole.shape, s.dtype), places)[0][:n, :n]


@jax.jit
def _inverse_factor(a: Square) -> Square:
    """`L⁻ᵀ` for `a = L Lᵀ ⪰ I`, grown by a narrow band of columns at a time."""
    n = len(a)
    steps = -(-n // ((_UNTHREADED_BYTES // a.dtype.itemsize + 1) // 2))
    width = -(-n // steps)
    size = steps * width
    a = add_diagonal(jnp.pad(a, (0, size - n)), jnp.arange(size) >= n)

    def columns(upper: Array, rows: Array, own: Square) -> tuple[Array, Square]:
        known = matmul(rows, upper)
        corner = _small_inverse_factor(own - matmul(known, known.T))
        return -matmul(matmul(upper, known.T), corner), corner

    if steps == 2:  # Written out, its products skip the zeros that the loop multiplies.
        first = _small_inverse_factor(a[:width, :width])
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
    return jnp.vstack(
        [lower[n:, :n], jnp.pad(1 / lower[n - 1 : n, n - 1 : n], ((0, 0), (n - 1, 0)))]
    )
