import types

import numpy as np
import pytest
from matplotlib import pyplot

from ukpjax import kernels, plot
from ukpjax._door import Schema
from ukpjax._regression.model import Candidate


def candidate(theta, l1, code_length):
    kernel = kernels.Dictionary([kernels.Linear(), kernels.Gaussian(), kernels.Matern12()], theta)
    return Candidate(kernel, 0.1, l1, np.count_nonzero(theta), code_length, 0.0)


def test_path_joins_the_penalties_and_stars_the_models_own_terms():
    path = [
        candidate([1, 1, 1], 0.0, 15),
        candidate([1, 0, 1], 0.1, 10),
        candidate([0, 0, 1], 0.2, 30),
        candidate([1, 1, 0], None, 12),
        candidate([0, 1, 0], None, 9),
        candidate([1, 0, 0], None, np.inf),
    ]
    ax = pyplot.subplots()[1]
    assert plot.l1_path(types.SimpleNamespace(path=path, kernel=path[2].kernel), ax=ax) is ax
    line, others, star = (line.get_xydata().tolist() for line in ax.lines)
    assert (line, others, star) == ([[3, 6], [2, 1], [1, 21], [1, 0]], [[2, 3]], [[1, 21]])


@pytest.mark.parametrize("steps", [1, 30, 200])
def test_running_mean_of_a_straight_line_lies_on_it(steps):
    _, mean = plot.history(2.0 * np.arange(steps)).lines
    np.testing.assert_allclose(mean.get_ydata(), 2 * mean.get_xdata())


def with_effect(kind, values, mean):
    schema = Schema(("$a$",), (kind,), ((),), (None,), ("float64",))
    return types.SimpleNamespace(schema=schema, effect=lambda _: (values, mean, 1 + 0 * mean))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("number", float), ("date", "M8[D]"), ("duration", "m8[D]")]
)
def test_an_effect_has_a_line_and_a_band_for_each_output(kind, dtype):
    mean = np.array([[0.0, 10], [1, 20], [2, 30]])
    ax = plot.effect(with_effect(kind, np.arange(3).astype(dtype), mean), "$a$")
    ax.figure.canvas.draw()
    for line, band, own in zip(ax.lines, ax.collections, mean.T, strict=True):
        np.testing.assert_array_equal(line.get_xydata(), np.c_[range(3), own])
        heights = band.get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == (own[0] - 1.96, own[-1] + 1.96)
    assert ax.get_xlabel().startswith(r"\$a\$")


@pytest.mark.parametrize(
    ("count", "shown"), [(3, [0, 1, 2]), (40, [*range(39, 24, -1), *range(14, -1, -1)])]
)
def test_levels_keep_their_order_or_show_their_extremes(count, shown):
    levels = np.array([f"l{i}" for i in range(count)], object)
    ax = plot.effect(with_effect("category", levels, -np.arange(count, dtype=float)), 0)
    assert [label.get_text() for label in ax.get_yticklabels()] == levels[shown].tolist()
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), -np.array(shown))
