"""CKA, distance correlation and ridge-CCA: inner products of Gram matrices or of smoothers."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ukpjax._compare.blocks import Measure
from ukpjax._compare.representations import unit
from ukpjax._compare.routes import Route
from ukpjax._linalg.batching import each_pair
from ukpjax._linalg.products import add_diagonal, matmul, packed, squared_overlap
from ukpjax.kernels._base import Constant, SharingKernel
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._profiles import safe_sqrt
from ukpjax.solvers.features import Features


def _centred(s: Array, roots: Float[Array, " n"], thin: bool) -> Array:
    """Centre a weighted Gram matrix, or the features of one."""
    if thin:
        return s - roots[:, None] * matmul(roots, s)[None, :]
    means = matmul(s, roots)
    means = means - roots * matmul(roots, means) / 2
    return s - means[:, None] * roots[None, :] - roots[:, None] * means[None, :]


def _flat(matrix: Float[Array, "n n"]) -> Float[Array, " p"]:
    """A vector with the same inner products as the symmetric matrix, at half the length."""
    return jnp.concatenate([packed(matrix) * 2**0.5, jnp.diagonal(matrix)])


class _InnerProduct(Measure):
    """`tr(A B)` for matrices held flat, or as `F Fᵀ` with thin `F`."""

    route: Route

    @property
    def thin(self) -> bool:
        return self.route.solver.thin

    def footprint(self, n: int) -> tuple[int, int]:
        entries = n * self.route.solver.columns(n)
        return entries, entries // (1 if self.thin else 2)

    def prepare(self, x: Array, weights: Array) -> Array:
        read = self.route.solver.read(self.route.gram(x, weights))
        return read.values if self.thin else read

    def compare(self, e: Any, f: Any) -> Array:
        return each_pair(squared_overlap, e, f) if self.thin else super().compare(e, f)

    def _embedding(self, matrix: Array, cosine: bool) -> Array:
        if self.thin:
            size = safe_sqrt(squared_overlap(matrix, matrix))
            return unit(matrix, size) if cosine else matrix
        flat = _flat(matrix)
        return unit(flat, matmul(flat, flat)) if cosine else flat


class CKA(_InnerProduct):
    def embed(self, prepared: Any, weights: Array) -> tuple[Any, Any]:
        return self._embedding(_centred(prepared, jnp.sqrt(weights), self.thin), cosine=True), None


class UnbiasedCKA(_InnerProduct):
    """The inner product of U-centred Gram matrices is the unbiased HSIC (Székely and Rizzo)."""

    def embed(self, prepared: Any, weights: Array) -> tuple[Any, Any]:
        roots = jnp.sqrt(weights)
        keep = jnp.sign(roots)
        n = jnp.where(keep.sum() >= 4, keep.sum(), jnp.nan)
        s = _centred(prepared, roots, self.thin)  # Changes nothing, but spares cancellation.
        if self.thin:
            raw = (s, (s * s).sum(axis=1), n)
            size = safe_sqrt(_thin_hsic(raw, raw))
            scaled = unit(s, size)
            return (scaled, (scaled * scaled).sum(axis=1), n), None
        # Rows of a centred matrix sum to 0, so without its diagonal they sum to minus that.
        diagonal = jnp.diagonal(s)
        means = (keep * diagonal.sum() / (2 * (n - 1)) - diagonal) / (n - 2)
        s = s - means[:, None] * keep[None, :] - keep[:, None] * means[None, :]
        return self._embedding(add_diagonal(s, -jnp.diagonal(s)), cosine=True), None

    def compare(self, e: Any, f: Any) -> Array:
        return each_pair(_thin_hsic, e, f) if self.thin else super().compare(e, f)


def _thin_hsic(a: Any, b: Any) -> Array:
    (x, x_norms, n), (y, y_norms, _) = a, b
    return (
        squared_overlap(x, y)
        - n / (n - 2) * matmul(x_norms, y_norms)
        + x_norms.sum() * y_norms.sum() / ((n - 1) * (n - 2))
    )


class NegativeDistance(SharingKernel):
    """`−‖x − y‖`, which is positive definite once centred. Its CKA is dCor²."""

    def _evaluate(self, pairs: Pairs) -> Array:
        return -safe_sqrt(pairs.squared)

    _shiftable = Constant._shiftable


class RidgeCCA(_InnerProduct):
    center: bool = eqx.field(static=True)
    cosine: bool = eqx.field(static=True)

    def embed(self, prepared: Any, weights: Array) -> tuple[Any, Any]:
        s = _centred(prepared, jnp.sqrt(weights), self.thin) if self.center else prepared
        read = Features(s, jnp.eye(s.shape[1], dtype=s.dtype)) if self.thin else s
        solver = self.route.solver
        h: Any = solver.factor(solver.decompose(read), self.route.grid(s.dtype)[0]).smoother()
        return self._embedding(h.factor if self.thin else h.matrix(), self.cosine), None
