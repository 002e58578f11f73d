"""Losses for kernel learning.

A loss is a plain function `loss(kernel, x, y, *, nugget)` that returns a scalar for one batch.
Training shuffles the batch, so its first ⌊n/2⌋ rows are a random half. Below, K is the Gram
matrix plus `nugget` on the diagonal, b is the batch and c its half. No loss here depends on the
scale of K, and all are differentiable in the kernel, `x`, `y` and `nugget`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax._door import as_examples, check_key, check_not_negative, is_concrete
from ukpjax._flows.units import as_scalar, without_offset
from ukpjax._linalg.products import add_diagonal, diagonal, matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.solvers import Cholesky
from ukpjax.solvers.cholesky import Triangle

Scalar = Float[Array, ""]
Gram = Float[Array, "n n"]
Targets = Float[Array, "n k"]
Loss = Callable[..., Scalar]

NUGGET = 1e-2


def rho(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    nugget: ArrayLike = NUGGET,
    key: PRNGKeyArray | None = None,
) -> Scalar:
    """The Kernel Flows loss of Owhadi and Yoo: what is lost by interpolating half of the rows.

        ρ = 1 − y_cᵀ K_c⁻¹ y_c / y_bᵀ K_b⁻¹ y_b

    It lies in [0, 1], and is about 1/2 for a kernel that finds nothing in centred data. With
    several outputs, numerator and denominator are each summed over them. An all-zero `y` gives 0.

    Args:
        kernel: A kernel, or a function `(x, y) -> Gram matrix`.
        x: Inputs, one row each.
        y: Targets, (n,) or (n, k). Centre them: an offset makes ρ small even on pure noise.
        nugget: Added to the diagonal of the Gram matrix.
        key: Draws the half c. Without one, c is the first ⌊n/2⌋ rows.

    Raises:
        ValueError: If K is not positive definite. Under a JAX transformation, ρ is then NaN.
    """
    return _checked(_rho, kernel, x, y, nugget, key)


def half_batch_error(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    nugget: ArrayLike = NUGGET,
) -> Scalar:
    """Mean squared error on the later rows, predicted from the first ⌊n/2⌋, over that of y = 0."""
    return _checked(_half_batch_error, kernel, x, y, nugget)


def leave_one_out_error(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    nugget: ArrayLike = NUGGET,
) -> Scalar:
    """Mean squared error of each row, predicted from all the others, over the mean of y²."""
    return _checked(_leave_one_out_error, kernel, x, y, nugget)


def marginal_likelihood(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    nugget: ArrayLike = NUGGET,
) -> Scalar:
    """−log N(y; 0, s·K) in nats for each value of y, at the best scale s for each output.

    Outputs that are zero throughout say nothing about the kernel, and count as 0.
    """
    return _checked(_marginal_likelihood, kernel, x, y, nugget)


def _checked(
    of_gram: Loss, kernel: Kernel, x: Any, y: Any, nugget: Any, key: PRNGKeyArray | None = None
) -> Scalar:
    check_not_negative(nugget, "nugget")
    x, y = as_examples(x, y)
    if key is not None:
        check_key(key)
    kernel = as_kernel(kernel)
    value = _evaluate(of_gram, kernel, without_offset(x, kernel), y, as_scalar(nugget), key)
    if is_concrete(value) and not np.isfinite(jax.device_get(value)):
        raise ValueError(
            f"The Gram matrix plus nugget={nugget} is not positive definite in {value.dtype}. "
            "Raise `nugget`, compute in float64, or check that the kernel is valid."
        )
    return value


@compiled
def _evaluate(
    of_gram: Loss, kernel: Kernel, x: Array, y: Array, nugget: Array, key: PRNGKeyArray | None
) -> Scalar:
    if key is not None:
        order = jax.random.permutation(key, len(x))
        x, y = x[order], y[order]
    gram = add_diagonal(kernel(x), nugget)
    return of_gram(gram, y.astype(gram.dtype))


def _unit(y: Targets) -> Targets:
    """y over its largest magnitude, for the losses that ignore its scale: squares stay in range."""
    return y / _nonzero(jax.lax.stop_gradient(jnp.max(jnp.abs(y))))


def _nonzero(denominator: Array) -> Array:
    return jnp.where(denominator == 0, 1, denominator)


def _factored(gram: Gram) -> Triangle:
    """By Cholesky's method, whose factor holds that of the half as its first block."""
    return Cholesky().factor(gram, jnp.zeros((), gram.dtype))


