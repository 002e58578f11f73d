"""The default scaling: huge rows do not decide a result, and other data are left alone."""

import jax
import numpy as np
import pytest

import ukpjax
from tests import oracles

A, B = oracles.layer(64, 8, 0), oracles.layer(64, 12, 1)
KEEP = np.arange(64) % 9 != 4
SOME, THIRD = ((np.arange(64) % period == 0)[:, None] for period in (7, 3))
RNG = np.random.default_rng(0)
default = jax.jit(jax.value_and_grad(ukpjax.squared_distance))


def clipped(x, huge):
    x = np.float64(x) - np.float64(x)[~huge.ravel()].mean(axis=0)
    radii = np.linalg.norm(x, axis=1, keepdims=True)
    reach = 4 * np.sqrt(np.sum(radii[~huge] ** 4) / np.sum(radii[~huge] ** 2))
    return x * np.minimum(1, reach / radii) / np.sqrt(np.mean(radii[~huge] ** 2))


def spiked(x, size, huge):
    return np.float32(np.where(huge, size * (x + 3), x))


@pytest.mark.parametrize("huge", [SOME, THIRD], ids=["some", "a third"])
@pytest.mark.parametrize("size", [20, 1e4, 1e12, 1e28])
def test_huge_rows_are_pulled_in(size, huge):
    def oracle(x):
        rows = clipped(x[KEEP], huge[KEEP]), oracles.normalized(B[KEEP])
        return oracles.distance(*rows, normalize=False) ** 2

    a = spiked(A, size, huge)
    value, gradient = default(np.where(KEEP[:, None], a, np.nan), B, mask=KEEP)
    direction = np.random.default_rng(0).normal(size=A.shape) * np.where(huge, size, 1)
    assert value == pytest.approx(oracle(a), rel=1e-4)
    assert np.sum(gradient * direction) == pytest.approx(oracles.slope(oracle, a, direction), 1e-2)
    on_host = ukpjax.squared_distance(np.float64(a), B, mask=KEEP)
    assert on_host == pytest.approx(oracle(a), rel=1e-4)


ORDINARY = {
    "plain": A,
    "large": 1e20 * A,
    "small": 1e-20 * A,
    "offset": np.round(A) + 1e6,
    "mostly equal": np.where(SOME, A, A[:1]),
    "equal but for rounding": np.where(THIRD, A, A[1] * (1 + 1e-7 * RNG.normal(size=A.shape))),
    "all equal": np.ones_like(A),
    "all zero": 0 * A,
    "one differs": A * (np.arange(64) == 5)[:, None],
    "sparse": A * (RNG.random(A.shape) < 0.1),
    "half zero": A * (np.arange(64) % 2)[:, None],
    "rare classes": np.eye(8)[RNG.geometric(0.7, 64) % 8],
    "counts": RNG.poisson(0.1, A.shape),
    "one skewed column": RNG.exponential(size=A.shape) * np.eye(8)[0],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_other_rows_are_normalised_plainly(name):
    a = np.float32(ORDINARY[name])
    value, gradient = default(a, B, mask=KEEP)
    assert value == pytest.approx(oracles.distance(a[KEEP], B[KEEP]) ** 2, rel=1e-4)
    assert np.isfinite(gradient).all()


def test_the_distance_is_continuous_as_rows_become_huge():
    path = [default(spiked(A, size, SOME), B, mask=KEEP)[0] for size in np.geomspace(1, 20, 600)]
    assert np.abs(np.diff(np.log(path))).max() < 0.1 * np.ptp(np.log(path))


@pytest.mark.parametrize("huge", [SOME, THIRD], ids=["some", "a third"])
def test_a_shuffle_of_the_other_rows_is_seen_as_if_they_were_alone(huge):
    rest = ~huge.ravel()
    a = np.where(huge, 50 * A.max() + A, A)
    shuffled = a.copy()
    shuffled[rest] = np.random.default_rng(0).permutation(a[rest])
    found = float(ukpjax.squared_distance(a, shuffled))
    assert found == pytest.approx(oracles.distance(a[rest], shuffled[rest]) ** 2, rel=0.3)
    assert ukpjax.alignment_loss(a, shuffled) == pytest.approx(found, rel=1e-4)


@pytest.mark.parametrize(("size", "rank"), [(30, 64), (1e10, 64), (30, 48)])
def test_fingerprints_pull_in_the_same_rows(size, rank):
    a = spiked(A, size, THIRD)
    ours, theirs = (ukpjax.fingerprint(x, size=256, rank=rank) for x in (a, B))
    slack = 0.03 * ukpjax.distance(a, B) if rank == 64 else ukpjax.fingerprint_error(ours, theirs)
    assert abs(ukpjax.distance(ours, theirs) - ukpjax.distance(a, B)) < slack


def test_plain_and_robust_fingerprints_compare_unless_huge_rows_set_them_apart():
    def made(x, **options):
        return ukpjax.fingerprint(x, size=256, rank=64, **options)

    plain, a = made(B, normalize=True), spiked(A, 30, THIRD)
    assert ukpjax.distance(plain, made(B), normalize=True) == 0
    assert ukpjax.distance(plain, made(a)) == ukpjax.distance(made(B), made(a))
    with pytest.warns(ukpjax.ResolutionWarning, match="variance in a few rows"):
        flattened = made(spiked(A, 1000, SOME), normalize=True)
    with pytest.raises(ValueError, match="`normalize` differs"):
        ukpjax.distance(flattened, made(a))
