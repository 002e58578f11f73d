import pickle

import jax
import numpy as np
import optax
import pytest
from scipy.stats import multivariate_normal

from ukpjax import kernels
from ukpjax._flows.losses import leave_one_out_error
from ukpjax._regression.fitting import fit

KEY = jax.random.key(0)
N = 120
RNG = np.random.default_rng(0)
X, TEST = RNG.uniform(-2, 2, (N, 3)), RNG.uniform(-2, 2, (1000, 3))
SMOOTH = [kernels.Columns(kernels.Gaussian(), j) for j in range(3)]
DICTIONARY = kernels.Dictionary([*SMOOTH, kernels.Columns(kernels.Linear(), 2)])
ONE = kernels.Gaussian()


def truth(x):
    return np.sin(2 * x[:, 0]) + 0.5 * x[:, 2]


Y = truth(X) + 0.1 * RNG.normal(size=N)


def rmse(model, x=TEST):
    return np.sqrt(np.mean((model.predict(x) - truth(x)) ** 2))


def support(model):
    return np.flatnonzero(model.kernel.theta).tolist()


@pytest.fixture(scope="module")
def model():
    return fit(X, Y, DICTIONARY, key=KEY)


def test_it_finds_the_true_terms_and_prints_them(model):
    assert support(model) == [0, 3]
    assert len(model.ridge.kernel.terms) == 2
    assert rmse(model) < 0.05
    assert "Linear()[x2]" in str(model)
    text = model.formula(["age", "unused", "dose"])
    assert ")[age]" in text
    assert "[unused]" not in text


def test_a_few_columns_of_many_are_worth_their_lengthscales():
    x, noise = np.split(np.random.default_rng(0).normal(size=(1200, 41)), [40], axis=1)
    signal = 2 * np.sin(1.5 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3]
    y = signal + noise[:, 0]
    mean, std = fit(x[:200], y[:200], key=KEY).predict(x[200:], return_std=True)
    assert np.sqrt(np.mean((mean - signal[200:]) ** 2)) < 1.1  # The best line has 1.5.
    assert 0.92 < np.mean(np.abs(mean - y[200:]) < 1.96 * std) < 0.99


def test_intervals_cover_new_observations(model):
    mean, std = model.predict(TEST, return_std=True)
    observed = truth(TEST) + 0.1 * np.random.default_rng(1).normal(size=len(TEST))
    assert 0.9 < np.mean(np.abs(mean - observed) < 1.96 * std) < 0.99


def test_the_path_holds_two_part_code_lengths(model):
    x, y = (X - X.mean(0)) / X.std(0), (Y - Y.mean()) / Y.std()
    assert model.path[0].terms == 4
    for candidate in model.path:
        k = np.asarray(candidate.kernel(x), float) + candidate.nugget * np.eye(N)
        nats = -multivariate_normal(cov=k * np.mean(y * np.linalg.solve(k, y))).logpdf(y)
        count = (candidate.kernel.theta != 0) @ np.array([2, 2, 2, 1])
        assert candidate.code_length == pytest.approx(nats + count / 2 * np.log(N), abs=0.1)
        assert 0 <= candidate.rho_length - candidate.terms / 2 * np.log(N) <= 1


def test_the_exact_search_agrees_with_the_path(model):
    exact = fit(X, Y, DICTIONARY, key=KEY, search="exact")
    assert len({tuple(candidate.kernel.theta != 0) for candidate in exact.path}) == 15
    assert support(exact) == support(model)


@pytest.mark.parametrize(
    ("options", "terms"), [({"criterion": "rho"}, 1), ({"l1": 1e9}, 1), ({"l1": 0.0}, 4)]
)
def test_options_that_fix_the_number_of_terms(options, terms):
    assert len(support(fit(X, Y, DICTIONARY, key=KEY, **options))) == terms


def test_an_optimiser_of_ones_own_is_the_one_that_runs():
    x, y = np.linspace(-2, 2, 40), np.sin(np.linspace(-2, 2, 40))
    still = fit(x, y, ONE, key=KEY, optimizer=optax.set_to_zero())
    stretches = np.log(still.kernel.terms[0].lengthscale) / np.log(3)  # It is one of the starts.
    assert stretches == pytest.approx(np.round(stretches), abs=0.02)
    assert support(fit(X, Y, DICTIONARY, key=KEY, optimizer=optax.rmsprop(0.03))) == [0, 3]


@pytest.mark.parametrize(("n", "width"), [(20, 40), (50, 500)])
def test_wide_pure_noise_gives_the_mean_and_honest_error_bars(n, width):
    kernel = kernels.Dictionary([kernels.Linear(), kernels.Matern52(width**0.5)])
    results = []
    for rng in map(np.random.default_rng, range(6)):
        x, y = rng.normal(size=(n + 250, width)), rng.normal(size=n + 250)
        mean, std = fit(x[:n], y[:n], kernel, key=KEY).predict(x[n:], return_std=True)
        excess = np.sqrt(np.mean((mean - y[n:]) ** 2) / np.mean((y[:n].mean() - y[n:]) ** 2))
        results.append([excess, std.mean(), np.mean(np.abs(mean - y[n:]) < 1.96 * std)])
    excess, std, coverage = np.mean(results, axis=0)
    assert excess < 1.1
    assert 0.8 < std < 1.3
    assert coverage > 0.88


