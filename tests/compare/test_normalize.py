"""Scaling by the median distance, and rows of huge norm."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import ukpjax
from tests import oracles
from ukpjax._compare.medians import median_distance

A, B = oracles.layer(120, 40, 0), oracles.layer(120, 40, 1)
KEEP = np.arange(120) % 7 > 0
median = jax.jit(median_distance)


def by_median(x):
    distances = pdist(x)
    return np.float64(x) / np.median(distances[distances > 0])


def spiked(x, size=100):
    """Like a language model's first tokens: every twentieth row is far out in one direction."""
    return np.float32(
        x + size * np.sqrt(x.var(axis=0).mean()) * (np.arange(120) % 20 == 3)[:, None]
    )


@pytest.mark.parametrize("count", [2, 3, 4, 5, 50, 120])  # Odd and even numbers of pairs.
def test_the_median_is_numpys_over_the_rows_that_are_kept(count):
    keep = np.random.default_rng(count).permutation(120) < count
    assert median(B, np.float32(keep)) == pytest.approx(np.median(pdist(B[keep])), rel=1e-5)


def test_equal_rows_are_left_out_of_the_median():
    ones, mostly = np.ones(120, np.float32), np.where(np.arange(120)[:, None] < 12, B, B[0])
    distances = pdist(mostly)
    assert np.median(distances) == 0
    assert median(mostly, ones) == pytest.approx(np.median(distances[distances > 0]), rel=1e-5)
    assert median(0 * B, ones) == 1


def test_each_representation_gets_its_own_bandwidth():
    expected = oracles.distance(by_median(A[KEEP]), by_median(B[KEEP]), normalize=False)
    a = np.where(KEEP[:, None], 1e20 * A, np.nan)
    assert ukpjax.distance(a, B, normalize="median", mask=KEEP) == pytest.approx(expected, 1e-4)


def test_fingerprints_and_saved_references_keep_the_median(tmp_path):
    expected = oracles.distance(by_median(A), by_median(B), normalize=False)
    made = [ukpjax.fingerprint(x, normalize="median") for x in (A, B)]
    ukpjax.save(tmp_path / "f.ukp", [*made, ukpjax.reference(B, normalize="median")])
    a, b, frozen = ukpjax.load(tmp_path / "f.ukp")
    assert ukpjax.distance(a, b) == pytest.approx(expected, rel=0.02)
    assert ukpjax.distance(A, frozen) == pytest.approx(expected, rel=1e-4)


def test_the_medians_slope_is_spread_over_the_rows():
    slope = partial(jax.jit(jax.grad(median_distance)), weights=np.ones(120, np.float32))
    found, stretch = np.asarray(slope(B)), np.float64(B) * (np.arange(40) < 20)
    assert np.sum(found * B) == pytest.approx(np.median(pdist(B)), rel=1e-4)
    expected = oracles.slope(lambda x: np.median(pdist(x)), np.float64(B), stretch, 0.1)
    assert np.sum(found * stretch) == pytest.approx(expected, rel=0.05)
    assert np.square(found).sum(axis=1).max() < 0.05 * np.square(found).sum()
    for awkward in (0 * B, np.eye(40, dtype=np.float32)[np.arange(120) % 40]):
        assert np.isfinite(slope(awkward)).all()


@pytest.mark.parametrize("size", [100, 1e12])
def test_huge_rows_are_named_and_masking_them_is_a_remedy(size):
    with pytest.warns(ukpjax.ResolutionWarning, match=r"`b` has .* 6 of 120 rows \(row \d*3 is"):
        ukpjax.distance(A, spiked(B, size), normalize=True)
    keep = np.arange(120) % 20 != 3
    found = ukpjax.distance(A, spiked(B, size), mask=keep)
    assert found == pytest.approx(oracles.distance(A[keep], B[keep]), rel=1e-4)


def test_a_median_bears_huge_rows_until_they_cost_digits():
    expected = oracles.distance(by_median(A), by_median(spiked(B)), normalize=False)
    assert ukpjax.distance(A, spiked(B), normalize="median") == pytest.approx(expected, rel=1e-3)
    with pytest.warns(ukpjax.ResolutionWarning, match="nearly all its variance"):
        ukpjax.distance(A, spiked(B, 1e3), normalize="median")


def test_rows_that_are_equal_anyway_draw_no_warning():
    rare = np.where(np.arange(120)[:, None] < 6, B, 0)
    assert ukpjax.distance(A, rare, normalize=True) == pytest.approx(
        oracles.distance(A, rare), 1e-4
    )


def test_an_unknown_scale_is_refused():
    with pytest.raises(ValueError, match=r"`normalize` must be True, False, .*'median'"):
        ukpjax.distance(A, B, normalize="mean")
