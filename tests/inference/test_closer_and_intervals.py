from functools import partial

import numpy as np
import pytest
from scipy.optimize import brentq

import ukpjax
from tests import oracles
from ukpjax import measures
from ukpjax._inference.runs import in_runs
from ukpjax._inference.subsamples import limits

POPULATION = [oracles.layer(500, 8, seed) for seed in range(3)]
TARGET, A, B = (x[:128] for x in POPULATION)
NEAR = oracles.nearby(TARGET, 0.3)
closer, intervals = (partial(f, splits=8) for f in (ukpjax.closer, ukpjax.intervals))


def test_closer_keeps_its_level_when_unlike_representations_tie():
    target, a, _ = POPULATION
    tie = oracles.distance(target, a, 0.1)
    noise = brentq(lambda s: oracles.distance(target, oracles.nearby(target, s), 0.1) - tie, 0, 9)
    b, draws = (
        oracles.nearby(target, noise),
        np.random.default_rng(0).integers(500, size=(200, 128)),
    )
    found = [closer(target[r], a[r], b[r], lam=0.1) for r in draws]
    assert 0.02 <= np.mean([one.p_value < 0.05 for one in found]) <= 0.08
    assert all((one.p_value < 0.05) == (np.prod(one.interval) > 0) for one in found)


def test_the_difference_is_positive_when_a_is_closer():
    found, mirrored = (
        closer(TARGET, NEAR, B, lam=0.1),
        closer(TARGET, B, NEAR, lam=0.1),
    )
    expected = oracles.distance(TARGET, B, 0.1) - oracles.distance(TARGET, NEAR, 0.1)
    assert found.difference == pytest.approx(expected, rel=1e-4)
    assert (mirrored.corrected, mirrored.p_value) == pytest.approx(
        (-found.corrected, found.p_value)
    )
    assert found.sound and found.p_value < 1e-6
    assert "`a` is closer" in str(found) and "`b` is closer" in str(mirrored)


def test_rounding_is_no_evidence():
    assert closer(TARGET, A, A, lam=0.1).p_value == 1
    found = closer(TARGET, A, 3 * A[:, ::-1], lam=0.1)
    assert found.sound and found.p_value > 0.5


def test_a_similarity_is_turned_round_and_has_intervals():
    table = intervals([TARGET], [NEAR, B], measure="cka")
    np.testing.assert_allclose(table.value, measures.pairwise([TARGET], [NEAR, B]), rtol=1e-6)
    found = closer(TARGET, NEAR, B, measure="cka")
    assert found.difference == pytest.approx(table.value[0, 0] - table.value[0, 1])
    assert found.interval[0] > 0
    samples = np.random.default_rng(0).integers(500, size=(200, 128))
    values = [
        measures.pairwise([POPULATION[0][r]], [x[r] for x in POPULATION[1:]]) for r in samples
    ]
    assert table.standard_error[0, 1] == pytest.approx(np.std(values, axis=0)[0, 1], rel=0.4)


def test_each_entry_of_a_grid_is_judged_as_it_would_be_alone():
    found = intervals([TARGET, A, B], lam=[1e-3, 0.1])
    alone = intervals([TARGET], [A, B], lam=0.1)
    for ours, theirs in zip(found.interval, alone.interval, strict=True):
        np.testing.assert_allclose(ours[1, :1, 1:], theirs, rtol=1e-4)
    assert found.sound[1].all() and not found.sound[0].any()
    assert "too large for 128 rows" in str(found)


def test_near_pairs_are_redone_in_float64_on_the_parts_too():
    # So near, distances and their errors are in proportion to the noise.
    near = [oracles.nearby(TARGET, noise) for noise in (1e-3, 1e-5)]
    errors = intervals([TARGET], near, lam=0.1).standard_error[0]
    assert errors[0] == pytest.approx(100 * errors[1], rel=0.02)


def test_what_a_measure_cannot_do_on_parts_is_named():
    with pytest.raises(ValueError, match=r"needs `mutual_knn` on parts of 64 rows\. `k=70`"):
        intervals([TARGET], [A], measure="mutual_knn", k=70)
    with pytest.raises(ValueError, match="`measure` must be one of 'ukp'"):
        closer(TARGET, A, B, measure="CKA")


def test_other_measures_need_more_rows_and_a_cca_is_refused():
    few = intervals([TARGET], [A], measure="cka")
    assert not few.sound.any() and "Use about 200 rows" in str(few)
    many = [x[:256] for x in POPULATION[:2]]
    assert intervals(many[:1], many[1:], measure="cka").sound.all()
    for measure in "cca", "svcca", "pwcca":
        with pytest.raises(ValueError, match=r"no error bar that covers.*`gulp`"):
            intervals(many[:1], many[1:], measure=measure)


def runs(rng, rows, length, share, width):
    """Rows whose `share` of the variance is common to a run."""
    common = np.repeat(rng.normal(size=(rows // length, width)), length, axis=0)
    return share**0.5 * common + (1 - share) ** 0.5 * rng.normal(size=(rows, width))


@pytest.mark.parametrize(
    ("length", "share", "width"), [(20, 0.99, 8), (20, 0.15, 8), (2, 0.5, 8), (10, 0.7, 1)]
)
def test_runs_are_found_even_among_huge_rows(length, share, width):
    rng = np.random.default_rng(0)
    for size in np.geomspace(1, 1e6, 50):
        x = runs(rng, 400, length, share, width)
        x[::20] += size
        assert in_runs(x)


def test_independent_rows_are_seldom_taken_for_runs():
    rng = np.random.default_rng(0)
    kinds = [rng.standard_cauchy, partial(rng.poisson, 0.05), rng.exponential]
    assert sum(in_runs(1.0 * f(size=(200, d))) for f in kinds for d in (1, 30) * 300) <= 2


def test_runs_are_not_sound_without_their_groups():
    x = runs(np.random.default_rng(0), 128, 4, 0.99, 8)
    a, b = np.float32(x), np.float32(np.tanh(x))
    found = intervals([TARGET], [a, b], lam=0.1)
    assert not found.sound.any() and "`others[0]` come in runs" in str(found)
    assert intervals([TARGET], [a, b], lam=0.1, groups=range(128)).sound.all()
    by_hand = intervals([TARGET], [a, b], lam=0.1, groups=np.arange(128) // 4)
    target, *others = (x.reshape(32, 4, 8) for x in (TARGET, a, b))
    by_mask = intervals([target], others, lam=0.1, mask=np.ones((32, 4)))
    np.testing.assert_allclose(by_mask.standard_error, by_hand.standard_error, rtol=1e-4)
    assert "32 groups are too few" in str(by_mask)


def test_a_parabola_is_extrapolated_exactly():
    sizes = [400.0, 200.0, 100.0]
    values = [2 - 30 / (n + 7) + 500 / (n + 7) ** 2 for n in sizes]
    line, parabola = limits(values, sizes, 7)
    assert parabola == pytest.approx(2, rel=1e-12)
    assert line == pytest.approx(2 - 500 / (407 * 207))
