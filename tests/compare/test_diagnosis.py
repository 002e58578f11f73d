import numpy as np
import pytest
from sklearn.datasets import load_digits

import ukpjax
from tests import oracles
from ukpjax import kernels

DIGITS = load_digits().data


def test_intervals_cover_the_population_value():
    # Samples are drawn with replacement, so the value on all the rows is their exact limit.
    a, b = oracles.layer(1000, 6, 0), oracles.layer(1000, 9, 1)
    limit, rng = oracles.distance(a, b, 0.1), np.random.default_rng(0)
    found = [ukpjax.diagnose(a[r], b[r], lam=0.1) for r in rng.integers(1000, size=(300, 150))]
    sound = [report for report in found if report.sound]
    assert len(sound) > 290
    assert 0.90 <= np.mean([r.interval[0] <= limit <= r.interval[1] for r in sound]) <= 0.98
    spread = np.std([report.distance for report in found])
    assert np.mean([r.standard_error for r in found]) == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (64, {"lam": 1e-4}, "fits any labels"),
        (64, {"lam": 1e-2}, "too few"),
        (64, {"kernel": kernels.Gaussian(0.05)}, "nearly the identity"),
        (150, {"lam": 1e-3}, "biased"),
    ],
)
def test_collapsed_estimates_are_named(rows, options, message):
    a, b = DIGITS[:rows], DIGITS[:rows, :32]
    report = ukpjax.diagnose(a, b, **options)
    assert not report.sound
    assert message in str(report)


def test_the_report_holds_the_distance_and_the_dimensions():
    a, b = DIGITS[:150], DIGITS[:150, :32]
    report = ukpjax.diagnose(a, b)
    assert report.distance == pytest.approx(oracles.distance(a, b), rel=1e-4)
    traces = [np.trace(oracles.smoother(x)) for x in (a, b)]
    assert report.effective_dimension == pytest.approx(traces, rel=1e-4)
