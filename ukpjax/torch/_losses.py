"""UKP as PyTorch losses."""

from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from ukpjax._compare import tokens
from ukpjax._compare.comparisons import Reference, padded_size
from ukpjax._door import as_floats, check_count, check_key, paired_layers, token_rows
from ukpjax.kernels import Kernel
from ukpjax.torch._bridge import beside, evaluated


def squared_distance(a: Any, b: Any, **options: Any) -> Tensor:
    """`ukpjax.squared_distance` as a PyTorch loss, with first derivatives in `a` and `b`.

    One of them may be an array or a `ukpjax.reference`. As under `jax.jit`, values are not checked.
    """
    tensors = _tensors([a, b], "Neither `a` nor `b` is a tensor", "squared_distance")
    a, b = [
        x if isinstance(x, (Reference, jax.Array)) else _as_tensor(x, name)
        for name, x in [("a", a), ("b", b)]
    ]
    data, mask = {"a": a, "b": b}, options.get("mask")
    if all([isinstance(x, Tensor) and x.ndim for x in (a, b)]):  # Masked rows fill a few sizes.
        keep = a.new_ones(a.shape[0]) if mask is None else _as_tensor(mask, "mask")
        rows = [token_rows(x, keep.shape, k) for k, x in data.items()] + [keep.reshape(-1) != 0]
        if (n := keep.numel()) == rows[0].shape[0] == rows[1].shape[0] and 1 < n < padded_size(n):
            rows = [torch.cat([x, x.new_zeros(padded_size(n) - n, *x.shape[1:])]) for x in rows]
            data["a"], data["b"], options["mask"] = rows
    return evaluated("squared_distance", data, options, tensors)


def alignment_loss(
    student: Any,
    teacher: Any,
    *,
    mask: Any = None,
    key: Any = None,
    max_tokens: int = 256,
    feature_axis: int | None = None,
    kernel: Kernel | None = None,
    lam: Any = None,
    normalize: bool | str | None = None,
    relative: bool = False,
) -> Tensor:
    """`ukpjax.alignment_loss` for tensors.

    `key` may also be a seed, such as the step's number, or a `torch.Generator`.
    """
    if type(max_tokens) is not int or max_tokens < 2:  # `torch.compile` cannot follow the check.
        check_count(max_tokens, "max_tokens", minimum=2)
    keep = None if mask is None else _as_tensor(mask, "mask") != 0
    pairs = paired_layers(student, teacher, keep, lambda x, name: x, feature_axis, usual=1)
    layers = [x for pair in pairs for x in pair.values()]
    tensors = _tensors(layers, "No layer is a tensor", "alignment_loss")
    device, rows = tensors[0].device, []
    random = _random(key, max_tokens, device)
    for pair in pairs:
        a, b = [_as_tensor(x, name).to(device) for name, x in pair.items()]
        given = a.new_ones(a.shape[0], dtype=torch.bool) if keep is None else keep.to(device)
        real, size = tokens.real_tokens(a.shape, given, torch), tokens.room(a.shape, max_tokens)
        places, counted = tokens.chosen(real, random, size, torch)
        rows.append([tokens.taken(a, places, torch), tokens.taken(b, places, torch), counted])
    options = {"kernel": kernel, "lam": lam, "normalize": normalize, "relative": relative}
    return evaluated("mean_gap", {"rows": rows}, options, tensors)


def _tensors(given: list[Any], fault: str, name: str) -> list[Tensor]:
    if tensors := [x for x in given if isinstance(x, Tensor)]:
        return tensors
    raise TypeError(f"{fault}. For arrays, use ukpjax.{name}.")


def _as_tensor(x: Any, name: str) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return torch.tensor(x if type(x) is np.ndarray else np.asarray(as_floats(x, name)))


def _random(key: Any, max_tokens: int, device: torch.device) -> Tensor:
    if isinstance(key, torch.Generator):
        key = torch.randint(2**32, (), generator=key, device=key.device)
    if key is None or isinstance(key, (int, np.integer, Tensor)):
        seed = key if isinstance(key, Tensor) else torch.tensor(0 if key is None else key)
        if seed.ndim or seed.is_floating_point():
            raise TypeError("A tensor as `key` must hold one integer, such as the step's number.")
        return _draws(seed, max_tokens, device)
    return _from_jax_key(key, max_tokens, device)


@torch.compiler.disable
def _from_jax_key(key: Any, max_tokens: int, device: torch.device) -> Tensor:
    check_key(key)
    with beside(device):
        return torch.tensor(jax.device_get(tokens.draws(key, max_tokens)), device=device)


@torch.library.custom_op("ukpjax::draws", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _draws(seed: Tensor, max_tokens: int, device: torch.device) -> Tensor:
    return _from_jax_key(np.uint32(int(seed) % 2**32), max_tokens, device)


@_draws.register_fake
def _(seed: Tensor, max_tokens: int, device: torch.device) -> Tensor:
    return torch.empty(max_tokens + 1, dtype=torch.int32, device=device)