def _late(whitened: Targets, n: Any) -> Targets:
    """L⁻¹y with the first half of its `n` rows zeroed."""
    return jnp.where(jnp.arange(len(whitened))[:, None] < n // 2, 0, whitened)


def late_share(whitened: Targets, n: Any) -> Scalar:
    """ρ, from L⁻¹y, whose rows past the first `n` are padding."""
    return jnp.sum(_late(whitened, n) ** 2) / _nonzero(jnp.sum(whitened**2))


def _rho(gram: Gram, y: Targets) -> Scalar:
    return _rho_in_range(gram, _unit(y))


@jax.custom_jvp
def _rho_in_range(gram: Gram, y: Targets) -> Scalar:
    return late_share(_factored(gram).whiten(y), len(y))


@_rho_in_range.defjvp
def _rho_jvp(primals: tuple[Gram, Targets], tangents: tuple[Gram, Targets]) -> tuple[Array, Array]:
    factor = _factored(primals[0])
    z = factor.whiten(primals[1])
    late, energy, value = _late(z, len(z)), _nonzero(jnp.sum(z**2)), late_share(z, len(z))
    # v = K_c⁻¹y_c padded with zeros, and u = v + w = K_b⁻¹y_b. In terms of w, the derivative
    # (vvᵀ − (1 − ρ)uuᵀ)/‖z‖² does not cancel when ρ is small.
    both = factor.unwhiten(jnp.hstack([z - late, late]))
    v, w = jnp.split(both, 2, axis=1)
    u = v + w
    by_gram = matmul(jnp.hstack([value * u - w, -v]) / energy, jnp.hstack([u, w]).T)
    by_y = 2 * (w - value * u) / energy
    return value, jnp.sum(by_gram * tangents[0]) + jnp.sum(by_y * tangents[1])


def _half_batch_error(gram: Gram, y: Targets) -> Scalar:
    y, half = _unit(y), len(y) // 2
    weights = _factored(gram[:half, :half]).solve(y[:half])
    residuals = y[half:] - matmul(gram[half:, :half], weights)
    return jnp.sum(residuals**2) / _nonzero(jnp.sum(y[half:] ** 2))


def _leave_one_out_error(gram: Gram, y: Targets) -> Scalar:
    y, precision = _unit(y), _factored(gram).inverse()
    residuals = matmul(precision, y) / jnp.diagonal(precision)[:, None]
    return jnp.sum(residuals**2) / _nonzero(jnp.sum(y**2))


def gaussian_code(energies: Float[Array, " k"], logdet: Array, n: Any, scale: Any) -> Scalar:
    """−log N(y; 0, s·K) per value of y, from each output's yᵀK⁻¹y.

    s is `scale` if that is positive, and otherwise each output's best: yᵀK⁻¹y/n.
    """
    s = jnp.where(scale > 0, scale, _nonzero(energies) / n)
    nats = 0.5 * (energies / (s * n) + jnp.log(2 * jnp.pi * s) + logdet / n)
    return jnp.mean(jnp.where(energies == 0, 0, nats))


@jax.custom_jvp
def _solved(
    gram: Gram, y: Targets
) -> tuple[Float[Array, " k"], Scalar, Targets, Float[Array, " n"]]:
    """yᵀK⁻¹y, log det K, K⁻¹y and the diagonal of K⁻¹."""
    factor = _factored(gram)
    z = factor.whiten(y)
    return jnp.sum(z**2, axis=0), factor.logdet(), factor.unwhiten(z), diagonal(factor.inverse())


@_solved.defjvp
def _solved_jvp(primals: tuple[Gram, Targets], tangents: tuple[Gram, Targets]) -> tuple[Any, Any]:
    factor, (by_gram, by_y) = _factored(primals[0]), tangents
    z, precision = factor.whiten(primals[1]), factor.inverse()
    weights = factor.unwhiten(z)
    moved = by_y - matmul(by_gram, weights)
    values = jnp.sum(z**2, axis=0), factor.logdet(), weights, diagonal(precision)
    return values, (
        jnp.sum(weights * (by_y + moved), axis=0),
        jnp.sum(precision * by_gram),
        matmul(precision, moved),
        -jnp.sum(matmul(precision, by_gram) * precision, axis=1),
    )


def _marginal_likelihood(gram: Gram, y: Targets) -> Scalar:
    return gaussian_code(*_solved(gram, y)[:2], len(y), 0.0)


def blended_code(gram: Gram, y: Targets, n: Any, scale: Any, share: Any) -> Scalar:
    """`gaussian_code`, with a `share` given to the log of the leave-one-out RMSE, also in nats.

    All but `n` rows are those of the identity, with targets of 0.
    """
    energies, logdet, weights, precisions = _solved(gram, y)
    errors = jnp.log(_nonzero(jnp.square(weights / precisions[:, None]).sum(axis=0))).mean() / 2
    return (1 - share) * gaussian_code(energies, logdet, n, scale) + share * errors


# Each of our losses as a function of the Gram matrix, with its nugget, and the targets.
ON_GRAM: dict[Loss, Callable[..., Scalar]] = {
    rho: _rho,
    half_batch_error: _half_batch_error,
    leave_one_out_error: _leave_one_out_error,
    marginal_likelihood: _marginal_likelihood,
}
