"""Data that were once misread give the right result through the functions and the estimators."""

import pickle
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ukpjax
from tests import oracles
from ukpjax import kernels, measures
from ukpjax.sklearn import KernelFlowClassifier, KernelFlowRegressor

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW = RNG.normal(size=(2, 100, 3))
LABELS = [f"id{i}" for i in range(100)]
TABLE, QUERIES = (pd.DataFrame(rows, LABELS, list("abc")) for rows in (X, NEW))
SMALL = {"kernel": kernels.Gaussian(np.ones(3)), "steps": 20}
LIBRARIES = [pd.DataFrame, pl.from_pandas, pa.table]


def truth(x):
    return np.sin(2 * x[:, 0]) + 0.5 * x[:, 1]


Y = pd.Series(truth(X) + 0.05 * RNG.normal(size=100), LABELS, name="y")
LEARNERS = {
    "fit": lambda x, y, **options: ukpjax.fit(x, y, key=KEY, **SMALL | options),
    "kernel_ridge": lambda x, y: ukpjax.kernel_ridge(kernels.Gaussian(), x, y, nugget=0.01),
    "regressor": lambda x, y, **options: KernelFlowRegressor(random_state=0, **SMALL | options).fit(
        x, y
    ),
    "classifier": lambda x, y: KernelFlowClassifier(random_state=0, **SMALL).fit(x, np.sign(y)),
}


@pytest.fixture(scope="module", params=LEARNERS)
def learn(request):
    return LEARNERS[request.param]


@pytest.fixture(scope="module")
def model(learn):
    return learn(TABLE, Y)


def test_a_frame_in_another_order_gives_the_same_predictions(model):
    expected = model.predict(NEW)
    assert np.corrcoef(expected, truth(NEW))[0, 1] > 0.7
    for library in LIBRARIES:
        reordered = library(QUERIES[["c", "b", "a"]].assign(note="text"))
        np.testing.assert_array_equal(model.predict(reordered), expected)
        with pytest.raises(ValueError, match=r"lacks the column\(s\) 'b'"):
            model.predict(library(QUERIES[["a", "c"]]))
    renamed = QUERIES.iloc[:, ::-1].rename(columns=str.upper)
    np.testing.assert_array_equal(model.predict(renamed), expected)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict(QUERIES.iloc[:, ::-1]), expected)


def test_names_survive_a_file(tmp_path):
    ukpjax.save(tmp_path / "model.ukp", model := LEARNERS["fit"](pl.from_pandas(TABLE), Y))
    loaded = ukpjax.load(tmp_path / "model.ukp")
    np.testing.assert_array_equal(loaded.predict(QUERIES.iloc[:, ::-1]), model.predict(NEW))


def test_targets_in_another_order_are_paired_by_label(learn, model):
    np.testing.assert_array_equal(learn(TABLE, Y.sort_values()).predict(NEW), model.predict(NEW))


TEXT = {
    "frame": lambda table: table.map(repr),
    "objects": lambda table: table.assign(b=table["b"].map(repr).astype(object)),
    "categories": lambda table: table.map(repr).astype("category"),
    "polars": lambda table: pl.from_pandas(table.map(repr)),
    "array": lambda table: table.to_numpy().astype(str),
    "array of objects": lambda table: table.assign(b=table["b"].map(repr)).to_numpy(),
    "lists": lambda table: table.assign(b=table["b"].map(repr)).to_numpy().tolist(),
}


@pytest.mark.parametrize("learner", ["regressor", "classifier"])
def test_the_estimators_read_numbers_that_are_stored_as_text(learner):
    expected = LEARNERS[learner](TABLE, Y).predict(NEW)
    for text in TEXT.values():
        model = LEARNERS[learner](text(TABLE), Y)
        np.testing.assert_array_equal(model.predict(text(QUERIES)), expected)
    with pytest.raises(ValueError, match=r"infinity, first in row 7 \(index id7\), column 'b'"):
        model.predict(with_cell("inf"))


def test_the_regressor_reads_targets_that_are_stored_as_text():
    expected, y = LEARNERS["regressor"](TABLE, Y).predict(NEW), Y.map(repr)
    for text in (y, y.astype(object), y.to_numpy(object)):
        np.testing.assert_array_equal(LEARNERS["regressor"](TABLE, text).predict(NEW), expected)


