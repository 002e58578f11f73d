import dataclasses
import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy.spatial.distance import cdist

from ukpjax import Intervals, plot

POINTS = np.array([[0, 0], [5, 1], [0.3, 0.1], [5, 1.5]])
MATRIX = cdist(POINTS, POINTS)
NAMES = ["_private", r"$\undefined$", "cost $5 or $6", r"a\$b"]
GRID = np.array([1.0, 0.01, 0.1])


def bars(d):
    return Intervals(d, 0 * d, d, (0.9 * d, 1.2 * d), d < 5.1, 100, ())


DRAW = {
    "heatmap": lambda d, **kw: plot.heatmap(d, names=NAMES, **kw),
    "layers": lambda d, **kw: plot.layers(d[:2], other_names=NAMES, **kw),
    "dendrogram": lambda d, **kw: plot.dendrogram(d, names=NAMES, **kw),
    "map": lambda d, **kw: plot.model_map(d, names=NAMES, **kw),
    "groups": lambda d, **kw: plot.model_map(d, groups=NAMES, **kw),
    "lam": lambda d, **kw: plot.against_lam(GRID, d / GRID[:, None, None], names=NAMES, **kw),
    "curves": lambda d, **kw: plot.layer_curves(bars(d[:2]), other_names=NAMES, **kw),
    "ends": lambda d, **kw: plot.task_ends(d[0], NAMES, **kw),
    "inputs": lambda d, **kw: plot.differing_inputs(d[0], NAMES, **kw),
}


@pytest.mark.parametrize("kind", DRAW)
def test_names_are_drawn_as_written_on_the_given_axes(kind):
    figure, ax = pyplot.subplots()
    assert DRAW[kind](MATRIX, ax=ax) is ax
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    drawn = " ".join(ElementTree.fromstring(svg.getvalue()).itertext())
    assert [name for name in NAMES if name not in drawn] == []


@pytest.mark.parametrize("kind", DRAW)
def test_identical_representations_draw_without_a_warning(kind):
    ax = DRAW[kind](0 * MATRIX)
    ax.figure.canvas.draw()
    assert np.isfinite(ax.get_xlim() + ax.get_ylim()).all()


def test_layers_marks_the_nearest_column_of_each_row():
    ax = plot.layers(MATRIX[:2, 2:])
    np.testing.assert_array_equal(ax.images[0].get_array(), MATRIX[:2, 2:])
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("options", "largest"),
    [
        ({"label": "CKA"}, True),
        ({"label": "linear CKA"}, True),
        ({"label": "distance_correlation"}, True),
        ({"label": "1 − CKA"}, False),
        ({"label": "CKA distance"}, False),
        ({"label": "dissimilarity"}, False),
        ({"label": "overlap", "similarity": True}, True),
        ({"label": "negative CKA", "similarity": False}, False),
    ],
)
def test_the_nearest_by_a_similarity_is_the_largest(options, largest):
    ax = plot.layers([[0.2, 0.9, 0.5]], **options)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[largest, 0]])


def test_layer_curves_lie_in_their_bands_and_mark_doubt():
    ax = plot.layer_curves(bars(MATRIX[:, :1]))
    (curve,), (band, dots) = ax.lines, ax.collections
    np.testing.assert_array_equal(curve.get_ydata(), MATRIX[:, 0])
    assert set(band.get_paths()[0].vertices[:, 1]) == {*(0.9 * MATRIX[0]), *(1.2 * MATRIX[0])}
    assert (dots.get_facecolors() == 1).all(axis=1).tolist() == [False, False, False, True]
    (curve,) = plot.layer_curves(bars(MATRIX[:2, 2:]), matched=True).lines
    np.testing.assert_array_equal(curve.get_ydata(), [MATRIX[0, 2], MATRIX[1, 3]])


