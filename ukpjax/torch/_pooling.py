"""From a layer's output on a batch to rows of features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from ukpjax.torch._layouts import Layout
from ukpjax.torch._modules import tensors_in

Pool = str | Callable[[Tensor, Tensor | None], Tensor]
POOLS = ("mean", "max", "first", "last", "tokens", "flatten")


def unpacked(returned: Any, mask: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """A nested tensor or packed sequence as (n, tokens, ...) and its mask; else None."""
    packed = returned[0] if type(returned) is tuple and returned else returned
    if isinstance(packed, rnn.PackedSequence):
        parts = rnn.unpack_sequence(packed)
    elif (tensors := tensors_in(returned)) and tensors[0].is_nested:
        parts = list(tensors[0].unbind())
    else:
        return None
    output = rnn.pad_sequence(parts, batch_first=True)
    keep = torch.arange(output.shape[1]) < torch.tensor([len(part) for part in parts])[:, None]
    return output, keep if mask is None else keep & mask[:, : output.shape[1]].cpu()


def batch_axis(output: Tensor, layout: Layout, count: int | None) -> int:
    """The axis of `output` with one entry for each of `count` inputs."""
    if count is None:
        return 0
    axes = [i for i, size in enumerate(output.shape) if size == count]
    if layout.batch is not None:
        axes = [i for i in axes if i in layout.batch][:1]
    elif axes[:1] != [0]:
        axes = []
    elif output.ndim > 2 and count > 1 and set(axes) - {0, layout.features}:
        raise ValueError(
            f"its output has shape {tuple(output.shape)}, in which several axes could be the "
            f"{count} inputs, and other numbers did not tell. Use another batch size."
        )
    if not axes:
        raise ValueError(
            f"its output has shape {tuple(output.shape)}, in which no axis is known to hold the "
            f"batch of {count} inputs. Choose another layer, or build it with batch_first=True."
        )
    return axes[0]


def pool_rows(output: Tensor, mask: Tensor | None, pool: Pool, feature_axis: int) -> Tensor:
    """Reduce (n, ...) to (rows, width), leaving out the positions where `mask` is False."""
    if callable(pool):
        output = pool(output, mask)
        return output.reshape(len(output), -1)
    if output.ndim <= 2:
        return output.reshape(len(output), -1)

    padded = mask is not None and not bool(mask.all())
    if pool == "flatten":
        if padded:
            raise ValueError(
                'pool="flatten" would make features of the padding. Use "mean" or "tokens".'
            )
        return output.flatten(1)

    features_last = output.movedim(feature_axis, -1)
    values = features_last.flatten(1, -2)  # (n, positions, width)
    if mask is None or not padded:
        keep = values.new_ones(values.shape[:2], dtype=torch.bool)
    elif mask.shape == features_last.shape[:-1]:
        keep = mask.flatten(1).to(values.device)
    else:
        raise ValueError(
            f"the mask has shape {tuple(mask.shape)}, which does not fit the output's "
            f"{tuple(output.shape)}. Set `feature_axis`, or pass a function as `pool`."
        )

    if pool == "tokens":
        return values[keep]
    if not keep.any(dim=1).all():
        raise ValueError("the mask leaves an input with no token to pool. Drop empty inputs.")
    if pool == "mean":
        return values.masked_fill(~keep[..., None], 0).sum(dim=1) / keep.sum(dim=1, keepdim=True)
    if pool == "max":
        return values.masked_fill(~keep[..., None], -torch.inf).amax(dim=1)
    seen = keep.cumsum(dim=1)  # padding may be on either side
    return values[keep & (seen == (1 if pool == "first" else seen[:, -1:]))]
