"""Pictures of the matrices that `pairwise` returns."""

import itertools
import re

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.cluster import hierarchy

from ukpjax._inference.reports import Intervals
from ukpjax.plot._canvas import Names, axes, labels, legend, listing, text_room

_MARKERS = "osD^vP"
_MOST_ANNOTATED = 12
_MOST_NAMED = 10  # Curves in a legend: as many as there are colours.
_SIMILARITY = re.compile(r"(?i)([a-z]+[ _-])*(cka|(sv|pw)?cca|rsa|knn|similarity|correlation)")


def heatmap(
    distances: ArrayLike,
    *,
    names: Names = None,
    label: str = "UKP distance",
    relative: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Colour the (M, M) result of `pairwise(reps)`."""
    matrix = _square(distances)
    ticks = labels(names, len(matrix))
    ax = _colour_cells(matrix, ticks, ticks, _label(label, relative), ax)
    if len(matrix) <= _MOST_ANNOTATED:
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if value <= matrix.min() + 0.55 * np.ptp(matrix) else "black"
            ax.text(column, row, f"{value:.3g}", ha="center", va="center", size=7, color=colour)
    return ax


def layers(
    distances: ArrayLike,
    *,
    names: Names = None,
    other_names: Names = None,
    models: Names = None,
    label: str = "UKP distance",
    relative: bool = False,
    similarity: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colour the (M, N) result of `pairwise(reps, others)`, with a dot on each row's nearest.

    `models` are two names, for the rows' axis and the columns'. With `similarity` the nearest is
    the largest, as it is by default if `label` names a similarity, such as "linear CKA".
    """
    matrix = _finite(distances, "M, N")
    rows, columns = labels(names, len(matrix)), labels(other_names, matrix.shape[1], "other_names")
    ax = _colour_cells(matrix, rows, columns, _label(label, relative), ax)
    if models is not None:
        ax.set(**dict(zip(["ylabel", "xlabel"], labels(models, 2, "models"), strict=True)))
    largest = _SIMILARITY.fullmatch(label) if similarity is None else similarity
    nearest = matrix.argmax(axis=1) if largest else matrix.argmin(axis=1)
    ax.scatter(nearest, range(len(matrix)), s=24, c="white", edgecolors="black")
    return ax


def layer_curves(
    found: Intervals,
    *,
    names: Names = None,
    other_names: Names = None,
    models: Names = None,
    matched: bool = False,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw `intervals(layers, others)`: a banded curve for each of `others`, hollow if not sound.

    `matched` draws one curve instead, of layers at equal depths. `models` are as in `layers`.
    """
    if not isinstance(found, Intervals):
        raise TypeError(f"`found` is a {type(found).__name__}. Pass what `intervals` returns.")
    fields = np.array([_finite(found.corrected, "M, N", "found"), *found.interval, found.sound])
    if matched and fields.shape[1] != fields.shape[2]:
        raise ValueError(
            f"`matched=True` needs as many layers on each side, but there are {fields.shape[1:]}."
        )
    curves = fields.diagonal(axis1=1, axis2=2)[None] if matched else np.moveaxis(fields, 2, 0)
    ticks, depth = labels(names, fields.shape[1]), np.arange(fields.shape[1])
    ax, lines = axes(ax, max(7, 0.3 * len(ticks)), 4), []
    for middle, low, high, sound in curves:
        lines += ax.plot(depth, middle)
        colour = lines[-1].get_color()
        ax.fill_between(depth, low, high, color=colour, alpha=0.25, linewidth=0)
        faces = [colour if trusted else "white" for trusted in sound]
        ax.scatter(depth, middle, s=20, facecolors=faces, edgecolors=colour, zorder=3)
    if other_names is not None and not matched:
        legend(ax, lines, labels(other_names, len(lines), "other_names"))
    ax.set_xticks(depth, ticks, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(ylabel=found.measure if label is None else label)
    if models is not None:
        ax.set(xlabel="{}, against {}".format(*labels(models, 2, "models")))
    return ax


def dendrogram(
    distances: ArrayLike,
    *,
    names: Names = None,
    linkage: str = "average",
    label: str = "UKP distance",
    relative: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the tree that `scipy.cluster.hierarchy.linkage` finds in `pairwise(reps)`."""
    matrix = _metric(distances)
    leaves = labels(names, len(matrix))
    tree = hierarchy.linkage(matrix[np.triu_indices(len(matrix), 1)], linkage)
    # The limits are set here because SciPy's coincide, with a warning, when every distance is 0.
    drawing = hierarchy.dendrogram(tree, no_plot=True, above_threshold_color="grey")
    ax = listing(ax, [leaves[i] for i in drawing["leaves"]])
    for x, y, colour in zip(*(drawing[k] for k in ("dcoord", "icoord", "color_list")), strict=True):
        ax.plot(x, (np.array(y) - 5) / 10, color=colour)  # SciPy puts leaves at 5, 15, 25, ...
    ax.set(xlim=(0, 1.05 * tree[:, 2].max() or 1), xlabel=_label(label, relative))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def model_map(
    distances: ArrayLike,
    *,
    names: Names = None,
    groups: Names = None,
    relative: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Place the result of `pairwise(reps)` in the plane by classical multidimensional scaling.

    Trust it as far as the axes' shares add up to 100%. `groups` set colours and markers.
    """
    m = len(matrix := _metric(distances))
    centre = np.eye(m) - 1 / m
    variances, directions = np.linalg.eigh(-0.5 * centre @ matrix**2 @ centre)
    variances, directions = np.maximum(variances[::-1], 0), directions[:, ::-1]
    points = directions[:, :2] * np.sqrt(variances[:2])
    shares = variances / (variances.sum() or 1)

    ax = axes(ax, 6, 4.5)
    membership = np.array(labels([""] * m if groups is None else groups, m, "groups"))
    kinds = list(dict.fromkeys(membership))
    dots = [
        ax.scatter(*points[membership == kind].T, marker=marker)
        for kind, marker in zip(kinds, itertools.cycle(_MARKERS))
    ]
    if groups is not None:
        legend(ax, dots, kinds)
    if names is not None:
        near = np.linalg.norm(points[:, None] - points, axis=2) < 0.03 * np.ptp(points)
        lines = np.tril(near, -1).sum(axis=1)  # Names of points that coincide are stacked.
        for name, point, line in zip(labels(names, m), points, lines, strict=True):
            offset = (0, 5 + 10 * line)
            ax.annotate(name, point, offset, textcoords="offset points", ha="center", size=8)
    if relative:
        ax.set(title=_label("UKP distance", relative))
    ax.margins(0.15)
    ax.set_aspect("equal", adjustable="datalim")
    ax.set(xlabel=f"{shares[0]:.0%} of variance", ylabel=f"{shares[1]:.0%} of variance")
    return ax


def against_lam(
    lam: ArrayLike,
    distances: ArrayLike,
    *,
    names: Names = None,
    other_names: Names = None,
    relative: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw each pair's distance against λ, from `distance` or `pairwise` on the grid `lam`."""
    grid, values = np.asarray(lam, float), np.asarray(distances, float)
    if grid.ndim != 1 or values.shape[:1] != grid.shape or values.ndim not in (1, 3):
        raise ValueError(
            f"`lam` has shape {grid.shape} and `distances` {values.shape}; expected (L,), and (L,) "
            "or (L, M, N). Pass the grid that the distances were computed with."
        )
    order, pairs = np.argsort(grid), []
    if values.ndim == 3:
        (_, m, k), slack = values.shape, 1e-3 * np.abs(values).max()
        within = other_names is None and m == k > 1 and np.allclose(values, values.mT, 0, slack)
        within = within and np.allclose(values.diagonal(axis1=1, axis2=2), 0, 0, slack)
        rows, columns = np.triu_indices(m, 1) if within else np.indices((m, k)).reshape(2, -1)
        left = labels(names, m)
        right = left if within else labels(other_names, k, "other_names")
        pairs = [f"{left[i]} – {right[j]}" for i, j in zip(rows, columns, strict=True)]
        values = values[:, rows, columns]
    ax = axes(ax, 7, 4)
    curves = ax.plot(grid[order], values[order], marker=".")
    if 0 < len(pairs) <= _MOST_NAMED:
        legend(ax, curves, pairs)
    scale = "log" if (values > 0).any() else "linear"
    ax.set(xscale="log", yscale=scale, xlabel="λ", ylabel=_label("UKP distance", relative))
    return ax


def _label(label: str, relative: bool) -> str:
    return f"relative {label} (1 is unrelated)" if relative else label


def _colour_cells(
    matrix: np.ndarray, rows: list[str], columns: list[str], label: str, ax: Axes | None
) -> Axes:
    cell = 0.45 if max(matrix.shape) <= _MOST_ANNOTATED else 0.2
    width = max(2.5, cell * len(columns)) + text_room(rows) + 1.5
    ax = axes(ax, width, max(2.5, cell * len(rows)) + 0.7 * text_room(columns) + 0.5)
    image = ax.imshow(matrix, cmap="viridis", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=label)
    ax.set_yticks(range(len(rows)), rows)
    ax.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    return ax


def _finite(distances: ArrayLike, shape: str, name: str = "distances") -> np.ndarray:
    matrix = np.asarray(distances, float)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(
            f"`{name}` has shape {matrix.shape}, not ({shape}). Of a λ grid, pick one slice."
        )
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(f"`{name}` is not finite at [{row}, {column}]; leave that pair out.")
    return matrix


def _square(distances: ArrayLike, least: int = 1) -> np.ndarray:
    matrix = _finite(distances, "M, M")
    if matrix.shape[0] != matrix.shape[1] or len(matrix) < least:
        raise ValueError(
            f"`distances` has shape {matrix.shape}, not (M, M) with M ≥ {least}. "
            "To draw one set against another, use `layers`."
        )
    return matrix


def _metric(distances: ArrayLike) -> np.ndarray:
    matrix = _square(distances, least=2)
    if matrix.diagonal().mean() > matrix.mean() + 1e-4:
        raise ValueError(
            "`distances` is largest on its diagonal, as a similarity is. Pass a distance, such as "
            "`1 - cka`."
        )
    return matrix
