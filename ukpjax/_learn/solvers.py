"""Code lengths and final solves for `fit`: exact, or through Nyström features."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._learn.losses import gaussian_code
from ukpjax._learn.ridge import KernelRidge, assembled, solve_ridge
from ukpjax._learn.trial import smallest_nugget
from ukpjax._linalg.factorisations import cholesky, eigh, solve_triangular, whitening
from ukpjax._linalg.products import matmul
from ukpjax.kernels import Dictionary

_RATIO = 10**0.5  # Between neighbouring ridges.
_LARGEST_NUGGET = 1e4
_CHUNK = 4096


@dataclasses.dataclass
class Solution:
    """A ridge fit, with each row's residual and variance when that row is left out."""

    ridge: KernelRidge
    residuals: Float[np.ndarray, "n k"]
    variances: Float[np.ndarray, " n"]

    @property
    def error(self) -> float:
        """The mean squared residual; infinite if the solve failed."""
        sound = np.isfinite(self.residuals).all() and (self.variances > 0).all()
        return float(np.mean(self.residuals**2)) if sound else np.inf


def _gram(kernel: Dictionary, x: Any, y: Any = None) -> Array:
    """Summed term by term: every subset shares the same programs, and two matrices suffice."""
    kernel = kernel.pruned()
    total = np.zeros((), x.dtype)
    for weight, term in zip(np.asarray(kernel.theta, x.dtype), kernel.terms, strict=True):
        total = _add_term(total, weight, term(x, y)).block_until_ready()
    return jnp.asarray(total)


@jax.jit
def _add_term(total: Array, weight: Array, gram: Array) -> Array:
    return total + weight**2 * gram


@dataclasses.dataclass
class Exact:
    """Works on the n × n Gram matrix of shuffled rows."""

    x: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n k"]

    def score(self, kernel: Dictionary, nugget: float) -> tuple[float, float, float]:
        """−log p(y), ρ, and the nugget they were found at: the first that rounding allows."""
        gram = _gram(kernel, self.x)
        while True:
            nats, value = _exact_score(gram, self.y, np.array(nugget, self.x.dtype))
            if np.isfinite(nats) or nugget > _LARGEST_NUGGET:
                return float(nats), float(value), nugget
            nugget *= 10

    def solve(self, kernel: Dictionary, nugget: float) -> Solution:
        """The fit at the ridge near `nugget` with the least leave-one-out error."""
        gram, floor = _gram(kernel, self.x), smallest_nugget(len(self.x), self.x.dtype)

        def at(ridge: float) -> Solution:
            parts = _exact_solution(gram, self.y, np.array(ridge, self.x.dtype))
            fields, residuals, variances = jax.tree.map(np.asarray, parts)
            return Solution(assembled(kernel, self.x, fields), residuals, variances)

        return _walk(at, nugget, floor)


def _walk(at: Callable[[float], Solution], nugget: float, floor: float) -> Solution:
    """Go down the ladder of ridges, or else up it, while the error falls by a thousandth."""
    best = at(nugget)
    for ratio in (1 / _RATIO, _RATIO):
        ridge, moved = nugget * ratio, False
        while floor <= ridge <= _LARGEST_NUGGET:
            other = at(ridge)
            if not other.error < 0.999 * best.error:
                break
            best, ridge, moved = other, ridge * ratio, True
        if moved:
            break
    return best


