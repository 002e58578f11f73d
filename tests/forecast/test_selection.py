"""`delay="auto"`: noise, seasons, gaps, inputs, error bars and paths."""

import pickle
import tracemalloc
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from threadpoolctl import ThreadpoolController

import ukpjax
from experiments.learn.autoregression import windows
from experiments.learn.systems import trajectory
from ukpjax._forecast.bases import monomials
from ukpjax._forecast.delays import Record
from ukpjax._forecast.stretches import Z90

KEY = jax.random.key(0)


def auto(series, **options):
    return ukpjax.fit_forecaster(series, key=KEY, **options)


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


LORENZ = trajectory("lorenz", 6000, seed=1)[::2]
LORENZ = (LORENZ - LORENZ.mean(axis=0)) / LORENZ.std(axis=0)
MEASURED = LORENZ + 0.05 * noise(*LORENZ.shape)
HENON = trajectory("henon", 260, seed=0)
MONTHS = pd.date_range("2010-01", periods=132, freq="MS", name="month")
CLOCK = np.arange(132)
SALES = np.exp(4 + CLOCK / 100 + 0.3 * np.sin(CLOCK * np.pi / 6) + 0.2 * (CLOCK % 12 == 11))
SOLD = pd.Series(SALES * np.exp(0.02 * noise(132)), MONTHS, name="sales")


@pytest.fixture(scope="module")
def filtered():
    return auto(MEASURED[:590])


@pytest.fixture(scope="module")
def seasonal():
    return auto(SOLD[:120])


def test_a_map_is_learned_to_the_precision_of_its_data():
    model = auto(HENON[:200])
    assert model.delay == 1
    assert "a polynomial" in model.formula()
    np.testing.assert_allclose(model.forecast(HENON[:200], steps=30), HENON[200:230], atol=1e-5)
    gappy = np.where((np.arange(200) > 196)[:, None] & [True, False], np.nan, HENON[:200])
    np.testing.assert_allclose(model.forecast(gappy, steps=30), HENON[200:230], atol=1e-4)
    with pytest.warns(RuntimeWarning, match="leaves the range"):
        wild = model.forecast([[3, 0]], steps=30)  # The map itself goes to infinity from here.
    assert np.abs(wild).max() < 10


def test_a_hidden_variable_is_made_up_for_by_a_delay():
    model = auto(HENON[:200, 0])
    assert model.delay in (2, 3)
    ahead = model.forecast(HENON[:200, 0], steps=30)
    np.testing.assert_allclose(ahead, HENON[200:230, :1], atol=1e-5)


def test_noise_is_measured_and_filtered(filtered):
    np.testing.assert_allclose(filtered._rule.noise[0], 0.05, rtol=0.15)
    runs, truth = (windows(s[590:], filtered.delay + 40)[::12] for s in (MEASURED, LORENZ))
    mean, std = filtered.forecast(runs[:, :-40], steps=40, return_std=True)
    assert rmse(mean[:, 0], truth[:, -40]) < 0.025  # Half the noise on one measurement.
    assert np.median(np.abs(mean[:, -1] - truth[:, -1])) < 0.08
    inside = np.abs(mean - runs[:, -40:]) < Z90 * std
    assert 0.85 < inside[:, :5].mean() < 0.95
    assert 0.8 < inside[:, -10:].mean() < 0.98


def test_a_filter_takes_short_and_gappy_histories_and_jit(filtered):
    history = MEASURED[800 : 800 + filtered.delay]
    whole = filtered.forecast(history, steps=5)
    holes = np.where(noise(*history.shape) > 0.8, np.nan, history)
    for other in (holes, history[-20:]):
        assert 0 < rmse(filtered.forecast(other, steps=5), whole) < 0.05
    traced = eqx.filter_jit(lambda f, h: f.forecast(h, steps=5, return_std=True))(filtered, history)
    np.testing.assert_allclose(
        traced, filtered.forecast(history, steps=5, return_std=True), 0, 1e-4
    )


def test_paths_have_the_forecasts_spread_and_stay_on_the_attractor(filtered):
    mean, std = filtered.forecast(MEASURED[:590], steps=600, return_std=True)
    paths = filtered.sample(MEASURED[:590], key=KEY, count=64, steps=600)
    assert paths.shape == (64, 600, 3)
    np.testing.assert_allclose(np.sqrt(np.mean((paths - mean) ** 2, axis=0)), std)
    assert 0.7 < paths[:, -50:].std() < 1.5
    assert np.abs(np.diff(paths, axis=1)).mean() < 0.3
    assert std[-1].min() > 10 * std[0].max()


