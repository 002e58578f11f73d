"""Make rows of tokens and pixels, pair the layers of two networks, and check them against a mask.

Only shapes are read, so this serves arrays and tensors alike, and `torch.compile` can trace it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

Named = dict[str, Any]
"""Representations, keyed by what a message should call each."""


def token_rows(x: Any, marked: tuple[int, ...], name: str) -> Any:
    """`x` with a row for each token or pixel, if a mask of shape `marked` has an entry for each."""
    shape, marked = tuple(getattr(x, "shape", ())), tuple(marked)
    if len(shape) < 3 or not math.prod(shape) or marked == shape[:1]:
        return x
    first = (shape[0], *shape[2:]) == marked
    if len(shape) > len(marked) and shape[: len(marked)] == marked:
        if first and len(shape) > 3:
            raise ValueError(
                f"`{name}` has shape {shape}, whose channels could be first or last. Reshape it to "
                "(batch, pixels, channels), and `mask` to (batch, pixels)."
            )
        return x.reshape(math.prod(marked), -1)
    if first or marked == (math.prod(shape[:-1]),):
        return _by_position(x, 1 if first else -1).reshape(math.prod(marked), -1)
    return x


def paired_layers(
    student: Any,
    teacher: Any,
    mask: Any,
    read: Callable[..., Any],
    feature_axis: int | None,
    usual: int | None = None,
) -> list[Named]:
    """Two named arrays for each layer, as `read(layer, name)` gives them, with features last.

    `usual` is where a map has its channels if nothing else tells.
    """
    ours, theirs = _labelled(student), _labelled(teacher)
    if not ours:
        raise ValueError("`student` is empty. Pass at least one layer.")
    if set(ours) != set(theirs):
        raise ValueError(
            f"The layers are student{', student'.join(ours)} and "
            f"teacher{', teacher'.join(theirs)}. Pass two lists of one length, or two dicts with "
            "the same keys: pick one of the teacher's layers for each of the student's."
        )
    pairs = []
    for label in ours:
        sides = [(f"student{label}", ours[label]), (f"teacher{label}", theirs[label])]
        pair = {name: read(layer, name) for name, layer in sides}
        axis = _checked_axis(pair, mask, feature_axis, usual)
        pairs.append({name: _by_position(x, axis) for name, x in pair.items()})
    return pairs


def _by_position(x: Any, axis: int) -> Any:
    if x.ndim > 2 and axis == 1:
        return x.reshape(x.shape[0], x.shape[1], -1).swapaxes(1, 2)
    return x.reshape(x.shape[0], -1, x.shape[-1]) if x.ndim > 3 else x


def _labelled(layers: Any) -> Named:
    if isinstance(layers, Mapping):
        return {f"[{key!r}]": layer for key, layer in layers.items()}
    if isinstance(layers, (list, tuple)):
        return {f"[{i}]": layer for i, layer in enumerate(layers)}
    return {"": layers}


def _checked_axis(pair: Named, mask: Any, given: int | None, usual: int | None) -> int:
    """The axis of the features, 1 or -1."""
    for name, x in pair.items():
        if x.ndim < 2 or any([size == 0 for size in x.shape]):
            raise ValueError(
                f"`{name}` has shape {tuple(x.shape)}. A layer is (batch, width), (batch, tokens, "
                "width) or a map, with no empty axis."
            )
    (first, a), (second, b) = [(name, tuple(x.shape)) for name, x in pair.items()]
    if given not in (None, 1, -1, len(a) - 1) and len(a) > 2:
        raise ValueError(f"`feature_axis` must be 1 or -1, not {given!r}.")

    def places(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
        return (shape[0], *shape[2:]) if axis == 1 else shape[:-1]

    axes = [1] if given == 1 else [1, -1] if given is None and len(a) > 3 else [-1]
    if not (axes := [axis for axis in axes if places(a, axis) == places(b, axis)]):
        raise ValueError(
            f"`{first}` has shape {a} and `{second}` has shape {b}, but only their widths may "
            "differ. If their tokens do not correspond, pool them first."
        )
    marked = a[:1] if mask is None else tuple(mask.shape)
    marked = marked[:1] if len(a) == 2 else marked
    if not (axes := [axis for axis in axes if marked in (a[:1], places(a, axis))]):
        raise ValueError(
            f"`mask` has shape {tuple(mask.shape)} and `{first}` has shape {a}. Pass a mask of "
            "shape (batch, tokens) or (batch,), and layers with the batch first."
        )
    if len(axes) > 1:
        axes = [usual] if usual else [i for i in axes if len(set(places(a, i)[1:])) == 1]
    if len(axes) != 1:
        raise ValueError(
            f"`{first}` has shape {a}, whose channels could be first or last. Pass "
            "`feature_axis=1` or `feature_axis=-1`."
        )
    return axes[0]
