"""The parts of a forecaster, each against a dense float64 oracle."""

import itertools

import numpy as np
import pytest

from ukpjax._forecast.bases import least_squares, monomials
from ukpjax._forecast.delays import Embedding, Record
from ukpjax._forecast.denoising import _bands, _links
from ukpjax._forecast.rollouts import Dynamics, limits_of
from ukpjax._forecast.seasons import _WIDER, Seasonal, Seasons

RNG = np.random.default_rng(0)


def test_monomials_are_every_product_once():
    z = RNG.normal(size=(5, 3))
    powers = [c for n in range(5) for c in itertools.combinations_with_replacement(range(3), n)]
    np.testing.assert_allclose(monomials(z, 4).T, [(z[:, c] / 2).prod(axis=1) for c in powers])


@pytest.mark.parametrize("rows", [4, 30])
def test_one_triangle_gives_every_ridge_and_degree(rows):
    features, y = RNG.normal(size=(rows, 6)), RNG.normal(size=(rows, 2))
    found = least_squares(features, y, [0.1, 3], [3, 6])
    for fit, (ridge, count) in zip(found, itertools.product([0.1, 3], [3, 6]), strict=True):
        f = features[:, :count]
        expected = np.linalg.solve(f.T @ f + ridge * np.diag(np.arange(count) > 0), f.T @ y)
        np.testing.assert_allclose(fit, np.pad(expected, ((0, 6 - count), (0, 0))), atol=1e-10)


def test_examples_cross_neither_a_gap_nor_the_end_of_a_run():
    stack = np.arange(12.0).reshape(2, 6, 1)
    stack[1, 2] = np.nan
    record = Record.of(stack, 10 * np.arange(12.0).reshape(2, 6, 1))
    assert record.targets(2).tolist() == [2, 3, 4, 5, 11]
    embedding = Embedding(2, (0,), lagged=True)
    assert record.examples(embedding)[0][-1].tolist() == [10, 9, 110, 100, 90]
    assert embedding.columns("x", "u") == ["x[t]", "x[t-1]", "u[t+1]", "u[t]", "u[t-1]"]


def test_bands_are_those_of_the_dense_covariance_across_gaps():
    targets, slopes = np.array([2, 3, 5, 6, 10, 11]), RNG.normal(size=(6, 2, 4))
    dense = np.zeros((6, 2, 24))
    for row, target, slope in zip(dense, targets, slopes, strict=True):
        row[:, 2 * target - 4 : 2 * target + 2] = np.hstack([-slope, np.eye(2)])
    links, covariance = _links(slopes, targets, 24), dense.reshape(12, -1) @ dense.reshape(12, -1).T
    np.testing.assert_array_equal(links.toarray(), dense.reshape(12, -1))
    for band, values in enumerate(_bands(links @ links.T, 6)):
        np.testing.assert_allclose(values[: 12 - band], np.diag(covariance, -band), atol=1e-12)


def test_the_filter_of_a_linear_rule_is_the_gaussian_posterior():
    step, noise = np.array([[0.9, 0.3], [-0.2, 0.8]]), np.array([[0.5, 2.0], [0.1, 0.3]])
    history = RNG.normal(size=(9, 2))
    history[[3, 8], [0, 1]] = np.nan
    dynamics = Dynamics(Embedding(1, (0, 1)), lambda z: z @ step.T - z, None, noise)
    found = dynamics.ahead(history[None], np.zeros((1, 10, 0)))[0][0, 1]
    seen = np.isfinite(history.ravel())
    measuring = (np.eye(18) / np.tile(noise[0], 9))[seen]
    moving = (np.eye(16, 18, 2) - np.kron(np.eye(8, 9), step)) / np.tile(noise[1], 8)[:, None]
    sides = np.append((history / noise[0]).ravel()[seen], np.zeros(16))
    states = np.linalg.lstsq(np.vstack([measuring, moving]), sides)[0]
    np.testing.assert_allclose(found, step @ states[-2:], rtol=1e-8)


@pytest.mark.parametrize(("levels", "bound"), [((0,), 3.1), ((), 1000 * 6.1)])
def test_an_explosive_rule_is_held(levels, bound):
    rows = np.sin(np.arange(200.0))[None, :, None]
    limits = limits_of(Record.of(rows, np.zeros((1, 200, 0))), levels)
    dynamics = Dynamics(Embedding(2, levels), lambda z: 5 * z[:, :1] ** 3 + 1, limits)
    ahead, held = dynamics.ahead(rows[:, :2], np.zeros((1, 1002, 0)))
    assert np.abs(ahead).max() < bound
    assert held[-1]


@pytest.mark.parametrize("gap", [None, 0.5])
def test_a_kernel_on_time_is_a_gaussian_process_with_a_free_level(gap):
    variances, history = (0.2, 0.3, 0, 6.0, 0, 1.44), RNG.normal(size=15).cumsum()
    history[[4, 14]] = np.nan
    gaps = RNG.integers(1, 9, 19) / 4 if gap else np.ones(19)
    known = gap * gaps[None, :, None] if gap else np.zeros((1, 19, 0))
    seasons = Seasons((Seasonal((), variances, 2.0, (), False),), gap=gap)
    mean, std = (part[0, :, 0] for part in seasons.ahead(history[None, :, None], known))
    t, seen = gaps.cumsum(), np.flatnonzero(np.isfinite(history))
    prior = 0.2 * np.eye(19) + 0.3 * np.exp(-np.abs(t[:, None] - t) / 1.5)
    prior += 0.5 * np.minimum.outer(t, t) + 0.01 * np.outer(t, t)
    reported = np.asarray(seasons.in_use(t[:, None]), float) / 4
    for gram in prior + 1e7, reported + 1e7:
        gain = np.linalg.solve(gram[np.ix_(seen, seen)], gram[seen, 15:])
        np.testing.assert_allclose(mean, history[seen] @ gain, rtol=1e-4, atol=1e-4)
        variance = np.diag(gram[15:, 15:] - gram[15:, seen] @ gain)
        np.testing.assert_allclose(std, 2 * _WIDER * np.sqrt(variance), rtol=1e-4)
