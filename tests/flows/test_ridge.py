import jax
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from ukpjax import kernels
from ukpjax._flows import predictor as module
from ukpjax._flows.ridge import kernel_ridge

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(2, 10, 2))
Y = np.sin(X)
KERNEL = kernels.Matern52(1.5)


def process(y):
    return GaussianProcessRegressor(Matern(1.5, nu=2.5), alpha=0.01, optimizer=None).fit(X, y)


@pytest.mark.parametrize("y", [Y, Y[:, 0]])
def test_mean_and_deviation_match_a_gaussian_process(y):
    ours = kernel_ridge(KERNEL, X, y, nugget=0.01).predict(QUERIES, return_std=True)
    for got, expected in zip(ours, process(y).predict(QUERIES, return_std=True), strict=True):
        assert got.shape == y.shape
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("method", ["eigh", "covariance"])
def test_every_method_gives_the_same_posterior(method):
    ridge = kernel_ridge(kernels.Linear(2.0), X, Y, nugget=0.1, method=method)
    cross, gram = QUERIES @ X.T / 4, X @ X.T / 4 + 0.1 * np.eye(10)
    variance = np.sum(QUERIES**2, 1) / 4 - np.sum(cross * np.linalg.solve(gram, cross.T).T, 1)
    mean, std = ridge.predict(QUERIES, return_std=True)
    np.testing.assert_allclose(mean, cross @ np.linalg.solve(gram, Y), atol=1e-4)
    np.testing.assert_allclose(np.square(std)[:, 0], variance, atol=1e-4)
    np.testing.assert_allclose(ridge.norm**2, np.sum(Y * np.linalg.solve(gram, Y), 0), rtol=1e-3)


def test_gradient_at_a_training_point():
    ridge = kernel_ridge(KERNEL, X, Y[:, 0], nugget=0.01)
    gradient = jax.jit(jax.grad(lambda q: ridge.predict(q[None])[0]))(X[0])
    ahead, behind = (process(Y[:, 0]).predict(X[0] + step * np.eye(2)) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(gradient, (ahead - behind) / 2e-5, atol=1e-4)


def test_the_error_bound_holds_for_a_function_of_known_norm():
    rng = np.random.default_rng(1)
    centres, weights, gram = rng.normal(size=(6, 2)), rng.normal(size=6), Matern(1.5, nu=2.5)
    norm = np.sqrt(weights @ gram(centres) @ weights)
    ridge = kernel_ridge(KERNEL, X, gram(X, centres) @ weights, nugget=1e-4)
    errors = np.abs(np.asarray(ridge.predict(QUERIES)) - gram(QUERIES, centres) @ weights)
    ratios = errors / np.asarray(ridge.error_bound(QUERIES, norm=norm))
    assert 0.05 < ratios.max() <= 1
    assert 0.5 * norm < ridge.norm <= norm


def test_a_polynomial_kernel_has_no_negative_variance():
    ridge = kernel_ridge(kernels.Polynomial(2), X, Y, nugget=1e-4)
    assert np.all(np.asarray(ridge.predict(X, return_std=True)[1]) >= 0)


def test_any_number_of_queries_takes_a_few_chunk_sizes(monkeypatch):
    ridge, sizes, compiled = kernel_ridge(KERNEL, X, Y, nugget=0.01), set(), module._in_chunks

    def spy(*args):
        sizes.add(len(args[-1]))
        return compiled(*args)

    monkeypatch.setattr(module, "_in_chunks", spy)
    queries = np.random.default_rng(2).normal(size=(20_000, 2))
    expected = process(Y).predict(queries)
    for count in [0, *range(1, 500, 7), len(queries)]:
        np.testing.assert_allclose(ridge.predict(queries[:count]), expected[:count], atol=1e-4)
    assert sizes == {16, 256, 4096}
    np.testing.assert_allclose(jax.jit(lambda q: ridge.predict(q))(queries), expected, atol=1e-4)


def test_refusals():
    with pytest.raises(ValueError, match="Raise `nugget`"):
        kernel_ridge(KERNEL, 0 * X, Y, nugget=0.0)
    with pytest.raises(ValueError, match="fitted on 2"):
        kernel_ridge(KERNEL, X, Y).predict(QUERIES[0])
    with pytest.raises(ValueError, match="rank="):
        kernel_ridge(KERNEL, np.zeros(10**6), np.zeros(10**6))
