"""Only a lone slip is set aside."""

import jax
import numpy as np
import pytest

import ukpjax
from ukpjax._regression.outliers import slips

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (200, 3))
Y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.1 * RNG.normal(size=200)
ROWS = np.arange(200)


def set_aside(x, y, categorical=(False,) * 4):
    return np.argwhere(slips(x, y.reshape(len(y), -1), categorical[: x.shape[1]])).tolist()


@pytest.mark.parametrize("slip", [1000, -999, 50, 1e300])
def test_a_lone_slip_is_found_in_its_own_output(slip):
    y = np.c_[Y, np.where(ROWS == 7, slip, Y)]
    y[3] = np.nan
    assert set_aside(X, y) == [[7, 1]]


def test_what_a_column_may_explain_stays():
    y, own = np.where(ROWS == 7, 1000, Y), ROWS == 7
    assert set_aside(np.c_[X, own], y) == set_aside(np.c_[X, X[:, 0] ** 2 + 20 * own], y) == []
    assert set_aside(np.c_[X, np.where(own, 9, ROWS % 9)], y, [False] * 3 + [True]) == []
    assert set_aside(np.c_[X, ROWS < 3], y) == [[7, 0]]
    assert set_aside(X, np.where(ROWS < 2, 1000, Y)) == set_aside(X, 1000.0 * own) == []


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(0, 2, 200),
        lambda rng: rng.pareto(1, 200),
        lambda rng: rng.standard_cauchy(200),
        lambda rng: rng.lognormal(7, 1, 200) * (rng.random(200) < 0.04),
        lambda rng: 1 / (0.02 + rng.random(200) + rng.random(200)),
    ],
)
def test_heavy_tails_claims_and_peaks_stay(draw):
    y = np.stack([draw(np.random.default_rng(seed)) for seed in range(400)], axis=1)
    assert len(set_aside(X, y)) <= 4


def fitted(x, y):
    return ukpjax.fit(x, y, key=jax.random.key(0))


@pytest.mark.parametrize(("count", "lift"), [(8, 50), (2, -1000)])
def test_a_rare_group_is_fitted(count, lift):
    marked, new = np.arange(200) < count, np.c_[RNG.uniform(-1, 1, (50, 2)), np.arange(50) % 2]
    found = fitted(np.c_[X[:, :2], marked], Y + lift * marked).predict(new)
    expected = np.sin(2 * new[:, 0]) + 0.5 * new[:, 1] + lift * new[:, 2]
    np.testing.assert_allclose(found, expected, atol=abs(lift) / 25)


def test_rare_claims_keep_their_mean():
    claims = np.r_[np.zeros(192), 300, 450, 700, 900, 1300, 1800, 2750, 4200]
    found = fitted(X, claims).predict(RNG.uniform(-2, 2, (1000, 3)))
    assert found.mean() == pytest.approx(claims.mean(), rel=0.25)


def test_a_peak_is_fitted():
    x = np.vstack([[0.005, 0.006, 0.5], (X[1:] + 2) / 4])
    y = 1 / (0.02 + x[:, 0] + x[:, 1])
    assert fitted(x, y).predict(x[:1]) == pytest.approx(y[0], rel=0.02)
