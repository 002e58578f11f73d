"""Find out where each layer keeps its inputs and its features, by trial runs on a few inputs."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ukpjax.torch._batches import Batch
from ukpjax.torch._features import FeatureTrace
from ukpjax.torch._modules import forgotten, hooked, is_dense, tensors_in


class Layout(NamedTuple):
    """What is known of the axes of a layer's output.

    Attributes:
        ndim: How many there are.
        batch: Those with one entry per input; None if other batch sizes did not tell.
        features: The one that holds the features; None if nothing tells.
    """

    ndim: int
    batch: tuple[int, ...] | None
    features: int | None


class _Trial(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    nodes: dict[str, int]
    twins: dict[str, list[int]]  # The axes that hold the same values twice.
    sequence: tuple[int, int] | None  # Tokens and inputs, as the first sequence layer counts them.
    finished: bool


def takes_time_first(model: nn.Module, batch: Batch) -> bool:
    """Whether the model's first recurrent or attention layer takes the first axis for time."""
    if not batch.resizable or batch.inputs.ndim < 2 or not _sequence_layers(model):
        return False
    two, three = (_trial(model, {}, batch.rows([0] * n)).sequence for n in (2, 3))
    if two is None or three is None:
        return False
    return two[0] != three[0] and two[1] == three[1] == batch.inputs.shape[1]


def find_layouts(
    model: nn.Module, layers: dict[str, nn.Module], batch: Batch, features: bool
) -> dict[str, Layout]:
    """The layout of each output; with `features`, its feature axis too."""
    trace = FeatureTrace() if features else None
    two = three = None
    if batch.resizable:
        small = batch.rows([0, 0])
        two, three = _trial(model, layers, small, trace), _trial(model, layers, batch.rows([0] * 3))
    if two is None or three is None or not (two.finished and three.finished):
        trace, three = trace and FeatureTrace(), None
        small = batch.mapped(torch.clone)  # The model may overwrite its input.
        two = _trial(model, layers, small, trace)
    axes = {} if trace is None else trace.axes()
    layouts = {}
    for name, shape in two.shapes.items():
        other = () if three is None else three.shapes.get(name, ())
        found = tuple(
            i for i, sizes in enumerate(zip(shape, other, strict=False)) if sizes == (2, 3)
        )
        # A model that reshapes to a fixed batch size spreads the copies over another axis.
        found = tuple(i for i in found if i in (0, *two.twins[name]))
        inputs = found if found or shape == other else None
        axis = axes.get(two.nodes.get(name, -1))
        layouts[name] = Layout(len(shape), inputs, None if axis in (inputs or ()) else axis)
    open_ = [
        name for name, layout in layouts.items() if layout.ndim > 2 and layout.features is None
    ]
    if trace is None or not open_ or not small.resizable:
        return layouts

    # Features are what keeps its size when the input is cut short.
    cuts = [_trial(model, layers, _cut(small, axis)) for axis in range(1, small.inputs.ndim)]
    # If not even that tells, the model treats all axes alike, and the input's own layout holds.
    usual = {trace.node(small.inputs): 2 if small.inputs.ndim == 3 else 1}
    axes = trace.spread(usual if small.inputs.ndim > 2 else {})
    for name in open_:
        shape, layout = two.shapes[name], layouts[name]
        others = [cut.shapes[name] for cut in cuts if cut.finished and name in cut.shapes]
        fixed = [
            i
            for i, size in enumerate(shape)
            if i not in (layout.batch or (0,)) and all(o[i : i + 1] == (size,) for o in others)
        ]
        axis = fixed[0] if len(fixed) == 1 else axes.get(two.nodes[name])
        layouts[name] = layout._replace(features=axis)
    return layouts


def _cut(batch: Batch, axis: int) -> Batch:
    """With half the length along one axis, since a longer input may run out of positions."""
    shape = batch.inputs.shape[: axis + 1]
    kept = torch.arange(shape[-1] // 2) if shape[-1] > 1 else torch.zeros(2, dtype=torch.long)
    return batch.mapped(
        lambda x: x.index_select(axis, kept.to(x.device)) if x.shape[: axis + 1] == shape else x
    )


def _holds_twice(output: Tensor, axis: int) -> bool:
    if output.shape[axis] != 2:
        return False
    first, second = output.float().nan_to_num(0, 0, 0).unbind(axis)
    return bool((first - second).norm() <= 0.02 * first.norm())  # Half precision may differ.


def _sequence_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention)]


def _trial(
    model: nn.Module, layers: dict[str, nn.Module], batch: Batch, trace: FeatureTrace | None = None
) -> _Trial:
    shapes, nodes, twins, sequences, finished = {}, {}, {}, [], False

    def take(name: str, returned: Any) -> None:
        for output in tensors_in(returned)[:1]:
            if is_dense(output):
                shapes[name] = tuple(output.shape)
                nodes[name] = -1 if trace is None else trace.node(output)
                twins[name] = [i for i in range(1, output.ndim) if _holds_twice(output, i)]

    def note(module: Any, args: Any, kwargs: Any) -> None:
        x = tensors_in([args, kwargs])[0]
        dense = x.ndim == 3 and not x.is_nested
        sequences.append(tuple(x.shape[:2])[:: -1 if module.batch_first else 1] if dense else None)

    with forgotten(model), hooked(layers, take), contextlib.ExitStack() as stack:
        for module in _sequence_layers(model):
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        # A model may refuse any other size in any way. The real batch will show a real fault.
        stack.enter_context(contextlib.suppress(Exception))
        stack.enter_context(trace or contextlib.nullcontext())
        batch.run(model)
        finished = True
    return _Trial(shapes, nodes, twins, sequences[0] if sequences else None, finished)
