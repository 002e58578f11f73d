"""Kernel ridge regression, with its variance and its pointwise error bound."""

import contextlib
from typing import Any, Literal, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import AnyArray, as_examples, as_queries, check_not_negative, is_concrete
from ukpjax._learn.losses import NUGGET
from ukpjax._learn.units import offset_of
from ukpjax._linalg.devices import check_memory, device_of
from ukpjax._linalg.factorisations import cholesky, solve_triangular
from ukpjax._linalg.products import matmul
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.kernels._profiles import safe_sqrt

# Queries are padded to one of these sizes, so that predicting compiles only a few times.
_CHUNKS = (16, 256, 4096)
_MATRICES_AT_ONCE = 6


class KernelRidge(eqx.Module):
    """The predictor `kernel(· − shift, x) @ weights`. Build one with `kernel_ridge`.

    Attributes:
        kernel: The kernel.
        x: The training rows, or the landmarks of a low-rank fit, less `shift`.
        weights: (K + nugget·I)⁻¹ y, (m,) or (m, k).
        whitener: A matrix A with σ²(q) = k(q, q) − ‖A k(x, q)‖²; for an exact fit, the inverse
            of the Cholesky factor.
        nugget: The ridge.
        norm: √(yᵀ (K + nugget·I)⁻¹ y) for each output, which estimates the target's RKHS norm.
        shift: An offset that the kernel ignores, and that float32 would lose digits to.
    """

    kernel: Kernel
    x: Float[AnyArray, "m d"]
    weights: Float[AnyArray, "m ..."]
    whitener: Float[AnyArray, "m m"]
    nugget: Float[AnyArray, ""]
    norm: Float[AnyArray, "..."]
    shift: Float[AnyArray, " d"]
    _float64: bool = eqx.field(static=True)  # Outlives a cast of the arrays by a 32-bit `jit`.

    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[False] = False) -> Array: ...
    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[True]) -> tuple[Array, Array]: ...
    def predict(self, x: ArrayLike, *, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean at the rows of `x`; with `return_std`, also σ. Both are (m,) or (m, k).

            σ²(q) = k(q, q) − k(q, X) (K + nugget·I)⁻¹ k(X, q)

        σ is in the kernel's own scale and leaves out the noise; `fit` calibrates it.
        """
        with precision_of(self, x):
            queries = as_queries(x, self.x.shape[1])
            shift = np.asarray(self.shift) if is_concrete(self.shift) else self.shift
            mean, variance = moments(self, queries - shift[None], return_std)
            if not return_std:
                return jnp.asarray(mean)
            return jnp.asarray(mean), jnp.asarray(root(variance))

    def error_bound(self, x: ArrayLike, *, norm: ArrayLike | None = None) -> Array:
        """σ(q)·‖u‖, which bounds |u(q) − prediction| if y holds noise-free values of u.

        `norm` is the RKHS norm ‖u‖. The default, `self.norm`, approaches it from below as the
        data grow, so the default bound is an estimate and not a guarantee.
        """
        if norm is not None:
            check_not_negative(norm, "norm")
        return self.predict(x, return_std=True)[1] * jnp.asarray(
            self.norm if norm is None else norm
        )


def kernel_ridge(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    nugget: ArrayLike = NUGGET,
) -> KernelRidge:
    """Solve (K + nugget·I) weights = y, on the data as they come. It is differentiable.

    Raises:
        ValueError: If the matrix is not positive definite. Under `jit` the result is then NaN.
    """
    check_not_negative(nugget, "nugget")
    flat = np.ndim(y) == 1
    x, y = as_examples(x, y, minimum=1)
    check_exact_fits(len(x), jax.dtypes.canonicalize_dtype(x.dtype))
    shift = offset_of(x, kernel := as_kernel(kernel))
    ridge = _exact(kernel, x - shift[None], y[:, 0] if flat else y, jnp.asarray(nugget), shift)
    if is_concrete(ridge) and not np.isfinite(ridge.weights).all():
        raise ValueError(
            f"The Gram matrix plus nugget={nugget} is not positive definite in "
            f"{ridge.weights.dtype}. Raise `nugget`, or compute in float64."
        )
    return ridge


def check_exact_fits(n: int, dtype: np.dtype, memory_limit: int | None = None) -> None:
    """Refuse an exact solve whose n × n matrices would not fit in memory."""
    check_memory(
        _MATRICES_AT_ONCE * n**2 * dtype.itemsize,
        f"An exact fit to the {n:,} rows of `x`",
        "Call `fit` with `rank=2048` for a Nyström fit, which is linear in the rows.",
        device_of(None),
        memory_limit,
    )


@eqx.filter_jit
def _exact(kernel: Kernel, x: Array, y: Array, nugget: Array, shift: AnyArray) -> KernelRidge:
    gram = kernel(x)
    return assembled(kernel, x, solve_ridge(gram, y.astype(gram.dtype), nugget), shift)


def assembled(kernel: Kernel, x: Any, solved: Any, shift: Any = None) -> KernelRidge:
    """The predictor from the four results of `solve_ridge`."""
    weights, whitener, nugget, norm = solved
    shift = np.zeros(x.shape[1], np.float32) if shift is None else shift
    float64 = bool(weights.dtype == np.float64)
    return KernelRidge(kernel, x, weights, whitener, nugget, norm, shift, float64)


def solve_ridge(gram: Array, y: Array, nugget: Array) -> tuple[Array, Array, Array, Array]:
    """The `weights`, `whitener`, `nugget` and `norm` of an exact `KernelRidge`."""
    identity, nugget = jnp.eye(len(gram), dtype=gram.dtype), nugget.astype(gram.dtype)
    factor = cholesky(gram + nugget * identity)
    z = solve_triangular(factor, y.reshape(len(y), -1))
    weights = solve_triangular(factor, z, transpose=True).reshape(y.shape)
    norm = root(jnp.sum(z**2, axis=0)).reshape(y.shape[1:])
    return weights, solve_triangular(factor, identity), nugget, norm


def root(squares: Any) -> Any:
    """The square root, with derivative 0 at 0. NumPy input stays in NumPy."""
    return np.sqrt(squares) if isinstance(squares, np.ndarray) else safe_sqrt(squares)


def precision_of(ridge: KernelRidge, x: Any) -> contextlib.AbstractContextManager:
    """A scope in which a float64 fit is evaluated in float64, as its large weights need."""
    kept = ridge.weights.dtype == np.float64
    if not ridge._float64 or (kept and jax.dtypes.canonicalize_dtype(np.float64) == np.float64):
        return contextlib.nullcontext()
    if not kept or not is_concrete(x):
        raise ValueError(
            "This model was fitted in float64, but it or `x` has been traced or put on a device in "
            "32-bit mode. Put `with jax.enable_x64():` around the whole call."
        )
    return jax.enable_x64()


def moments(ridge: KernelRidge, queries: Any, with_variance: bool) -> tuple[Any, Any]:
    """The mean and, if asked, σ², in chunks. They are NumPy arrays unless JAX is tracing."""
    whitener = ridge.whitener if with_variance else None
    parts = ridge.kernel, ridge.x, ridge.weights, whitener
    if not is_concrete(parts, queries):
        return _traced_moments(parts, queries)
    queries = np.asarray(queries, ridge.x.dtype)
    size = next((size for size in _CHUNKS if size >= len(queries)), _CHUNKS[-1])
    padded = np.resize(queries, (max(1, -(-len(queries) // size)) * size, queries.shape[1]))
    parts = jax.tree.map(lambda a: jnp.asarray(a) if eqx.is_array(a) else a, parts)
    chunks = [
        _chunk_moments(parts, padded[start : start + size]) for start in range(0, len(padded), size)
    ]
    # Inside a caller's jit, constant queries give traced results too.
    join = np.concatenate if is_concrete(chunks) else jnp.concatenate
    return jax.tree.map(lambda *pieces: join(pieces)[: len(queries)], *chunks)


def _traced_moments(parts: tuple, queries: Array) -> tuple[Array, Array | None]:
    queries, size = jnp.asarray(queries, parts[1].dtype), _CHUNKS[-1]
    if len(queries) <= size:
        return _chunk_moments(parts, queries)
    chunks = jnp.resize(queries, (-(-len(queries) // size), size, queries.shape[1]))
    results = jax.lax.map(jax.checkpoint(lambda chunk: _chunk_moments(parts, chunk)), chunks)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(queries)], results)


@eqx.filter_jit
def _chunk_moments(parts: tuple, queries: Any) -> tuple[Array, Array | None]:
    kernel, x, weights, whitener = parts
    cross = kernel(x, queries)
    mean = matmul(cross.T, weights)
    if whitener is None:
        return mean, None
    prior = kernel.diag(queries)
    # Below the rounding of this difference, a variance of 0 would claim an error of 0.
    floor = jnp.finfo(prior.dtype).eps * prior
    variance = jnp.maximum(prior - jnp.sum(matmul(whitener, cross) ** 2, axis=0), floor)
    return mean, jnp.broadcast_to(variance.reshape(-1, *[1] * (mean.ndim - 1)), mean.shape)
