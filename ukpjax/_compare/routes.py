"""From a representation to its smoother, by each route, and from two smoothers to a distance."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._compare import factors, norms, smoothers
from ukpjax._compare.representations import filled, normalized
from ukpjax._compare.resolution import Health, gram_shape, sampled
from ukpjax._door import AnyArray
from ukpjax._linalg.nystrom import landmark_rows, nystrom_features
from ukpjax._linalg.products import matmul
from ukpjax.kernels import Kernel, Linear

Embedding = smoothers.Smoother | factors.Factor
Prepared = tuple[Array, tuple[Array, Array]]


def over_grid(function: Callable[..., Any], *grids: Any) -> Any:
    """Map over the leading λ axis, one value at a time to bound memory."""
    if len(jax.tree.leaves(grids)[0]) > 1:
        return lax.map(lambda items: function(*items), grids)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], grids)))


class Route(eqx.Module):
    """Checked settings. `method` is "cholesky", "eigh", "covariance" or "nystrom"."""

    kernel: Kernel
    lam: Float[AnyArray, " L"]
    normalize: bool = eqx.field(static=True)
    method: str = eqx.field(static=True)
    filter: str = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)

    @property
    def thin(self) -> bool:
        """Whether smoothers are thin factors, and not n × n matrices."""
        return self.method in ("covariance", "nystrom")

    def grid(self, dtype: Any) -> Float[Array, " L"]:
        lam = jnp.asarray(self.lam, dtype)
        return jnp.where(lam > 0, lam, jnp.nan)

    def prepare(self, rows: Float[AnyArray, "n d"], weights: Float[Array, " n"]) -> Prepared:
        """The weighted Gram matrix `S`, or features `X` with `S = X Xᵀ`; and its `gram_shape`."""
        x = filled(jnp.asarray(rows, weights.dtype), weights)
        if self.normalize:
            x = normalized(x, weights)
        roots = jnp.sqrt(weights)[:, None]
        varies = (x != x[:1]).any()
        if self.method == "covariance":
            assert isinstance(self.kernel, Linear)
            return roots * self.kernel._features(x), (jnp.ones((), x.dtype),) * 2
        if self.method == "nystrom":
            chosen, share = self._landmarks(weights)
            k_mm = self.kernel(x[chosen])
            scale = jnp.sqrt(share)[:, None]
            shape = gram_shape(*lax.stop_gradient((k_mm * scale * scale.T, share)), varies)
            return roots * nystrom_features(self.kernel(x, x[chosen]), k_mm), shape
        s = self.kernel(x) * (roots * roots.T)
        return s, gram_shape(*lax.stop_gradient((s, weights)), varies)

    def _landmarks(self, weights: Array) -> tuple[Array, Array]:
        """The rows that `landmark_rows` would choose if masked rows were dropped first."""
        n, count = len(weights), jnp.count_nonzero(weights)
        order = jnp.asarray(landmark_rows(n, n))
        places = order[jnp.nonzero(order < count, size=min(self.rank or n, n))[0]]
        real = jnp.arange(len(places)) < count
        rows = jnp.nonzero(weights, size=n)[0][jnp.where(real, places, 0)]
        return rows, real.astype(weights.dtype) / real.sum().astype(weights.dtype)

    def factorise(self, prepared: Prepared) -> Callable[[Array], tuple[Embedding, Health]]:
        """Do the work that all λ share, and return the function that finishes one λ."""
        s, shape = prepared
        eps = jnp.finfo(s.dtype).eps
        if self.thin:
            covariance = matmul(s.T, s)

            def thin(lam: Array) -> tuple[Embedding, Health]:
                whitener = factors.whitener(covariance, lam)
                f = matmul(s, whitener)
                growth = (jnp.diagonal(covariance) * jnp.square(whitener).sum(axis=1)).sum()
                # Nyström's own error dwarfs rounding.
                rounding = eps * growth * (self.method == "covariance")
                stiffness = jnp.trace(covariance) / lam
                return f, lax.stop_gradient(Health((f * f).sum(), rounding, stiffness, *shape))

            return thin
        spectrum = smoothers.spectrum_of(s) if self.method == "eigh" else None

        def dense(lam: Array) -> tuple[Embedding, Health]:
            h = smoothers.smoother(s, lam, spectrum, self.filter)
            # An error E in S moves H by R E R / λ. Cholesky's E is entry by entry; eigh's is
            # spread over the matrix in proportion to the largest eigenvalue.
            diagonal, some = jnp.diagonal(s), sampled(len(s))
            sizes = diagonal[some] * jnp.square(h.residual[some]).sum(axis=1)
            size = sizes.sum() / jnp.maximum(diagonal[some].sum(), jnp.finfo(s.dtype).tiny)
            error = diagonal.sum() + (0 if spectrum is None else spectrum[0][-1] * len(s) ** 0.5)
            rounding, dimension = eps * error * size / lam, h.diagonal().sum()
            return h, lax.stop_gradient(Health(dimension, rounding, diagonal.sum() / lam, *shape))

        return dense

    def embed(self, prepared: Prepared) -> tuple[Embedding, Health]:
        """Smoothers and their health, with a leading λ axis."""
        return over_grid(self.factorise(prepared), self.grid(prepared[0].dtype))


def squared_gap(a: Embedding, b: Embedding, order: float) -> Float[Array, ""]:
    """The squared norm of `H_a − H_b` at one λ."""
    if isinstance(a, smoothers.Smoother):
        assert isinstance(b, smoothers.Smoother)
        return norms.squared_norm(a.minus(b), order)
    assert not isinstance(b, smoothers.Smoother)
    sizes = factors.squared_overlap(a, a) + factors.squared_overlap(b, b)
    return factors.factor_separation(a, b, sizes)
