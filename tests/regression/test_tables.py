"""`fit` on tables as people have them. Most share one shape of data, and so their programs."""

import re

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import ukpjax
from ukpjax import kernels

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, TEST = RNG.normal(size=(100, 3)), RNG.normal(size=(1000, 3))
NOISE, TEST_NOISE = RNG.normal(size=100), RNG.normal(size=1000)


def truth(x):
    return np.sin(2 * x[:, 0]) + 0.5 * x[:, 1]


Y, OBSERVED = truth(X) + 0.05 * NOISE, truth(TEST) + 0.05 * TEST_NOISE


def fit(x=X, y=Y, **options):
    return ukpjax.fit(x, y, key=KEY, **options)


def rmse(mean):
    return np.sqrt(np.mean((mean - truth(TEST)) ** 2))


def coverage(mean, std, observed=OBSERVED):
    return np.mean(np.abs(mean - observed) < 1.96 * std)


@pytest.fixture(scope="module")
def clean():
    return fit().predict(TEST, return_std=True)


def test_the_clean_table(clean):
    assert rmse(clean[0]) < 0.05
    assert 0.9 < coverage(*clean) < 0.995


@pytest.mark.parametrize("value", [1000.0, -1e30])
def test_a_wild_target_is_named_and_left_out(clean, value):
    y = pd.Series(np.where(np.arange(100) == 17, value, Y), index=np.arange(100) + 500)
    with pytest.warns(UserWarning, match=r"row 17 \(index 517\) lies far"):
        mean, std = fit(pd.DataFrame(X, y.index), y).predict(TEST, return_std=True)
    assert rmse(mean) < 1.25 * rmse(clean[0])
    assert std.mean() == pytest.approx(clean[1].mean(), rel=0.25)


def test_a_heavy_tail_that_the_inputs_explain_is_kept():
    y = np.exp(1.5 * X[:, 0] + 0.1 * NOISE)
    assert y.max() > 4 * np.quantile(y, 0.9)
    assert fit(y=y).predict(X).max() == pytest.approx(y.max(), rel=0.2)


@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-3])
def test_every_row_given_twice_is_the_table_itself(clean, jitter):
    x = np.vstack([X, X + jitter * RNG.normal(size=X.shape)])
    mean, std = fit(x, np.tile(Y, 2)).predict(TEST, return_std=True)
    np.testing.assert_allclose(np.median(std), np.median(clean[1]), rtol=0.15 if jitter else 1e-3)
    assert rmse(mean) < 1.25 * rmse(clean[0])


def test_whole_weights_are_repeats_and_the_order_of_the_rows_is_nothing():
    counts, order = np.arange(100) % 7 // 5 + (np.arange(100) > 1), RNG.permutation(100)
    repeated = fit(X.repeat(counts, axis=0), Y.repeat(counts)).predict(TEST, return_std=True)
    weighted = fit(X[order], Y[order], sample_weight=counts[order]).predict(TEST, return_std=True)
    np.testing.assert_allclose(weighted, repeated, atol=1e-3)


def test_rows_of_little_weight_count_for_little():
    deviations = np.where(np.arange(100) % 2, 1, 0.03)
    y = truth(X) + deviations * NOISE
    model = fit(y=y, sample_weight=deviations**-2.0)
    assert rmse(model.predict(TEST)) < 0.5 * rmse(fit(y=y).predict(TEST))


def test_missing_targets_are_skipped_with_a_warning():
    with pytest.warns(UserWarning, match="lacks 2 target.*rows 3, 40"):
        model = fit(y=np.where(np.isin(np.arange(100), [3, 40]), np.nan, Y))
    expected = fit(*(np.delete(a, [3, 40], axis=0) for a in (X, Y))).predict(TEST)
    np.testing.assert_allclose(model.predict(TEST), expected, atol=1e-3)


