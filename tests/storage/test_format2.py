"""Samples of what format 2 changed. Never rewrite them; running this module adds any new one."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import ukpjax
from tests.storage.test_format1 import PAIR, QUERIES, SAMPLES, X, Y
from ukpjax import kernels as K
from ukpjax._flows.precision import in_float64
from ukpjax._pytrees import Stored
from ukpjax._regression.classifier import fit_classifier

FOLDER = Path(__file__).with_name("format2")
SEASONAL = np.arange(30) % 4 + np.arange(30) / 8 + X[:, 0] / 4
CIRCLE = (
    np.cos(np.arange(320)[:, None] / 5 + [0, 1]) + np.sin(np.arange(640) ** 2).reshape(-1, 2) / 20
)
CHANGED = {name: SAMPLES[name] for name in ("paused training", "forecaster")}
CHANGED["model"] = (
    lambda: ukpjax.fit(pd.DataFrame(X, columns=["a", "b"]), Y, PAIR, key=jax.random.key(0)),
    lambda model: model.predict(pd.DataFrame(QUERIES[:, ::-1], columns=["b", "a"])),
)
TABLE = pd.DataFrame(
    {
        "a": np.where(np.arange(30) % 7, X[:, 0], np.nan),
        "kind": np.resize(["new", "old", "used", None], 30),
        "day": pd.date_range("2020-01-01", periods=30, freq="17D"),
    }
)
TERMS = K.Dictionary([K.Additive(np.ones(3)), K.Projected(K.Matern32(np.ones(3)), 3, rank=2)])
CHANGED["model of a table"] = (
    lambda: ukpjax.fit(TABLE, Y, key=jax.random.key(0)),
    lambda model: model.predict(TABLE[:5], return_std=True),
)
CHANGED["additive and projected"] = (
    lambda: ukpjax.fit(TABLE, Y, TERMS, key=jax.random.key(0), l1=0.0),
    lambda model: model.predict(TABLE[:5], return_std=True),
)
CHANGED["classifier"] = (
    in_float64()(lambda: fit_classifier(TABLE, np.arange(30) % 3, key=jax.random.key(0))),
    lambda classifier: classifier.log_probabilities(TABLE[:5]),
)
CHANGED["seasonal forecaster"] = (
    lambda: ukpjax.fit_forecaster(SEASONAL, delay="auto", key=jax.random.key(0)),
    lambda forecaster: forecaster.forecast(SEASONAL, steps=3, return_std=True),
)
CHANGED["filtering forecaster"] = (
    lambda: ukpjax.fit_forecaster(CIRCLE, delay="auto", key=jax.random.key(0)),
    lambda forecaster: forecaster.forecast(CIRCLE, steps=3, return_std=True),
)
CHANGED["reference"] = (
    lambda: ukpjax.reference(X, lam=[0.1, 1.0], mask=np.arange(30) > 2, rank=12),
    lambda frozen: ukpjax.distance(frozen, Y),
)


def path(name):
    return FOLDER / f"{name.replace(' ', '-')}.ukp"


@pytest.mark.parametrize("name", CHANGED)
def test_a_sample_loads_and_gives_what_it_gave(name):
    expected = ukpjax.storage.read_metadata(path(name))["expected"]
    np.testing.assert_allclose(CHANGED[name][1](ukpjax.load(path(name))), expected, 2e-3, 1e-4)


class Grown(Stored):
    first: int
    later: str = eqx.field(static=True, default="default")


def test_a_field_that_was_added_later_takes_its_default():
    older = object.__new__(Grown)
    object.__setattr__(older, "first", 1)
    assert vars(pickle.loads(pickle.dumps(older))) == {"first": 1, "later": "default"}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, (make, use) in CHANGED.items():
        if not path(name).exists():
            sample = make()
            ukpjax.save(path(name), sample, metadata={"expected": np.array(use(sample)).tolist()})
