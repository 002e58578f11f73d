import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

from ukpjax import fit_forecaster, kernels

KEY = jax.random.key(0)
SMALL = {"key": KEY, "delay": 2, "kernel": kernels.Gaussian(), "steps": 50}


def henon(length, start=0.1):
    rows = [(start, 0.1)]
    for _ in range(length + 50):
        x, y = rows[-1]
        rows.append((1 - 1.4 * x * x + y, 0.3 * x))
    return np.array(rows[-length:])


SERIES = henon(200)


@pytest.fixture(scope="module")
def forecaster():
    return fit_forecaster(SERIES[:150], **SMALL)


def test_noise_free_dynamics_are_learned_beyond_float32(forecaster):
    ahead = forecaster.forecast(SERIES[:150], steps=10)
    assert (ahead.shape, ahead.dtype) == ((10, 2), np.float64)
    np.testing.assert_allclose(ahead[0], SERIES[150], atol=1e-5)
    np.testing.assert_allclose(ahead, SERIES[150:160], atol=1e-2)
    assert not jax.config.jax_enable_x64
    assert "on standardised u[t], v[t], Δu[t], Δv[t]" in forecaster.formula(["u", "v"])


def test_a_variable_that_is_exactly_linear_does_not_starve_the_other():
    ahead = fit_forecaster(SERIES[:128], key=KEY, delay=2).forecast(SERIES[:150], steps=3)
    np.testing.assert_allclose(ahead, SERIES[150:153], atol=1e-4)


def test_a_roll_out_is_its_single_steps_and_a_stack_is_its_histories(forecaster):
    history = SERIES[150:152]
    for _ in range(3):
        history = np.vstack([history, forecaster.forecast(history)])
    stacked = forecaster.forecast(np.stack([SERIES[160:162], SERIES[150:152]]), steps=3)
    np.testing.assert_allclose(stacked[1], history[2:], atol=1e-6)


def test_forecasts_pass_through_jit_and_grad(forecaster):
    traced = eqx.filter_jit(lambda model, history: model.forecast(history))
    np.testing.assert_allclose(traced(forecaster, SERIES[150:152])[0], SERIES[152], atol=1e-4)
    # Along the attractor only: off it, the delay vectors say nothing.
    gradient = jax.grad(lambda history: forecaster.forecast(history)[0, 1])
    with pytest.raises(ValueError, match="enable_x64"):
        gradient(SERIES[150:152])
    with jax.enable_x64():
        slope = np.asarray(gradient(SERIES[150:152]))
    x = SERIES[150, 0]
    along = np.array([[1, 0], [-2.8 * x, 0.3]])
    assert np.sum(slope * along) == pytest.approx(0.3 * -2.8 * x, abs=1e-2)


def test_error_bars_grow_from_the_one_step_error_to_the_attractors_size(forecaster):
    runs = henon(4000, 0.2).reshape(100, 40, 2)
    mean, std = forecaster.forecast(runs[:, :2], steps=38, return_std=True)
    assert 0.8 < np.mean(np.abs(mean - runs[:, 2:]) < 1.645 * std) < 0.99
    assert std[0, 0].max() < 1e-4
    far = forecaster.forecast(SERIES, steps=500, return_std=True)[1][-1]
    np.testing.assert_allclose(far, 2**0.5 * SERIES.std(axis=0), rtol=0.3)


def test_a_forecast_is_differentiable_in_its_inputs():
    push = np.random.default_rng(0).normal(size=43)
    level = np.convolve(push, 0.5 ** np.arange(43))[:43]
    options = {"key": KEY, "kernel": kernels.Linear(), "delay": 1, "steps": 20}
    model = fit_forecaster(level[:40], inputs=push[:40], **options)
    with jax.enable_x64():
        slope = jax.grad(lambda u: model.forecast(level[:40], steps=3, inputs=u)[-1, 0])(push)
    np.testing.assert_allclose(slope[-3:], [0.25, 0.5, 1], atol=1e-3)


def test_irregular_steps():
    times = np.cumsum(np.random.default_rng(0).uniform(0.1, 0.6, 160))
    circle = np.stack([np.cos(times), np.sin(times)], axis=1)
    model = fit_forecaster(circle[:150], times=times[:150] + 1.7e9, **SMALL | {"delay": 1})
    ahead = model.forecast(circle[:150], steps=10, times=times)
    np.testing.assert_allclose(ahead, circle[150:], atol=1e-3)
    with pytest.raises(ValueError, match="fitted with `times`"):
        model.forecast(circle)


def test_regular_times_stay_regular_whatever_their_rounding():
    times = 0.1 * np.arange(153)
    timed = fit_forecaster(SERIES[:150], times=times[:150], **SMALL)
    ahead = timed.forecast(SERIES[:150], steps=3, times=np.float32(times))
    np.testing.assert_allclose(ahead, SERIES[150:153], atol=1e-3)
    with pytest.raises(ValueError, match=r"Every step in training was 0\.1"):
        timed.forecast(SERIES[:150], steps=3, times=2 * times)


def test_regular_times_are_guarded_in_the_series_own_units_too():
    timed = fit_forecaster(SERIES[:150], times=np.arange(150) / 2, standardize=False, **SMALL)
    with pytest.raises(ValueError, match=r"Every step in training was 0\.5"):
        timed.forecast(SERIES[:150], times=np.arange(151))


def test_a_frame_is_read_by_its_dates_and_names(forecaster):
    frame = pd.DataFrame(SERIES[:150], pd.date_range("2020", periods=150), ["u", "v"])
    dated = fit_forecaster(frame[::-1], **SMALL)
    assert "u[t], v[t]" in repr(dated)
    np.testing.assert_allclose(dated.forecast(frame[["v", "u"]]), forecaster.forecast(SERIES[:150]))


def test_a_forecast_that_overflows_warns_and_holds_no_nan():
    doubling = 2.0 ** np.arange(12)
    rule = fit_forecaster(doubling, key=KEY, kernel=kernels.Linear(), delay=1, steps=20)
    with pytest.warns(RuntimeWarning, match="grows without bound"):
        ahead = rule.forecast(doubling, steps=2000)[:, 0]
    assert ahead[0] == pytest.approx(4096, rel=1e-3)
    assert (ahead > 0).all()
    assert ahead[-1] == np.inf


def test_a_trend_carries_on_past_the_levels_it_has_seen():
    clock = np.arange(190)
    series = 0.1 * clock + np.sin(clock / 2)
    model = fit_forecaster(series[:150], **SMALL | {"delay": 5})
    assert model.levels == ()
    np.testing.assert_allclose(
        model.forecast(series[:150], steps=40)[:, 0], series[150:], atol=1e-2
    )


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (SERIES[:4], {}, "too few for delay=2"),
        (SERIES.T, {}, "time along the rows"),
        (np.append(SERIES[:9, 0], np.nan), {}, "first in row 9"),
        (SERIES, {"standardize": False}, "needs standardised x"),
        (SERIES, {"delay": 0}, "`delay` must be at least 1"),
        (SERIES, {"times": np.arange(5)}, "Pass 200 times"),
        (SERIES, {"times": np.zeros(200)}, "finite and increasing"),
    ],
)
def test_bad_series(series, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_forecaster(series, key=KEY, **{"delay": 2} | options)


@pytest.mark.parametrize(
    ("history", "message"), [(SERIES[:1], "at least 2 rows"), (SERIES[:, 0], "fitted on 2")]
)
def test_bad_histories(forecaster, history, message):
    with pytest.raises(ValueError, match=message):
        forecaster.forecast(history)
