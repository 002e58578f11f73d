"""`relative=True`, against the mean over every permutation and against its closed form."""

import dataclasses
import itertools
from functools import partial

import jax
import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax import kernels

pytestmark = pytest.mark.filterwarnings("ignore::ukpjax.ResolutionWarning")

A, B = oracles.layer(60, 6, 0), oracles.layer(60, 9, 1)
KEEP = np.arange(60) % 5 > 0
LAMS = [1e-6, 1e-2, 10.0]
relative = partial(ukpjax.distance, relative=True)


def test_the_oracle_is_the_mean_over_all_permutations():
    h, g = oracles.smoother(A[:6]), oracles.smoother(B[:6])
    gaps = [np.sum((h - g[np.ix_(p, p)]) ** 2) for p in itertools.permutations(range(6))]
    assert oracles.relative(A[:6], B[:6]) == pytest.approx(np.sqrt(gaps[0] / np.mean(gaps)))


@pytest.mark.parametrize(
    ("options", "gram"),
    [
        ({}, oracles.gaussian),
        ({"kernel": kernels.Gaussian(30.0)}, partial(oracles.gaussian, lengthscale=30)),
        ({"kernel": kernels.Linear(), "method": "covariance"}, oracles.linear),
    ],
)
def test_masked_grids_match_float64_in_pairs_and_matrices(options, gram):
    a = np.where(KEEP[:, None], A, np.nan)
    expected = [oracles.relative(A[KEEP], B[KEEP], lam, gram=gram) for lam in LAMS]
    options = options | {"lam": LAMS, "mask": KEEP}
    np.testing.assert_allclose(relative(a, B, **options), expected, rtol=1e-3)
    matrix = ukpjax.pairwise([a, B], relative=True, **options)
    np.testing.assert_allclose(matrix, np.multiply.outer(expected, 1 - np.eye(2)), rtol=1e-3)


def test_a_reference_and_a_low_rank_give_the_same():
    frozen, expected = ukpjax.reference(B, mask=KEEP), oracles.relative(A[KEEP], B[KEEP])
    assert relative(A, frozen) == pytest.approx(expected, rel=1e-4)
    assert ukpjax.pairwise([A], [frozen], relative=True)[0, 0] == pytest.approx(expected, rel=1e-4)
    assert relative(A, B, mask=KEEP, rank=60) == pytest.approx(expected, rel=1e-3)


def test_the_same_is_zero_and_a_constant_is_unrelated():
    flat = np.ones_like(A)
    assert relative(A, A) == relative(flat, 2 * flat) == 0
    assert relative(A, flat) == pytest.approx(1, rel=1e-4)


def test_shuffled_rows_give_one():
    a, b = oracles.layer(500, 6, 0), oracles.layer(500, 9, 1)
    for seed in range(10):
        shuffled = np.random.default_rng(seed).permutation(b)
        np.testing.assert_allclose(relative(a, shuffled, lam=[1e-3, 1e-2, 0.1]), 1, atol=0.02)


def test_the_gradient_matches_differences_and_is_finite_at_zero():
    slope = jax.jit(jax.grad(partial(relative, mask=KEEP)))
    direction, b = np.random.default_rng(0).normal(size=A.shape), B[:, :6]
    expected = oracles.slope(lambda a: oracles.relative(a[KEEP], b[KEEP]), np.float64(A), direction)
    assert np.sum(slope(A, b) * direction) == pytest.approx(expected, rel=1e-3)
    assert not slope(A, A).any()
    assert not slope(0 * A, 0 * A).any()


def test_what_has_no_scale_is_refused():
    with pytest.raises(ValueError, match="needs the Frobenius norm"):
        relative(A, B, norm="operator")
    old = dataclasses.replace(ukpjax.fingerprint(A, size=8, rank=32), _totals=None)
    with pytest.raises(ValueError, match="earlier release"):
        relative(old, old)
