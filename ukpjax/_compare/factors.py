"""The smoother as `H = F Fᵀ` with `F` thin, for the linear kernel and for Nyström features."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.factorisations import cholesky, qr, solve_triangular
from ukpjax._linalg.products import matmul

Factor = Float[Array, "n k"]

_NEAR = 0.02  # Below this share of the norms, the trace form has lost two digits of its six.


def whitener(covariance: Float[Array, "k k"], lam: Float[Array, ""]) -> Float[Array, "k k"]:
    """`W` with `W Wᵀ = (C + λI)⁻¹`, so that `F = X W` where `C = XᵀX`."""
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return solve_triangular(cholesky(covariance + lam * identity), identity).T


def compressed_difference(f: Factor, g: Factor) -> tuple[Array, Array]:
    """Orthonormal `Q` and a small `M` with `F Fᵀ − G Gᵀ = Q M Qᵀ`. `Q` is a constant."""
    basis, _ = qr(jnp.hstack([f, g]))
    u, v = matmul(basis.T, f), matmul(basis.T, g)
    return basis, matmul(u, u.T) - matmul(v, v.T)


def squared_overlap(f: Factor, g: Factor) -> Float[Array, ""]:
    """`tr(F Fᵀ G Gᵀ)`."""
    return jnp.square(matmul(f.T, g)).sum()


def factor_separation(f: Factor, g: Factor, norms: Float[Array, ""]) -> Float[Array, ""]:
    """`‖F Fᵀ − G Gᵀ‖²`, given `norms = ‖F Fᵀ‖² + ‖G Gᵀ‖²`, in time linear in n."""
    return _subtracted_if_near(norms - 2 * squared_overlap(f, g), norms, f, g)


@jax.custom_jvp
def _subtracted_if_near(expanded: Array, norms: Array, f: Factor, g: Factor) -> Array:
    return lax.cond(
        expanded < _NEAR * norms,
        lambda: jnp.square(compressed_difference(f, g)[1]).sum(),
        lambda: expanded,
    )


@_subtracted_if_near.defjvp
def _subtracted_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The expanded form is the same polynomial, and its slope cancels only half as many digits.
    return _subtracted_if_near(*primals), tangents[0]
