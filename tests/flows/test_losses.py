import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from ukpjax import kernels
from ukpjax._flows.losses import flow_loss
from ukpjax.losses import (
    code_length,
    half_batch_error,
    leave_one_out_error,
    marginal_likelihood,
    rho,
)

N, NUGGET = 21, 0.05
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3))
Y = np.sin(X[:, :2]) + 0.1 * RNG.normal(size=(N, 2))


def gram(x, lengthscale, nugget):
    return np.exp(-cdist(x, x, "sqeuclidean") / (2 * lengthscale**2)) + nugget * np.eye(len(x))


def two_solves(k, y):
    half = len(y) // 2
    small = np.sum(y[:half] * np.linalg.solve(k[:half, :half], y[:half]))
    return 1 - small / np.sum(y * np.linalg.solve(k, y))


def refit_on_half(k, y):
    half = len(y) // 2
    predicted = k[half:, :half] @ np.linalg.solve(k[:half, :half], y[:half])
    return np.sum((y[half:] - predicted) ** 2) / np.sum(y[half:] ** 2)


def refit_without_each_row(k, y):
    errors = []
    for i, rest in enumerate(~np.eye(len(y), dtype=bool)):
        errors.append(y[i] - k[i, rest] @ np.linalg.solve(k[rest][:, rest], y[rest]))
    return np.sum(np.square(errors)) / np.sum(y**2)


def gaussian_density(k, y):
    scales = np.sum(y * np.linalg.solve(k, y), axis=0) / len(y)
    logs = [multivariate_normal(cov=s * k).logpdf(v) for s, v in zip(scales, y.T, strict=True)]
    return -np.sum(logs) / y.size


ORACLES = {
    rho: two_solves,
    half_batch_error: refit_on_half,
    leave_one_out_error: refit_without_each_row,
    marginal_likelihood: gaussian_density,
}


@pytest.mark.parametrize("loss", ORACLES)
def test_value_and_every_gradient_match_the_definition(loss, x64):
    def ours(lengthscale, x, y, nugget):
        return loss(kernels.Gaussian(lengthscale), x, y, nugget=nugget)

    def oracle(lengthscale, x, y, nugget):
        return ORACLES[loss](gram(x, lengthscale, nugget), y)

    point = [1.3, X, Y, NUGGET]
    differentiate = jax.jit(jax.value_and_grad(ours, (0, 1, 2, 3)))
    value, gradients = differentiate(*point)
    np.testing.assert_allclose(value, oracle(*point), rtol=1e-10)
    for i, gradient in enumerate(gradients):
        direction = np.random.default_rng(i).normal(size=gradient.shape)
        ahead, behind = (
            oracle(*point[:i], point[i] + step * direction, *point[i + 1 :])
            for step in (1e-6, -1e-6)
        )
        slope = np.sum(np.asarray(gradient) * direction)
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)

    for zero in jax.tree.leaves(differentiate(1.3, X, 0 * Y, NUGGET)):
        np.testing.assert_array_equal(zero, 0)


@pytest.mark.parametrize("seed", range(8))
def test_rho_in_float32_matches_two_solves_at_any_scale_of_y(seed):
    rng = np.random.default_rng(seed)
    x, y, lengthscale = rng.normal(size=(N, 3)), rng.normal(size=N), 10 ** rng.uniform(-1, 1)
    value = rho(kernels.Gaussian(lengthscale), x, y * 10 ** rng.uniform(-25, 25), nugget=NUGGET)
    assert 0 <= value <= 1
    np.testing.assert_allclose(value, two_solves(gram(x, lengthscale, NUGGET), y), rtol=1e-3)


def test_a_key_draws_the_half():
    key = jax.random.key(3)
    order = np.asarray(jax.random.permutation(key, N))
    expected = two_solves(gram(X[order], 1.0, NUGGET), Y[order])
    np.testing.assert_allclose(rho(kernels.gaussian, X, Y, nugget=NUGGET, key=key), expected, 1e-4)


def test_second_derivative_of_rho(x64):
    second = jax.jit(jax.hessian(lambda s: rho(kernels.Gaussian(s), X, Y, nugget=NUGGET)))(1.3)
    values = [two_solves(gram(X, 1.3 + step, NUGGET), Y) for step in (-1e-4, 0, 1e-4)]
    np.testing.assert_allclose(second, np.diff(values, 2)[0] / 1e-8, rtol=1e-4)


def test_vmap_of_value_and_gradient_over_large_batches():
    x = np.random.default_rng(1).normal(size=(4, 128, 3))
    y = np.sin(x[..., 0])
    differentiate = jax.value_and_grad(lambda x, y: rho(kernels.Gaussian(), x, y, nugget=NUGGET))
    values, gradients = jax.jit(jax.vmap(differentiate))(x, y)
    expected = [two_solves(gram(a, 1.0, NUGGET), b) for a, b in zip(x, y, strict=True)]
    np.testing.assert_allclose(values, expected, rtol=1e-3)
    assert np.isfinite(gradients).all()


def test_an_indefinite_kernel_is_refused_or_nan_under_jit():
    def negative(x, y):
        return -x @ y.T

    with pytest.raises(ValueError, match="not positive definite"):
        rho(negative, X, Y)
    assert jnp.isnan(jax.jit(lambda x: rho(negative, x, Y))(X))


@pytest.mark.parametrize(
    ("x", "y", "nugget", "message"),
    [
        (X, Y[1:], NUGGET, "21 rows and `y` has 20"),
        (X[:1], Y[:1], NUGGET, "at least 2"),
        (X, Y * np.nan, NUGGET, "`y` holds NaN"),
        (X, Y, -1.0, "`nugget`"),
    ],
)
def test_bad_input_is_refused(x, y, nugget, message):
    with pytest.raises(ValueError, match=message):
        rho(kernels.Gaussian(), x, y, nugget=nugget)


@pytest.mark.parametrize(("theta", "numbers"), [([1.0, 0.0], 2), ([0.6, 0.8], 4)])
def test_code_length_charges_half_log_n_for_each_surviving_number(theta, numbers, x64):
    kernel = kernels.Dictionary([kernels.Gaussian(1.3), kernels.Gaussian(0.4)], theta)
    k = theta[0] ** 2 * gram(X, 1.3, 0) + theta[1] ** 2 * gram(X, 0.4, 0) + NUGGET * np.eye(N)
    expected = Y.size * gaussian_density(k, Y) + numbers / 2 * np.log(N)
    np.testing.assert_allclose(code_length(kernel, X, Y, nugget=NUGGET), expected, rtol=1e-6)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_the_loss_of_fit_joins_rho_with_the_halfs_error_and_code(share, x64):
    k, y, half = gram(X, 1.3, NUGGET), Y[:, :1], N // 2
    gain = np.linalg.solve(k[:half, :half], k[:half, half:]).T
    errors, schur = y[half:] - gain @ y[:half], k[half:, half:] - gain @ k[:half, half:]
    logs = np.log(two_solves(k, y)) / 4 + np.log(np.sum(errors**2)) / 2
    expected = share * (logs + gaussian_density(schur, errors))
    loss = jax.jit(lambda k, y: flow_loss((k + k.T) / 2, y, jnp.ones(N), 0.0, share))
    np.testing.assert_allclose(loss(k, y), expected + (1 - share) * gaussian_density(k, y))
    check_grads(loss, (k, y), order=1, eps=1e-6)
