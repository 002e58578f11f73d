"""Factorisations of one matrix that are safe under `vmap` and differentiable to any order.

A function with a custom batching rule cannot be transposed, which is why each one here also has
its own derivative rule.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ukpjax._linalg.batching import looped_on_cpu
from ukpjax._linalg.products import block_edges, matmul, mirror

Square = Float[Array, "n n"]

# Rounding never needs more jitter than this many times eps·tr A; a matrix that does is invalid.
_MOST_JITTER = 4.0**6


def potrf(a: Square) -> Square:
    # LAPACK is column-major, and a symmetric matrix is its own transpose: this saves a copy.
    return lax.linalg.cholesky(a.T, symmetrize_input=False)


def _trsm(lower: Square, b: Float[Array, "n k"], transpose: bool = False) -> Float[Array, "n k"]:
    return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True, transpose_a=transpose)


@jax.custom_jvp
def cholesky(a: Square) -> Square:
    """The lower factor of a symmetric matrix; NaN unless that is positive definite."""
    return looped_on_cpu(potrf)(a)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    lower, (da,) = cholesky(*primals), tangents
    inner = solve_triangular(lower, solve_triangular(lower, (da + da.T) / 2).T)
    halved = jnp.tri(len(lower), dtype=lower.dtype) - jnp.eye(len(lower), dtype=lower.dtype) / 2
    return lower, matmul(lower, inner * halved)


def solve_triangular(
    lower: Square, b: Float[Array, "n ..."], transpose: bool = False
) -> Float[Array, "n ..."]:
    """`L⁻¹ b`, or `L⁻ᵀ b` with `transpose`, for a vector or matrix `b`."""

    def solver(flip: bool) -> Callable[[Any, Array], Array]:
        return lambda _, rhs: looped_on_cpu(partial(_trsm, transpose=flip))(lower, rhs)

    return lax.custom_linear_solve(
        lambda x: matmul(jnp.tril(lower).T if transpose else jnp.tril(lower), x),
        b.reshape(len(b), -1),
        solve=solver(transpose),
        transpose_solve=solver(not transpose),
    ).reshape(b.shape)


def _invert_triangle(lower: Square) -> Square:
    """`L⁻¹` with its corner from products alone. `invert_triangle` solves for that instead."""
    n = len(lower)
    if n < 1000:
        return _trsm(lower, jnp.eye(n, dtype=lower.dtype))
    h = n // 2
    top, bottom = _invert_triangle(lower[:h, :h]), _invert_triangle(lower[h:, h:])
    corner = -matmul(bottom, matmul(lower[h:, :h], top))
    return jnp.block([[top, jnp.zeros((h, n - h), lower.dtype)], [corner, bottom]])


def _left_inverse(lower: Square) -> Square:
    n, h = len(lower), len(lower) // 2
    if n < 1000:
        return _trsm(lower, jnp.eye(n, dtype=lower.dtype), transpose=True).T
    top, bottom = _left_inverse(lower[:h, :h]), _left_inverse(lower[h:, h:])
    corner = -_trsm(lower[:h, :h], matmul(bottom, lower[h:, :h]).T, transpose=True).T
    return jnp.block([[top, jnp.zeros((h, n - h), lower.dtype)], [corner, bottom]])


@jax.custom_jvp
def invert_triangle(lower: Square) -> Square:
    """`W = L⁻¹`, solved from `W L = I`. Only then is `W c` as accurate as a solve with `c`."""
    return looped_on_cpu(_left_inverse)(lower)


@invert_triangle.defjvp
def _invert_triangle_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    out = invert_triangle(*primals)
    return out, -matmul(matmul(out, jnp.tril(tangents[0])), out)


def whitening(a: Square, eps: ArrayLike = 0.0) -> Square:
    """The upper triangular W with W Wᵀ = (A + δI)⁻¹, for a semi-definite A.

    δ is 2·eps·tr A. It grows if rounding has left A more indefinite than that, as duplicate rows
    can. A matrix that is indefinite beyond rounding gives NaN. `eps` is at least that of A's type.
    """
    identity, trace = jnp.eye(len(a), dtype=a.dtype), jnp.trace(a)
    eps = jnp.maximum(jnp.asarray(eps, a.dtype), jnp.finfo(a.dtype).eps)
    unit = eps * jnp.where(trace > 0, trace, 1) * identity
    fixed, fixed_unit = lax.stop_gradient((a, unit))

    def fails(multiple: Array) -> Array:
        pivots = jnp.diagonal(cholesky(fixed + multiple * fixed_unit))
        return ~jnp.all(pivots > 0) & (multiple < _MOST_JITTER)

    multiple = lax.while_loop(fails, lambda multiple: 4 * multiple, jnp.ones((), a.dtype))
    # Twice what just succeeds, so that no pivot is positive by luck and amplifies rounding.
    return solve_triangular(cholesky(a + 2 * multiple * unit), identity).T


def potri(a: Square) -> Square:
    # JAX has no binding for LAPACK's potri. Skipping the zero blocks of W = L⁻¹ in WᵀW does a
    # third of the work of two full triangular solves.
    w = _invert_triangle(potrf(a))
    edges = pairwise(block_edges(len(a)))
    return mirror([matmul(w[start:, start:stop].T, w[start:, :stop]) for start, stop in edges])


@jax.custom_jvp
def inverse(a: Square) -> Square:
    """The inverse of a symmetric matrix; NaN unless that is positive definite."""
    return looped_on_cpu(potri)(a)


@inverse.defjvp
def _inverse_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    out = inverse(*primals)
    return out, -matmul(matmul(out, tangents[0]), out)


@jax.custom_jvp
def eigh(a: Square) -> tuple[Float[Array, " n"], Square]:
    """Ascending eigenvalues, and eigenvectors as columns, of a symmetric matrix.

    Eigenvectors have no derivative within a repeated eigenvalue; the rule holds them still there.
    Functions of the matrix should bring a rule of their own that divides by no gap.
    """
    vectors, values = looped_on_cpu(lambda m: lax.linalg.eigh(m.T, symmetrize_input=False))(a)
    return values, vectors


@eigh.defjvp
def _eigh_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Any, Any]:
    (values, vectors), (da,) = eigh(*primals), tangents
    inner = matmul(vectors.T, matmul((da + da.T) / 2, vectors))
    gaps = values[None, :] - values[:, None]
    tied = jnp.abs(gaps) <= 4 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
    turn = inner * jnp.where(tied, 0, 1 / jnp.where(tied, 1, gaps))
    return (values, vectors), (jnp.diagonal(inner), matmul(vectors, turn))


def qr(a: Float[Array, "n k"]) -> tuple[Float[Array, "n r"], Float[Array, "r k"]]:
    """The thin QR factorisation, as a constant: no derivative flows through it."""
    return looped_on_cpu(partial(lax.linalg.qr, full_matrices=False))(lax.stop_gradient(a))


def svd(a: Float[Array, "n k"]) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition `u, s, vᵀ`, as a constant."""
    return looped_on_cpu(partial(lax.linalg.svd, full_matrices=False))(lax.stop_gradient(a))
