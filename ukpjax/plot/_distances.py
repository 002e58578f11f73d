"""Pictures of the matrices that `pairwise` returns."""

import itertools
import re
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.cluster import hierarchy

from ukpjax._inference.intervals import Intervals
from ukpjax.plot._canvas import axes, labels, legend, text_room

Names = Iterable[object] | None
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
    """Colour an (M, M) matrix. Up to 12 representations, each cell also shows its value.

    Args:
        distances: The result of `pairwise(reps)`.
        names: One per representation. A dict gives its keys.
        label: What the colour bar measures.
        relative: Whether `pairwise` was given `relative=True`, which the label then says.
    """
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
    """Colour one model's layers (rows) against another's, with a dot on each row's nearest.

    Args:
        distances: The (M, N) result of `pairwise(reps, others)`.
        names: M names for the rows. A dict, such as `ukpjax.torch.activations` returns, gives
            its keys.
        other_names: N names for the columns.
        models: Two names for the axes: the model of the rows, and that of the columns.
        label, relative: As in `heatmap`.
        similarity: Whether the nearest is the largest. By default, whether `label` is the name of
            a similarity, such as "CKA" or "linear CKA".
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
    """Draw a measure layer by layer: its large-sample estimate, in the band of its intervals.

    A hollow dot marks an interval that is not sound.

    Args:
        found: `intervals(layers, others)` at one λ. Each of `others` gets a curve.
        names: M names for the layers. A dict gives its keys.
        other_names: N names for the curves.
        models: Two names: the model of the layers, and that of the curves.
        matched: Draw one curve instead, of each layer against the other at the same depth.
        label: What the vertical axis measures. By default, `found` says.
    """
    if not isinstance(found, Intervals):
        raise TypeError(
            f"`found` is a {type(found).__name__}. Pass what `ukpjax.intervals` returns."
        )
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
    """Cluster the representations of an (M, M) matrix and draw the tree.

    Args:
        distances: The result of `pairwise(reps)`.
        names: One per representation.
        linkage: A method of `scipy.cluster.hierarchy.linkage`.
        label, relative: As in `heatmap`, for the horizontal axis.
    """
    matrix = _metric(distances)
    leaves = labels(names, len(matrix))
    ax = axes(ax, 5 + text_room(leaves), 1.2 + 0.25 * len(matrix))
    tree = hierarchy.linkage(matrix[np.triu_indices(len(matrix), 1)], linkage)
    # The limits are set here because SciPy's coincide, with a warning, when every distance is 0.
    drawing = hierarchy.dendrogram(tree, no_plot=True, above_threshold_color="grey")
    for x, y, colour in zip(*(drawing[k] for k in ("dcoord", "icoord", "color_list")), strict=True):
        ax.plot(x, (np.array(y) - 5) / 10, color=colour)  # SciPy puts leaves at 5, 15, 25, ...
    ax.set_yticks(range(len(matrix)), [leaves[i] for i in drawing["leaves"]])
    ax.set(xlim=(0, 1.05 * tree[:, 2].max() or 1), ylim=(len(matrix) - 0.5, -0.5))
    ax.set(xlabel=_label(label, relative))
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
    """Place representations in the plane by classical multidimensional scaling.

    UKP is a Euclidean distance between smoothers, so this is their principal component analysis.
    Each axis states its share of the variance: trust the map as far as the two add up to 100%.

    Args:
        distances: The (M, M) result of `pairwise(reps)`.
        names: Written beside the points, if given.
        groups: One label per representation, such as its architecture; sets colour and marker.
        relative: As in `heatmap`. Such distances are only roughly Euclidean.
    """
    matrix = _metric(distances)
    centre = np.eye(len(matrix)) - 1 / len(matrix)
    variances, directions = np.linalg.eigh(-0.5 * centre @ matrix**2 @ centre)
    variances, directions = np.maximum(variances[::-1], 0), directions[:, ::-1]
    points = directions[:, :2] * np.sqrt(variances[:2])
    shares = variances / (variances.sum() or 1)

    ax = axes(ax, 6, 4.5)
    membership = np.array(
        labels([""] * len(matrix) if groups is None else groups, len(matrix), "groups")
    )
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
        for name, point, line in zip(labels(names, len(matrix)), points, lines, strict=True):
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
    """Draw distance against λ on logarithmic axes, one curve per pair.

    Args:
        lam: The grid, of shape (L,).
        distances: `distance(a, b, lam=lam)`, of shape (L,), or `pairwise(reps, others, lam=lam)`,
            of shape (L, M, N). Without `others`, each pair is drawn once.
        names: M names. The legend is drawn for up to 10 pairs.
        other_names: N names, for `others`.
        relative: As in `heatmap`.
    """
    grid, values = np.asarray(lam, float), np.asarray(distances, float)
    if grid.ndim != 1 or values.shape[:1] != grid.shape or values.ndim not in (1, 3):
        raise ValueError(
            f"`lam` has shape {grid.shape} and `distances` {values.shape}; expected (L,), and (L,) "
            "or (L, M, N). Pass the grid that the distances were computed with."
        )
    order = np.argsort(grid)
    ax = axes(ax, 7, 4)
    if values.ndim == 3:
        (_, m, k), slack = values.shape, 1e-3 * np.abs(values).max()
        within = other_names is None and m == k > 1 and np.allclose(values, values.mT, 0, slack)
        within = within and np.allclose(values.diagonal(axis1=1, axis2=2), 0, 0, slack)
        rows, columns = np.triu_indices(m, 1) if within else np.indices((m, k)).reshape(2, -1)
        left = labels(names, m)
        right = left if within else labels(other_names, k, "other_names")
        curves = ax.plot(grid[order], values[order][:, rows, columns], marker=".")
        if len(curves) <= _MOST_NAMED:
            pairs = zip(rows, columns, strict=True)
            legend(ax, curves, [f"{left[i]} – {right[j]}" for i, j in pairs])
    else:
        ax.plot(grid[order], values[order], marker=".")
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
