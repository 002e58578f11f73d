"""The smoother `H = f(S)` of `S = K/n` as an n × n matrix, and its derivative rules."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.factorisations import eigh
from ukpjax._linalg.products import add_diagonal, matmul, symmetric_product
from ukpjax._linalg.resolvent import resolvent

Square = Float[Array, "n n"]
Scalar = Float[Array, ""]
Spectrum = tuple[Float[Array, " n"], Square]


class Smoother(NamedTuple):
    """`H = I − residual − diag(tail)`.

    `H` and `R = I − H` differ only on the diagonal. Where `lam` is large, that of `R` is near 1 and
    rounds away the digits of `H`; `tail` keeps them.
    """

    residual: Square
    tail: Float[Array, " n"]

    def diagonal(self) -> Float[Array, " n"]:
        return 1 - jnp.diagonal(self.residual) - self.tail

    def matrix(self) -> Square:
        return add_diagonal(add_diagonal(-self.residual, 1), -self.tail)

    def minus(self, other: "Smoother") -> Square:
        return add_diagonal(other.residual - self.residual, other.tail - self.tail)


def spectrum_of(s: Square) -> Spectrum:
    """Eigenvalues and eigenvectors; NaN if `s` is indefinite beyond rounding."""
    values, vectors = eigh(s)
    valid = values[0] >= -1e-3 * values[-1]
    clamped = values - lax.stop_gradient(jnp.minimum(values, 0))
    return jnp.where(valid, clamped, jnp.nan), vectors


def smoother(s: Square, lam: Scalar, spectrum: Spectrum | None, filter: str) -> Smoother:
    """The smoother at one `lam`: from the spectrum if there is one, else by Cholesky."""
    if filter == "showalter":
        return _showalter(s / lam, (spectrum[0] / lam, spectrum[1]))  # type: ignore[index]
    return _tikhonov(s, lam, lax.stop_gradient(spectrum))


def _with_tail(residual: Square, diagonal: Array, known: Array) -> Smoother:
    """Attach the digits of `H`'s diagonal, where they are `known`."""
    return Smoother(residual, jnp.where(known, 1 - jnp.diagonal(residual) - diagonal, 0))


def _from_spectrum(vectors: Square, passed: Array, stopped: Array) -> Smoother:
    # The product's error is in proportion to its size, so form the smaller of H and R.
    forms_h = passed.sum() < stopped.sum()
    product = symmetric_product(vectors * jnp.where(forms_h, -passed, stopped)[None, :], vectors)
    return _with_tail(add_diagonal(product, forms_h), -jnp.diagonal(product), forms_h)


@jax.custom_jvp
def _tikhonov(s: Square, lam: Scalar, spectrum: Spectrum | None) -> Smoother:
    if spectrum is not None:
        values, vectors = spectrum
        return _from_spectrum(vectors, values / (values + lam), lam / (values + lam))
    r = resolvent(s, lam)
    # H = S R / λ gives a small diagonal entry to full relative accuracy, but cancels for small λ.
    diagonal = jnp.einsum("ij,ij->i", s, r, precision="highest") / lam
    return _with_tail(r, diagonal, jnp.diagonal(s) < lam / 2)


@_tikhonov.defjvp
def _tikhonov_jvp(primals: Any, tangents: Any) -> tuple[Smoother, Smoother]:
    # dR = −R d(S/λ) R has no eigenvalue gap in it, and its own derivative uses this same rule.
    (s, lam, _), (ds, dlam, _) = primals, tangents
    out = _tikhonov(*primals)
    change = s * (dlam / lam / lam) - ds / lam
    slope = matmul(matmul(out.residual, change), out.residual)
    return out, Smoother(slope, jnp.zeros_like(out.tail))


@jax.custom_jvp
def _showalter(a: Square, spectrum: Spectrum) -> Smoother:
    values, vectors = spectrum
    return _from_spectrum(vectors, -jnp.expm1(-values), jnp.exp(-values))


@_showalter.defjvp
def _showalter_jvp(primals: Any, tangents: Any) -> tuple[Smoother, Smoother]:
    # Daleckii and Krein's rule. The divided differences of 1 − exp(−s) are written with expm1, so
    # that they pass smoothly into the derivative where eigenvalues meet.
    values, vectors = primals[1]
    gap = jnp.abs(values[:, None] - values[None, :])
    close = gap < 1e-6
    ratio = jnp.where(close, 1 - gap / 2, -jnp.expm1(-gap) / jnp.where(close, 1, gap))
    slopes = jnp.exp(-jnp.minimum(values[:, None], values[None, :])) * ratio
    inner = slopes * matmul(vectors.T, matmul(tangents[0], vectors))
    out = _showalter(*primals)
    return out, Smoother(-matmul(vectors, matmul(inner, vectors.T)), jnp.zeros_like(out.tail))
