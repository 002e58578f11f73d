from functools import partial

import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax import kernels

TARGET = oracles.layer(128, 8, 0) * np.float32([3, 3, 1, 1, 1, 1, 1, 1])
GRID = {"lam": [1e-3, 1.0], "lengthscale": [1.0, 2.0]}


def test_more_noise_is_further_at_every_setting(capsys):
    reps = {noise: oracles.nearby(TARGET, noise) for noise in (0.5, 0.1)}
    found = ukpjax.ranking(TARGET, reps, progress=True, **GRID)
    assert "factorising" in capsys.readouterr().err
    assert found.stable and found.order == (0.1, 0.5)
    expected = oracles.distance(
        TARGET, reps[0.5], 1e-3, gram=partial(oracles.gaussian, lengthscale=2)
    )
    assert found.distances[1, 0, 0] == pytest.approx(expected, rel=1e-3)


def test_a_swap_is_reported_with_its_settings():
    # One keeps only the leading directions, which large λ sees. The other keeps all, reweighted.
    reps = {"coarse": TARGET * (np.arange(8) < 3), "even": TARGET / TARGET.std(axis=0)}
    found = ukpjax.ranking(TARGET, reps, **GRID)
    ((pair, settings),) = found.swaps.items()
    assert not found.stable and pair == found.order
    assert settings == [(scale, 1e-3 if pair[0] == "coarse" else 1.0) for scale in (1.0, 2.0)]
    assert "holds at 2 of 4 resolved settings: not stable" in str(found)


def test_ties_are_no_swaps_and_collapsed_settings_do_not_count():
    other = oracles.layer(128, 8, 1)
    found = ukpjax.ranking(TARGET, [other, 3 * other], lam=GRID["lam"], lengthscale=[1e-3, 1.0])
    assert found.stable
    assert found.resolved.tolist() == [[False, False], [True, True]]
    assert "With lengthscale=0.001: The Gram matrix" in str(found)
    assert not ukpjax.ranking(TARGET, [other, 3 * other], lam=GRID["lam"], lengthscale=1e-3).stable


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="lengthscale is fixed"):
        ukpjax.ranking(TARGET, [TARGET, TARGET], kernel=kernels.Gaussian())
    with pytest.raises(ValueError, match="at least two"):
        ukpjax.ranking(TARGET, [TARGET])
    with pytest.raises(ValueError, match="`lengthscale` must be positive"):
        ukpjax.ranking(TARGET, [TARGET, TARGET], lengthscale=[0, 1])
