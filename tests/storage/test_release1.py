"""Pickles and checkpoints that release 0.1 wrote must load, and give what they gave.

Never rewrite the files in `release1/`. They were made by running this module under that release.
"""

import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import ukpjax
from tests import oracles
from ukpjax import kernels
from ukpjax.sklearn import KernelFlowClassifier, KernelFlowRegressor

FOLDER = Path(__file__).with_name("release1")
# Exact on any machine, since a checkpoint holds a digest of its data.
ROWS = (np.arange(10_000) ** 2 % 1009).reshape(-1, 2) / 512 - 1
TARGETS = ROWS[:, 0] * ROWS[:, 0] - 0.375 + ROWS[:, 1] + (np.arange(5000) * 7 % 11 - 5) / 64
X, Y, QUERIES = ROWS[:30], TARGETS[:30], ROWS[30:33]
PAIR = kernels.Dictionary([kernels.Gaussian(), kernels.Linear()])
KEY = jax.random.key(0)
RUN = {"key": KEY, "l1": 0.1, "steps": 12, "batch_size": 16}
RUN |= {"optimizer": optax.sgd(optax.linear_schedule(0.1, 0.01, 12), momentum=0.5)}

# For each sample: how it was made, and what must stay the same.
PICKLES = {
    "regressor": (
        lambda: KernelFlowRegressor(PAIR, random_state=0).fit(X, Y),
        lambda regressor: regressor.predict(QUERIES, return_std=True),
    ),
    "classifier": (
        lambda: KernelFlowClassifier(PAIR, random_state=0).fit(X, Y > 0),
        lambda classifier: classifier.decision_function(QUERIES),
    ),
    "model": (
        lambda: ukpjax.fit(X, Y, PAIR, key=KEY),
        lambda model: [
            *model.error_bound(QUERIES),
            *model.ridge.predict(QUERIES)[:, 0],
            *(c.code_length + c.terms + (c.l1 is None) + c.kernel.theta[0] for c in model.path),
        ],
    ),
    "ridge": (
        lambda: ukpjax.kernel_ridge(PAIR, X, Y),
        lambda ridge: ridge.predict(QUERIES, return_std=True),
    ),
    "forecaster": (
        lambda: ukpjax.fit_forecaster(X, kernel=PAIR, key=KEY),
        lambda forecaster: forecaster.forecast(X, steps=2),
    ),
    "point-flow": (
        lambda: ukpjax.flow_points(X, Y, key=KEY, steps=3, batch_size=8),
        lambda flow: flow.transform(QUERIES),
    ),
    "paused-training": (
        lambda: ukpjax.learn_kernel(PAIR, X, Y, pause=5, **RUN),
        lambda paused: ukpjax.learn_kernel(PAIR, X, Y, resume=paused, **RUN).history,
    ),
}


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_loads_and_gives_what_it_gave(name):
    sample, expected = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    np.testing.assert_allclose(PICKLES[name][1](sample), expected, rtol=2e-3, atol=1e-4)
    again = pickle.loads(pickle.dumps(sample))
    np.testing.assert_array_equal(PICKLES[name][1](again), PICKLES[name][1](sample))


@pytest.mark.parametrize("rows", [30, 5000])
def test_a_checkpoint_is_accepted_and_ends_as_it_would_have(rows, tmp_path):
    path = shutil.copy(FOLDER / f"checkpoint-{rows}.ukp", tmp_path)
    expected = ukpjax.storage.read_metadata(path)["expected"]
    data = PAIR, ROWS[:rows], TARGETS[:rows]
    with pytest.raises(ValueError, match="another `optimizer`"):
        ukpjax.storage.learn_with_checkpoints(*data, path=path, **RUN | {"optimizer": optax.sgd(3)})
    learned = ukpjax.storage.learn_with_checkpoints(*data, path=path, **RUN)
    np.testing.assert_allclose([*learned.history, *learned.kernel.theta], expected, rtol=2e-3)


if __name__ == "__main__":
    for name, (make, use) in PICKLES.items():
        if not (path := FOLDER / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps((sample := make(), np.array(use(sample)).tolist())))
    for rows in (30, 5000):
        if not (path := FOLDER / f"checkpoint-{rows}.ukp").exists():
            data = PAIR, ROWS[:rows], TARGETS[:rows]
            whole = ukpjax.storage.learn_with_checkpoints(*data, path=path, **RUN)
            expected = {"expected": [*whole.history.tolist(), *whole.kernel.theta.tolist()]}
            paused = ukpjax.learn_kernel(*data, pause=5, **RUN)
            ukpjax.save(path, paused, metadata=ukpjax.storage.read_metadata(path) | expected)


def test_a_pickled_reference_and_fingerprint():
    frozen, summary = pickle.loads((FOLDER / "reference-and-fingerprint.pickle").read_bytes())
    x = np.sin(np.arange(60.0).reshape(30, 2) ** 2)
    expected = oracles.distance(x[:8], x[8:16], 0.1)
    assert ukpjax.distance(frozen, x[8:16]) == pytest.approx(expected, rel=1e-4)
    assert ukpjax.distance(summary, ukpjax.fingerprint(x, size=16, rank=12, label="sample")) < 1e-3