def test_the_estimators_count_a_frame_of_dates_in_one_unit():
    seconds = np.round(1e6 * X).astype(int) + 1_700_000_000
    dates = pd.DataFrame(seconds.astype("M8[s]"), LABELS, list("abc"))
    expected = LEARNERS["regressor"](seconds, Y).predict(seconds)
    model = LEARNERS["regressor"](dates, Y)
    for same in (dates, dates.astype("M8[ms]"), dates.iloc[:, ::-1].assign(note="text")):
        np.testing.assert_array_equal(model.predict(same), expected)


def with_cell(value):
    table = TABLE.astype({"b": object})
    table.iloc[7, 1] = value
    return table


HIDDEN = np.ma.masked_equal(with_cell(-9999).to_numpy(float), -9999)
BAD = {
    "masked": (HIDDEN, "masked entries, first in row 7, column 1"),
    "masked rows": (list(HIDDEN), "row 7, column 1"),
    "nan": (with_cell(np.nan).astype(float), r"row 7 \(index id7\), column 'b'"),
    "na": (with_cell(pd.NA), r"row 7 \(index id7\), column 'b'"),
    "null": (pl.from_pandas(with_cell(np.nan).astype(float)), "row 7, column 'b'"),
    "text": (with_cell("n/a"), r"'n/a' in row 7 \(index id7\), column 'b'"),
    "text in an array": (with_cell("n/a").to_numpy(), "'n/a' in row 7, column 1"),
}


def test_bad_cells_are_named_in_learning(learn, model):
    gaps = learn is not LEARNERS["kernel_ridge"]
    for name, (x, message) in BAD.items():
        if gaps and "text" not in name:
            with pytest.warns(UserWarning, match="missing values in column"):
                np.testing.assert_array_equal(model.predict(x), model.predict(BAD["nan"][0]))
            continue
        with pytest.raises((TypeError, ValueError), match=message):
            learn(x, Y)
        with pytest.raises((TypeError, ValueError), match=message):
            model.predict(x)
    for y in (np.ma.array(Y, mask=np.arange(100) == 7), Y.where(Y.index != "id7")):
        skips = learn is LEARNERS["fit"]
        with (pytest.warns if skips else pytest.raises)(
            UserWarning if skips else ValueError, match=r"`y` (holds|lacks) .* in row 7"
        ):
            learn(TABLE, y)


