"""Joint predictions, declared noise and updates, against a Gaussian process in NumPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import ukpjax
from ukpjax import kernels

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, QUERIES = RNG.uniform(-2, 2, (130, 2)), RNG.uniform(-2.5, 2.5, (12, 2))
Y = 10 * np.sin(X[:, 0]) * X[:, 1] + 0.5 * RNG.normal(size=130) + 50
N = 30


@pytest.fixture(scope="module")
def model():
    return ukpjax.fit(X[:N], Y[:N], kernels.Matern12(np.ones(2)), key=KEY, noise=0.5)


def posterior(model, n):
    """Given the first n rows, at the model's kernel and the declared noise."""

    def gram(a, b):
        scale = model.x_scale * model.kernel.terms[0].lengthscale
        return (model.y_scale * model.calibration) ** 2 * np.exp(-cdist(a / scale, b / scale))

    solved = np.linalg.solve(gram(X[:n], X[:n]) + 0.25 * np.eye(n), gram(X[:n], QUERIES))
    covariance = gram(QUERIES, QUERIES) - gram(QUERIES, X[:n]) @ solved
    return model.y_shift + (Y[:n] - model.y_shift) @ solved, model._spread.doubt * covariance


def check(model, n):
    mean, covariance = model.predict(QUERIES, return_cov=True)
    expected = posterior(model, n)
    np.testing.assert_allclose(mean, expected[0], atol=0.02)
    np.testing.assert_allclose(covariance, expected[1], atol=2e-3 * expected[1].max())
    std = model.predict(QUERIES, return_std=True)[1]
    np.testing.assert_allclose(std**2 - np.diag(covariance), 0.25, atol=0.01)


def test_the_covariance_is_that_of_the_noise_free_function(model):
    check(model, N)
    traced = jax.jit(lambda x: model.predict(x, return_cov=True)[1])(QUERIES)
    np.testing.assert_allclose(traced, model.predict(QUERIES, return_cov=True)[1], atol=0.01)
    with pytest.raises(ValueError, match="not both"):
        model.predict(QUERIES, return_std=True, return_cov=True)


def test_draws_have_that_mean_and_covariance(model):
    queries = np.vstack([QUERIES, QUERIES[:1]])
    mean, covariance = model.predict(queries, return_cov=True)
    draws, size = model.sample(queries, key=KEY, count=20_000), covariance.max()
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.03 * size**0.5)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.04 * size)
    np.testing.assert_allclose(draws[:, 0], draws[:, -1], atol=0.03 * size**0.5)


def test_updates_condition_on_the_new_rows_and_seldom_compile(model, compilations):
    grown = model.update(X[N:40], Y[N:40])
    check(grown, 40)
    compilations.clear()
    for i in range(40, 60):
        grown = grown.update(X[i : i + 1], Y[i : i + 1])
        check(grown, i + 1)
    assert compilations == []
    check(grown := grown.update(X[60:], Y[60:]), 130)
    assert grown.ridge.x.shape == (130, 2)
    check(model, N)


def test_an_update_matches_outputs_by_name(tmp_path):
    y = pd.DataFrame({"heat": Y, "cost": X[:, 0] + Y / 50})
    ukpjax.save(tmp_path / "model", ukpjax.fit(X[:N], y[:N], kernels.Matern12(), key=KEY))
    model, new = ukpjax.load(tmp_path / "model"), y[N : N + 3]
    same = (model.update(X[N : N + 3], t) for t in (new.to_numpy(), new[["cost", "heat"]]))
    np.testing.assert_array_equal(*(each.predict(QUERIES) for each in same))
    with pytest.raises(ValueError, match="lacks the column"):
        model.update(X[N : N + 3], new.rename(columns={"cost": "price"}))


def test_bad_updates_are_refused(model):
    with pytest.raises(ValueError, match="2 output"):
        model.update(X[:1], [[1, 2]])
    with pytest.raises(ValueError, match="1 rows and `y` has 2"):
        model.update(X[:1], [1, 2])
    with pytest.raises(ValueError, match="too far"):
        model.update(X[:1], [1e300])


def test_no_noise_interpolates_and_bears_a_repeated_row():
    model = ukpjax.fit(X[:N], Y[:N], kernels.Matern12(np.ones(2)), key=KEY, noise=0)
    mean, std = model.update(X[:3], Y[:3]).predict(X[:N], return_std=True)
    np.testing.assert_allclose(mean, Y[:N], atol=0.01)
    assert std.max() < 0.02 * Y.std()


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("family", [kernels.Gaussian, kernels.Matern52])
def test_crowded_noise_free_updates_stay_accurate_and_covered(family, double):
    def exact(x):
        return np.sin(3 * x[:, 0]) * np.exp(x[:, 1])

    covered = []
    for rng in map(np.random.default_rng, range(3)):
        x, queries, spread = (rng.uniform(size=(n, 2)) for n in (30, 200, 130))
        crowd = 0.5 + 10 ** rng.uniform(-5, -1, (60, 1)) * rng.normal(size=(60, 2))
        with jax.enable_x64(double):
            model = ukpjax.fit(x, exact(x), family(np.ones(2)), key=KEY, noise=0)
            model = jax.tree.map(lambda a: a, model)  # Without any float64 fit of its own.
            new = np.vstack([crowd, spread])
            mean, std = model.update(new, exact(new)).predict(queries, return_std=True)
        errors = np.abs(mean - exact(queries))
        assert np.sqrt(np.mean(errors**2)) < (1e-3 if double else 0.03)
        covered.append(errors < 2 * std)
    assert np.mean(covered) > 0.9
