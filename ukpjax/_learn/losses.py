"""Losses for kernel learning.

A loss is a plain function `loss(kernel, x, y, *, nugget)` that returns a scalar for one batch.
Training shuffles the batch, so its first ⌊n/2⌋ rows are a random half. Below, K is the Gram
matrix plus `nugget` on the diagonal, b is the batch and c its half. No loss here depends on the
scale of K, and all are differentiable in the kernel, `x`, `y` and `nugget`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax._door import as_examples, check_key, check_not_negative, is_concrete
from ukpjax._learn.units import without_offset
from ukpjax._linalg.factorisations import cholesky, inverse, solve_triangular
from ukpjax._linalg.products import matmul
from ukpjax.kernels._base import Kernel, as_kernel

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
    value = _evaluate(of_gram, kernel, without_offset(x, kernel), y, jnp.asarray(nugget), key)
    if is_concrete(value) and not jnp.isfinite(value):
        raise ValueError(
            f"The Gram matrix plus nugget={nugget} is not positive definite in {value.dtype}. "
            "Raise `nugget`, compute in float64, or check that the kernel is valid."
        )
    return value


@eqx.filter_jit
def _evaluate(
    of_gram: Loss, kernel: Kernel, x: Array, y: Array, nugget: Array, key: PRNGKeyArray | None
) -> Scalar:
    if key is not None:
        order = jax.random.permutation(key, len(x))
        x, y = x[order], y[order]
    gram = _with_nugget(kernel, x, nugget)
    return of_gram(gram, y.astype(gram.dtype))


def _with_nugget(kernel: Kernel, x: Array, nugget: Array) -> Gram:
    gram = kernel(x)
    return gram + nugget.astype(gram.dtype) * jnp.eye(len(x), dtype=gram.dtype)


def one_of(
    losses: tuple[Loss, Loss], second: Array, kernel: Kernel, x: Array, y: Array, nugget: Array
) -> Scalar:
    """The first or the second loss. Two of this module's share the kernel's compiled code."""
    forms: dict[Loss, Loss] = {
        rho: _rho,
        half_batch_error: _half_batch_error,
        leave_one_out_error: _leave_one_out_error,
        marginal_likelihood: _marginal_likelihood,
    }
    if all(loss in forms for loss in losses):
        gram = _with_nugget(kernel, x, nugget)
        branches = [partial(forms[loss], gram, y) for loss in losses]
    else:
        branches = [partial(loss, kernel, x, y, nugget=nugget) for loss in losses]
    if losses[0] is losses[1]:
        return branches[0]()
    return jax.lax.cond(second, branches[1], branches[0])


def _unit(y: Targets) -> Targets:
    """y over its largest magnitude, for the losses that ignore its scale: squares stay in range."""
    return y / _nonzero(jax.lax.stop_gradient(jnp.max(jnp.abs(y))))


def _nonzero(denominator: Array) -> Array:
    return jnp.where(denominator == 0, 1, denominator)


def _innovations(gram: Gram, y: Targets) -> tuple[Gram, Targets, Targets]:
    """L, z = L⁻¹y, and z with the half's rows zeroed. The half's own factor is L's first block."""
    factor = cholesky(gram)
    z = solve_triangular(factor, y)
    return factor, z, jnp.where(jnp.arange(len(y))[:, None] < len(y) // 2, 0, z)


def _rho(gram: Gram, y: Targets) -> Scalar:
    return _rho_in_range(gram, _unit(y))


@jax.custom_jvp
def _rho_in_range(gram: Gram, y: Targets) -> Scalar:
    _, z, late = _innovations(gram, y)
    return jnp.sum(late**2) / _nonzero(jnp.sum(z**2))


@_rho_in_range.defjvp
def _rho_jvp(primals: tuple[Gram, Targets], tangents: tuple[Gram, Targets]) -> tuple[Array, Array]:
    factor, z, late = _innovations(*primals)
    energy = _nonzero(jnp.sum(z**2))
    value = jnp.sum(late**2) / energy
    # v = K_c⁻¹y_c padded with zeros, and u = v + w = K_b⁻¹y_b. In terms of w, the derivative
    # (vvᵀ − (1 − ρ)uuᵀ)/‖z‖² does not cancel when ρ is small.
    both = solve_triangular(factor, jnp.hstack([z - late, late]), transpose=True)
    v, w = jnp.split(both, 2, axis=1)
    u = v + w
    by_gram = matmul(jnp.hstack([value * u - w, -v]) / energy, jnp.hstack([u, w]).T)
    by_y = 2 * (w - value * u) / energy
    return value, jnp.sum(by_gram * tangents[0]) + jnp.sum(by_y * tangents[1])


def _half_batch_error(gram: Gram, y: Targets) -> Scalar:
    y, half = _unit(y), len(y) // 2
    factor = cholesky(gram[:half, :half])
    weights = solve_triangular(factor, solve_triangular(factor, y[:half]), transpose=True)
    residuals = y[half:] - matmul(gram[half:, :half], weights)
    return jnp.sum(residuals**2) / _nonzero(jnp.sum(y[half:] ** 2))


def _leave_one_out_error(gram: Gram, y: Targets) -> Scalar:
    y, precision = _unit(y), inverse(gram)
    residuals = matmul(precision, y) / jnp.diagonal(precision)[:, None]
    return jnp.sum(residuals**2) / _nonzero(jnp.sum(y**2))


def gaussian_code(energies: Float[Array, "... k"], log_determinant: Array, n: int) -> Array:
    """−log N(y; 0, s·K) per value of y at the best s = yᵀK⁻¹y/n, from each output's yᵀK⁻¹y."""
    nats = 0.5 * (1 + jnp.log(2 * jnp.pi * _nonzero(energies) / n) + log_determinant / n)
    return jnp.mean(jnp.where(energies == 0, 0, nats), axis=-1)


def _likelihood_terms(gram: Gram, y: Targets) -> tuple[Gram, Targets, Scalar]:
    factor, z, _ = _innovations(gram, y)
    log_determinant = 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
    return factor, z, gaussian_code(jnp.sum(z**2, axis=0), log_determinant, len(y))


@jax.custom_jvp
def _marginal_likelihood(gram: Gram, y: Targets) -> Scalar:
    return _likelihood_terms(gram, y)[2]


@_marginal_likelihood.defjvp
def _marginal_likelihood_jvp(
    primals: tuple[Gram, Targets], tangents: tuple[Gram, Targets]
) -> tuple[Array, Array]:
    gram, y = primals
    n, k = y.shape
    factor, z, value = _likelihood_terms(gram, y)
    energies = jnp.sum(z**2, axis=0)
    weights = solve_triangular(factor, z, transpose=True)
    by_y = weights / (k * _nonzero(energies))
    informative = jnp.mean((energies != 0).astype(y.dtype))
    by_gram = 0.5 * (informative / n * inverse(gram) - matmul(by_y, weights.T))
    return value, jnp.sum(by_gram * tangents[0]) + jnp.sum(by_y * tangents[1])
