"""Find out where each layer keeps its inputs, features and tokens, by trial runs."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ukpjax.torch._batches import Batch
from ukpjax.torch._features import FeatureTrace
from ukpjax.torch._modules import forgotten, hooked, is_dense, tensors_in


class Layout(NamedTuple):
    """What is known of the axes of a layer's output."""

    ndim: int
    batch: tuple[int, ...] | None = None  # Those with an entry per input, if other sizes told.
    features: int | None = None
    free: tuple[str, ...] = ()  # The sequences whose length it does not follow.
    rigid: bool = False  # Whether the model takes a sequence at one length only.

    def batch_axis(self, shape: tuple[int, ...], count: int | None) -> int:
        """The axis with one entry for each of `count` inputs."""
        axes = [i for i, size in enumerate(shape) if size == count] if count else [0]
        if self.batch is not None:
            axes = [i for i in axes if i in self.batch][:1]
        elif len(shape) > 2 and count != 1 and set(axes) - {0, self.features}:
            raise ValueError(f"several axes could be the {count} inputs. Use another batch size.")
        if not axes or (self.batch is None and axes[0]):
            raise ValueError(
                f"its output has shape {shape}, in which no axis is known to hold the batch of "
                f"{count} inputs. Choose another layer, or build it with batch_first=True."
            )
        return axes[0]


@dataclasses.dataclass
class _Trial:
    outputs: dict[str, Tensor]
    nodes: dict[str, int]
    calls: list[tuple[Any, Tensor]]  # Sequence layers and embeddings, each with what it was given.
    finished: bool = False

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.outputs[name].shape) if name in self.outputs else ()


def find_inputs(model: nn.Module, batch: Batch) -> tuple[bool, dict[Any, int]]:
    """Whether the model takes the first axis for time, and each argument's padding id."""
    if not batch.resizable or batch.inputs.ndim < 2 or not _telling(model):
        return False, {}
    small = batch.rows([0, 0])
    two, three = (_trial(model, {}, b).calls for b in (small, batch.rows([0] * 3)))
    pads = {
        key: module.padding_idx
        for module, ids in two
        for key, x in small.values.items()
        if isinstance(module, nn.Embedding) and torch.is_tensor(x) and x.ndim == 2
        if torch.equal(x.flatten().long().msort(), ids.flatten().long().msort())
    }
    for (module, a), (_, b) in zip(two, three, strict=False):
        if not isinstance(module, nn.Embedding):  # The first recurrent or attention layer tells.
            time, dense = int(module.batch_first), a.ndim == 3 and not a.is_nested
            grew = dense and a.shape[time] != b.shape[time]
            return grew and a.shape[1 - time] == b.shape[1 - time] == batch.inputs.shape[1], pads
    return False, pads


