"""Pickles, files and checkpoints that release 0.2 wrote must load, and give what they gave.

Never rewrite the files in `release2/`. They were made by running this module under that release.
"""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest

import ukpjax
from tests.storage.test_release1 import KEY, PAIR, QUERIES, ROWS, RUN, TARGETS, X, Y
from ukpjax import kernels
from ukpjax.sklearn import KernelFlowClassifier, KernelFlowRegressor

FOLDER = Path(__file__).with_name("release2")
TABLE = pd.DataFrame(
    {
        "a": np.where(np.arange(30) % 7, X[:, 0], np.nan),
        "kind": np.resize(["new", "old", "used", None], 30),
        "day": pd.date_range("2020-01-01", periods=30, freq="17D"),
    }
)
CLASSES = np.array(["low", "middle", "high"])[np.digitize(Y, [-0.5, 0.3])]
WOBBLE = np.sin(np.arange(640) ** 2)
MONTHS = pd.Series(
    np.exp(np.arange(48) / 40 + np.sin(np.arange(48) * np.pi / 6) / 4 + WOBBLE[:48] / 30),
    pd.date_range("2019-01-01", periods=48, freq="MS"),
)
CIRCLE = np.cos(np.arange(320)[:, None] / 5 + [0, 1]) + WOBBLE.reshape(-1, 2) / 20
TIMES = np.cumsum(1 + np.arange(33) % 3 / 4)


def orbit(rule, length):
    values = [0.3]
    for _ in range(length):
        values.append(round(rule(values[-1]), 9))  # The same on any machine.
    return np.array(values)


LOGISTIC = orbit(lambda v: 3.9 * v * (1 - v), 80)
BELL = orbit(lambda v: np.exp(-6.2 * v * v) - 0.5, 160)


def predictions(rows):
    return lambda model: model.predict(rows, return_std=True)


def forecasts(history, **known):
    return lambda forecaster: forecaster.forecast(history, steps=3, return_std=True, **known)


def automatic(series):
    return lambda: ukpjax.fit_forecaster(series, delay="auto", key=KEY), forecasts(series)


# For each sample: how it was made, and what must stay the same.
SAMPLES = {
    "model": (
        lambda: ukpjax.fit(X, Y, key=KEY),
        lambda model: [
            *model.predict(QUERIES, return_cov=True),
            model.error_bound(QUERIES),
            model.ridge.predict(QUERIES),
            model.update(ROWS[40:42], TARGETS[40:42]).predict(QUERIES),
            [c.code_length + c.terms + c.kernel.theta[0] for c in model.path],
        ],
    ),
    "model-of-a-table": (lambda: ukpjax.fit(TABLE, Y, key=KEY), predictions(TABLE[:5])),
    "low-rank-model": (lambda: ukpjax.fit(X, Y, PAIR, key=KEY, rank=12), predictions(QUERIES)),
    "model-of-two-outputs": (
        lambda: ukpjax.fit(X, np.c_[Y, 100 + X[:, 0] * X[:, 1]], PAIR, key=KEY),
        predictions(QUERIES),
    ),
    "regressor": (
        lambda: KernelFlowRegressor(PAIR, random_state=0).fit(TABLE, Y),
        predictions(TABLE[:5]),
    ),
    "classifier": (
        lambda: KernelFlowClassifier(PAIR, random_state=0).fit(X, Y > 0),
        lambda classifier: [classifier.predict_proba(QUERIES), classifier.predict(QUERIES)],
    ),
    "classifier-of-three": (
        lambda: KernelFlowClassifier(PAIR, random_state=0).fit(TABLE, CLASSES),
        lambda classifier: [
            classifier.predict_proba(TABLE[:5]),
            classifier.predict(TABLE[:5]) == "low",
        ],
    ),
    "polynomial-forecaster": automatic(LOGISTIC),
    "gaussian-forecaster": automatic(BELL),
    "seasonal-forecaster": automatic(MONTHS),
    "filtering-forecaster": automatic(CIRCLE),
    "fixed-delay-forecaster": (
        lambda: ukpjax.fit_forecaster(X, delay=2, kernel=PAIR, key=KEY),
        forecasts(X),
    ),
    "driven-forecaster": (
        lambda: ukpjax.fit_forecaster(
            Y, delay=2, times=TIMES[:30], inputs=X[:, 0], kernel=PAIR, key=KEY
        ),
        forecasts(Y, times=TIMES, inputs=ROWS[:33, 0]),
    ),
    "ridge": (lambda: ukpjax.kernel_ridge(PAIR, X, Y), predictions(QUERIES)),
    "point-flow": (
        lambda: ukpjax.flow_points(X, Y, key=KEY, steps=3, batch_size=8),
        lambda flow: [flow.transform(QUERIES)],
    ),
    "paused-training": (
        lambda: ukpjax.learn_kernel(PAIR, X, Y, pause=5, **RUN),
        lambda paused: [ukpjax.learn_kernel(PAIR, X, Y, resume=paused, **RUN).history],
    ),
    "reference": (
        lambda: ukpjax.reference(X, lam=[0.1, 1.0], mask=np.arange(30) > 2, rank=12),
        lambda frozen: [ukpjax.distance(frozen, Y)],
    ),
    "fingerprint": (
        lambda: ukpjax.fingerprint(X, size=16, rank=12, label="sample"),
        lambda old: [ukpjax.distance(old, ukpjax.fingerprint(Y, size=16, rank=12, label="sample"))],
    ),
    "kernel": (
        lambda: (
            kernels.Columns(kernels.freeze(kernels.Periodic(period=0.7), "period"), 0)
            * kernels.Projected(kernels.Matern52([1.0, 2.0]), 2)
            + kernels.matern32
        ),
        lambda kernel: [kernel(QUERIES)],
    ),
}
# What has no file of its own, but could be pickled.
RESULTS = {
    "explanation": lambda: ukpjax.explain(ROWS[:200], TARGETS[:200]),
    "diagnosis": lambda: ukpjax.diagnose(ROWS[:200], TARGETS[:200]),
    "intervals": lambda: ukpjax.intervals([ROWS[:200], TARGETS[:200]]),
    "closeness": lambda: ukpjax.closer(ROWS[:200], TARGETS[:200], ROWS[200:400]),
    "ranking": lambda: ukpjax.ranking(X, {"y": Y, "other": ROWS[30:60]}),
    "proximal-state": lambda: ukpjax.proximal_l1(0.1, 0.1).init(np.ones(2, np.float32)),
}
CHECKPOINTS = {"sgd": RUN, "default": {"key": KEY, "l1": 0.1, "steps": 12, "batch_size": 16}}


