"""`squared_distance` as a node of PyTorch's autograd graph."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import ukpjax
from ukpjax._door import as_floats


def squared_distance(a: Any, b: Any, **options: Any) -> Tensor:
    """`ukpjax.squared_distance` as a PyTorch loss, with first derivatives in `a` and `b`.

    JAX computes the value and the gradients in one compiled call, on copies of the tensors: in
    float64 if either is a float64 tensor, and otherwise in float32. As under `jax.jit`, NaN in
    gives NaN out and there is no `ResolutionWarning`, so run `ukpjax.diagnose` on a batch first.

    Args:
        a, b: Tensors with one row per input. One of them may be an array or a `ukpjax.reference`.
        options: `kernel`, `lam`, `normalize`, `mask` and the rest, as in `ukpjax.squared_distance`.

    Returns:
        A scalar tensor on the device of the first tensor.
    """
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        raise TypeError("Neither `a` nor `b` is a tensor. For arrays, use ukpjax.squared_distance.")
    for name, value in options.items():
        if isinstance(value, Tensor):
            if value.requires_grad:
                raise ValueError(
                    f"`{name}` requires grad, but only `a` and `b` get one. Detach it."
                )
            options[name] = value.numpy(force=True)
    if np.ndim(options.get("lam", 0.0)):
        raise ValueError("`lam` must be one number in a loss. Add up one call for each value.")
    return _SquaredDistance.apply(a, b, options, torch.is_grad_enabled())


class _SquaredDistance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, options: dict[str, Any], recording: bool) -> Tensor:
        tensors = [x for x in (a, b) if isinstance(x, Tensor)]
        sides = [as_floats(x, "a") if isinstance(x, Tensor) else x for x in (a, b)]
        needed = [recording and need for need in ctx.needs_input_grad[:2]]
        varied = [x if need else None for x, need in zip(sides, needed, strict=True)]
        fixed = [None if need else x for x, need in zip(sides, needed, strict=True)]
        with jax.enable_x64(any(x.dtype == torch.float64 for x in tensors)):
            value, gradients = _value_and_gradients(varied, fixed, options)
        ctx.save_for_backward(
            *(g if g is None else _tensor(g, x) for g, x in zip(gradients, (a, b), strict=True))
        )
        return _tensor(value, tensors[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (g if g is None else weight.to(g.device) * g for g in ctx.saved_tensors)
        return *scaled, None, None


@eqx.filter_jit
@eqx.filter_value_and_grad
def _value_and_gradients(varied: list[Any], fixed: list[Any], options: dict[str, Any]) -> Any:
    a, b = (y if x is None else x for x, y in zip(varied, fixed, strict=True))
    return ukpjax.squared_distance(a, b, **options)


def _tensor(x: jax.Array, like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(x)).to(like.device)