def test_season_and_trend_are_found_with_or_without_dates(seasonal):
    assert str(seasonal) == "sales = trend + a season of 12 rows, of the logarithm"
    ahead = seasonal.forecast(SOLD[:120], steps=12)
    np.testing.assert_allclose(ahead[:, 0], SALES[120:], rtol=0.04)
    plain = auto(SOLD.to_numpy()[:120])
    np.testing.assert_allclose(plain.forecast(SOLD.to_numpy()[:120], steps=12), ahead)
    earlier = plain.forecast(SOLD.to_numpy()[:77], steps=12)  # Another phase.
    np.testing.assert_allclose(earlier[:, 0], SALES[77:89], rtol=0.05)
    traced = jax.jit(lambda history: plain.forecast(history, steps=12))(SOLD.to_numpy()[:120])
    np.testing.assert_allclose(traced, ahead, rtol=1e-4)


def test_skipped_dates_are_gaps_and_dates_come_out(seasonal):
    held = SOLD[:120].drop(MONTHS[[30, 31, 77, 117]])[::-1]
    mean, std = auto(held).forecast(held, steps=12, return_std=True, as_frame=True)
    assert mean.index.equals(MONTHS[120:]) and std.index.name == "month"
    np.testing.assert_allclose(mean["sales"], SALES[120:], rtol=0.04)
    with_nan = held.reindex(MONTHS[:120]).to_numpy()
    np.testing.assert_allclose(*(seasonal.forecast(h, steps=3) for h in (held, with_nan)))
    assert seasonal.forecast(with_nan, steps=2, as_frame=True).index.tolist() == [1, 2]


def test_seasonal_paths_have_the_forecasts_spread(seasonal):
    mean, std = seasonal.forecast(SOLD[:120], steps=12, return_std=True)
    paths = seasonal.sample(SOLD[:120], key=KEY, count=4000, steps=12)
    np.testing.assert_allclose(paths.std(axis=0), std, rtol=0.05)
    np.testing.assert_allclose(np.median(paths, axis=0), mean, rtol=0.005)


def test_values_that_have_no_logarithm_are_refused(seasonal):
    with pytest.raises(ValueError, match="0 or less"):
        seasonal.forecast(np.append(SALES[:60], np.zeros(6)))


def test_the_logarithm_is_judged_in_the_series_own_units():
    for seed in range(3):
        claims = np.append(np.random.default_rng(seed).exponential(90, 35), 0.01)[::-1]
        std = auto(np.roll(claims, 9 * seed)).forecast(claims, steps=3, return_std=True)[1]
        np.testing.assert_allclose(std, claims.std(), rtol=0.35)


def test_the_kernel_is_the_one_in_use(seasonal):
    assert "TrendAndPeriodic(periods=[12.0])" in str(seasonal.kernel)
    assert seasonal.weights is None
    (term,) = auto(HENON[:200]).kernel.terms
    z = noise(3, 2)
    assert isinstance(term, ukpjax.kernels.Polynomial)
    np.testing.assert_allclose(
        term(z), monomials(z, term.degree) @ monomials(z, term.degree).T, 1e-4
    )


@pytest.mark.parametrize("row", [116, 119])
def test_a_lone_slip_is_named_and_leaves_the_forecast_alone(seasonal, row):
    slipped = SOLD[:120].mask(CLOCK[:120] == row, 10 * SOLD)[::-1]
    named = partial(pytest.warns, UserWarning, match=f"index {MONTHS[row]}.*a lone leap")
    with named():
        refitted = ukpjax.fit_forecaster(slipped, key=KEY)
    for model in refitted, seasonal:
        with named():
            np.testing.assert_allclose(model.forecast(slipped, steps=12)[:, 0], SALES[120:], 0.04)
    assert auto(slipped, robust=False).forecast(slipped, return_std=True)[1] > 50


def test_a_day_of_the_month_has_its_effect():
    days = pd.date_range("2021-01-01", periods=590)
    level = 100 + 10 * (days.day_of_week > 4) + 60 * (days.day == 1)
    paid = pd.Series(level + 2 * noise(590), days)[:548]
    model = auto(paid)
    assert "a season of 7 rows + day 1 of the month" in str(model)
    mean, std = model.forecast(paid, steps=42, return_std=True)
    np.testing.assert_allclose(mean[:, 0], level[548:], atol=2.5)
    assert std.max() < 3.5
    with pytest.raises(ValueError, match="depends on day 1 of the month"):
        model.forecast(paid.to_numpy())


