"""`S = F Fᵀ` with thin `F`, in time linear in the rows.

That is exact for the linear kernel. For any other, Nyström's features come from the columns at a
few landmark rows.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ukpjax._linalg.factorisations import cholesky, eigh, invert_triangle, whitening
from ukpjax._linalg.hashing import index_hash
from ukpjax._linalg.products import add_diagonal, matmul, symmetric_product, with_columns
from ukpjax.kernels import Linear
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._profiles import safe_sqrt
from ukpjax.solvers.interface import Factorisation, Posterior, Solver, Task, root_of_dots
from ukpjax.solvers.smoothers import Columns, Scalar, Thin

Small = Float[Array, "m m"]

_BLOCK = 4096  # Rows at a time, so that the features are the only matrix of their size.


class Features(NamedTuple):
    """`F = D k(x, support) @ basis`."""

    values: Float[Array, "n m"]
    basis: Small


class Woodbury(Factorisation):
    """Answers about `F Fᵀ + ridge·I`, from `root` with `root rootᵀ = (FᵀF + ridge·I)⁻¹`."""

    features: Features
    covariance: Small
    root: Small
    exact: bool = eqx.field(static=True)

    def __len__(self) -> int:
        return len(self.features.values)

    def _coefficients(self, y: Columns) -> Float[Array, "m k"]:
        seen = matmul(y.T, self.features.values).T  # XLA would copy the features to transpose them.
        return matmul(self.root, matmul(self.root.T, seen))

    def solve(self, y: Columns) -> Columns:
        return (y - matmul(self.features.values, self._coefficients(y))) / self.ridge

    def whiten(self, y: Columns) -> Float[Array, "n+m k"]:
        return jnp.vstack([self.solve(y) * jnp.sqrt(self.ridge), self._coefficients(y)])

    def inverse_diagonal(self) -> Float[Array, " n"]:
        def leverages(features: Array) -> Array:
            return jnp.square(matmul(features, self.root)).sum(axis=1)

        return (1 - _by_blocks(leverages, self.features.values)) / self.ridge

    def posterior(self, y: Columns) -> Posterior:
        values, vectors = eigh(self.covariance)
        seen = safe_sqrt(values / (jnp.abs(values) + self.ridge))
        basis = self.features.basis
        z, whitener = self.whiten(y), seen[:, None] * matmul(basis, vectors).T
        return Posterior(matmul(basis, self._coefficients(y)), whitener, root_of_dots(z, z))

    def smoother(self) -> Thin:
        return Thin(matmul(self.features.values, self.root))

    def rounding(self, smoother: Thin, trace: Scalar) -> Scalar:
        growth = (jnp.diagonal(self.covariance) * jnp.square(self.root).sum(axis=1)).sum()
        return jnp.finfo(trace.dtype).eps * growth * self.exact  # Nyström's own error dwarfs it.


def inverse_root(covariance: Small, ridge: Scalar) -> Small:
    """The upper triangular `W` with `W Wᵀ = (covariance + ridge·I)⁻¹`."""
    return invert_triangle(cholesky(add_diagonal(covariance, ridge))).T


class _OnFeatures(Solver):
    thin: ClassVar[bool] = True
    rank: int = eqx.field(static=True)

    def decompose(self, read: Features) -> tuple[Features, Small]:
        values = read.values
        if len(values) <= 2 * _BLOCK:
            return read, matmul(values.T, values)

        def add(i: Array, total: Small) -> Small:
            block = lax.dynamic_slice_in_dim(values, i * _BLOCK, _BLOCK).T
            return total + symmetric_product(block, block)

        rest = values[len(values) // _BLOCK * _BLOCK :]
        return read, lax.fori_loop(0, len(values) // _BLOCK, add, matmul(rest.T, rest))

    def factor(self, shared: tuple[Features, Small], ridge: Scalar) -> Woodbury:
        exact = isinstance(self, Covariance)
        return Woodbury(ridge, *shared, inverse_root(shared[1], ridge), exact)


class Covariance(_OnFeatures):
    """The linear kernel's own features, padded with zeros to `rank` columns."""

    name: ClassVar[str] = "covariance"

    @classmethod
    def made_for(cls, task: Task) -> Self:
        if type(task.kernel) is not Linear:
            raise ValueError(
                "method='covariance' needs `kernel=kernels.Linear()`. Use method='auto'."
            )
        return cls(task.width)

    @classmethod
    def cost(cls, task: Task) -> float:
        if type(task.kernel) is not Linear or task.width >= task.rows:
            return math.inf
        return task.ridges * (3 * task.matrices + task.pairs) * 2 * task.rows * task.width**2

    def columns(self, n: int) -> int:
        return self.rank

    def support(self, gram: Gram) -> Small:
        """The rows whose features are the axes."""
        assert isinstance(gram.kernel, Linear)
        return jnp.diag(1 / gram.kernel._features(jnp.ones_like(gram.x[:1]))[0])

    def read(self, gram: Gram) -> Features:
        assert isinstance(gram.kernel, Linear)
        values = with_columns(gram.weighted(gram.kernel._features(gram.x)), self.rank)
        return Features(values, jnp.eye(self.rank, dtype=values.dtype))


