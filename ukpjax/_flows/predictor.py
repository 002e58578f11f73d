"""The one predictor, under `KernelRidge`, `Model` and `Forecaster`."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._door import AnyArray, is_concrete
from ukpjax._flows.sample import padded_size
from ukpjax._flows.spread import Spread
from ukpjax._flows.units import standardised
from ukpjax._linalg.devices import check_memory, device_of
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel
from ukpjax.kernels._measured import nugget_scale

# Queries on the host are padded to one of these sizes, so that predicting compiles a few times.
_CHUNKS = (16, 256, 4096)
_ENTRIES = 2**25  # In a chunk's kernel with the training rows.
_FEW = 2**14  # So few numbers are sooner copied to the host than given a program of their own.


class Predictor(eqx.Module):
    """With `c = kernel(x, q)`: the mean `cᵀ weights`, and σ² = `k(q, q) − ‖whitener c‖²`.

    Without a `whitener` there is no σ², and its place in each result holds None. A stack of
    whiteners has one for each output. With a `spread`, σ² becomes a new observation's variance.
    """

    kernel: Kernel
    x: Float[AnyArray, "m d"]
    weights: Float[AnyArray, "m ..."]
    whitener: Float[AnyArray, "*k r m"] | None = None
    spread: Spread | None = None

    @property
    def largest_chunk(self) -> int:
        return max(size for size in _CHUNKS if size == _CHUNKS[0] or size * len(self.x) <= _ENTRIES)

    def moments(self, queries: Float[Array, "q d"]) -> tuple[Array, Any]:
        """The mean and σ² at a few rows, for use inside a compiled program."""
        cross = self.kernel(self.x, queries)
        mean = matmul(cross.T, self.weights)
        if self.whitener is None:
            return mean, None
        latent = self._latent(queries, matmul(self.whitener, cross), mean)
        if self.spread is None:
            return mean, latent
        size = nugget_scale(self.kernel, queries)[:, None]
        return mean, size * self.spread.observed(queries, mean * lax.rsqrt(size), latent / size)

    def joint(self, queries: Float[Array, "q d"]) -> tuple[Array, Float[Array, "q q k"]]:
        """The mean, and the covariance of the noise-free function, of a predictor of k outputs."""
        assert self.whitener is not None
        cross = self.kernel(self.x, queries)
        mean, seen = matmul(cross.T, self.weights), matmul(self.whitener, cross)
        latent, stack = self._latent(queries, seen, mean), seen.reshape(-1, *seen.shape[-2:])
        covariance = self.kernel(queries)[..., None] - matmul(stack.mT, stack).transpose(1, 2, 0)
        covariance = jnp.where(jnp.eye(len(mean), dtype=bool)[..., None], latent[None], covariance)
        if self.spread is not None:
            size = nugget_scale(self.kernel, queries)[:, None]
            factor = self.spread.factor(queries, mean * lax.rsqrt(size), latent / size)
            factor *= jnp.sqrt(self.spread.doubt)[None]
            covariance *= factor[:, None] * factor[None]
        return mean, (covariance + covariance.swapaxes(0, 1)) / 2

    def _latent(self, queries: Array, seen: Float[Array, "*k r q"], mean: Array) -> Array:
        prior = self.kernel.diag(queries)[:, None]
        # Below the rounding of this difference, a variance of 0 would claim an error of 0.
        floor = jnp.finfo(prior.dtype).eps * prior
        variance = jnp.maximum(prior - jnp.sum(seen**2, axis=-2).reshape(-1, len(prior)).T, floor)
        outputs = math.prod(mean.shape[1:])
        return jnp.broadcast_to(variance, (len(prior), outputs)).reshape(mean.shape)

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
        self._check(finite)
        return moments

    def jointly_at(self, rows: Any, shift: Any, scale: Any) -> tuple[Any, Any]:
        """`joint` at `(rows − shift) / scale`, in NumPy for concrete rows on the host."""
        queries, count = standardised(rows, shift, scale), len(rows)
        needed = 4 * self.weights.shape[1] * (count + len(self.x)) * count * self.x.dtype.itemsize
        what, remedy = f"The covariance of {count:,} rows", "Pass fewer, or use `return_std`."
        check_memory(needed, what, remedy, device_of(self))
        if isinstance(queries, np.ndarray):
            with np.errstate(over="ignore"):
                queries = queries.astype(self.x.dtype)
            queries = np.resize(queries, (padded_size(max(count, 1)), queries.shape[1]))
        mean, covariance, finite = _joint(self, queries)
        self._check(finite)
        if isinstance(queries, np.ndarray) and is_concrete(mean):
            mean, covariance = jax.device_get((mean, covariance))
        return mean[:count], covariance[:count, :count]

    def _check(self, finite: Any) -> None:
        if is_concrete(finite) and not jax.device_get(finite):
            raise ValueError(
                f"A prediction is not finite: some rows of `x` lie too far from the training rows "
                f"for {self.x.dtype}, or the kernel is not finite on them. Check their units."
            )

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


@compiled
def _joint(predictor: Predictor, queries: Array) -> tuple[Array, Array, Array]:
    mean, covariance = predictor.joint(queries.astype(predictor.x.dtype))
    return mean, covariance, jnp.isfinite(mean).all() & jnp.isfinite(covariance).all()
