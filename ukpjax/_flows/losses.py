"""Losses for kernel learning.

A loss is a plain function `loss(kernel, x, y, *, nugget)` that returns a scalar for one batch.
Training shuffles the batch, so its first ⌊n/2⌋ rows are a random half. Below, K is the Gram
matrix plus `nugget` on the diagonal, b is the batch and c its half. No loss here depends on the
scale of K, and all are differentiable in the kernel, `x`, `y` and `nugget`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax._door import as_examples, check_key, check_not_negative, is_concrete
from ukpjax._flows.units import as_scalar, without_offset
from ukpjax._linalg.products import add_diagonal, diagonal, matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Dictionary
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.kernels._measured import nugget_scale
from ukpjax.solvers import Cholesky
from ukpjax.solvers.cholesky import Triangle

Scalar = Float[Array, ""]
Data = Float[ArrayLike, "n ..."]
Gram = Float[Array, "n n"]
Targets = Float[Array, "n k"]
Loss = Callable[..., Scalar]

NUGGET = 1e-2
RHO, ERROR = 0.25, 0.5  # The weights of their logarithms in `flow_loss`.
_LEAST = 0.03  # Of the outputs' mean energy: a better fit of one output gains nothing.


def rho(
    kernel: Kernel, x: Data, y: Data, *, nugget: ArrayLike = NUGGET, key: PRNGKeyArray | None = None
) -> Scalar:
    """The Kernel Flows loss of Owhadi and Yoo: what is lost by interpolating half of the rows.

        ρ = 1 − y_cᵀ K_c⁻¹ y_c / y_bᵀ K_b⁻¹ y_b

    It lies in [0, 1], and is about 1/2 for a kernel that finds nothing in centred data. With
    several outputs, numerator and denominator are each summed over them. An all-zero `y` gives 0.

    Args:
        kernel: A kernel, or a function `(x, y) -> Gram matrix`.
        y: Targets, (n,) or (n, k). Centre them: an offset makes ρ small even on pure noise.
        key: Draws the half c. Without one, c is the first ⌊n/2⌋ rows.

    Raises:
        ValueError: If K is not positive definite. Under a JAX transformation, ρ is then NaN.
    """
    return _checked(_rho, kernel, x, y, nugget, key)


def half_batch_error(kernel: Kernel, x: Data, y: Data, *, nugget: ArrayLike = NUGGET) -> Scalar:
    """Mean squared error on the later rows, predicted from the first ⌊n/2⌋, over that of y = 0."""
    return _checked(_half_batch_error, kernel, x, y, nugget)


def leave_one_out_error(kernel: Kernel, x: Data, y: Data, *, nugget: ArrayLike = NUGGET) -> Scalar:
    """Mean squared error of each row, predicted from all the others, over the mean of y²."""
    return _checked(_leave_one_out_error, kernel, x, y, nugget)


def marginal_likelihood(kernel: Kernel, x: Data, y: Data, *, nugget: ArrayLike = NUGGET) -> Scalar:
    """−log N(y; 0, s·K) in nats for each value of y, at the best scale s for each output.

    Outputs that are zero throughout say nothing about the kernel, and count as 0.
    """
    return _checked(_marginal_likelihood, kernel, x, y, nugget)


def code_length(kernel: Kernel, x: Data, y: Data, *, nugget: ArrayLike = NUGGET) -> Scalar:
    """The two-part code by which `fit` chooses: −log p(y | K) + (p/2)·log n, in nats.

    The first part is `marginal_likelihood`, summed over the values of y. p counts the weights of
    a dictionary's surviving terms and their trainable parameters; those of a column that hardly
    matters count for less.
    """
    return _checked(_data_code, kernel, x, y, nugget)


def _checked(of_gram: Loss, kernel: Kernel, x: Any, y: Any, nugget: Any, key: Any = None) -> Scalar:
    check_not_negative(nugget, "nugget")
    kernel = as_kernel(kernel)._for_rows(x)
    x, y = as_examples(x, y)
    if key is not None:
        check_key(key)
    value = _evaluate(of_gram, kernel, without_offset(x, kernel), y, as_scalar(nugget), key)
    if is_concrete(value) and not np.isfinite(jax.device_get(value)):
        raise ValueError(
            f"The Gram matrix plus nugget={nugget} is not positive definite in {value.dtype}. "
            "Raise `nugget`, compute in float64, or check that the kernel is valid."
        )
    return value


@compiled
def _evaluate(of_gram: Loss, kernel: Kernel, x: Array, y: Array, nugget: Array, key: Any) -> Scalar:
    if key is not None:
        order = jax.random.permutation(key, len(x))
        x, y = x[order], y[order]
    gram = add_diagonal(kernel(x), nugget * nugget_scale(kernel, x))
    value = of_gram(gram, y.astype(gram.dtype))
    if of_gram is _data_code:
        value += jnp.log(len(x)) / 2 * parameter_count(kernel, len(x))
    return value.astype(gram.dtype)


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


def _leave_one_out_error(gram: Gram, y: Targets) -> Scalar:
    y, precision = _unit(y), _factored(gram).inverse()
    residuals = matmul(precision, y) / jnp.diagonal(precision)[:, None]
    return jnp.sum(residuals**2) / _nonzero(jnp.sum(y**2))


def gaussian_code(energies: Float[Array, "... k"], logdet: Any, n: Any, scale: Any) -> Array:
    """−log N(y; 0, s·K) per value of y, from each output's yᵀK⁻¹y.

    s is `scale` if that is positive, and otherwise each output's best: yᵀK⁻¹y/n.
    """
    s = jnp.where(scale > 0, scale, _nonzero(energies) / n)
    nats = 0.5 * (energies / (s * n) + jnp.log(2 * jnp.pi * s) + logdet / n)
    return jnp.mean(jnp.where(energies == 0, 0, nats), axis=-1)


def floored(energies: Float[Array, "... k"]) -> Array:
    """Outputs share a kernel. One that a single term fits exactly would else starve the others."""
    return jnp.maximum(energies, (energies > 0) * _LEAST * energies.mean(axis=-1, keepdims=True))


def parameter_count(kernel: Kernel, n: Any) -> Scalar:
    """One weight for each surviving term, plus the numbers that describe the term to `n` rows."""
    if not isinstance(kernel, Dictionary):
        return jnp.asarray(1.0 + kernel._free_numbers(n))
    counts = jnp.array([1.0 + term._free_numbers(n) for term in kernel.terms])
    return jnp.where(kernel.theta != 0, counts, 0).sum()


class _Parts(NamedTuple):
    """With K = L Lᵀ, z = L⁻¹y and h for the later half of the rows. All but one are by output."""

    energy: Array  # ‖z‖²
    late: Array  # ‖z_h‖²
    error: Array  # ‖L_hh z_h‖², the squared error on h of the fit to the first half
    logdet: Scalar  # 2 Σ wᵢ log Lᵢᵢ, for a constant weight on each row


def _whitened(gram: Gram, y: Targets, weights: Array) -> tuple[_Parts, Triangle, Targets, Targets]:
    factor = _factored(gram)
    z = factor.whiten(y)
    residuals = matmul(factor.lower, late := _late(z, len(z)))
    squares = (jnp.square(part).sum(axis=0) for part in (z, late, residuals))
    logdet = 2 * (weights * jnp.log(diagonal(factor.lower))).sum()
    return _Parts._make([*squares, logdet]), factor, z, residuals


@jax.custom_jvp
def _parts(gram: Gram, y: Targets, weights: Array) -> _Parts:
    return _whitened(gram, y, weights)[0]


@_parts.defjvp
def _parts_jvp(primals: tuple, tangents: tuple) -> tuple[_Parts, _Parts]:
    parts, factor, z, residuals = _whitened(*primals)
    (by_gram, by_y, _), n, whitener = tangents, len(z), factor.whitener()
    # u = K⁻¹y is v + w, with v = K_c⁻¹y_c padded with zeros. In terms of w, the slope of ρ does
    # not cancel when ρ is small. The residuals move by aᵀ(dy − dK v).
    pulled = _late(matmul(factor.lower.T, residuals), n)
    u, w, a = jnp.split(factor.unwhiten(jnp.hstack([z, _late(z, n), pulled])), 3, axis=1)
    by_u, by_w, by_v = jnp.split(matmul(by_gram, jnp.hstack([u, w, u - w])), 3, axis=1)
    return parts, _Parts(
        (u * (2 * by_y - by_u)).sum(axis=0),
        (w * (2 * by_y - by_w - 2 * by_v)).sum(axis=0),
        2 * (a * (by_y - by_v)).sum(axis=0),
        jnp.sum(matmul(whitener.T * primals[2][None], whitener) * by_gram),
    )


def _rho(gram: Gram, y: Targets) -> Scalar:
    parts = _parts(gram, _unit(y), jnp.ones(len(y), y.dtype))
    return parts.late.sum() / _nonzero(parts.energy.sum())


def _half_batch_error(gram: Gram, y: Targets) -> Scalar:
    y, half = _unit(y), len(y) // 2
    weights = _factored(gram[:half, :half]).solve(y[:half])
    residuals = y[half:] - matmul(gram[half:, :half], weights)
    return jnp.sum(residuals**2) / _nonzero(jnp.sum(y[half:] ** 2))


def _marginal_likelihood(gram: Gram, y: Targets) -> Scalar:
    parts = _parts(gram, y, jnp.ones(len(y), y.dtype))
    return gaussian_code(parts.energy, parts.logdet, len(y), 0.0)


def _data_code(gram: Gram, y: Targets) -> Scalar:
    return y.size * _marginal_likelihood(gram, y)


def flow_loss(gram: Gram, y: Targets, real: Array, scale: Any, share: Any) -> Scalar:
    """What `fit` descends, in nats a value: `share` of the half-batch loss, and the rest code.

        half-batch loss = ¼ log ρ + ½ log(error on h) + code of h given c
        code            = −log N(y; 0, s·K) of the whole batch

    Rows that are not `real` are the identity's, with targets of 0. `scale` is `gaussian_code`'s.
    """
    on_h = _late(real[:, None], len(y))[:, 0]
    n, m = jnp.maximum(real.sum(), 1), jnp.maximum(on_h.sum(), 1)
    *squares, logdet = _parts(gram, y, share * on_h / m + (1 - share) * real / n)
    energy, late, error = floored(jnp.stack(squares))
    codes = gaussian_code(jnp.stack([late, energy]), 0, jnp.stack([m, n])[:, None], scale)
    logs = jnp.log(_nonzero(jnp.stack([late, energy, error]))).mean(axis=1)
    half = (logs * np.array([RHO, -RHO, ERROR], logs.dtype)).sum() + codes[0]
    return share * half + (1 - share) * codes[1] + logdet / 2


# Each of our losses as a function of the Gram matrix, with its nugget, and the targets.
ON_GRAM: dict[Loss, Callable[..., Scalar]] = {
    rho: _rho,
    half_batch_error: _half_batch_error,
    leave_one_out_error: _leave_one_out_error,
    marginal_likelihood: _marginal_likelihood,
}
