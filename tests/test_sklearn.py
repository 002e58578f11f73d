import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ukpjax import kernels
from ukpjax.sklearn import KernelFlowClassifier, KernelFlowRegressor

# The checks fit dozens of shapes, and each compiles anew: one term keeps that quick.
SMALL = {"kernel": kernels.Gaussian(), "steps": 20}


@parametrize_with_checks([KernelFlowRegressor(**SMALL), KernelFlowClassifier(**SMALL)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [KernelFlowRegressor, KernelFlowClassifier])
def test_grid_search_over_a_pipeline(estimator):
    x, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), estimator(**SMALL, random_state=0))
    grid = {f"{estimator.__name__.lower()}__steps": [5, 20]}
    folds = KFold(2, shuffle=True, random_state=0)
    assert GridSearchCV(pipeline, grid, cv=folds, refit=False).fit(x, y).best_score_ > 0.9


def test_many_outputs_with_deviations_in_float64():
    x = np.linspace(0, 5, 30)[:, None]
    y = np.hstack([np.sin(x), 100 * np.cos(x)])
    regressor = KernelFlowRegressor(kernels.Gaussian(), random_state=0).fit(x, y)
    mean, std = regressor.predict(x, return_std=True)
    assert type(mean) is type(std) is np.ndarray
    assert std.shape == y.shape
    np.testing.assert_allclose(mean, y, atol=1e-4)
    assert not jax.config.jax_enable_x64


def test_an_estimator_whose_model_keeps_no_names_matches_by_its_own():
    """As one pickled by version 0.1 does."""
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["a", "b", "c"])
    regressor = KernelFlowRegressor(**SMALL, random_state=0).fit(x, x["a"])
    assert regressor.feature_names_in_.tolist() == ["a", "b", "c"]
    expected, model = regressor.predict(x), regressor.model_
    object.__setattr__(model, "schema", dataclasses.replace(model.schema, names=None))
    np.testing.assert_array_equal(regressor.predict(x[["c", "b", "a"]]), expected)


def mixed(n, seed):
    """A frame with a category, postcodes, a date and gaps, and a function of them."""
    rng = np.random.default_rng(seed)
    site, code = rng.choice(["1", "2", "far"], n), rng.choice(["10115", "10117", "10119"], n)
    days, u = rng.integers(0, 100, n), rng.normal(size=n)
    frame = pd.DataFrame({"site": site, "code": pd.Categorical(code), "on": days.astype("M8[D]")})
    u[::8] = np.nan
    y = 2.0 * (site == "2") - 2 * (code == "10117") + days / 50 - 1 + np.nan_to_num(u)
    return frame.assign(u=u), y


@pytest.mark.parametrize("estimator", [KernelFlowRegressor, KernelFlowClassifier])
def test_frames_as_they_come(estimator):
    (x, y), (test, truth) = mixed(120, 0), mixed(200, 1)
    if estimator is KernelFlowClassifier:
        y, truth = (np.where(values > 0, "high", "low") for values in (y, truth))
    fitted = estimator(kernels.Gaussian(np.full(4, 2.0)), steps=20, random_state=0).fit(x, y)
    assert fitted.model_.schema.kinds == ("category", "category", "date", "number")
    assert fitted.score(test, truth) > 0.85
    ids = [f"r{i}" for i in range(200)]
    assert fitted.score(test.set_axis(ids), pd.Series(truth, ids)[::-1]) > 0.85
    digits = test["site"] != "far"  # These rows alone would pass for numbers.
    found = pickle.loads(pickle.dumps(fitted)).predict(test[digits].iloc[:, ::-1])
    assert found.tolist() == pytest.approx(fitted.predict(test)[digits].tolist())


def test_five_folds_compile_once(compilations):
    x, y = load_iris(return_X_y=True)
    x, y, folds = x[:-2], y[:-2], KFold(5, shuffle=True, random_state=0)
    for estimator in (KernelFlowRegressor(**SMALL), KernelFlowClassifier(**SMALL)):
        cross_val_score(estimator, x, y, cv=[next(folds.split(x))])
        compilations.clear()
        assert cross_val_score(estimator, x, y, cv=folds).mean() > 0.9
        assert compilations == []