def given_by(name, sample):
    return np.concatenate([np.ravel(part) for part in SAMPLES[name][1](sample)]).astype(float)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_loads_and_gives_what_it_gave(name):
    sample, expected = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    slack = 1e-4 + 2e-3 * np.abs(expected)
    if name == "model":  # Free of noise: rounding moves its σ, and `update` allows for that.
        slack[12:15], slack[18:21] = 2e-3, 0.01
    np.testing.assert_array_less(np.abs((given := given_by(name, sample)) - expected), slack)
    np.testing.assert_array_equal(
        given_by(name, pickle.loads(again := pickle.dumps(sample))), given
    )
    modules = set(re.findall(rb"ukpjax\.(?:\w+\.)?([a-z_]+)", again))
    assert modules <= {b"_pickles", b"sklearn", b"losses", b"_functions"}
    if not hasattr(sample, "get_params"):
        saved = ukpjax.load(FOLDER / f"{name}.ukp")
        np.testing.assert_array_less(np.abs(given_by(name, saved) - expected), slack)


def numbers_in(result):
    fields = result if isinstance(result, tuple) else vars(result).values()
    return [np.ravel(field).tolist() for field in fields if hasattr(field, "dtype")]


@pytest.mark.parametrize("name", RESULTS)
def test_a_pickled_result_keeps_its_numbers_and_prints(name):
    result, kind, numbers = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert type(result).__name__ == kind and str(result)
    np.testing.assert_equal(numbers_in(result)[: len(numbers)], numbers)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_is_accepted_and_ends_as_it_would_have(name, tmp_path):
    path = shutil.copy(FOLDER / f"checkpoint-{name}.ukp", tmp_path)
    expected, run = ukpjax.storage.read_metadata(path)["expected"], CHECKPOINTS[name]
    with pytest.raises(ValueError, match="another `optimizer`"):
        ukpjax.learn_with_checkpoints(PAIR, X, Y, path=path, **run | {"optimizer": optax.sgd(3)})
    learned = ukpjax.learn_with_checkpoints(PAIR, X, Y, path=path, **run)
    np.testing.assert_allclose([*learned.history, *learned.kernel.theta], expected, rtol=2e-3)


if __name__ == "__main__":
    for name, (make, _) in SAMPLES.items():
        if not (path := FOLDER / f"{name}.pickle").exists():
            sample = make()
            if not hasattr(sample, "get_params"):
                ukpjax.save(path.with_suffix(".ukp"), sample)
            path.write_bytes(pickle.dumps((sample, given_by(name, sample).tolist())))
    for name, run in CHECKPOINTS.items():
        if not (path := FOLDER / f"checkpoint-{name}.ukp").exists():
            whole = ukpjax.learn_with_checkpoints(PAIR, X, Y, path=path, **run)
            expected = {"expected": [*whole.history.tolist(), *whole.kernel.theta.tolist()]}
            paused = ukpjax.learn_kernel(PAIR, X, Y, pause=5, **run)
            ukpjax.save(path, paused, metadata=ukpjax.storage.read_metadata(path) | expected)
    for name, make in RESULTS.items():
        if not (path := FOLDER / f"{name}.pickle").exists():
            result = make()
            path.write_bytes(pickle.dumps((result, type(result).__name__, numbers_in(result))))
