"""Matrix products at full precision, and parts of symmetric matrices."""

from itertools import pairwise

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ukpjax._linalg.devices import splitting_pays

_SMALLEST_BLOCK = 128
_SMALLEST_SPLIT = 128  # A product with a shorter side waits for memory, and splitting adds to that.


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b` without the TF32 or bfloat16 rounding that accelerators apply by default.

    Tensor cores take a large float32 product as six of bfloat16 parts, which keep every digit.
    Three would not. A CPU ignores the request, and a TPU does the same either way.
    """
    sides = (*jnp.shape(a)[-2:], *jnp.shape(b)[-2:])
    large = len(sides) == 4 and min(sides) >= _SMALLEST_SPLIT
    if large and jnp.result_type(a, b) == jnp.float32 and splitting_pays():
        return jnp.matmul(a, b, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def across_rows(a: Float[Array, "n m"], b: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """`a.T @ b`, with `a` copied. XLA's fast products for a CPU do not take it transposed."""
    return lax.optimization_barrier(matmul(lax.optimization_barrier(a.T), b))


def diagonal(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    """`jnp.diagonal` as one strided read, which compiles in a fraction of the time."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def unfused(x: Array) -> Array:
    """`x`, found once. XLA on a CPU fuses through a barrier, but will not repeat a division."""
    return x / lax.optimization_barrier(jnp.ones_like(x))


def add_diagonal(matrix: Float[Array, "n n"], values: ArrayLike) -> Float[Array, "n n"]:
    """`matrix + diag(values)`, in a form that fuses with its neighbours."""
    index = jnp.arange(len(matrix))
    column = jnp.asarray(values, matrix.dtype).reshape(-1, 1)
    return matrix + jnp.where(index[:, None] == index[None, :], column, 0)


def with_columns(x: Float[Array, "... d"], count: int) -> Float[Array, "... count"]:
    """`x`, with columns of zeros added up to `count`."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count - x.shape[-1])])


def block_edges(n: int) -> list[int]:
    """Cut `n` rows into at most four bands: more would cost more compile time than they save."""
    count = min(4, max(1, n // _SMALLEST_BLOCK))
    return [n * i // count for i in range(count + 1)]


def mirror(bands: list[Array]) -> Float[Array, "n n"]:
    """The symmetric matrix with these bands of rows, each cut off at its diagonal block."""
    edges = [0, *(band.shape[1] for band in bands)]
    rows = [
        [bands[i], *(below[:, start:stop].T for below in bands[i + 1 :])]
        for i, (start, stop) in enumerate(pairwise(edges))
    ]
    return jnp.block(rows)


def symmetric_product(a: Float[Array, "n k"], b: Float[Array, "n k"]) -> Float[Array, "n n"]:
    """`a @ b.T` where that is known to be symmetric, so that blocks above the diagonal are free."""
    edges = block_edges(len(a))
    return mirror([matmul(a[start:stop], b[:stop].T) for start, stop in pairwise(edges)])


def packed(matrix: Float[Array, "n n"]) -> Float[Array, " p"]:
    """Each entry below the diagonal of a symmetric matrix once, with no gather.

    The two triangles on the diagonal interlock into one square.
    """
    matrix = jnp.pad(matrix, (0, len(matrix) % 2))
    h = len(matrix) // 2
    interlocked = jnp.tril(matrix[:h, :h], -1) + jnp.triu(matrix[h:, h:], 1)
    # Fused with its neighbours, a concatenation is several times slower on CPU than a plain copy.
    halves = lax.optimization_barrier([interlocked, matrix[h:, :h]])
    return lax.optimization_barrier(jnp.concatenate(halves)).ravel()


def squared_overlap(f: Float[Array, "n k"], g: Float[Array, "n m"]) -> Float[Array, ""]:
    """`tr(F Fᵀ G Gᵀ)`."""
    return jnp.square(matmul(f.T, g)).sum()


def sampled(n: int) -> slice:
    """A few rows of an n × n matrix, which tell enough about its health."""
    return slice(0, n, n // 64 | 1)
