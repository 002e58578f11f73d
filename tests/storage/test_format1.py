"""Files that were saved in format 1 must load, and give the same results, in every version.

Never rewrite the files in `format1/`. Running this module adds a sample for any new entry.
"""

import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors import safe_open

import ukpjax
from ukpjax import kernels
from ukpjax.storage._names import CLASSES, FUNCTIONS

FOLDER = Path(__file__).with_name("format1")
X = np.sin(np.arange(60.0).reshape(30, 2) ** 2)
Y = np.sin(2 * X[:, 0]) + X[:, 1]
QUERIES = X[:3] + 0.05
PAIR = kernels.Dictionary([kernels.Gaussian(), kernels.Linear()])
SKETCH = {"size": 16, "rank": 12, "label": "sample"}


def every_kernel():
    plain = [kernels.Laplace, kernels.Matern12, kernels.Matern32, kernels.Matern52]
    plain += [kernels.RationalQuadratic, kernels.Triangular, kernels.Periodic, kernels.Linear]
    composite = kernels.freeze(kernels.Columns(kernels.Gaussian(2.0), 1)) * kernels.Polynomial(3)
    terms = [family([0.7, 1.3]) for family in plain] + [kernels.LocallyPeriodic(1.0, 2.0, 3.0)]
    return kernels.Dictionary([*terms, composite + 0.5, *FUNCTIONS.values()])


def deep(seed):
    return kernels.Warped(kernels.Gaussian(), eqx.nn.Linear(2, 3, key=jax.random.key(seed)))


def training(**options):
    return ukpjax.learn_kernel(PAIR, X, Y, key=jax.random.key(0), l1=0.1, steps=8, **options)


def fitted(**options):
    return ukpjax.fit(X, Y, PAIR, key=jax.random.key(0), **options)


# For each sample: how it was made, and what must stay the same.
SAMPLES = {
    "kernel": (every_kernel, lambda k: k(QUERIES)),
    "deep kernel": (lambda: deep(1), lambda k: k(QUERIES)),
    "fingerprints": (
        lambda: [ukpjax.fingerprint(x, **SKETCH) for x in (X, Y)],
        lambda fps: [ukpjax.distance(*fps), ukpjax.fingerprint_error(*fps)],
    ),
    "model": (fitted, lambda model: model.predict(QUERIES)),
    "low-rank model": (lambda: fitted(rank=8), lambda m: m.predict(QUERIES, return_std=True)),
    "paused training": (
        lambda: training(pause=4),
        lambda paused: training(resume=paused).kernel(QUERIES),
    ),
    "forecaster": (
        lambda: ukpjax.fit_forecaster(X, kernel=PAIR, key=jax.random.key(0)),
        lambda forecaster: forecaster.forecast(X, steps=2),
    ),
    "point flow": (
        lambda: ukpjax.flow_points(X, Y, key=jax.random.key(0), steps=3, batch_size=8),
        lambda flow: flow.transform(QUERIES),
    ),
}


def path(name):
    return FOLDER / f"{name.replace(' ', '-')}.ukp"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_loads_and_gives_what_it_gave(name):
    found = SAMPLES[name][1](ukpjax.load(path(name), template=deep(0)))
    expected = ukpjax.storage.read_metadata(path(name))["expected"]
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)


def test_a_new_fingerprint_compares_with_an_old_one():
    old, other = ukpjax.load(path("fingerprints"))
    assert ukpjax.distance(old, ukpjax.fingerprint(X, **SKETCH)) < 1e-3 * ukpjax.distance(
        old, other
    )


def test_every_stored_class_and_function_has_a_sample():
    text = ""
    for sample in FOLDER.parent.glob("format*/*.ukp"):
        with safe_open(sample, "numpy") as file:
            text += json.dumps(json.loads(file.metadata()["ukpjax"])["value"])
    assert [name for name in CLASSES if f'"class": "{name}"' not in text] == []
    assert [name for name in FUNCTIONS if f'"function": "{name}"' not in text] == []


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, (make, use) in SAMPLES.items():
        if not path(name).exists():
            sample = make()
            ukpjax.save(path(name), sample, metadata={"expected": np.array(use(sample)).tolist()})
