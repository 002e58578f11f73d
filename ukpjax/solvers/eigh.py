"""One eigendecomposition for every ridge and filter. Accelerators take many at once."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.devices import assumed_platform
from ukpjax._linalg.factorisations import eigh
from ukpjax._linalg.products import add_diagonal, diagonal, matmul, symmetric_product
from ukpjax._linalg.programs import is_readable
from ukpjax.solvers.interface import Columns, Factorisation, Scalar, Solver, Task, dense_cost
from ukpjax.solvers.smoothers import Dense, Square, tikhonov_slope

Spectrum = tuple[Float[Array, " n"], Square]


class Spectral(Factorisation):
    """`S = V diag(values) Vᵀ`.

    Eigenvectors have no derivative where eigenvalues meet, so every answer takes its derivative
    from `matrix`, by a rule that divides by no gap.
    """

    matrix: Square
    spectrum: Spectrum
    filter: str = eqx.field(static=True)
    corrected: bool = eqx.field(static=True)

    def __len__(self) -> int:
        return len(self.matrix)

    def solve(self, y: Columns) -> Columns:
        values, vectors = lax.stop_gradient(self.spectrum)
        shifted = (values + lax.stop_gradient(self.ridge))[:, None]
        return lax.custom_linear_solve(
            lambda x: matmul(self.matrix, x) + self.ridge * x,
            y,
            lambda _, b: matmul(vectors, matmul(vectors.T, b) / shifted),
            symmetric=True,
        )

    def whiten(self, y: Columns) -> Columns:
        # Vᵀ A V is diagonal, but its slope E is not: (D + E)^−½ moves by −E / (rᵢ rⱼ (rᵢ + rⱼ)).
        values, vectors = lax.stop_gradient(self.spectrum)
        roots = jnp.sqrt(values + lax.stop_gradient(self.ridge))
        turned = matmul(vectors.T, y)
        return _whitened(add_diagonal(self.matrix, self.ridge), turned, roots, vectors)

    def smoother(self) -> Dense:
        values, vectors = self.spectrum
        if self.filter == "showalter":
            return _showalter(self.matrix / self.ridge, (values / self.ridge, vectors))
        return _tikhonov(self.corrected, self.matrix, self.ridge, lax.stop_gradient(self.spectrum))

    def rounding(self, smoother: Dense, trace: Scalar) -> Scalar:
        # The error is spread over the matrix in proportion to the largest eigenvalue.
        left = _left_over(self.spectrum[0], self.ridge) if self.corrected else 1
        size = trace + left * self.spectrum[0][-1] * len(self) ** 0.5
        return smoother.sensitivity(jnp.diagonal(self.matrix)) * super().rounding(smoother, size)


class Eigh(Solver):
    name: ClassVar[str] = "eigh"
    filter: str = eqx.field(static=True, default="tikhonov")

    @classmethod
    def cost(cls, task: Task) -> float:
        # Cholesky wins on up to 11 ridges; and on any number under `jit`, where each is corrected.
        plain = is_readable(()) or jax.config.values["jax_enable_x64"]
        return dense_cost(task, 5.75 + task.ridges * (0.5 if plain else 2))

    def decompose(self, read: Square) -> tuple[Square, Spectrum]:
        """With the spectrum, which is NaN if the matrix is indefinite beyond rounding."""
        values, vectors = eigh(read)
        valid = values[0] >= -1e-3 * values[-1]
        clamped = values - lax.stop_gradient(jnp.minimum(values, 0))
        return read, (jnp.where(valid, clamped, jnp.nan), vectors)

    def factor(self, shared: tuple[Square, Spectrum], ridge: Scalar) -> Spectral:
        # Called directly, a CPU does better to repeat its few doubtful pairs in float64.
        coarse = ridge.dtype == jnp.float32 and assumed_platform() != "cpu"
        return Spectral(ridge, *shared, self.filter, coarse and self.filter == "tikhonov")


@jax.custom_jvp
def _whitened(a: Square, turned: Columns, roots: Array, vectors: Square) -> Columns:
    return turned / roots[:, None]


@_whitened.defjvp
def _whitened_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, turned, roots, vectors), (da, dturned, _, _) = primals, tangents
    column, row = roots[:, None], roots[None, :]
    slope = matmul(vectors.T, matmul(da, vectors)) / (column * row * (column + row))
    return _whitened(*primals), dturned / column - matmul(slope, turned)


def _from_spectrum(vectors: Square, passed: Array, stopped: Array) -> Dense:
    # The product's error is in proportion to its size, so form the smaller of H and R.
    forms_h = passed.sum() < stopped.sum()
    product = symmetric_product(vectors * jnp.where(forms_h, -passed, stopped)[None, :], vectors)
    return Dense.with_diagonal(add_diagonal(product, forms_h), -jnp.diagonal(product), forms_h)


def _left_over(values: Array, lam: Scalar) -> Scalar:
    """A bound on the share of the eigen-solver's error that survives a step of Newton's method."""
    return jnp.minimum(8 * jnp.finfo(values.dtype).eps * values[-1] / lam, 1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tikhonov(corrected: bool, s: Square, lam: Scalar, spectrum: Spectrum) -> Dense:
    values, vectors = spectrum
    out = _from_spectrum(vectors, values / (values + lam), lam / (values + lam))
    if not corrected:
        return out
    # An eigen-solver's error is √n times Cholesky's. One step towards S R = λ H removes the excess.
    missed = matmul(s, out.residual) / lam - out.matrix()
    step = symmetric_product(out.residual, missed.T)
    step = jnp.where(_left_over(values, lam) < 1, step, 0)
    entries = out.diagonal() + diagonal(step)
    return Dense.with_diagonal(out.residual - step, entries, entries < 0.5)


@_tikhonov.defjvp
def _tikhonov_jvp(corrected: bool, primals: Any, tangents: Any) -> tuple[Dense, Dense]:
    out = _tikhonov(corrected, *primals)
    return out, tikhonov_slope(out, *primals[:2], *tangents[:2])


@jax.custom_jvp
def _showalter(a: Square, spectrum: Spectrum) -> Dense:
    values, vectors = spectrum
    return _from_spectrum(vectors, -jnp.expm1(-values), jnp.exp(-values))


@_showalter.defjvp
def _showalter_jvp(primals: Any, tangents: Any) -> tuple[Dense, Dense]:
    # Daleckii and Krein's rule. The divided differences of 1 − exp(−s) are written with expm1, so
    # that they pass smoothly into the derivative where eigenvalues meet.
    values, vectors = primals[1]
    gap = jnp.abs(values[:, None] - values[None, :])
    close = gap < 1e-6
    ratio = jnp.where(close, 1 - gap / 2, -jnp.expm1(-gap) / jnp.where(close, 1, gap))
    slopes = jnp.exp(-jnp.minimum(values[:, None], values[None, :])) * ratio
    inner = slopes * matmul(vectors.T, matmul(tangents[0], vectors))
    out = _showalter(*primals)
    return out, Dense(-matmul(vectors, matmul(inner, vectors.T)), jnp.zeros_like(out.tail))
