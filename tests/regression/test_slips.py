"""Only a lone slip is set aside."""

import numpy as np
import pytest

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
