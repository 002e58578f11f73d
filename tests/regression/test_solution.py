import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import ukpjax
from ukpjax import kernels
from ukpjax._flows.sample import sample_of
from ukpjax._linalg.programs import compiled
from ukpjax._regression.path import evidence
from ukpjax._regression.solution import best_rung, solved
from ukpjax.solvers import Cholesky, Nystrom, features

N = 40
RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(2, N, 2))
Y = np.sin(2 * X[:, :1]) + 0.5 + 0.2 * RNG.normal(size=(N, 1))
KERNEL = kernels.Dictionary([kernels.Matern12(2.0), kernels.Linear()], [1.0, 0.0])
SOLVERS = pytest.mark.parametrize(("rank", "solver"), [(N, Cholesky()), (15, Nystrom(15))])


def sample():
    return sample_of(X, np.arange(N), Y, np.ones((N, 1)), np.full(1, np.nan), N)


def covariance(a, b, rank):
    def gram(a, b):
        return np.exp(-cdist(a, b) / 2)

    marks = X[features.landmark_rows(N, rank)]
    return gram(a, marks) @ np.linalg.solve(gram(marks, marks), gram(marks, b))


def test_code_length_is_the_gaussian_density_at_its_best_scale(x64):
    weights = np.r_[0, np.linspace(0.5, 2, N - 1)]
    rows = sample_of(X, np.arange(N), Y, np.sqrt(weights)[:, None], np.full(1, np.nan), N + 8)
    nats = compiled(evidence)(KERNEL, rows, np.array([0.1]), np.zeros(1))[0]
    k, y = covariance(X, X, N)[1:, 1:] + np.diag(0.1 / weights[1:]), Y[1:, 0]
    scale = np.mean(y * np.linalg.solve(k, y))
    np.testing.assert_allclose(nats, -multivariate_normal(cov=scale * k).logpdf(y), 1e-7)


@SOLVERS
def test_the_solution_matches_refitting_without_each_row(rank, solver, x64, monkeypatch):
    monkeypatch.setattr(features, "_BLOCK", 7)
    ridge, found, sound = jax.device_get(solved(solver, KERNEL, sample(), np.array([10.0]), N))
    found = jax.tree.map(lambda groups: groups[0], found)
    gram = covariance(X, X, rank) + 1 / N  # With the intercept's prior.

    def left_out(nugget):
        k = gram + nugget * np.eye(N)
        for i, rest in enumerate(~np.eye(N, dtype=bool)):
            weights = np.linalg.solve(k[rest][:, rest], k[rest, i])
            yield Y[i, 0] - weights @ Y[rest, 0], 1 + 1 / N + nugget - weights @ k[rest, i]

    nugget = float(ridge.nugget)
    residuals, variances = np.transpose(list(left_out(nugget)))
    assert sound
    np.testing.assert_allclose(found.residuals[:, 0], residuals, atol=1e-7)
    np.testing.assert_allclose(found.variances, variances, atol=1e-7)
    for other in (nugget / 10, nugget * 10):
        assert np.mean(residuals**2) < 1.002 * np.mean([r**2 for r, _ in left_out(other)])

    cross, noisy = covariance(X, QUERIES, rank), gram + nugget * np.eye(N)
    mean, std = map(np.asarray, ridge.predict(QUERIES, return_std=True))
    expected = (cross + 1 / N).T @ np.linalg.solve(noisy, Y)
    np.testing.assert_allclose(found.intercept + mean, expected, atol=1e-7)
    seen = np.sum(np.linalg.solve(noisy - 1 / N, cross) * cross, 0)
    np.testing.assert_allclose(std[:, 0] ** 2, 1 - seen, atol=1e-7)


@pytest.mark.parametrize(
    ("start", "spoiled", "expected"),
    [(1e-5, 0, 0.1), (100, 0, 0.1), (1e-6, 3e-3, 0.1), (1e-6, 3, 10), (1, np.inf, None)],
    ids=["level ground", "downwards", "failed solves", "the least sound", "never sound"],
)
def test_the_ladder_finds_the_best_sound_ridge(start, spoiled, expected):
    def at(ridge):
        error = jnp.where(ridge < 2e-3, 5, 1 + jnp.abs(jnp.log10(ridge) + 1))
        return jnp.where(ridge < spoiled, jnp.nan, error), 2 * ridge

    best = jax.jit(lambda start: best_rung(at, start, 1e-6, 10**0.5))(np.float32(start))
    if expected is None:
        assert best.error == np.inf
    else:
        np.testing.assert_allclose([best.ridge, best.found / 2], expected, rtol=1e-4)


def test_a_gram_matrix_that_rounding_leaves_indefinite_gets_a_larger_ridge():
    def rounded(x, y):
        return jnp.round(kernels.gaussian(x, y), 2)

    x = np.float32(X)
    assert np.linalg.eigvalsh(rounded(x, x))[0] < -1e-3
    kernel = kernels.Dictionary([rounded])
    ridge, _, sound = solved(Cholesky(), kernel, sample(), np.float32([1e-5]), N)
    assert sound
    assert np.sqrt(np.mean((ridge.predict(x) - Y) ** 2)) < 0.25


def test_a_kernel_that_no_ridge_rescues_is_refused():
    with pytest.raises(ValueError, match="positive definite"):
        ukpjax.fit(X, Y, lambda x, y: jnp.log(x @ y.T), key=jax.random.key(0), steps=2)