def find_layouts(
    model: nn.Module, layers: dict[str, nn.Module], batch: Batch, features: bool
) -> dict[str, Layout]:
    """The layout of each output; with `features`, its feature axis too."""
    trace = FeatureTrace() if features else None
    two = three = None
    if batch.resizable:
        row = int(batch.real[""].flatten(1).sum(1).argmax()) if "" in batch.spans() else 0
        small, larger = batch.rows([row] * 2), batch.rows([row] * 3)
        two, three = _trial(model, layers, small, trace), _trial(model, layers, larger)
    if two is None or three is None or not (two.finished and three.finished):
        trace, three = trace and FeatureTrace(), None
        small = batch.mapped(torch.clone)  # The model may overwrite its input.
        two = _trial(model, layers, small, trace)
    again = _trial(model, layers, small).outputs
    fewer = {k: _fewer(int(s.max()), small.real[k].shape[1]) for k, s in small.spans().items()}
    shorter = {key: _trial(model, layers, small.tokens(key, order)) for key, order in fewer.items()}
    axes = {} if trace is None else trace.axes()
    layouts, rigid = {}, not all(cut.finished for cut in shorter.values())
    for name, output in two.outputs.items():
        if not _alike(output, again.get(name, output)):
            raise ValueError(f"Layer {name!r} is random in eval mode. Turn its randomness off.")
        shape, other = two.shape(name), () if three is None else three.shape(name)
        grew = [i for i, sizes in enumerate(zip(shape, other, strict=False)) if sizes == (2, 3)]
        # A model that reshapes to a fixed batch size spreads the copies over another axis.
        found = tuple(i for i in grew if i == 0 or _alike(*output.unbind(i)))
        inputs = found if found or shape == other else None
        axis = None if (axis := axes.get(two.nodes[name])) in (inputs or ()) else axis
        # A sequence that cannot be cut is not the layer's own if another is.
        after = {prefix: cut.shape(name) for prefix, cut in shorter.items()}
        unmoved = [shape, ()] if set(after.values()) - {shape, ()} else [shape]
        free = tuple(prefix for prefix in after if after[prefix] in unmoved)
        layouts[name] = Layout(len(shape), inputs, axis, free, rigid)
    open_ = {name: it for name, it in layouts.items() if it.ndim > 2 and it.features is None}
    if trace is None or not open_ or not small.resizable:
        return layouts

    # Features are what keeps its size when the input is cut short.
    cuts = [_trial(model, layers, _cut(small, axis)) for axis in range(1, small.inputs.ndim)]
    # If not even that tells, the model treats all axes alike, and the input's own layout holds.
    ndim = small.inputs.ndim
    axes = trace.spread({trace.node(small.inputs): 2 if ndim == 3 else 1} if ndim > 2 else {})
    for name, layout in open_.items():
        others = [cut.shape(name) for cut in cuts if cut.finished and name in cut.outputs]
        same = [all(o[i : i + 1] == (n,) for o in others) for i, n in enumerate(two.shape(name))]
        fixed = [i for i, kept in enumerate(same) if kept and i not in (layout.batch or (0,))]
        axis = fixed[0] if len(fixed) == 1 else axes.get(two.nodes[name])
        layouts[name] = layout._replace(features=axis)
    return layouts


def _fewer(length: int, padded: int = 1) -> Tensor:
    """Half the positions, since a longer input may run out of them; or many of the only one."""
    return torch.arange(length // 2) if length > 1 else torch.zeros(3 - (padded == 3)).long()


def _cut(batch: Batch, axis: int) -> Batch:
    shape = batch.inputs.shape[: axis + 1]
    index = (*[slice(None)] * axis, _fewer(shape[-1]))
    return batch.mapped(lambda x: x[index] if x.shape[: axis + 1] == shape else x)


def _alike(a: Tensor, b: Tensor) -> bool:
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= 0.02 * a.norm())  # For half precision.


def _telling(model: nn.Module) -> list[nn.Module]:
    kinds, modules = (nn.RNNBase, nn.MultiheadAttention), list(model.modules())
    padded = [m for m in modules if isinstance(m, nn.Embedding) and m.padding_idx is not None]
    return padded + [m for m in modules if isinstance(m, kinds)]


def _trial(
    model: nn.Module, layers: dict[str, nn.Module], batch: Batch, trace: FeatureTrace | None = None
) -> _Trial:
    found = _Trial({}, {}, [])

    def take(name: str, returned: Any) -> None:
        for output in filter(is_dense, tensors_in(returned)[:1]):
            found.nodes[name] = -1 if trace is None else trace.node(output)
            found.outputs[name] = output.to("cpu", copy=True)

    def note(module: Any, args: Any, kwargs: Any) -> None:
        found.calls.append((module, tensors_in([args, kwargs])[0]))

    # A model may refuse any other size in any way. The real batch will show a real fault.
    hooks = hooked(layers, take, note, _telling(model))
    with forgotten(model), hooks, contextlib.suppress(Exception), trace or contextlib.nullcontext():
        batch.run(model)
        found.finished = True
    return found
