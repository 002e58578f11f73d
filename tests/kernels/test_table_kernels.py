"""The terms that `fit` offers for tables, against their formulas in NumPy."""

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from tests.kernels.test_kernels import SCALES, X, Y, delta, gaussian
from ukpjax import kernels as K
from ukpjax.kernels._levels import GAP, Levels, with_levels

WEIGHTS = np.array([1.0, 2.0, 0.5, 4.0, 2.5])


def projected(rank, scale=SCALES):
    kernel = K.Projected(K.Gaussian(scale), 5, rank)
    entries = np.random.default_rng(1).normal(size=kernel.raw_mixing.shape)
    return eqx.tree_at(lambda k: k.raw_mixing, kernel, entries)


@pytest.mark.parametrize("other", [Y, None])
def test_additive_is_a_weighted_mean_over_columns(other):
    expected = np.exp(-np.abs(delta(X, X if other is None else other, SCALES))) @ WEIGHTS / 10
    np.testing.assert_allclose(K.Additive(SCALES, WEIGHTS)(X, other), expected, atol=1e-6)


@pytest.mark.parametrize("rank", [None, 2])
def test_projected_measures_along_mixed_directions(rank):
    start, kernel = K.Projected(K.Gaussian(SCALES), 5, rank), projected(rank)
    np.testing.assert_allclose(start(X, Y), gaussian(X, Y, SCALES), atol=1e-6)
    mixing = np.asarray(kernel.mixing)
    assert np.linalg.matrix_rank(mixing, tol=1e-4) == (rank or 5)
    mixed = [rows / SCALES @ (np.eye(5) + mixing) for rows in (X, Y)]
    np.testing.assert_allclose(kernel(X, Y), gaussian(*mixed, 1), atol=1e-5)


def test_derivatives_by_rows_and_parameters(x64):
    def grams(x, y, scale, weight):
        kernel = K.Additive(scale, weight) + projected(2, scale)
        return kernel(x), kernel(x, y)

    check_grads(jax.jit(grams), (X, Y, SCALES, WEIGHTS), order=1, eps=1e-6)


def test_the_levels_of_a_category_are_equally_far_apart():
    codes = np.resize([GAP, 0, 1, 2], len(X))
    rows, levels = np.c_[X[:, 0], codes], Levels.of([None, [GAP, 0, 1, 2]])
    apart, differ = np.abs(X[:, :1] - X[:, 0]) / 2, codes[:, None] != codes
    radial, additive = (with_levels(k([2.0, 3.0]), levels, 2) for k in (K.Gaussian, K.Additive))
    np.testing.assert_allclose(radial(rows), np.exp(-(apart**2) / 2 - differ / 9), atol=1e-6)
    np.testing.assert_allclose(additive(rows), (np.exp(-apart) + ~differ) / 2, atol=1e-6)


@pytest.mark.parametrize("other", [Y, None])
def test_smooth_additive_is_a_weighted_mean_of_gaussians(other, x64):
    expected = np.exp(-(delta(X, X if other is None else other, SCALES) ** 2) / 2) @ WEIGHTS / 10
    kernel = K.SmoothAdditive(SCALES, WEIGHTS)
    np.testing.assert_allclose(kernel(X, other), expected, atol=1e-7)
    check_grads(jax.jit(lambda k, x: k(x, other)), (kernel, X), order=2, eps=1e-5)


@pytest.mark.parametrize(
    ("shape", "wanted", "unwanted"),
    [
        ((500, 4), {K.Projected, K.Additive, K.SmoothAdditive, K.Laplace}, {K.RationalQuadratic}),
        ((100, 1), {K.RationalQuadratic}, {K.Projected, K.Additive, K.Laplace}),
        ((40, 30), {K.RationalQuadratic}, {K.Projected, K.Additive, K.SmoothAdditive}),
    ],
)
def test_the_default_dictionary_suits_the_tables_shape(shape, wanted, unwanted):
    kinds = {type(term) for term in K.default_dictionary(np.zeros(shape)).terms}
    assert kinds >= wanted | {K.Linear, K.Gaussian, K.Matern12}
    assert not kinds & unwanted


def test_a_dropped_term_is_not_evaluated_and_has_no_slope():
    broken = eqx.tree_at(lambda k: k.log_lengthscale, K.Gaussian(), np.float32(np.nan))
    kernel = K.Dictionary([K.Gaussian(SCALES), broken], [2.0, 0.0])
    value, slopes = jax.jit(jax.value_and_grad(lambda k: k(X).sum()))(kernel)
    np.testing.assert_allclose(value, 4 * gaussian(X, X, SCALES).sum(), rtol=1e-5)
    assert slopes.raw_theta[1] == 0 == slopes.terms[1].log_lengthscale
