"""Follow the feature axis through a forward pass.

A convolution has its features on axis 1, and a linear map on the last. Other operations carry
axes from their arguments to their results, so the same is known of the tensors around them.
"""

import itertools
import math
import re
import weakref
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ukpjax.torch._modules import is_dense, tensors_in

_LAST = r"linear.*|addmm|embedding|one_hot|lstm|gru|rnn_.*|multi_head_attention_forward"
_MAKES = {1: r"conv(_transpose)?\dd", -1: _LAST}
_EXPECTS = {1: r"(batch|group|instance)_norm|.*pool\dd.*|interpolate", -1: r"(layer|rms)_norm"}
_PERMUTES = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "__get__")
_RESHAPES = ("reshape", "reshape_as", "view", "view_as", "flatten", "unflatten")


class FeatureTrace(TorchFunctionMode):
    """Records, while it is entered, how the axes of tensors correspond. It keeps no tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[weakref.ref, int]] = {}
        self._numbers = itertools.count()
        self._links: list[tuple[int, int, dict[int, int]]] = []
        self._made: dict[int, int] = {}
        self._expected: dict[int, int] = {}

    def node(self, tensor: Tensor) -> int:
        """The number of a tensor; earlier tensors have smaller ones."""
        if id(tensor) not in self._nodes or self._nodes[id(tensor)][0]() is not tensor:
            self._nodes[id(tensor)] = weakref.ref(tensor), next(self._numbers)
        return self._nodes[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        sources, results = ([*filter(is_dense, tensors_in(x))] for x in ([args, kwargs], returned))
        if not sources:
            return returned
        made = next((axis for axis, names in _MAKES.items() if re.fullmatch(names, name)), None)
        if name in ("matmul", "__matmul__") and isinstance(args[-1], nn.Parameter):
            made = -1
        expected = next((axis for axis, kind in _EXPECTS.items() if re.fullmatch(kind, name)), made)
        if expected is not None and sources[0].is_floating_point() and sources[0].ndim > 1:
            self._expected.setdefault(self.node(sources[0]), expected % sources[0].ndim)
        for result, source in itertools.product(results, sources):
            if made is not None:
                self._made[self.node(result)] = made % result.ndim
            elif source is not result:
                axes = _carried(name, source, result)
                self._links.append((self.node(source), self.node(result), axes))
        return returned

    def axes(self) -> dict[int, int]:
        """The feature axis by node: from what made a tensor, or else from what took it in."""
        known = self._expected | self.spread(self._made)
        for source, result, axes in reversed(self._links):
            back = {theirs: ours for ours, theirs in axes.items()}
            if source not in known and known.get(result) in back:
                known[source] = back[known[result]]
        return self.spread(known)

    def spread(self, seeds: dict[int, int]) -> dict[int, int]:
        """`seeds` carried forward. Where two meet the older wins, as a residual stream does."""
        known = {node: (node, axis) for node, axis in seeds.items()}
        for source, result, axes in self._links:
            if source in known and result not in seeds and known[source][1] in axes:
                age, axis = known[source]
                known[result] = min(known.get(result, (math.inf, 0)), (age, axes[axis]))  # type: ignore[assignment]
        return {node: axis for node, (_, axis) in known.items()}


def _carried(name: str, source: Tensor, result: Tensor) -> dict[int, int]:
    """For each axis of `source` that survives an operation, the axis of `result` that it is."""
    marks: list[list[Any]]
    if name in _RESHAPES and source.shape != result.shape:
        shapes = source.shape, result.shape
        marks = [[(size, math.prod(s[i + 1 :])) for i, size in enumerate(s)] for s in shapes]
    elif name in _PERMUTES or (result._base is not None and source.ndim != result.ndim):
        marks = [list(zip(x.shape, x.stride(), strict=True)) for x in (source, result)]
    elif source.ndim == result.ndim and name != "einsum":
        return {axis: axis for axis in range(source.ndim)}
    else:
        marks = [list(source.shape), list(result.shape)]
    ours, theirs = marks
    return {i: theirs.index(m) for i, m in enumerate(ours) if ours.count(m) == theirs.count(m) == 1}
