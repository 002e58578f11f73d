"""Pictures of kernel learning: a column's effect, the search and the loss."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ukpjax._regression.model import Model
from ukpjax.plot._canvas import axes, labels, legend, listing, literal

_MOST_LEVELS = 30


def effect(model: Model, column: str | int, *, ax: Axes | None = None) -> Axes:
    """`model.effect(column)`, with its 95% band.

    Of a category with more than 30 levels, it shows the 15 lowest and the 15 highest.
    """
    values, mean, std = model.effect(column)
    place, count = model.schema.place(column), len(values)
    name = literal(model.schema.names[place] if model.schema.names else f"x{place}")
    mean, reach = mean.reshape(count, -1), 1.96 * std.reshape(count, -1)
    drawn: list[Any] = []
    if model.schema.kinds[place] == "category":
        shown = np.arange(count)
        if count > _MOST_LEVELS:
            shown = np.delete(mean[:, 0].argsort(), slice(_MOST_LEVELS // 2, -_MOST_LEVELS // 2))
            name += f" ({_MOST_LEVELS} of {count:,} levels)"
        ax, places = listing(ax, labels(values[shown], len(shown))), np.arange(len(shown))
        for i, (own, bars) in enumerate(zip(mean[shown].T, reach[shown].T, strict=True)):
            aside = 0.5 * ((i + 0.5) / mean.shape[1] - 0.5)
            drawn.append(ax.errorbar(own, places + aside, xerr=bars, fmt="o"))
        ax.set(xlabel="average prediction", ylabel=name)
    else:
        if values.dtype.kind == "m":
            values, name = values / np.timedelta64(1, "D"), f"{name} (days)"
        ax = axes(ax)
        for own, band in zip(mean.T, reach.T, strict=True):
            drawn += ax.plot(values, own)
            ax.fill_between(values, own - band, own + band, color=drawn[-1].get_color(), alpha=0.2)
        if values.dtype.kind == "M":
            ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
        ax.set(xlabel=name, ylabel="average prediction")
    if len(drawn) > 1:
        legend(ax, drawn, [f"y{i}" for i in range(len(drawn))])
    return ax


def l1_path(model: Model, *, ax: Axes | None = None) -> Axes:
    """Code length against terms for each subset that `fit` scored. A line joins the L1 path."""
    scored = [candidate for candidate in model.path if np.isfinite(candidate.code_length)]
    points = np.array([(candidate.terms, candidate.code_length) for candidate in scored])
    points[:, 1] -= points[:, 1].min()
    on_path = np.array([candidate.l1 is not None for candidate in scored])
    on_path |= points[:, 1] == np.minimum.accumulate(points[:, 1])  # The flow went on from these.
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
    """Each step's loss, as in `Learned.history`, under its mean over a twentieth of the steps."""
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
