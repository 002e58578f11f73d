"""Offsets, units and precision must not change what is learned."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import ukpjax
from ukpjax import kernels

KEY = jax.random.key(0)
SECONDS = np.linspace(0, 600, 64)
Y = np.sin(SECONDS / 50)
MINUTE = kernels.Gaussian(60.0)


def test_unix_seconds_are_as_good_as_seconds_from_the_start():
    def results(x):
        learned = ukpjax.learn_kernel(MINUTE, x, Y, key=KEY, steps=20)
        return [
            ukpjax.rho(MINUTE, x, Y, key=KEY),
            learned.kernel.lengthscale,
            *ukpjax.kernel_ridge(MINUTE, x, Y).predict(x[:5] + 3),
        ]

    np.testing.assert_allclose(results(SECONDS + 1.7e9), results(SECONDS), rtol=1e-3)


def test_unix_seconds_beside_a_column_whose_offset_matters():
    kernel = kernels.Columns(MINUTE, 0) + kernels.Columns(kernels.Linear(), 1)
    dose = np.random.default_rng(0).uniform(2, 4, 64)
    x, y = np.c_[SECONDS + 1.7e9, dose], Y + dose
    gram = np.exp(-(((SECONDS[:, None] - SECONDS) / 60) ** 2) / 2) + np.outer(dose, dose)
    expected = gram @ np.linalg.solve(gram + 0.01 * np.eye(64), y)
    np.testing.assert_allclose(ukpjax.kernel_ridge(kernel, x, y).predict(x), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("wobble", "form"), [(0, np.float64), (2.3e-13, np.float64), (1.3e-4, np.float32)]
)
def test_a_column_that_was_constant_is_ignored(wobble, form):
    year = 2020 + wobble * (np.arange(64) % 2)
    model = ukpjax.fit(form(np.c_[SECONDS, year]), Y, kernels.Gaussian(), key=KEY)
    np.testing.assert_allclose(model.predict(np.c_[SECONDS, year + 5]), Y, atol=0.01)


def test_a_known_period_in_the_datas_own_units():
    yearly = kernels.freeze(kernels.Periodic(period=12.0), "period")
    months = np.arange(60.0)
    model = ukpjax.fit(months, np.sin(np.pi * months / 6), yearly, key=KEY, standardize=False)
    np.testing.assert_allclose(model.predict([63.0, 69.0]), [1, -1], atol=0.01)
    assert "standardised" not in str(model)


def test_a_float64_model_refuses_to_be_rounded():
    with jax.enable_x64():
        model = ukpjax.fit(SECONDS, Y, kernels.Gaussian(), key=KEY)
        np.testing.assert_allclose(eqx.filter_jit(model.predict)(SECONDS), Y, atol=1e-5)
    for predict in (eqx.filter_jit(model.predict), jax.device_put(model).predict):
        with pytest.raises(ValueError, match="enable_x64"):
            predict(SECONDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "rho"}, "`loss` is 'rho'. Pass a function"),
        ({"optimizer": optax.adam}, r"Pass one such as `optax.adam\(0.03\)`"),
    ],
)
def test_names_in_place_of_objects_are_refused(options, message):
    with pytest.raises(TypeError, match=message):
        ukpjax.learn_kernel(MINUTE, SECONDS, Y, key=KEY, **options)
