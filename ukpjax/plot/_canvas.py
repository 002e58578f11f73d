"""New axes, and labels that matplotlib shows as they were written."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

Names = Iterable[object] | None


def axes(ax: Axes | None, width: float = 6.0, height: float = 4.0) -> Axes:
    """`ax`, or the axes of a new figure of this size in inches."""
    if ax is not None:
        return ax
    return pyplot.subplots(figsize=(min(width, 24), min(height, 24)), layout="constrained")[1]


def listing(ax: Axes | None, names: Sequence[str]) -> Axes:
    """Axes with a row for each of `names`, from the top down."""
    ax = axes(ax, 5 + text_room(names), 1.2 + 0.25 * len(names))
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    return ax


def literal(text: object) -> str:
    """`text` with its dollar signs escaped, since a pair of them would start a formula."""
    return str(text).replace("$", r"\$")


def labels(names: Names, count: int, argument: str = "names") -> list[str]:
    """One literal label for each of `count` things; their positions if `names` is None."""
    result = [literal(name) for name in (range(count) if names is None else names)]
    if len(result) != count:
        raise ValueError(f"`{argument}` has {len(result)} entries for {count} things to label.")
    return result


def text_room(names: Sequence[str]) -> float:
    """Inches that the longest of these labels takes."""
    return 0.08 * max(map(len, names))


def legend(ax: Axes, handles: Sequence[Any], names: Sequence[str]) -> None:
    """A legend beside the axes. Labels are set afterwards: matplotlib hides those led by `_`."""
    box = ax.legend(handles, ["x"] * len(names), loc="upper left", bbox_to_anchor=(1.01, 1))
    box.set_frame_on(False)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(name)
