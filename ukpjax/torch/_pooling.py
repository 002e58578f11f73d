"""From a layer's output on a batch to rows of features.

Masks lie on the host, and no value is read, so a device never has to wait.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from ukpjax.torch._modules import tensors_in

Pool = str | Callable[[Tensor, Tensor | None], Tensor]
POOLS = ("robust", "mean", "max", "first", "last", "tokens", "flatten")

_GAP = 3  # A token is huge if its norm is this many times that of every ordinary one.
_ODDS = 1e6  # Among tokens of d features, a gap of g comes by chance about once in g^d.


def unpacked(returned: Any) -> tuple[Tensor, Tensor] | None:
    """A nested tensor or packed sequence as (n, tokens, ...) and its mask; else None."""
    packed = returned[0] if type(returned) is tuple and returned else returned
    if isinstance(packed, rnn.PackedSequence):
        parts = rnn.unpack_sequence(packed)
    elif (tensors := tensors_in(returned)) and tensors[0].is_nested:
        parts = list(tensors[0].unbind())
    else:
        return None
    output = rnn.pad_sequence(parts, batch_first=True)
    return output, torch.arange(output.shape[1]) < torch.tensor(list(map(len, parts)))[:, None]


def pooled(values: Tensor, keep: Tensor, pool: str) -> Tensor:
    """Reduce (n, positions, width) to (rows, width), leaving out where `keep` is False."""
    if pool != "tokens" and not keep.any(dim=1).all():
        raise ValueError("the mask leaves an input with no token to pool. Drop empty inputs.")
    if pool in ("first", "last"):
        seen = keep.cumsum(dim=1)  # Padding may be on either side.
        keep = keep & (seen == (1 if pool == "first" else seen[:, -1:]))
    if pool in ("first", "last", "tokens"):
        return values[keep.nonzero().to(values.device, non_blocking=True).unbind(1)]
    keep = keep.to(values.device, non_blocking=True)
    keep = (_ordinary(values, keep) if pool == "robust" else keep)[..., None]
    if pool == "max":
        return values.masked_fill(~keep, -torch.inf).amax(dim=1)
    return values.masked_fill(~keep, 0).sum(dim=1) / keep.sum(dim=1)


def _ordinary(values: Tensor, keep: Tensor) -> Tensor:
    """`keep` without the tokens, up to a third of an input's, that lie beyond a gap in norm."""
    norms, order = values.norm(dim=2).masked_fill(~keep, torch.inf).sort(dim=1)
    gaps = (_ODDS ** (1 / values.count_nonzero(dim=2).gather(1, order))).clamp(min=_GAP)
    count, rank = keep.sum(dim=1, keepdim=True), keep.new_ones(keep.shape).cumsum(dim=1)
    beyond = (norms.roll(-1, 1) > gaps * norms) & (rank >= count - (count + 1) // 3)
    limit = norms.masked_fill(~beyond, torch.inf).amin(dim=1, keepdim=True)
    return keep & ~torch.zeros_like(keep).scatter(1, order, (norms > limit) & norms.isfinite())
