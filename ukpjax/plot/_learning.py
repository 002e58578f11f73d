"""Pictures of kernel learning: the search, the loss and the forecasts."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ukpjax._learn.model import Model
from ukpjax.plot._canvas import axes, labels, legend


def l1_path(model: Model, *, ax: Axes | None = None) -> Axes:
    """Code length against number of terms, for every subset that `fit` scored.

    A line joins the subsets on the L1 path, each marked with its penalty, and a star marks the
    one that was chosen. Lengths are shown above the shortest.
    """
    scored = [candidate for candidate in model.path if np.isfinite(candidate.code_length)]
    points = np.array([(candidate.terms, candidate.code_length) for candidate in scored])
    points[:, 1] -= points[:, 1].min()
    on_path = np.array([candidate.l1 is not None for candidate in scored])
    survivors = np.asarray(model.kernel.theta) != 0
    alike = np.array([((np.asarray(c.kernel.theta) != 0) == survivors).all() for c in scored])
    chosen = np.arange(len(scored)) == np.where(alike, points[:, 1], np.inf).argmin()

    ax = axes(ax, 7, 4)
    styles = [
        ("L1 path", on_path, "o-C0", 6),
        ("other subsets", ~on_path, ".C7", 6),
        ("chosen", chosen, "*C3", 14),
    ]
    drawn = {
        name: ax.plot(*points[which].T, style, markersize=size)[0]
        for name, which, style, size in styles
        if which.any()
    }
    for candidate, point in zip(scored, points, strict=True):
        if candidate.l1 is not None:
            text = f"l1 = {candidate.l1:.2g}"
            ax.annotate(text, point, (0, 9), textcoords="offset points", ha="center", size=8)
    legend(ax, list(drawn.values()), list(drawn))
    ax.margins(0.12)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="terms", ylabel="code length above the shortest (nats)")
    return ax


def history(losses: ArrayLike, *, label: str = "ρ", ax: Axes | None = None) -> Axes:
    """The loss on each batch, faintly, under its running mean over a twentieth of the steps.

    Args:
        losses: `learn_kernel(...).history`, or any loss for each step.
        label: The name of the loss.
    """
    values = np.asarray(losses, float)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"`losses` has shape {values.shape}. Pass one value for each step.")
    window = 1 + 2 * (len(values) // 40)
    ax = axes(ax, 6, 3.5)
    (raw,) = ax.plot(values, alpha=0.3, linewidth=1)
    mean = np.convolve(values, np.ones(window) / window, "valid")
    ax.plot(np.arange(len(mean)) + window // 2, mean, color=raw.get_color())
    ax.set(xlabel="step", ylabel=label)
    return ax


def forecast(
    predicted: ArrayLike,
    truth: ArrayLike | None = None,
    *,
    past: ArrayLike | None = None,
    names: Iterable[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A forecast, dashed, over the truth, with one colour for each variable.

    Args:
        predicted: The result of `forecaster.forecast`, of shape (steps, d) or (steps,).
        truth: What followed in fact, from the same first step.
        past: The end of the series that the forecast started from; drawn up to step 0.
        names: One for each variable.
    """
    ahead = _series(predicted, "predicted")
    width = ahead.shape[1]
    before, after = (
        np.empty((0, width)) if values is None else _series(values, name, width)
        for name, values in (("past", past), ("truth", truth))
    )
    known = np.concatenate([before, after])
    ax = axes(ax, 8, 3.5)
    solid = ax.plot(np.arange(len(known)) - len(before) + 1, known, alpha=0.4, linewidth=3)
    dashed = [
        ax.plot(np.arange(len(ahead)) + 1, column, "--", color=line.get_color())[0]
        for column, line in zip(ahead.T, solid, strict=True)
    ]
    if len(before):
        ax.axvline(0, color="grey", linewidth=1)
    each = [""] if names is None and width == 1 else labels(names, width)
    entries = [(line, f"{name} forecast".strip()) for line, name in zip(dashed, each, strict=True)]
    if len(known):
        entries += [(line, f"{name} truth".strip()) for line, name in zip(solid, each, strict=True)]
    legend(ax, [line for line, _ in entries], [text for _, text in entries])
    ax.set_xlabel("steps ahead")
    return ax


def _series(values: ArrayLike, name: str, width: int | None = None) -> np.ndarray:
    series = np.asarray(values, float)
    series = series[:, None] if series.ndim == 1 else series
    if series.ndim != 2 or width not in (None, series.shape[1]):
        raise ValueError(
            f"`{name}` has shape {np.shape(values)}. Pass one row for each step, and the same "
            "variables in `predicted`, `truth` and `past`."
        )
    return series
