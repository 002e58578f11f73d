import re
from functools import partial

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import ukpjax
from tests import oracles
from ukpjax import kernels

DIGITS = np.float32(load_digits().data)


def test_intervals_cover_the_population_value():
    # Samples are drawn with replacement, so the value on all the rows is their exact limit.
    a, b = oracles.layer(1000, 6, 0), oracles.layer(1000, 6, 1)
    limit, rng = oracles.distance(a, b, 0.1), np.random.default_rng(0)
    draws = rng.integers(1000, size=(200, 128))
    found = [ukpjax.diagnose(a[rows], b[rows], lam=0.1, splits=8) for rows in draws]
    sound = [report for report in found if report.sound]
    assert len(sound) > 195
    assert 0.92 <= np.mean([r.interval[0] <= limit <= r.interval[1] for r in sound]) <= 0.98
    spread = np.std([report.distance for report in found])
    assert np.mean([r.standard_error for r in found]) == pytest.approx(spread, rel=0.2)
    assert np.mean([r.distance for r in found]) < limit - spread
    assert np.mean([r.corrected for r in found]) == pytest.approx(limit, abs=0.3 * spread)
    assert found[0].corrected == pytest.approx(np.mean(found[0].interval))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (98, {"lam": 1e-4}, "fits any labels"),
        (98, {"lam": 1.0}, "too few for an error bar. Use about 100 rows."),
        (98, {"kernel": kernels.Gaussian(0.05)}, "nearly the identity"),
        (128, {"lam": 1e-3}, "biased"),
    ],
)
def test_collapsed_estimates_are_named(rows, options, message):
    a, b = DIGITS[:rows], DIGITS[:rows, :32]
    report = ukpjax.diagnose(a, b, **options)
    assert not report.sound
    assert message in str(report)


def test_huge_rows_are_not_sound_under_the_plain_scaling():
    a = DIGITS[:128] + 500 * np.float32(np.arange(128) % 16 == 0)[:, None]
    assert ukpjax.diagnose(a, DIGITS[:128, :32], lam=0.1).sound
    report = ukpjax.diagnose(a, DIGITS[:128, :32], lam=0.1, normalize=True)
    assert not report.sound
    assert "8 of 128 rows" in report.problems[0]


def test_a_median_on_some_of_the_rows_is_not_sound(monkeypatch):
    monkeypatch.setattr("ukpjax._inference.measuring.MEDIAN_ROWS", 120)
    report = partial(ukpjax.diagnose, DIGITS[:128], DIGITS[:128, :32], lam=0.1, normalize="median")
    assert report(mask=np.arange(128) < 120).sound
    assert "misses the noise" in report().problems[0]


@pytest.mark.parametrize(("rows", "lam"), [(98, 1e-2), (128, 1e-2), (128, 3e-3)])
def test_the_advised_rows_are_enough_and_not_twice_that(rows, lam):
    (problem,) = ukpjax.diagnose(DIGITS[:rows], DIGITS[:rows, :32], lam=lam).problems
    advised = int(re.search(r"Use about ([\d,]+) rows", problem)[1].replace(",", ""))
    dimension = np.trace(oracles.smoother(DIGITS[:advised], lam))
    assert advised / 20 < dimension <= advised / 10


def test_the_report_holds_the_distance_and_the_dimensions():
    a, b = DIGITS[:128], DIGITS[:128, :32]
    report = ukpjax.diagnose(a, b)
    assert report.distance == pytest.approx(oracles.distance(a, b), rel=1e-4)
    traces = [np.trace(oracles.smoother(x)) for x in (a, b)]
    assert report.effective_dimension == pytest.approx(traces, rel=1e-4)


def test_masked_rows_count_as_dropped():
    keep = np.arange(128) % 9 > 0
    a, b = np.where(keep[:, None], DIGITS[:128], np.nan), DIGITS[:128, :32]
    masked, dropped = ukpjax.diagnose(a, b, mask=keep), ukpjax.diagnose(a[keep], b[keep])
    assert masked.rows == dropped.rows
    assert masked.interval == pytest.approx(dropped.interval, rel=1e-4)


def test_copies_in_groups_give_the_error_of_the_originals():
    rows = np.repeat(np.arange(64), 2)
    a, b, names = DIGITS[rows], DIGITS[rows, :32], [f"image {i}" for i in rows]
    single = ukpjax.diagnose(a[::2], b[::2], lam=1.0)
    grouped = ukpjax.diagnose(a, b, lam=1.0, groups=names)
    assert grouped.standard_error == pytest.approx(single.standard_error, rel=1e-3)
    assert grouped.problems == ("64 groups are too few for an error bar. Use about 200 rows.",)


def test_rows_too_few_to_quarter_give_a_finite_report():
    report = ukpjax.diagnose(DIGITS[:128], DIGITS[:128, :32], mask=np.arange(128) < 4)
    assert not report.sound
    assert np.isfinite(report.interval).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "between 0 and 1"),
        ({"splits": 1}, "at least 2"),
        ({"groups": [1, 2]}, "one entry per row"),
        ({"groups": np.arange(128) % 3}, "halves of the groups, and there are 3"),
        ({"lam": [0.1]}, "`diagnose` takes one `lam`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ukpjax.diagnose(DIGITS[:128], DIGITS[:128, :32], **options)


def test_tracing_is_refused():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(ukpjax.diagnose)(DIGITS[:128], DIGITS[:128])