@pytest.mark.parametrize("start", ["2024-03-26", "2024-10-18"])
def test_a_daily_season_follows_the_local_clock_and_a_tide_does_not(start):
    hours = pd.date_range(start, periods=260, freq="h", tz="Europe/Paris")
    shop = 20 * ((hours.hour > 8) & (hours.hour < 18))
    tide = 10 * np.sin(np.arange(260) * 2 * np.pi / 12.42)
    for level in shop, tide:
        past = pd.Series(level + noise(260) / 2, hours)[:200]
        mean = auto(past).forecast(past, steps=60, as_frame=True)
        assert mean.index.equals(hours[200:])
        assert rmse(mean[0], level[200:]) < 0.6


def test_irregular_dates_are_the_times_of_a_season():
    days = np.cumsum(np.random.default_rng(0).integers(5, 40, 130))
    dates, level = pd.Timestamp("2015") + pd.to_timedelta(days, "D"), np.sin(days / 58.13) * 10
    past = pd.Series(level + noise(130), dates)[:110]
    model = auto(past)
    assert model.timed and "a season of 365.2" in str(model)
    mean, std = model.forecast(past, steps=20, times=dates[110:], return_std=True)
    assert rmse(mean[:, 0], level[110:]) < 0.7 < std.min() < std.max() < 2
    paths = model.sample(past, key=KEY, count=2000, steps=20, times=dates)
    np.testing.assert_allclose(paths.std(axis=0), std, rtol=0.1)


