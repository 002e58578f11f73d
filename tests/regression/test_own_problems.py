"""`fit` as a scientist uses it: periods, derivatives, exact data, networks and transformations."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from ukpjax import kernels, losses

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - b) ** 2))


def coverage(mean, std, observed):
    return np.mean(np.abs(mean - observed) < 1.96 * std)


def tide(t):
    return np.sin(2 * np.pi * t / 12.42) + 0.5 * np.cos(4 * np.pi * t / 12.42)


TIMES, LATER = RNG.uniform(0, 200, 150), np.linspace(200, 260, 200)
LEVELS = tide(TIMES) + 0.1 * RNG.normal(size=150)


class Wave(kernels.Kernel):
    period: jax.Array

    def gram(self, x, y):
        return jnp.exp(-2 * jnp.sin(jnp.pi * (x - y.T) / self.period) ** 2)


@pytest.mark.parametrize("start", [12.42, 12.17, 12.67])
@pytest.mark.parametrize(
    "make", [lambda p: kernels.Periodic(period=p), lambda p: Wave(np.array(p))]
)
def test_a_period_is_read_and_found_in_the_datas_units(make, start):
    model = ukpjax.fit(TIMES, LEVELS, make(start), key=KEY)
    assert model.kernel.terms[0].period == pytest.approx(12.42, rel=0.005)
    assert rmse(model.predict(LATER), tide(LATER)) < 0.05
    assert "period=12.4" in str(model)


def test_a_frozen_period_means_what_it_says():
    kernel = kernels.freeze(kernels.Periodic(period=12.42), "period")
    assert rmse(ukpjax.fit(TIMES, LEVELS, kernel, key=KEY).predict(LATER), tide(LATER)) < 0.05


def test_learn_kernel_keeps_a_period():
    learned = ukpjax.learn_kernel(kernels.Periodic(period=12.42), TIMES, LEVELS, key=KEY)
    assert learned.kernel.period == pytest.approx(12.42, rel=0.005)


def test_the_result_codes_the_data_no_worse_than_the_given_kernel():
    kernel, y = kernels.Periodic(period=12.42), (LEVELS - LEVELS.mean()) / LEVELS.std()
    model = ukpjax.fit(TIMES, LEVELS, kernel, key=KEY, loss=harmful, refit=harmful, steps=30)
    length = losses.code_length(model.kernel, TIMES, y, nugget=model.ridge.nugget)
    assert length < losses.code_length(kernel, TIMES, y, nugget=0.01) + 10


def harmful(kernel, x, y, *, nugget):
    return -losses.marginal_likelihood(kernel, x, y, nugget=nugget)


@pytest.fixture(scope="module")
def smooth():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 6))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.05 * rng.normal(size=200)
    return ukpjax.fit(x * [10, 1, 1, 1, 1, 1], y, key=KEY)


def test_a_smooth_function_gets_its_gradient(smooth):
    x = np.random.default_rng(1).uniform(-1.5, 1.5, (200, 6))
    slopes = jax.grad(lambda x: smooth.predict(x * np.array([[10, 1, 1, 1, 1, 1]])).sum())(x)
    expected = np.c_[2 * np.cos(2 * x[:, 0]), np.ones(200), np.zeros((200, 4))]
    assert np.linalg.norm(slopes - expected) < 0.05 * np.linalg.norm(expected)


def test_the_text_names_unused_columns_and_true_slopes_alone(smooth):
    *_, unused, line = str(smooth).splitlines()
    assert unused == "unused: x2, x3, x4, x5"
    assert line.endswith("* x1") and "x0" not in line
    assert float(line.split()[2]) == pytest.approx(1, abs=0.02)
    x = np.random.default_rng(1).normal(size=(5, 6))
    np.testing.assert_allclose(
        smooth.kernel_in_units(x), smooth.kernel(x / smooth.x_scale), 1e-3, 1e-4
    )


def exact(x):
    return np.sin(3 * x[:, 0]) * np.exp(x[:, 1])


SQUARE, INSIDE = RNG.uniform(size=(100, 2)), RNG.uniform(size=(250, 2))


@pytest.fixture(scope="module")
def double():
    return ukpjax.fit(SQUARE, exact(SQUARE), key=KEY)


@pytest.mark.parametrize("noise", [None, 0])
def test_noise_free_data_reach_float64s_accuracy_with_bars_that_cover(noise):
    mean, std = ukpjax.fit(SQUARE, exact(SQUARE), key=KEY, noise=noise).predict(
        INSIDE, return_std=True
    )
    assert rmse(mean, exact(INSIDE)) < 1e-4 * exact(INSIDE).std()
    assert coverage(mean, std, exact(INSIDE)) > 0.9
    assert np.median(std) < 1e-4


def test_a_wavy_function_that_float32_finds_rough_reaches_float64_too():
    x = np.random.default_rng(0).uniform(size=(750, 2))
    y = np.sin(9 * x[:, 0] * x[:, 1])
    assert rmse(ukpjax.fit(x[:500], y[:500], key=KEY).predict(x[500:]), y[500:]) < 1e-4


def test_such_a_model_works_in_a_32_bit_program(double):
    def at(row):
        return double.predict(row[None])[0]

    x = INSIDE[:16].astype(np.float32)
    assert rmse(jax.jit(double.predict)(x), exact(x)) < 1e-4
    slopes = jax.jit(jax.vmap(jax.grad(at)))(x)
    assert slopes.dtype == np.float32
    assert rmse(slopes[:, 1], exact(x)) < 1e-3
    assert jax.hessian(at)(x[0])[0, 0] == pytest.approx(-9 * exact(x)[0], abs=0.01)
    assert rmse(eqx.filter_jit(lambda model: model.predict(x))(double), exact(x)) < 0.03
    assert rmse(jax.jit(lambda x: double.sample(x, key=KEY))(x)[0], exact(x)) < 1e-3


def test_such_a_model_is_stored_and_updated_whole(double, tmp_path):
    ukpjax.save(tmp_path / "model", double)
    for again in (ukpjax.load(tmp_path / "model"), pickle.loads(pickle.dumps(double))):
        np.testing.assert_array_equal(again.predict(INSIDE), double.predict(INSIDE))
    updated = double.update(INSIDE[:3], exact(INSIDE[:3]))
    assert rmse(updated.predict(INSIDE), exact(INSIDE)) < 1e-4


def test_a_wide_linear_map_is_exact_and_prints_on_one_screen():
    x, matrix = np.random.default_rng(0).normal(size=(2, 256, 128))
    model = ukpjax.fit(x[:240], x[:240] @ matrix[:128], key=KEY)
    assert rmse(model.predict(x[240:]), x[240:] @ matrix[:128]) < 1e-6 * 128**0.5
    assert len(str(model)) < 1000


def test_a_deep_kernels_bars_come_from_rows_that_it_did_not_train_on():
    kernel, found = kernels.Warped(kernels.Gaussian(), eqx.nn.MLP(4, 4, 32, 2, key=KEY)), []
    for rng in map(np.random.default_rng, range(4)):
        x = rng.normal(size=(450, 4))
        y = np.sin(x[:, 0] * x[:, 1]) + 0.2 * rng.normal(size=450)
        model = ukpjax.fit(x[:200], y[:200], kernel, key=KEY)
        found.append(coverage(*model.predict(x[200:], return_std=True), y[200:]))
    assert 0.9 < np.mean(found) < 0.985


def test_a_measured_intercept_passes_through_the_operators():
    operators = [lambda f, x: f(x), lambda f, x: jax.grad(f)(x)[0]]
    t, grid = np.linspace(0, 3, 20), np.linspace(0, 3, 16)
    rows = np.r_[[[0.0, 0], [3.0, 0]], np.c_[t, np.ones(20)]]
    y = np.r_[100 + np.sin([0, 6.0]), 2 * np.cos(2 * t)]
    model = ukpjax.fit(rows, y, kernels.Measured(kernels.Gaussian(), operators), key=KEY)
    assert rmse(model.predict(np.c_[grid, 0 * grid]), 100 + np.sin(2 * grid)) < 1e-4
    assert rmse(model.predict(np.c_[grid, 0 * grid + 1]), 2 * np.cos(2 * grid)) < 1e-4


def test_times_that_float32_cannot_resolve_are_refused_or_nan():
    t = 1.7e9 + 3 * TIMES
    model = ukpjax.fit(t, LEVELS, kernels.Gaussian(), key=KEY)
    assert rmse(model.predict(t), tide(TIMES)) < 0.1
    ridge = ukpjax.kernel_ridge(kernels.Gaussian(9.0), t, LEVELS)
    for method in model.predict, model.error_bound, ridge.predict, ridge.error_bound:
        with pytest.raises(ValueError, match="cannot resolve column 0"):
            jax.jit(method)(t)
    assert np.isnan(eqx.filter_jit(lambda model, t: model.predict(t))(model, t)).all()


def test_one_program_fits_many_data_sets_with_calibrated_bars(compilations):
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-2, 2, (4, 460, 2)), np.array([[0.03], [0.1], [0.3], [1.0]])
    y = 5 + np.sin(2 * x[..., 0]) + noise * rng.normal(size=(4, 460))
    y[0, 7] = np.nan
    kernel = kernels.Dictionary([kernels.Columns(kernels.Gaussian(), j) for j in range(2)])
    many = jax.jit(jax.vmap(lambda x, y: ukpjax.fit(x, y, kernel, key=KEY)))
    models = many(x[:, :60], y[:, :60])
    assert sum("lambda" in name for name in compilations) == 1
    assert (models.kernel.theta[:, 1] == 0).all()
    mean, std = jax.vmap(lambda model, x: model.predict(x, return_std=True))(models, x[:, 60:])
    assert 0.9 < coverage(mean, std, y[:, 60:]) < 0.99
    np.testing.assert_allclose(np.median(std, axis=1), noise[:, 0], rtol=0.5)
    assert "unused: x1" in str(jax.tree.map(lambda leaf: leaf[1], models))


def test_fit_under_jit_on_closed_over_data_is_the_eager_fit():
    def run(key):
        return ukpjax.fit(TIMES, LEVELS, kernels.Gaussian(), key=key).predict(TIMES)

    np.testing.assert_allclose(jax.jit(run)(KEY), run(KEY), atol=0.02)
