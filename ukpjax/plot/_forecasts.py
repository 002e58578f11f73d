"""A picture of a forecast."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from numpy.typing import ArrayLike

from ukpjax._door.calendars import wall
from ukpjax._door.dates import index_times
from ukpjax._forecast.stretches import Z90
from ukpjax.plot._canvas import Names, axes, labels, legend


def forecast(
    predicted: ArrayLike,
    truth: ArrayLike | None = None,
    *,
    past: ArrayLike | None = None,
    std: ArrayLike | None = None,
    paths: ArrayLike | None = None,
    names: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """A forecast, dashed, over the `truth` that followed, with a colour for each variable.

    `past` is the end of the series that it started from. `std` gives a 90% band, and `paths` from
    `Forecaster.sample` are drawn faintly. Frames are drawn against their dates or times.
    """
    ahead = _series(predicted, "predicted")
    width = ahead.shape[1]
    before, after = (
        np.empty((0, width)) if values is None else _series(values, name, width)
        for name, values in (("past", past), ("truth", truth))
    )
    steps, clock = np.arange(len(ahead)) + 1, np.arange(-len(before), len(after)) + 1
    dates: list[Any] = [_dates(values) for values in (predicted, past, truth)]
    if dates[2] is None and dates[0] is not None and len(after) <= len(ahead):
        dates[2] = dates[0][: len(after)]
    kinds = {None if own is None else own.dtype.kind for own in dates[:: 1 + (past is None)]}
    dated = kinds in ({"M"}, {"f"})
    if dated:
        steps, clock = dates[0], dates[2] if past is None else np.append(dates[1], dates[2])
    if dates[1] is not None:  # It may be newest first.
        order = np.argsort(dates[1])
        before, clock[: len(order)] = before[order], np.sort(clock[: len(order)])
    known = np.concatenate([before, after])
    ax = axes(ax, 8, 3.5)
    solid = ax.plot(clock, known, alpha=0.4, linewidth=3)
    colours = [line.get_color() for line in solid]
    dashed = [ax.plot(steps, ahead[:, i], "--", color=colours[i])[0] for i in range(width)]
    if len(before):
        ax.axvline(clock[len(before) - 1], color="grey", linewidth=1)
    names = getattr(predicted, "columns", None) if names is None else names
    each = [""] if names is None and width == 1 else labels(names, width)
    drawn: dict[str, list[Any]] = {"forecast": dashed, "truth": solid if len(known) else []}
    if std is not None:
        reach = Z90 * _series(std, "std", width, len(ahead))
        edges = zip((ahead - reach).T, (ahead + reach).T, colours, strict=True)
        drawn["90%"] = [
            ax.fill_between(steps, a, b, color=c, alpha=0.15, lw=0) for a, b, c in edges
        ]
    for path in [] if paths is None else np.asarray(paths, float):
        columns = _series(path, "paths[i]", width, len(ahead)).T
        for column, colour in zip(columns, colours, strict=True):
            ax.plot(steps, column, color=colour, alpha=0.25, linewidth=0.6)
    texts = [f"{name} {kind}".strip() for kind in drawn if drawn[kind] for name in each]
    legend(ax, [artist for artists in drawn.values() for artist in artists], texts)
    if kinds == {"M"}:
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    elif not dated:
        ax.set_xlabel("steps ahead")
    return ax


def _dates(values: Any) -> np.ndarray | None:
    """The dates of a pandas object's rows, as its clocks show them."""
    labelled = hasattr(values, "iloc") and values.index.name != "step"
    dates = index_times(values.index, "the series") if labelled else None
    return None if dates is None else wall(dates).copy()


def _series(
    values: ArrayLike, name: str, width: int | None = None, steps: int | None = None
) -> np.ndarray:
    series = np.asarray(values, float)
    series = series[:, None] if series.ndim == 1 else series
    if series.ndim != 2 or width not in (None, series.shape[1]) or steps not in (None, len(series)):
        raise ValueError(
            f"`{name}` has shape {np.shape(values)}. Pass one row for each step, and the same "
            "variables as in `predicted`."
        )
    return series