class Nystrom(_OnFeatures):
    """`F Fᵀ = K_nm K_mm⁻¹ K_mn`. The first j features are those of the first j landmarks."""

    def columns(self, n: int) -> int:
        return min(self.rank, n)

    def support(self, gram: Gram) -> Float[Array, "m d"]:
        """The rows that `landmark_rows` would choose if rows of no weight were dropped first."""
        n = len(gram)
        if gram.roots is None:
            return gram.x[landmark_rows(n, self.rank)]
        # Without a mask all this is constant, and the compiler would take seconds to work it out.
        kept = lax.optimization_barrier(gram.roots != 0)
        order, count = jnp.asarray(landmark_rows(n, n)), kept.sum()
        places = order[jnp.nonzero(order < count, size=self.columns(n))[0]]
        places = jnp.where(jnp.arange(len(places)) < count, places, 0)
        return gram.x[jnp.nonzero(kept, size=n)[0][places]]

    def read(self, gram: Gram) -> Features:
        landmarks = self.support(gram)
        basis = whitening(gram.kernel(landmarks))
        return Features(nystrom_features(gram, landmarks, basis), basis)

    def missed(self, gram: Gram, shared: tuple[Features, Small]) -> Float[Array, " n"]:
        kept = _by_blocks(lambda features: jnp.square(features).sum(axis=1), shared[0].values)
        return jnp.maximum(gram.diagonal() - kept, 0)


def nystrom_features(gram: Gram, landmarks: Array, basis: Small) -> Float[Array, "n m"]:
    """The features of `gram`'s rows, for `basis = whitening(kernel(landmarks))`."""

    def features(x: Array, roots: Array | None) -> Array:
        return Gram(gram.kernel, x, roots).weighted(matmul(gram.kernel(x, landmarks), basis))

    return _by_blocks(features, gram.x, gram.roots)


def _by_blocks(function: Callable[..., Array], *rows: Any) -> Array:
    """A function that acts row by row. The last block overlaps the one before, to spare a copy."""
    if (n := len(rows[0])) <= 2 * _BLOCK:
        return function(*rows)
    count = -(-n // _BLOCK)
    size = -(-n // count)

    def block(start: Any) -> Array:
        return function(*jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows))

    def fill(i: Array, out: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(out, block(i * size), i * size, 0)

    like = jax.eval_shape(block, 0)
    return lax.fori_loop(0, count, fill, jnp.zeros((n, *like.shape[1:]), like.dtype))


def landmark_rows(n: int, rank: int, *, seed: int = 0) -> Int[np.ndarray, " m"]:
    """`min(rank, n)` distinct row indices, drawn uniformly and in random order.

    They depend on indices alone. Similar representations therefore get similar approximation
    errors, which cancel in their distance, and periodic row orders cannot alias with the
    choice. A smaller rank gives a prefix of a larger one.
    """
    return np.argsort(index_hash(np.arange(n), seed=seed))[:rank]