def test_a_path_in_continuous_time_is_the_same_on_any_grid():
    def field(_, state):
        return state[1], (1 - state[0] ** 2) * state[1] - state[0]

    times = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.3, 300))
    orbit = solve_ivp(field, (0, 70), [2, 0], "DOP853", dense_output=True, rtol=1e-11, atol=0.1**11)
    past, found = orbit.sol(times).T, []
    model = auto(past, times=times)
    for count in 20, 100, 1000:
        later = times[-1] + np.linspace(0, 10, count + 1)[1:]
        options = {"steps": count, "times": np.append(times, later)}
        mean, std = model.forecast(past, return_std=True, **options)
        errors = np.abs(mean - orbit.sol(later).T)
        assert errors.max() < 0.01 and np.mean(errors < Z90 * std) > 0.85
        found.append(mean[count // 20 - 1 :: count // 20])
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-8)
    assert np.abs(model.sample(past, key=KEY, **options) - mean).max() < 0.1


def test_runs_may_differ_in_length():
    model = auto([HENON[:90], HENON[100:125], HENON[150:200]])
    ahead = model.forecast([HENON[:200], HENON[205:210]], steps=10)
    np.testing.assert_allclose(ahead, [HENON[200:210], HENON[210:220]], atol=1e-5)


def test_random_walks_of_any_length_compile_nothing_and_are_covered(compilations):
    walks = [noise(60 + 3 * seed, seed=seed).cumsum() for seed in range(12)]
    pairs = [auto(w[:-8]).forecast(w[:-8], steps=8, return_std=True) for w in walks]
    assert compilations == []
    assert 0.5 < np.mean([std[-1] / 8**0.5 for _, std in pairs]) < 1.5
    scores = [
        (mean[:, 0] - w[-8:]) / std[:, 0] for (mean, std), w in zip(pairs, walks, strict=True)
    ]
    assert np.mean(np.abs(scores) < Z90) > 0.8


def oscillator(force):
    """Duffing's, damped, by a symplectic Euler step."""
    x, v, rows = 0.0, 0.0, []
    for push in force:
        v += 0.2 * (push - 0.3 * v - x - 0.5 * x**3)
        rows.append(x := x + 0.2 * v)
    return np.array(rows)


FORCE = np.convolve(noise(450), np.ones(11) / 4, "valid")
DRIVEN = oscillator(FORCE)


@pytest.mark.parametrize("size", [0, 0.002])
def test_a_known_input_makes_a_driven_oscillator_five_times_more_predictable(size):
    seen = DRIVEN + size * noise(440, seed=1)
    blind = auto(seen[:400]).forecast(seen[:400], steps=40)
    driven = auto(seen[:400], inputs=FORCE[:400])
    ahead = driven.forecast(seen[:400], steps=40, inputs=FORCE)
    assert 5 * rmse(ahead[:, 0], DRIVEN[400:]) < rmse(blind[:, 0], DRIVEN[400:])
    assert "u0[t+1]" in driven.formula()
    with pytest.raises(ValueError, match="fitted with `inputs`"):
        driven.forecast(seen)


def test_an_input_moves_a_seasonal_series_by_its_effect():
    offer = pd.DataFrame({"offer": noise(132, seed=2) > 0.5}, MONTHS)
    sold = 10 * np.sin(CLOCK * np.pi / 6) + noise(132).cumsum() + 8 * offer["offer"]
    model = auto(sold[:120], inputs=offer)
    on, off = (offer.assign(offer=offer["offer"].where(CLOCK < 120, x)) for x in (True, False))
    lift = np.subtract(*(model.forecast(sold[:120], steps=3, inputs=u) for u in (on, off)))
    np.testing.assert_allclose(lift, 8, atol=0.7)


@pytest.mark.parametrize("rows", [np.full(30, 7.0), np.zeros(8), 1e9 + np.arange(40.0) / 4])
def test_a_constant_or_a_line_goes_on(rows):
    model = auto(rows)
    mean, std = model.forecast(rows, steps=5, return_std=True)
    expected = rows[-1] + (rows[1] - rows[0]) * np.arange(1, 6)
    np.testing.assert_allclose(mean[:, 0], expected, rtol=0, atol=1e-3)
    assert (std < 0.01).all()
    assert np.isfinite(model.sample(rows, key=KEY, steps=5)).all()


def test_both_kinds_are_saved_and_pickled_whole(filtered, seasonal, tmp_path):
    for model, history in (filtered, MEASURED[:590]), (seasonal, SOLD):
        ukpjax.save(tmp_path / "f", model)
        expected = model.forecast(history, steps=5, return_std=True)
        for copy in ukpjax.load(tmp_path / "f"), pickle.loads(pickle.dumps(model)):
            np.testing.assert_array_equal(
                copy.forecast(history, steps=5, return_std=True), expected
            )


def test_a_stored_rule_and_its_seasons_give_what_they_gave():
    path = Path(__file__).parents[1] / "storage/format3/averaging-forecaster.ukp"
    found = ukpjax.load(path).forecast(SOLD, steps=3, return_std=True)
    np.testing.assert_allclose(found, ukpjax.storage.read_metadata(path)["expected"], rtol=1e-6)


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (SALES[:7], {}, 'too few for delay="auto"'),
        (np.append(SALES, np.inf), {}, "may be missing, but not infinite"),
        (np.c_[SALES, np.nan * SALES], {}, "not all of a variable's"),
        (np.where(CLOCK % 2, SALES, np.nan), {}, "too few successive rows"),
        (SALES, {"sample_weight": CLOCK}, "pass a number as `delay`"),
        (SALES, {"stepz": 3}, "stepz"),
        (SALES, {"l1": -5}, "`l1`"),
        (SALES, {"criterion": "nonsense"}, "`criterion`"),
        (SALES, {"batch_size": 0}, "`batch_size`"),
        (SALES, {"noise": -1}, "`noise`"),
        (SALES, {"delay": "best"}, 'a whole number or "auto"'),
    ],
)
def test_refusals(series, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ukpjax.fit_forecaster(series, key=KEY, **{"delay": "auto"} | options)


def test_gaps_are_filled_within_a_run_and_never_from_another():
    runs = np.array([[1, np.nan, 3, np.nan], [np.nan, np.nan, 10, 20]])[..., None]
    record = Record.of(runs, np.zeros((2, 4, 0)))
    assert record.filled().rows.ravel().tolist() == [1, 2, 3, 3, 10, 10, 10, 20]
    assert np.flatnonzero(record.begun()).tolist() == [1, 2, 3, 7]


def test_the_memory_of_paths_grows_no_faster_than_their_length(seasonal):
    peaks = []
    for steps in 300, 1500:
        tracemalloc.start()
        paths = seasonal.sample(SOLD, key=KEY, count=64, steps=steps)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]
    mean, std = seasonal.forecast(SOLD, steps=1500, return_std=True)
    spread = np.arcsinh(Z90 * std[-1] / mean[-1]) / Z90
    assert np.log(paths[:, -1]).std() == pytest.approx(spread[0], rel=0.3)


def test_the_hosts_solves_run_on_one_thread(monkeypatch):
    counts, solve = set(), np.linalg.solve

    def counted(*arrays):
        counts.update(pool.num_threads for pool in pools.lib_controllers)
        return solve(*arrays)

    pools = ThreadpoolController().select(user_api="blas")
    monkeypatch.setattr(np.linalg, "solve", counted)
    with pools.limit(limits=2):
        auto(SOLD[:30])
    assert counts <= {1}
