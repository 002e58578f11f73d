import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import ukpjax
from tests import oracles
from ukpjax import kernels

REPS = [oracles.layer(31, width, seed) for seed, width in enumerate([4, 9, 4, 9, 9])]
STACK = np.stack([oracles.layer(31, 4, seed) for seed in range(7)])


def table(reps, others, **options):
    return np.array([[oracles.distance(a, b, **options) for b in others] for a in reps])


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({}, {}),
        ({"method": "eigh"}, {}),
        ({"kernel": kernels.Linear(), "method": "covariance"}, {"gram": oracles.linear}),
        ({"norm": "operator"}, {"norm": 2}),
        ({"rank": 31}, {}),
    ],
)
def test_different_widths(options, theirs):
    found = np.asarray(ukpjax.pairwise(REPS, **options))
    np.testing.assert_allclose(found, table(REPS, REPS, **theirs), rtol=1e-3)
    assert (found == found.T).all()


def test_threads_share_an_odd_number_of_representations(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    reps = [oracles.layer(520, 4, seed) for seed in range(9)]
    smoothers = np.array([oracles.smoother(x).ravel() for x in reps])
    np.testing.assert_allclose(ukpjax.pairwise(reps), cdist(smoothers, smoothers), rtol=1e-4)


def test_one_set_against_another_on_a_grid():
    lams = [0.01, 0.3]
    found = ukpjax.pairwise(STACK[:2], dict(enumerate(REPS[1:4])), lam=lams)
    expected = [table(STACK[:2], REPS[1:4], lam=lam) for lam in lams]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("others", [None, STACK[4:]])
def test_a_memory_limit_changes_nothing(others, capsys):
    found = ukpjax.pairwise(STACK, others, memory_limit=42_000, progress=True)
    np.testing.assert_allclose(found, table(STACK, STACK if others is None else others), atol=1e-5)
    assert "100%" in capsys.readouterr().err


def test_doubt_that_the_limit_leaves_no_room_to_settle_is_refused():
    reps = [*STACK[:6], oracles.nearby(STACK[0], 1e-6)]
    with pytest.raises(ValueError, match="too little memory"):
        ukpjax.pairwise(reps, memory_limit=42_000)


def test_masked_gradients_match_finite_differences(x64):
    rng, keep = np.random.default_rng(0), np.arange(31) % 4 > 0
    reps, weights = STACK[:3].astype(float), rng.random((3, 3))
    direction = rng.normal(size=reps.shape)
    total = jax.jit(jax.grad(lambda x: (weights * ukpjax.pairwise(x, mask=keep)).sum()))
    gradient = total(np.where(keep[:, None], reps, np.nan))
    slope = oracles.slope(lambda x: np.sum(weights * table(*[x[:, keep]] * 2)), reps, direction)
    assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6)


def test_vmap_over_sets():
    sets = STACK[:6].reshape(2, 3, 31, 4)
    found = jax.jit(jax.vmap(ukpjax.pairwise))(sets)
    np.testing.assert_allclose(found, [table(reps, reps) for reps in sets], rtol=1e-4)


@pytest.mark.parametrize(
    ("reps", "options", "message"),
    [
        ([], {}, "`reps` is empty"),
        (REPS[0], {}, "Put a single representation in a list"),
        ({"good": REPS[0], "bad": REPS[0] + np.inf}, {}, r"reps\['bad'\]` holds NaN"),
        (REPS, {"memory_limit": 1000}, "`memory_limit` allows.*fingerprint"),
        (REPS, {"mesh": 4}, "`mesh` is a int"),
    ],
)
def test_refusals(reps, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ukpjax.pairwise(reps, **options)


@pytest.mark.parametrize(
    ("kernel", "gram"), [(None, oracles.gaussian), (kernels.Linear(), oracles.linear)]
)
def test_references_bring_their_settings(kernel, gram):
    frozen = ukpjax.reference(REPS[0], kernel=kernel, lam=0.1)
    found = ukpjax.pairwise([REPS[1], frozen, REPS[2]])
    plain = [REPS[1], REPS[0], REPS[2]]
    np.testing.assert_allclose(found, table(plain, plain, lam=0.1, gram=gram), rtol=1e-3)
    with pytest.raises(ValueError, match="`lam` was fixed"):
        ukpjax.pairwise([frozen], [REPS[1]], lam=0.2)


def test_a_stack_of_references_is_not_saved_as_one(tmp_path):
    stack = jax.tree.map(lambda x: x[None], ukpjax.reference(np.eye(4)))
    with pytest.raises(TypeError, match="stack of references"):
        ukpjax.save(tmp_path / "stack", stack)
