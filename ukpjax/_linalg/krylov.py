"""The eigenvectors of largest |eigenvalue| of a symmetric matrix, without a full decomposition."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.factorisations import eigh, qr
from ukpjax._linalg.products import matmul

_DEPTH = 8  # Blocks in the Krylov space between restarts.
SPARE = 8  # Extra vectors in a block, so that a cluster at the cut does not stall convergence.
_RESTARTS = 50


def leading_eigenvectors(matrix: Float[Array, "n n"], k: int) -> Float[Array, "n k"]:
    """Orthonormal columns by falling |eigenvalue|, as constants."""
    matrix = lax.stop_gradient(matrix)
    n, width = len(matrix), k + SPARE
    if n <= 6 * _DEPTH * width:
        return _leading(matrix, k)[1]
    start = qr(jax.random.normal(jax.random.key(0), (n, width), matrix.dtype))[0]
    tolerance = 500 * float(jnp.finfo(matrix.dtype).eps)
    return refined_eigenvectors(partial(matmul, matrix), start, k, _DEPTH, tolerance)


def refined_eigenvectors(
    apply: Callable[[Array], Array], start: Array, k: int, depth: int, tolerance: float
) -> Float[Array, "n k"]:
    """The same for a constant operator, by restarted block Lanczos from orthonormal `start`."""
    n, width = start.shape

    def restart(state: Any) -> Any:
        def extend(block: Array, _: None) -> tuple[Array, Array]:
            return (qr(apply(block))[0],) * 2

        # Householder QR keeps the basis orthonormal even once the space stops growing.
        blocks = jnp.concatenate([state[0][None], lax.scan(extend, state[0], length=depth - 1)[1]])
        basis = qr(jnp.moveaxis(blocks, 0, 1).reshape(n, -1))[0]
        image = apply(basis)
        values, mix = _leading(matmul(basis.T, image), width)
        block = matmul(basis, mix)
        misfit = jnp.linalg.norm(matmul(image, mix) - block * values[None, :], axis=0)[:k].max()
        return block, misfit > tolerance * jnp.abs(values[0]), state[2] + 1

    state = (start, jnp.array(True), 0)
    return lax.while_loop(lambda s: s[1] & (s[2] < _RESTARTS), restart, state)[0][:, :k]


def _leading(small: Array, count: int) -> tuple[Array, Array]:
    values, vectors = eigh(small)
    order = jnp.argsort(-jnp.abs(values))[:count]
    return values[order], vectors[:, order]
