"""The inputs on which two representations differ most, and those at the ends of a task."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ukpjax.plot._canvas import axes, listing, literal


def differing_inputs(
    per_input: ArrayLike, inputs: Any = None, *, count: int = 10, ax: Axes | None = None
) -> Axes:
    """Bars for the `count` largest shares in `explain(a, b).per_input`, beside the average.

    `inputs` stand in for row numbers: n texts, or images (n, h, w), (n, h, w, 3) or (n, 3, h, w).
    """
    values = _vector(per_input, "per_input", "per_input", inputs, count)
    shares = 100 * values / (values.sum() or 1)
    top = np.argsort(-shares, kind="stable")[:count]
    return _bars(shares, top, inputs, "share of d² (%); dotted: mean", ax, shares.mean())


def task_ends(
    task: ArrayLike, inputs: Any = None, *, count: int = 5, ax: Axes | None = None
) -> Axes:
    """Like `differing_inputs`, for the highest and lowest labels in one of `explain`'s `tasks`."""
    values = _vector(task, "task", "tasks[0]", inputs, count)
    ends = np.delete(np.argsort(-values, kind="stable"), np.s_[count:-count])
    return _bars(values, ends, inputs, "label in the task", ax)


def _vector(given: ArrayLike, name: str, field: str, inputs: Any, count: int) -> np.ndarray:
    values = np.asarray(given, float)
    if values.ndim != 1 or count < 1:
        raise ValueError(
            f"`{name}` has shape {values.shape} and `count` is {count}; expected (n,) and at "
            f"least 1. Pass `explain(a, b).{field}`."
        )
    if inputs is not None and len(inputs) != len(values):
        raise ValueError(f"`inputs` has {len(inputs)} entries, but `{name}` has {len(values)}.")
    return values


def _bars(
    values: np.ndarray, rows: np.ndarray, inputs: Any, label: str, ax: Axes | None, mark: Any = None
) -> Axes:
    """The values of these rows, beside their texts or below their images, and a line at `mark`."""
    chosen = [i if inputs is None else getattr(inputs, "iloc", inputs)[i] for i in rows.tolist()]
    sizes, count, colours = values[rows], len(rows), np.where(values[rows] > 0, "C0", "C1")
    if texts := np.ndim(chosen[0]) < 2:
        ax = listing(ax, [literal(textwrap.shorten(str(x), 60, placeholder="…")) for x in chosen])
        ax.barh(range(count), sizes, color=colours)
        ax.set(xlabel=label)
    else:
        ax, low = axes(ax, 1 + 0.7 * count, 3.2), min(1.05 * sizes.min(), 0)
        ax.bar(range(count), sizes, color=colours, tick_label=rows)
        high = low + (1.45 * (max(sizes.max(), 0) - low) or 1)
        ax.set(xlim=(-0.5, count - 0.5), ylim=(low, high), xlabel="row", ylabel=label)
        for place, image in enumerate(chosen):
            inset = ax.inset_axes(((place + 0.05) / count, 0.72, 0.9 / count, 0.26))
            inset.imshow(_pixels(image), cmap="gray")
            inset.set_axis_off()
    if mark is not None:
        (ax.axvline if texts else ax.axhline)(mark, color="black", linestyle=":", linewidth=1)
    return ax


def _pixels(image: ArrayLike) -> np.ndarray:
    """An image with its channels last and its values stretched to [0, 1]."""
    pixels = np.asarray(image).astype(float)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[-1] not in (1, 3):
        pixels = np.moveaxis(pixels, 0, -1)
    return (pixels - pixels.min()) / (np.ptp(pixels) or 1)