def test_each_output_has_its_own_noise_and_its_own_gaps():
    kernel = kernels.Dictionary([kernels.Linear(), kernels.Gaussian(np.ones(3))])
    y = truth(X)[:, None] + np.c_[0.01 * NOISE, NOISE[::-1]]
    y[:5, 1] = np.nan
    with pytest.warns(UserWarning, match="lacks 5 target"):
        model = fit(y=y, kernel=kernel)
    mean, std = model.predict(TEST, return_std=True)
    assert rmse(mean[:, 0]) < 1.3 * rmse(fit(y=y[:, 0], kernel=kernel).predict(TEST))
    assert coverage(mean[:, 1], std[:, 1], truth(TEST) + TEST_NOISE) > 0.88
    assert np.median(std[:, 0]) < 0.03
    standard = np.asarray(model.ridge.predict((TEST - model.x_shift) / model.x_scale))
    np.testing.assert_allclose(model.y_shift + model.y_scale * standard, mean, atol=0.01)
    with pytest.warns(UserWarning, match="lacks 1 target"):
        after = model.update(TEST[:1], [[np.nan, 30]]).predict(TEST[:1]) - mean[:1]
    assert abs(after[0, 0]) < 1e-3 < after[0, 1]


def test_intervals_follow_noise_that_varies():
    def draw(n):
        x = RNG.normal(size=(n, 3))
        level = np.exp(0.8 * np.tanh(x[:, 0]))
        return x, level + 0.05 * level**1.5 * np.exp(np.tanh(2 * x[:, 2])) * RNG.normal(size=n)

    (x, y), (test, observed) = draw(500), draw(4000)
    mean, std = fit(x, y, kernel=kernels.Gaussian(np.ones(3))).predict(test, return_std=True)
    for by in (mean, test[:, 2]):
        for rows in np.split(np.argsort(by), 4):
            assert 0.88 < coverage(mean[rows], std[rows], observed[rows]) < 0.995


def branin(u):
    a, b = 15 * u[:, 0] - 5, 15 * u[:, 1]
    return (b - 0.1292 * a**2 + 1.5915 * a - 6) ** 2 + 9.602 * np.cos(a) + 10


def camel(u):  # Nearly a sum of a function of each column.
    a, b = 4 * u[:, 0] - 2, 2 * u[:, 1] - 1
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2


@pytest.mark.parametrize("f", [branin, camel])
def test_small_noise_free_designs_are_not_overconfident(f):
    test, found = np.random.default_rng(0).uniform(size=(250, 2)), []
    for seed in range(20):
        x = qmc.LatinHypercube(2, seed=np.random.default_rng(seed)).random(20)
        found.append(coverage(*fit(x, f(x)).predict(test, return_std=True), f(test)))
    assert np.mean(found) > 0.87 and min(found) > 0.5


def test_outputs_that_share_a_factor_say_what_that_costs():
    y = np.c_[Y, np.append(np.nan, 2 * Y[1:])]
    with pytest.warns(UserWarning) as caught:
        fit(y=y, kernel=kernels.Gaussian(), rank=20, noise=[0.05, 0.5], l1=0.0, robust=False)
    said = " ".join(str(warning.message) for warning in caught)
    assert "`noise` is averaged" in said and "other targets of row 0 are skipped" in said


def shop(n, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=n),
            "town": rng.choice([f"t{i}" for i in range(40)], n),
            "kind": pd.Categorical(rng.choice(["new", "old", None], n)),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=n), "D"),
            "age": np.where(rng.uniform(size=n) < 0.2, np.nan, rng.normal(size=n)),
            "unused": rng.normal(size=n),
        }
    )
    y = 3 * frame["size"] + np.cos(frame.town.str[1:].astype(int) ** 2) + frame.kind.isna()
    y += np.sin(2 * np.pi * frame.day.dt.day_of_year / 365) + frame.age.fillna(2.0) / 2
    return frame, y + 0.1 * rng.normal(size=n)