@pytest.mark.parametrize("bad", BAD)
def test_bad_cells_are_named_in_comparing_and_forecasting(bad):
    x, message = BAD[bad]
    for call in (
        lambda: ukpjax.distance(x, NEW),
        lambda: ukpjax.pairwise([NEW, x]),
        lambda: measures.cka(NEW, x),
        lambda: ukpjax.fit_forecaster(x, key=KEY, delay=2),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_representations_are_paired_by_label():
    shuffled = QUERIES.sample(frac=1, random_state=0)
    assert ukpjax.distance(TABLE, shuffled) == pytest.approx(oracles.distance(X, NEW), rel=1e-4)
    assert measures.cka(TABLE, shuffled) == measures.cka(X, NEW)
    keep = pd.Series(np.arange(100) != 7, LABELS)
    found = ukpjax.distance(HIDDEN, QUERIES, mask=keep[::-1])
    assert found == pytest.approx(oracles.distance(X[keep], NEW[keep]), rel=1e-4)


def in_batches(frame):
    return ukpjax.fingerprint(lambda: (frame[i : i + 30] for i in range(0, 100, 30)), rank=100)


MIDNIGHTS_LAST = pd.date_range("2024", periods=90, freq="h").append(
    pd.date_range("2025", periods=10)
)


@pytest.mark.parametrize("labels", [LABELS, range(100), np.r_[:70, 71:101], MIDNIGHTS_LAST])
@pytest.mark.parametrize("kept", ["reference", "fingerprint", "stream"])
def test_rows_that_cannot_be_moved_refuse_another_order(kept, labels, tmp_path):
    whole = partial(ukpjax.fingerprint, rank=100)
    made = {"reference": ukpjax.reference, "fingerprint": whole, "stream": in_batches}[kept]
    other = (lambda rows: rows) if kept == "reference" else whole
    a, b = TABLE.set_axis(labels), QUERIES.set_axis(labels)
    ukpjax.save(tmp_path / "a", made(a))
    for stored in ukpjax.load(tmp_path / "a"), pickle.loads(pickle.dumps(made(a))):
        for paired in b, NEW, b.reset_index(drop=True):
            found = ukpjax.distance(stored, other(paired))
            assert found == pytest.approx(oracles.distance(X, NEW), rel=0.02)
        with pytest.raises(ValueError, match="labels differ"):
            ukpjax.distance(stored, other(b.iloc[[1, 0, *range(2, 100)]]))
    with pytest.raises(ValueError, match="labels differ"):
        ukpjax.pairwise([made(TABLE.set_axis(np.r_[:row, row + 1 : 101])) for row in (5, 70)])


def test_a_regressor_scores_outputs_by_name():
    both = pd.DataFrame({"up": Y, "down": -Y})
    regressor = LEARNERS["regressor"](TABLE, both)
    assert regressor.score(TABLE, both[["down", "up"]]) == regressor.score(TABLE, both) > 0.9


def test_float32_rows_are_refused_where_a_short_lengthscale_feels_their_rounding():
    longitudes = 139.7 + np.linspace(0, 6e-4, 40)
    ridge = ukpjax.kernel_ridge(kernels.Gaussian(4e-5), longitudes, np.sin(np.arange(40) / 2))
    with pytest.raises(ValueError, match="cannot resolve column 0"):
        ridge.predict(longitudes.astype(np.float32))


@pytest.mark.parametrize("learner", ["fit", "regressor"])
def test_a_column_that_varies_by_one_rounding_is_constant(learner):
    level = np.float32(0.1)
    flicker = np.where(np.arange(100) % 9, level, np.nextafter(level, np.float32(1)))
    options = {"kernel": kernels.Gaussian(np.ones(4))}
    for x in (np.c_[X, flicker].astype(np.float32), TABLE.assign(d=flicker)):
        model = LEARNERS[learner](x, Y, **options)
        error = model.predict(np.c_[NEW, np.full(100, 0.101)]) - truth(NEW)
        assert np.sqrt(np.mean(error**2)) < 0.2


TIME = np.arange(103)
WAVE = np.c_[np.exp(-TIME / 80) * np.sin(TIME / 3), np.exp(-TIME / 80) * np.cos(TIME / 3)]
DAYS = pd.date_range("2024-01-01", periods=103, tz="Europe/Paris")
SERIES = pd.DataFrame(WAVE, DAYS, ["u", "v"])[:100]
LINEAR = {"key": KEY, "delay": 2, "kernel": kernels.Linear(), "steps": 20}


def test_a_series_newest_first_is_forecast_forwards():
    forecaster = ukpjax.fit_forecaster(SERIES[::-1], **LINEAR)
    history = SERIES.sample(frac=1, random_state=0)[["v", "u"]]
    for same in (history, pl.from_pandas(history.reset_index()), WAVE[:100]):
        np.testing.assert_allclose(forecaster.forecast(same, steps=3), WAVE[100:], atol=1e-3)


def test_zoned_dates_as_times():
    forecaster = ukpjax.fit_forecaster(SERIES[::-1], times=SERIES.index[::-1], **LINEAR)
    ahead = forecaster.forecast(SERIES, steps=3, times=DAYS)
    np.testing.assert_allclose(ahead, WAVE[100:], atol=1e-3)
    elsewhere = pl.from_pandas(pd.Series(DAYS[-5:].tz_convert("Asia/Tokyo").as_unit("ms")))
    np.testing.assert_array_equal(
        forecaster.forecast(WAVE[98:100], steps=3, times=elsewhere), ahead
    )
    with pytest.raises(TypeError, match="fitted on dates"):
        forecaster.forecast(SERIES, steps=3, times=TIME)
    skipping = ukpjax.fit_forecaster(SERIES.drop(DAYS[50]), **LINEAR)
    assert skipping.timed
    np.testing.assert_allclose(skipping.forecast(SERIES, steps=3), WAVE[100:], atol=0.05)
