"""Kernel ridge by conjugate gradients, against NumPy in float64."""

import re

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import ukpjax
from tests import oracles
from ukpjax import kernels

N = 701
RNG = np.random.default_rng(0)
X, QUERIES = np.float32(RNG.normal(size=(2, N, 3)))


def clean(x):
    return np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2


Y = np.float32(np.column_stack([clean(X) + 0.1 * RNG.normal(size=N), 1e25 * X[:, 0], np.zeros(N)]))


def rough(a, b, scale=2.0):
    return np.exp(-cdist(a, b) / scale)


def test_the_residual_meets_tol_and_the_deviation_is_an_upper_bound():
    ridge = ukpjax.kernel_ridge(kernels.Matern12(2.0), X, Y, nugget=0.05, tol=1e-4)
    system, y, cross = rough(X, X) + 0.05 * np.eye(N), np.float64(Y), rough(X, QUERIES)
    residuals = np.linalg.norm(system @ np.float64(ridge.weights) - y, axis=0)
    assert (residuals <= 1.1e-4 * np.linalg.norm(y, axis=0)).all()
    exact = np.linalg.solve(system, np.hstack([y, cross]))
    np.testing.assert_allclose(ridge.norm, np.sqrt((y * exact[:, :3]).sum(axis=0)), rtol=1e-3)
    mean, std = ridge.predict(QUERIES, return_std=True)
    np.testing.assert_allclose(mean[:, 0], cross.T @ exact[:, 0], atol=1e-3)
    ratio = std[:, 0] / np.sqrt(1 - (cross * exact[:, 3:]).sum(axis=0))
    assert ratio.min() > 0.999
    assert np.median(ratio) < 1.1


def total(scale, nugget, x, y):
    ridge = ukpjax.kernel_ridge(kernels.Matern12(scale), x, y, nugget=nugget, tol=1e-4)
    return ridge.predict(QUERIES[:5]).sum()


def test_implicit_derivatives_hold_no_square_array():
    def truth(scale, nugget, x, y):
        return (
            rough(QUERIES[:5], x, scale)
            @ np.linalg.solve(rough(x, x, scale) + nugget * np.eye(N), y)
        ).sum()

    point = [2.0, 0.05, np.float64(X), np.float64(Y[:, 0])]
    lowered = jax.jit(jax.grad(total, (0, 1, 2, 3))).lower(*point)
    assert not re.search(f"{N}x{N}|{N**2}", lowered.as_text())
    for i, part in enumerate(lowered.compile()(*point)):
        part = np.float64(part)
        slope = oracles.slope(
            lambda v, i=i: truth(*point[:i], v, *point[i + 1 :]), point[i], part, 1e-6
        )
        assert np.sum(part**2) == pytest.approx(slope, rel=1e-2)


def test_failing_to_converge_is_reported():
    options = dict(kernel=kernels.Gaussian(2.0), x=X[:100], y=Y[:100, 0], nugget=1e-7, tol=1e-4)
    with pytest.raises(ValueError, match="did not converge to tol"):
        ukpjax.kernel_ridge(**options)
    assert np.isnan(jax.jit(lambda: ukpjax.kernel_ridge(**options).weights)()).all()


def test_fit_turns_to_it_past_the_memory_limit_with_calibrated_error_bars():
    x, queries = RNG.normal(size=(2, 2000, 3))
    y, truth = (clean(rows) + 0.1 * RNG.normal(size=2000) for rows in (x, queries))
    kernel = kernels.Dictionary([kernels.Gaussian(np.ones(3)), kernels.Linear()])
    model = ukpjax.fit(x, y, kernel, key=jax.random.key(0), memory_limit=1.6e7)
    assert model.ridge.whitener.shape == (250, 2000)
    mean, std = model.predict(queries, return_std=True)
    assert np.sqrt(np.mean((mean - clean(queries)) ** 2)) < 0.06
    assert 0.93 < np.mean(np.abs(mean - truth) < 1.96 * std) < 0.97
