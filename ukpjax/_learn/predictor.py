"""The one predictor, under `KernelRidge`, `Model` and `Forecaster`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._door import AnyArray, is_concrete
from ukpjax._learn.units import standardised
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel

# Queries on the host are padded to one of these sizes, so that predicting compiles a few times.
_CHUNKS = (16, 256, 4096)
_ENTRIES = 2**25  # In a chunk's kernel with the training rows.
_FEW = 2**14  # So few numbers are sooner copied to the host than given a program of their own.


class Predictor(eqx.Module):
    """With `c = kernel(x, q)`: the mean `cᵀ weights`, and σ² = `k(q, q) − ‖whitener c‖²`.

    Without a `whitener` there is no σ², and its place in each result holds None.
    """

    kernel: Kernel
    x: Float[AnyArray, "m d"]
    weights: Float[AnyArray, "m ..."]
    whitener: Float[AnyArray, "r m"] | None = None

    @property
    def largest_chunk(self) -> int:
        return max(size for size in _CHUNKS if size == _CHUNKS[0] or size * len(self.x) <= _ENTRIES)

    def moments(self, queries: Float[Array, "q d"]) -> tuple[Array, Any]:
        """The mean and σ² at a few rows, for use inside a compiled program."""
        cross = self.kernel(self.x, queries)
        mean = matmul(cross.T, self.weights)
        if self.whitener is None:
            return mean, None
        prior = self.kernel.diag(queries)
        # Below the rounding of this difference, a variance of 0 would claim an error of 0.
        floor = jnp.finfo(prior.dtype).eps * prior
        variance = jnp.maximum(prior - jnp.sum(matmul(self.whitener, cross) ** 2, axis=0), floor)
        return mean, jnp.broadcast_to(variance.reshape(-1, *[1] * (mean.ndim - 1)), mean.shape)

    def in_chunks(self, queries: Float[Array, "q d"]) -> tuple[Array, Any]:
        """`moments` at any number of rows."""
        size = self.largest_chunk
        if len(queries) <= size:
            return self.moments(queries)
        chunks = jnp.resize(queries, (-(-len(queries) // size), size, queries.shape[1]))
        results = lax.map(jax.checkpoint(lambda chunk: self.moments(chunk)), chunks)
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(queries)], results)

    def at(self, rows: Any, shift: Any, scale: Any) -> tuple[Any, Any]:
        """The mean and σ² at `(rows − shift) / scale`, in chunks, and never NaN if concrete.

        Many rows on a device stay there, as do their results. Other results are NumPy arrays
        unless JAX is tracing.
        """
        if is_concrete(rows) and rows.size <= _FEW:
            rows = jax.device_get(rows)
        queries = standardised(rows, shift, scale)
        if isinstance(queries, np.ndarray) and is_concrete(self):
            moments, finite = self._from_host(queries)
        else:
            moments, finite = _in_chunks(self, queries)
        if is_concrete(finite) and not jax.device_get(finite):
            raise ValueError(
                f"A prediction is not finite: some rows of `x` lie too far from the training rows "
                f"for {self.x.dtype}, or the kernel is not finite on them. Check their units."
            )
        return moments

    def _from_host(self, queries: np.ndarray) -> tuple[Any, Any]:
        size = next((size for size in _CHUNKS if size >= len(queries)), _CHUNKS[-1])
        size = min(size, self.largest_chunk)
        with np.errstate(over="ignore"):
            padded = queries.astype(self.x.dtype)
        padded = np.resize(padded, (max(1, -(-len(queries) // size)), size, queries.shape[1]))
        chunks = [_in_chunks(self, chunk) for chunk in padded]
        # Inside a caller's jit, constant queries give traced results too.
        chunks, xp = (jax.device_get(chunks), np) if is_concrete(chunks) else (chunks, jnp)
        moments, finite = zip(*chunks, strict=True)
        joined = jax.tree.map(lambda *pieces: xp.concatenate(pieces)[: len(queries)], *moments)
        return joined, xp.stack(finite).all()


@compiled
def _in_chunks(predictor: Predictor, queries: Array) -> tuple[tuple[Array, Any], Array]:
    moments = predictor.in_chunks(queries.astype(predictor.x.dtype))
    return moments, jnp.isfinite(jnp.stack(jax.tree.leaves(moments))).all()
