"""Samples of what format 3 changed. Never rewrite them; running this module adds any new one."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ukpjax
from tests.storage.test_format1 import QUERIES, X, Y
from ukpjax import kernels as K
from ukpjax._flows.precision import in_float64
from ukpjax._regression.classifier import fit_classifier

FOLDER, KEY = Path(__file__).with_name("format3"), jax.random.key(0)
SMOOTH = K.SmoothAdditive([0.7, 1.3], [1.0, 3.0])
FRAME = pd.DataFrame(X, [f"Row {i}" for i in range(len(X))])
SKETCHED = {"size": 16, "rank": 8, "lam": 1.0}
CHANGED = {
    "labelled-fingerprint": (
        lambda: ukpjax.fingerprint(FRAME, **SKETCHED),
        lambda stored: ukpjax.distance(stored, ukpjax.fingerprint(FRAME**3, **SKETCHED)),
    ),
    "smooth-additive": (lambda: SMOOTH, lambda kernel: kernel(QUERIES)),
    "noise-free-model": (
        lambda: ukpjax.fit(X, Y, SMOOTH, key=KEY),
        lambda model: model.predict(QUERIES),
    ),
    "classifier": (
        in_float64()(lambda: fit_classifier(X, np.digitize(Y, [-0.5, 0.3]), key=KEY)),
        lambda classifier: classifier.log_probabilities(QUERIES),
    ),
}


@pytest.mark.parametrize("name", CHANGED)
def test_a_sample_gives_what_it_gave_and_is_stored_again(name, tmp_path):
    loaded = ukpjax.load(FOLDER / f"{name}.ukp")
    expected = ukpjax.storage.read_metadata(FOLDER / f"{name}.ukp")["expected"]
    ukpjax.save(tmp_path / name, loaded)
    for found in (loaded, ukpjax.load(tmp_path / name), pickle.loads(pickle.dumps(loaded))):
        assert type(found) is type(loaded)
        np.testing.assert_allclose(CHANGED[name][1](found), expected, atol=1e-5)


if __name__ == "__main__":
    for name, (make, use) in CHANGED.items():
        if not (path := FOLDER / f"{name}.ukp").exists():
            sample = make()
            ukpjax.save(path, sample, metadata={"expected": np.array(use(sample)).tolist()})