@pytest.mark.parametrize(
    ("matrix", "drawn"),
    [
        (MATRIX[:3, :3], MATRIX[[0, 0, 1], [1, 2, 2]]),
        (MATRIX[:2, 2:], MATRIX[:2, 2:]),  # Square, but of two sets.
        (MATRIX[:1, 1:], MATRIX[:1, 1:]),
        (MATRIX[:1, 1:2], MATRIX[:1, 1:2]),
    ],
)
def test_every_pair_is_drawn_against_lam_once(matrix, drawn):
    ax = plot.against_lam(GRID, matrix / GRID[:, None, None])
    assert [curve.get_ydata()[-1] for curve in ax.lines] == drawn.ravel().tolist()


def test_a_task_is_shown_by_its_two_ends():
    task = [0.1, -0.7, 0.6, 0.0, -0.2, 0.3]
    ax = plot.task_ends(task, "abcdef", count=2)
    assert [label.get_text() for label in ax.get_yticklabels()] == list("cfeb")
    ax = plot.task_ends(task, np.eye(6).reshape(6, 2, 3), count=1)
    assert [bar.get_height() for bar in ax.patches] == [0.6, -0.7]
    assert [inset.images[0].get_array().argmax() for inset in ax.child_axes] == [2, 1]


def test_dendrogram_joins_near_pairs_at_their_distance():
    ax = plot.dendrogram(MATRIX, names="abcd")
    leaves = [label.get_text() for label in ax.get_yticklabels()]
    joins = {line.get_xdata().max(): line.get_ydata() for line in ax.lines}
    assert {leaves[int(y)] for y in joins[MATRIX[1, 3]]} == {"b", "d"}


def test_map_reproduces_planar_distances():
    placed = plot.model_map(MATRIX).collections[0].get_offsets()
    np.testing.assert_allclose(cdist(placed, placed), MATRIX, atol=1e-9)


def test_curves_follow_increasing_lam():
    (curve,) = plot.against_lam(GRID, [1, 3, 2]).lines
    np.testing.assert_array_equal(curve.get_xydata(), [[0.01, 3], [0.1, 2], [1, 1]])


def test_images_stand_above_their_shares():
    images = np.random.default_rng(0).normal(size=(4, 3, 5, 5))
    ax = plot.differing_inputs([1, 4, 2, 3], images, count=2)
    assert [bar.get_height() for bar in ax.patches] == [40, 30]
    shown = ax.child_axes[1].images[0].get_array()
    assert np.corrcoef(shown.ravel(), np.moveaxis(images[3], 0, -1).ravel())[0, 1] > 0.999


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.heatmap(MATRIX[:2]), "use `layers`"),
        (lambda: plot.heatmap(MATRIX[None]), "one slice"),
        (lambda: plot.heatmap(MATRIX, names="ab"), "2 entries for 4"),
        (lambda: plot.dendrogram(MATRIX * np.nan), r"not finite at \[0, 0\]"),
        (lambda: plot.dendrogram(1 / (1 + MATRIX)), "as a similarity is"),
        (lambda: plot.model_map(1 / (1 + MATRIX)), "as a similarity is"),
        (lambda: plot.layer_curves(bars(MATRIX[:2]), matched=True), "as many layers"),
        (lambda: plot.task_ends(MATRIX), r"tasks\[0\]"),
        (lambda: plot.against_lam(GRID, MATRIX), "expected"),
        (lambda: plot.differing_inputs([1, 2], "abc"), "3 entries"),
    ],
)
def test_mistakes_are_named(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def words(ax):
    ax.figure.canvas.draw()
    return " ".join(text.get_text() for text in ax.figure.findobj(matplotlib.text.Text))


@pytest.mark.parametrize("kind", ["heatmap", "layers", "dendrogram", "map", "lam"])
def test_a_relative_distance_is_called_so(kind):
    assert "relative UKP distance" in words(DRAW[kind](MATRIX, relative=True))


def test_axes_name_their_models():
    ax = DRAW["layers"](MATRIX, models=["student", "teacher"])
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("student", "teacher")
    assert "relative" not in words(ax)
    found = dataclasses.replace(bars(MATRIX), measure="relative gulp")
    ax = plot.layer_curves(found, models=["student", "teacher"])
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("relative gulp", "student, against teacher")
