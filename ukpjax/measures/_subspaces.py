"""CCA, SVCCA, PWCCA and Procrustes: measures on the features themselves, with no kernel."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ukpjax._compare.blocks import Measure
from ukpjax._compare.representations import filled, normalized, unit
from ukpjax._linalg.batching import each_pair
from ukpjax._linalg.factorisations import svd
from ukpjax._linalg.products import add_diagonal, matmul, squared_overlap, with_columns
from ukpjax._linalg.programs import without_derivative
from ukpjax.kernels._profiles import safe_sqrt
from ukpjax.solvers.features import inverse_root
from ukpjax.solvers.smoothers import Columns

_TIED = 1e-4  # Variances this close are one: which of their directions comes first is rounding.


class _OnFeatures(Measure):
    columns: int = eqx.field(static=True)

    def footprint(self, n: int) -> tuple[int, int]:
        return n * self.columns, n * self.columns

    def _features(self, x: Array, weights: Array) -> Array:
        """Centred, with unit Frobenius norm."""
        return jnp.sqrt(weights)[:, None] * normalized(filled(x, weights), weights)


class CCA(_OnFeatures):
    """An embedding starts with an orthonormal basis and its rank. The rank is also the note."""

    def prepare(self, x: Array, weights: Array) -> Any:
        # Columns are scaled alike first, so that the rank does not depend on their units.
        x = self._features(x, weights)
        x = unit(x, (x * x).sum(axis=0, keepdims=True))
        _, sizes, directions = svd(x)
        real = sizes > 30 * jnp.finfo(x.dtype).eps * sizes[0]
        return self._basis(matmul(x, directions.T), sizes, real)

    def _basis(self, components: Columns, sizes: Array, kept: Bool[Array, " k"]) -> Any:
        basis = components * jnp.where(kept, 1 / jnp.where(kept, sizes, 1), 0)[None, :]
        # Already orthonormal. Whitening again carries the derivative of the span.
        overlaps = add_diagonal(matmul(basis.T, basis), ~kept)
        basis = matmul(basis, inverse_root(overlaps, jnp.zeros((), basis.dtype)))
        return with_columns(basis, self.columns), kept.sum().astype(basis.dtype)

    def embed(self, prepared: Any, weights: Array) -> tuple[Any, Any]:
        return prepared, prepared[1]

    def compare(self, e: Any, f: Any) -> Array:
        def of_pair(a: Any, b: Any) -> Array:
            return self._summary(a, b, jnp.maximum(jnp.minimum(a[1], b[1]), 1))

        return each_pair(of_pair, e, f)

    def _summary(self, a: Any, b: Any, count: Array) -> Array:
        """One number for the `count` canonical correlations."""
        return squared_overlap(a[0], b[0]) / count


class SVCCA(CCA):
    variance: float = eqx.field(static=True)

    def prepare(self, x: Array, weights: Array) -> Any:
        x = _first_order(self._features(x, weights))
        _, sizes, directions = svd(x)
        shares = jnp.square(sizes)
        left = jnp.cumsum(shares[::-1])[::-1]
        last = jnp.where(left > (1 - self.variance) * left[0], shares, jnp.inf).min()
        kept = (shares >= (1 - _TIED) * last) & (sizes > 30 * jnp.finfo(x.dtype).eps * sizes[0])
        components = matmul(x, directions.T)
        turn = _turn(components, shares, ~kept[:, None] & kept[None, :])
        return self._basis(matmul(components, turn), sizes, kept)

    def _summary(self, a: Any, b: Any, count: Array) -> Array:
        overlaps = matmul(a[0].T, b[0])
        u, _, vt = svd(overlaps)  # The sum of singular values is stationary in these.
        return (overlaps * matmul(u, vt)).sum() / count


class PWCCA(CCA):
    """Not symmetric, so it must be asked for two sets of representations, never within one."""

    width: int = eqx.field(static=True)

    def footprint(self, n: int) -> tuple[int, int]:
        return n * self.width, (n + self.width) * self.columns

    def prepare(self, x: Array, weights: Array) -> Any:
        x = _first_order(x)
        basis, rank = super().prepare(x, weights)
        return basis, rank, with_columns(matmul(basis.T, self._features(x, weights)), self.width)

    def _summary(self, a: Any, b: Any, count: Array) -> Array:
        (basis, rank, neurons), overlaps = a, matmul(b[0].T, a[0])
        index = jnp.arange(self.columns)
        # Unused columns of the basis get singular value 2, so that no variate can mix with them.
        unused = jnp.diag(2 * (index >= rank).astype(basis.dtype))
        _, sizes, directions = svd(jnp.vstack([overlaps, unused]))
        place = index - (self.columns - rank)
        images, squares = matmul(overlaps, directions.T), jnp.square(sizes)
        apart = jnp.abs(sizes[:, None] - sizes[None, :]) > 30 * jnp.finfo(sizes.dtype).eps
        variates = matmul(directions.T, _turn(images, squares, apart))
        shares = jnp.abs(matmul(variates.T, neurons)).sum(axis=1)
        shares = jnp.where((place >= 0) & (place < count), shares, 0)
        total = jnp.where(shares.sum() == 0, 1, shares.sum())
        return matmul(shares, safe_sqrt(jnp.square(images).sum(axis=0))) / total


def _turn(columns: Columns, squares: Array, apart: Bool[Array, "k k"]) -> Float[Array, "k k"]:
    """The identity, with the derivative that keeps orthogonal `columns` so, where they are `apart`.

    `squares` are their squared norms.
    """
    overlaps, gaps = matmul(columns.T, columns), squares[None, :] - squares[:, None]
    change = overlaps - lax.stop_gradient(overlaps)
    return add_diagonal(jnp.where(apart, change / jnp.where(apart, gaps, 1), 0), 1)


class Procrustes(_OnFeatures):
    def prepare(self, x: Array, weights: Array) -> Any:
        x = _first_order(self._features(x, weights))
        if x.shape[1] > self.columns:  # Wider than tall: rotate into the span of the rows.
            x = matmul(x, svd(x)[2].T)
        return with_columns(x, self.columns)

    def compare(self, e: Any, f: Any) -> Array:
        def gap(a: Array, b: Array) -> Array:
            u, _, vt = svd(matmul(b.T, a))  # The gap is stationary in the best rotation.
            return safe_sqrt(jnp.square(a - matmul(b, matmul(u, vt))).sum())

        return each_pair(gap, e, f)


@jax.custom_jvp
def _first_order(x: Array) -> Array:
    """`x`, for a function that holds singular vectors still and so has no right Hessian."""
    return x


_constant = without_derivative(
    TypeError, "`procrustes`, `svcca` and `pwcca` have first derivatives only."
)
_first_order.defjvp(lambda primals, tangents: (_constant(*primals), tangents[0]))