@jax.jit
def _exact_score(gram: Array, y: Array, nugget: Array) -> tuple[Array, Array]:
    factor = cholesky(gram + nugget * jnp.eye(len(y), dtype=y.dtype))
    squares = solve_triangular(factor, y) ** 2
    log_determinant = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
    nats = y.size * gaussian_code(squares.sum(axis=0), log_determinant, len(y))
    return nats, squares[len(y) // 2 :].sum() / jnp.maximum(squares.sum(), jnp.finfo(y.dtype).tiny)


@jax.jit
def _exact_solution(gram: Array, y: Array, nugget: Array) -> tuple[tuple, Array, Array]:
    fields = solve_ridge(gram, y, nugget)
    weights, whitener = fields[:2]
    variances = 1 / jnp.sum(whitener**2, axis=0)
    return fields, weights * variances[:, None], variances


@dataclasses.dataclass
class LowRank:
    """Works on features F = K_nm W of the first `rank` shuffled rows, a chunk of rows at a time.

    One eigendecomposition of FᵀF serves every ridge.
    """

    x: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n k"]
    rank: int

    def score(self, kernel: Dictionary, nugget: float) -> tuple[float, float, float]:
        """−log N(y; 0, s·(F Fᵀ + ridge·I)) at its best ridge, ρ on the landmarks, the ridge."""
        n, (_, spectrum, loads, ridges) = len(self.x), self._spectrum(kernel)
        explained = (1 / (spectrum + ridges[:, None])) @ loads**2
        total = np.sum(self.y**2, axis=0, dtype=float)
        energies = np.maximum(total - explained, np.finfo(self.x.dtype).eps * total)
        log_determinants = np.log1p(spectrum / ridges[:, None]).sum(axis=1, keepdims=True)
        nats = self.y.size * np.asarray(gaussian_code(energies, log_determinants, n))
        _, value, _ = Exact(self.x[: self.rank], self.y[: self.rank]).score(kernel, nugget)
        return float(nats.min()), value, float(ridges[nats.argmin()])

    def solve(self, kernel: Dictionary, nugget: float) -> Solution:
        """The fit at the ridge with the least leave-one-out error."""
        basis, spectrum, loads, ridges = self._spectrum(kernel)
        dtype = self.x.dtype
        inverses = (1 / (spectrum[:, None] + ridges)).astype(dtype)
        pieces = [
            _left_out(cross, basis, y, inverses, loads.astype(dtype))
            for cross, y in self._chunks(kernel)
        ]
        residuals, slack, captured = (np.concatenate(part) for part in zip(*pieces, strict=True))
        errors = np.where(slack.min(axis=0) > 0, np.mean(residuals**2, axis=(0, 2)), np.inf)
        best = errors.argmin()
        ridge, inverse = ridges[best], inverses[:, best, None]
        coefficients, columns = inverse * loads, np.asarray(basis)
        fields = (
            columns @ coefficients,
            np.sqrt(spectrum[:, None] * inverse) * columns.T,
            ridge,
            np.linalg.norm(coefficients, axis=0),
        )
        missed = np.maximum(np.asarray(kernel.diag(self.x)) - captured, 0)
        return Solution(
            assembled(kernel, self.x[: self.rank], [np.asarray(f, dtype) for f in fields]),
            residuals[:, best],
            missed + ridge / slack[:, best],
        )

    def _chunks(self, kernel: Dictionary) -> Iterator[tuple[Array, np.ndarray]]:
        for start in range(0, len(self.x), _CHUNK):
            rows = slice(start, start + _CHUNK)
            yield _gram(kernel, self.x[rows], self.x[: self.rank]), self.y[rows]

    def _spectrum(self, kernel: Dictionary) -> tuple[Array, np.ndarray, np.ndarray, np.ndarray]:
        """With FᵀF = U S Uᵀ: the basis W U, S, the loads UᵀFᵀy, and the ridges worth trying."""
        w = _whitening(_gram(kernel, self.x[: self.rank]))
        sums = np.zeros(w.shape, w.dtype), np.zeros((len(w), self.y.shape[1]), w.dtype)
        for cross, y in self._chunks(kernel):
            sums = jax.block_until_ready(_accumulate(sums, cross, w, y))
        basis, spectrum, loads = _diagonalise(w, *sums)
        floor = 16 * smallest_nugget(len(self.x), self.x.dtype)
        ridges = np.exp(np.arange(np.log(floor), np.log(_LARGEST_NUGGET), np.log(_RATIO) / 2))
        return basis, np.asarray(spectrum, float), np.asarray(loads, float), ridges


_whitening = jax.jit(whitening)


@jax.jit
def _accumulate(sums: tuple[Array, Array], cross: Array, w: Array, y: Array) -> tuple[Any, Any]:
    features = matmul(cross, w)
    return sums[0] + matmul(features.T, features), sums[1] + matmul(features.T, y)


@jax.jit
def _diagonalise(w: Array, covariance: Array, loads: Array) -> tuple[Array, Array, Array]:
    spectrum, vectors = eigh(covariance)
    return matmul(w, vectors), jnp.maximum(spectrum, 0), matmul(vectors.T, loads)


@jax.jit
def _left_out(
    cross: Array, basis: Array, y: Array, inverses: Array, loads: Array
) -> tuple[Array, Array, Array]:
    """Residuals (rows, ridges, k), one minus leverage (rows, ridges), and each row's ‖F‖²."""
    features = matmul(cross, basis)
    slack = 1 - matmul(features**2, inverses)
    coefficients = (inverses[:, :, None] * loads[:, None, :]).reshape(len(loads), -1)
    fitted = matmul(features, coefficients).reshape(*slack.shape, -1)
    return (y[:, None] - fitted) / slack[..., None], slack, jnp.sum(features**2, axis=1)
