"""Run a JAX loss as one PyTorch operator, on memory that the two share through DLPack.

An operator takes only tensors and plain values, and `torch.compile` and `vmap` see through nothing
else. So a call travels as a list of tensors, and as text that says where each of them goes.
"""

import dataclasses
import gc
import json
import weakref
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ukpjax._compare.alignment import mean_gap
from ukpjax._compare.distances import squared_distance
from ukpjax._door import check_one_lam
from ukpjax._door.tensors import jax_device, shared
from ukpjax._linalg.devices import host_device
from ukpjax._linalg.programs import compiled

_LOSSES = {"squared_distance": squared_distance, "mean_gap": mean_gap}

_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Kernels, references and other arguments that are neither tensors nor text, by their `id`."""


def evaluated(
    loss: str, data: dict[str, Any], options: dict[str, Any], like: list[Tensor]
) -> Tensor:
    """`loss(**data, **options)`, with gradients in `data`. `like` sets the device and precision."""
    device = like[0].device
    dtype = torch.float64 if any([x.dtype == torch.float64 for x in like]) else torch.float32
    tensors: list[Tensor] = []
    ids: list[int] = []

    def written(x: Any) -> str:
        if isinstance(x, Tensor) or type(x) is np.ndarray:
            # Widened here, a half-precision gradient is rounded only after a loss scale acts on it.
            x = x if isinstance(x, Tensor) else torch.tensor(x)
            tensors.append(x.to(device, dtype if x.is_floating_point() else x.dtype))
            return f'{{"tensor": {len(tensors) - 1}}}'
        if isinstance(x, (list, tuple)):
            return f"[{', '.join([written(item) for item in x])}]"
        if x is None or isinstance(x, (str, int, float, np.generic)):
            return _plain(guard_scalar(x) if type(x) in (int, float) else x)
        if torch.compiler.is_compiling():
            _find(id(x))
        else:
            _objects[id(x)] = x
        ids.append(id(x))
        return f'{{"object": {len(ids) - 1}}}'

    for name, value in options.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(
                f"`{name}` requires grad, but only representations get one. Detach it."
            )
    text = written([loss, [*data.items(), *options.items()]])
    return _apply(tensors, text, ids, dtype)


@torch.compiler.assume_constant_result
def _plain(x: Any) -> str:
    return json.dumps(x.item() if isinstance(x, np.generic) else x)


@torch.compiler.assume_constant_result
def _find(address: int) -> bool:
    """Remember an object while compiling, when PyTorch 2.8 passes out nothing but plain values."""
    _objects.update((address, x) for x in gc.get_objects() if id(x) == address)
    return True


@torch.compiler.allow_in_graph
def _apply(tensors: list[Tensor], text: str, ids: list[int], dtype: torch.dtype) -> Tensor:
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    return _Loss.apply(_Call(text, [_objects[i] for i in ids], wanted, dtype), *tensors)[0]


@dataclasses.dataclass
class _Call:
    """All of a call but its tensors. It keeps its objects alive for the backward pass."""

    text: str
    objects: list[Any]
    wanted: list[bool]
    dtype: torch.dtype

    def run(self, tensors: Any, wanted: list[bool]) -> list[Tensor]:
        detached = [x.detach() for x in tensors]
        return _operator(detached, wanted, self.text, [id(x) for x in self.objects], self.dtype)


class _Loss(torch.autograd.Function):
    """The value, and after it the gradients that are wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.run(tensors, call.wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[1:], *output[1:])

    @staticmethod
    def backward(ctx: Any, weight: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        needed, saved = list(ctx.needs_input_grad[1:]), ctx.saved_tensors
        tensors, gradients = saved[: len(needed)], saved[len(needed) :]
        if needed != ctx.call.wanted:  # Inside `vmap`, a tensor hides that it requires grad.
            gradients = ctx.call.run(tensors, needed)[1:]
        out: list[Tensor | None] = [None] * len(needed)
        for i, gradient in zip(_places(needed), gradients, strict=True):
            final = _Final.apply(gradient, tensors[i]) if torch.is_grad_enabled() else gradient
            out[i] = weight * final
        return None, *out


class _Final(torch.autograd.Function):
    """A gradient that refuses to be differentiated in `x`, where it would pass for a constant."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, x: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> None:
        raise RuntimeError("The losses of ukpjax.torch have first derivatives only.")


def _places(flags: list[bool]) -> list[int]:
    return [i for i, flag in enumerate(flags) if flag]


def beside(device: torch.device) -> Any:
    """Keep JAX on this device, or else on the CPU, so that it takes memory on no other GPU."""
    return jax.default_device(jax_device(device) or host_device())


# A CUDA graph would replay PyTorch's kernels around the loss, and not JAX's.
@torch.library.custom_op("ukpjax::loss", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _operator(
    tensors: list[Tensor], wanted: list[bool], text: str, ids: list[int], dtype: torch.dtype
) -> list[Tensor]:
    device = tensors[0].device
    with jax.enable_x64(dtype == torch.float64), beside(device):
        arrays = [shared(x) for x in tensors]
        out = _value_and_gradients(arrays, _places(wanted), text, [_objects[i] for i in ids])
    take = torch.from_dlpack if jax_device(device) else lambda x: torch.from_numpy(np.array(x))
    return [take(x).to(device, dtype) for x in out]


@_operator.register_fake
def _(tensors: list[Tensor], wanted: list[bool], text: str, ids: Any, dtype: Any) -> list[Tensor]:
    shapes = [(), *(tensors[i].shape for i in _places(wanted))]
    return [tensors[0].new_empty(shape, dtype=dtype) for shape in shapes]


@_operator.register_vmap
def _(info: Any, axes: Any, tensors: list[Tensor], *call: Any) -> tuple[list[Tensor], list[int]]:
    def member(i: int) -> list[Tensor]:
        return [x if a is None else x.select(a, i) for x, a in zip(tensors, axes[0], strict=True)]

    results = [_operator(member(i), *call) for i in range(info.batch_size)]
    return [torch.stack(x) for x in zip(*results, strict=True)], [0] * len(results[0])


@compiled
def _value_and_gradients(
    arrays: list[jax.Array], places: list[int], text: str, objects: list[Any]
) -> list[jax.Array]:
    def loss(varied: dict[int, jax.Array]) -> jax.Array:
        def read(entry: dict[str, int]) -> Any:
            ((kind, i),) = entry.items()
            return objects[i] if kind == "object" else varied.get(i, arrays[i])

        name, arguments = json.loads(text, object_hook=read)
        check_one_lam(dict(arguments).get("lam"))
        return _LOSSES[name](**dict(arguments))

    value, gradients = jax.value_and_grad(loss)({i: arrays[i] for i in places})
    return [value, *(gradients[i] for i in places)]