def test_units_and_offsets_change_nothing(model):
    shift, scale = np.array([500, 1.7e9, 0]), np.array([0.25, 60, 1e-200])
    moved = fit(shift + scale * X, 1e4 * Y + 1e12, DICTIONARY, key=KEY)
    mean, std = moved.predict(shift + scale * TEST, return_std=True)
    expected = model.predict(TEST, return_std=True)
    np.testing.assert_allclose(((mean - 1e12) / 1e4, std / 1e4), expected, atol=0.01)


def test_constant_targets_and_columns():
    mean, std = fit(X, np.full(N, 0.1), DICTIONARY, key=KEY).predict(TEST, return_std=True)
    np.testing.assert_array_equal((mean, std), np.full((1000, 2), [0.1, 0]).T)
    dead = fit(X * [1, 1, 0] + [0, 0, 0.1], np.sin(2 * X[:, 0]), DICTIONARY, key=KEY)
    np.testing.assert_allclose(dead.predict(X), np.sin(2 * X[:, 0]), atol=0.01)


def test_a_pickled_model_and_a_traced_one_predict_the_same(model):
    expected = model.predict(TEST, return_std=True)
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(loaded.predict(TEST, return_std=True), expected)
    traced = jax.jit(lambda x: loaded.predict(x, return_std=True))(TEST)
    np.testing.assert_allclose(traced, expected, atol=1e-3)
    slope = jax.jit(jax.grad(lambda x: model.predict(x[None])[0]))(np.zeros(3))
    np.testing.assert_allclose(slope, [2, 0, 0.5], atol=0.2)


def test_the_default_dictionary_on_three_rows_with_a_repeated_input():
    (mean,) = fit([0, 0, 1], [0, 1, 2], key=KEY).predict([0])
    assert 0 <= mean <= 1


@pytest.mark.parametrize("outputs", [(), (1,), (3,)])
def test_results_are_shaped_like_y(outputs):
    y = np.arange(7 * np.prod(outputs, dtype=int)).reshape(7, *outputs)
    model = fit(np.arange(7), y, ONE, key=KEY)
    mean, std = model.predict([1, 2], return_std=True)
    assert mean.shape == std.shape == model.error_bound([1, 2]).shape == (2, *outputs)
    np.testing.assert_allclose(mean, y[1:3], atol=0.1)


def test_noise_free_data_in_float64_stay_accurate_outside_the_scope():
    x, grid = np.linspace(-3, 3, 40), np.linspace(-3, 3, 201)
    with jax.enable_x64():
        model = fit(x, np.sin(x), ONE, key=KEY)
    assert model.ridge.nugget < 1e-10
    errors = np.abs(model.predict(grid) - np.sin(grid))
    assert errors.max() < 1e-6
    assert np.all(errors <= model.error_bound(grid))
    np.testing.assert_allclose(jax.jit(model.predict)(grid), np.sin(grid), atol=2e-6)
    with pytest.raises(ValueError, match="enable_x64"):
        jax.jit(lambda model: model.predict(grid))(model)


def test_the_retry_in_float64_takes_a_key_of_another_generator():
    x, grid = np.linspace(-3, 3, 40), np.linspace(-3, 3, 201)
    model = fit(x, np.sin(x), ONE, key=jax.random.key(0, impl="rbg"))
    np.testing.assert_allclose(model.predict(grid), np.sin(grid), rtol=0, atol=1e-6)


def test_a_loss_of_ones_own_with_small_batches_and_low_rank():
    seen = set()

    def loss(kernel, x, y, *, nugget):
        seen.add(len(x))
        return leave_one_out_error(kernel, x, y, nugget=nugget)

    kernel = kernels.Gaussian(np.ones(3))
    model = fit(X, Y, kernel, key=KEY, loss=loss, batch_size=31, rank=50)
    assert seen == {31}
    assert model.ridge.x.shape == (50, 3)
    assert rmse(model) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1.0}, "`l1`"),
        ({"criterion": "bic"}, "`criterion`"),
        ({"search": "exact", "l1": 0.1}, "one or the other"),
        ({"search": "exact", "kernel": kernels.Dictionary([ONE] * 11)}, "2,047 subsets"),
        ({"kernel": kernels.Dictionary([ONE], [0.0])}, "every θ"),
        ({"memory_limit": 1000}, "rank="),
        ({"rank": 0}, "`rank`"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(X, Y, key=KEY, **options)