@pytest.fixture(scope="module")
def table():
    return fit(*shop(250, 0))


def test_categories_gaps_and_dates_pass_as_they_come(table, tmp_path):
    frame, y = shop(250, 1)
    mean, std = table.predict(frame, return_std=True)
    assert np.sqrt(np.mean((mean - y) ** 2)) < 0.2
    assert coverage(mean, std, y) > 0.88
    ukpjax.save(tmp_path / "model", table)
    loaded = ukpjax.load(tmp_path / "model").predict(frame.iloc[:, ::-1], return_std=True)
    np.testing.assert_array_equal(loaded, (mean, std))


def test_a_model_put_on_a_device_reads_a_table(table):
    (frame, y), moved = shop(20, 1), jax.device_put(table)
    for ask in (
        lambda model: model.predict(frame.assign(town="elsewhere"), return_std=True),
        lambda model: model.update(frame[:1], y[:1]).predict(frame),
        lambda model: model.effect("size"),
        lambda model: list(model.importances.values()),
    ):
        np.testing.assert_allclose(ask(moved), ask(table), atol=0.01)
    assert "size" in str(moved)


def test_what_the_fit_never_saw_widens_the_bars(table):
    frame, y = shop(250, 1)
    assert coverage(*table.predict(frame.assign(town="elsewhere"), return_std=True), y) > 0.88
    with pytest.warns(UserWarning, match="missing values in column.* 'size'"):
        assert coverage(*table.predict(frame.assign(size=np.nan), return_std=True), y) > 0.88


def test_a_warning_points_at_the_callers_line(table):
    with pytest.warns(UserWarning, match="missing values") as caught:
        table.predict(shop(5, 1)[0].assign(size=np.nan))
    assert caught[0].filename == __file__


def test_it_says_what_it_learned(table):
    shares = table.importances
    assert list(shares) == ["size", "town", "kind", "day", "age", "unused"]
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["size"] == pytest.approx(0.84, abs=0.06)  # 9 of a variance of 10.7.
    assert shares["unused"] < 0.002 < 0.01 < shares["day"]
    values, mean, std = table.effect("size")
    assert np.polyfit(values, mean, 1)[0] == pytest.approx(3, abs=0.1)
    assert (std > 0).all() and (std < 0.2).all()
    towns, mean, _ = table.effect("town")
    assert np.corrcoef(mean, [np.cos(int(town[1:]) ** 2) for town in towns])[0, 1] > 0.95
    assert table.effect("day")[0].dtype.kind == "M"
    assert float(re.search(r"linear part: (\S+) \* size", str(table))[1]) == pytest.approx(
        3, abs=0.1
    )
    with pytest.raises(ValueError, match="`column` is 'colour'"):
        table.effect("colour")


def test_a_kernel_of_ones_own_reads_a_category_as_one():
    frame, _ = shop(100, 0)
    levels = np.cos(frame.town.str[1:].astype(int) ** 2)
    kernel = kernels.Dictionary([kernels.Columns(kernels.Linear(), j) for j in (0, 1)])
    frame = frame[["size", "town"]].assign(size=10 * frame["size"])
    model = fit(frame, levels - 0.2 * frame["size"] + 0.01 * NOISE, kernel=kernel)
    slope = re.search(r"linear part: (\S+) \* size$", str(model))[1]
    assert float(slope) == pytest.approx(-0.2, abs=0.003)
    assert np.abs(model.predict(frame) - levels + 0.2 * frame["size"]).mean() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": np.ones(99)}, "one weight for each row: 100"),
        ({"sample_weight": -np.arange(100)}, "is -1.0 in row 1"),
        ({"sample_weight": np.zeros(100)}, "weight above zero"),
        ({"noise": -1}, "`noise` must be zero or positive"),
        ({"noise": np.ones(100)}, "sample_weight"),
        ({"x": np.where(X > 2, np.inf, X)}, "infinity"),
    ],
)
def test_bad_tables_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)
