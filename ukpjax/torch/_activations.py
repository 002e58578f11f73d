"""Record the outputs of named layers over a data loader."""

import contextlib
import dataclasses
import difflib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from ukpjax._door import check_choice
from ukpjax._progress import progress_bar
from ukpjax.torch._pooling import POOLS, Pool, pool_rows

Mask = Callable[[Any], Tensor] | None
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def activations(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layers: str | Iterable[str],
    pool: Pool = "mean",
    feature_axis: int | None = None,
    mask: Mask = None,
    progress: bool = False,
) -> dict[str, np.ndarray]:
    """Run `model` over `loader` and return each layer's representation, of shape (n, width).

    The model runs in eval mode without gradients, and is left as it was. Layers come back in the
    order in which they ran. One that runs twice in a pass gives `name` and `name#2`.

    Args:
        model: Any `torch.nn.Module`.
        loader: Batches, in a fixed order. A tensor is passed as `model(batch)`, a tuple or list
            as `model(batch[0])`, and a mapping as `model(**batch)` without its `labels`.
        layers: Names from `model.named_modules()`. `*` stands for any text without a dot, as in
            `"encoder.layer.*"`, and `""` is the model itself. Of a layer that returns several
            things, the first tensor is taken.
        pool: How tokens or pixels become rows: `"mean"`, `"max"`, the `"first"` or `"last"`
            unmasked one, `"tokens"` (each is a row), `"flatten"`, or a function
            `(output, mask) -> rows`.
        feature_axis: Where the features are. By default last in (n, tokens, width) and second in
            (n, channels, height, width). Pass 1 for `Conv1d`, and -1 for channels-last maps.
        mask: A function from a batch to an (n, tokens) tensor that is false on padding. By
            default, the batch's `attention_mask` if it has one.
        progress: Show a progress bar.

    Returns:
        NumPy arrays by layer name: float64 from a float64 model, otherwise float32.
    """
    recorder = _Recorder.build(model, loader, layers, pool, feature_axis, mask)
    parts: dict[str, list[np.ndarray]] = {}
    total = len(loader) if isinstance(loader, Sized) and not _is_unsized(loader) else None
    with progress_bar(total, "activations", progress) as bar:
        for rows in recorder.over(loader):
            for name, block in rows.items():
                parts.setdefault(name, []).append(block)
            bar.update(1)
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}


def stream(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layer: str,
    pool: Pool = "mean",
    feature_axis: int | None = None,
    mask: Mask = None,
) -> Callable[[], Iterator[np.ndarray]]:
    """One layer's rows as a stream for `ukpjax.fingerprint`, with one batch in memory at a time.

    The model runs again on each pass. The arguments are those of `activations`.
    """
    if isinstance(loader, Iterator):
        raise TypeError(
            "`loader` is an iterator, which ends after one pass, and a fingerprint takes several. "
            "Pass a DataLoader or a list."
        )
    recorder = _Recorder.build(model, loader, layer, pool, feature_axis, mask)

    def batches() -> Iterator[np.ndarray]:
        for rows in recorder.over(loader):
            if len(rows) > 1:
                raise ValueError(f"`layer` must give one output, but gives {list(rows)}.")
            yield from rows.values()

    return batches


@dataclasses.dataclass(frozen=True)
class _Recorder:
    model: nn.Module
    layers: dict[str, dict[str, nn.Module]]  # by pattern, then by name
    pool: Pool
    feature_axis: int | None
    mask: Mask

    @classmethod
    def build(
        cls,
        model: nn.Module,
        loader: Iterable[Any],
        layers: str | Iterable[str],
        pool: Pool,
        feature_axis: int | None,
        mask: Mask,
    ) -> "_Recorder":
        if not callable(pool):
            check_choice(pool, "pool", POOLS)
        if isinstance(loader, Tensor | np.ndarray | Mapping):
            raise TypeError(
                "`loader` must yield batches, but is a single batch. Wrap it in a list: `[batch]`."
            )
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, _SHUFFLING):
            raise ValueError(
                "`loader` shuffles, so the rows of two models would not describe the same inputs. "
                "Make it with shuffle=False."
            )
        patterns = [layers] if isinstance(layers, str) else list(layers)
        if not patterns:
            raise ValueError("`layers` is empty. Name at least one of `model.named_modules()`.")
        return cls(model, {p: _matching(model, p) for p in patterns}, pool, feature_axis, mask)

    def over(self, loader: Iterable[Any]) -> Iterator[dict[str, np.ndarray]]:
        """Each batch's rows by layer. The model is its own self again at every yield."""
        expected = None
        for index, batch in enumerate(loader):
            rows = self.record(batch)
            widths = {name: block.shape[1] for name, block in rows.items()}
            if widths != (expected := expected or widths):
                raise ValueError(
                    f"Batch {index} gives layers and widths {widths}, but the first gave "
                    f"{expected}. Check `pool` and `feature_axis`."
                )
            yield rows
        if expected is None:
            raise ValueError("`loader` gave no batches. If it is a used iterator, make a new one.")

    def record(self, batch: Any) -> dict[str, np.ndarray]:
        args, kwargs = _arguments(self.model, batch)
        keep = kwargs.get("attention_mask") if self.mask is None else self.mask(batch)
        keep = None if keep is None else torch.as_tensor(keep).bool()
        inputs = _first_tensor([args, kwargs])
        rows: dict[str, np.ndarray] = {}

        def hook(name: str, module: nn.Module, _: Any, returned: Any) -> None:
            try:
                output = _batch_first(returned, None if inputs is None else len(inputs))
                pooled = pool_rows(output, keep, self.pool, self.feature_axis)
            except ValueError as error:
                raise ValueError(f"Layer {name!r}: {error}") from error
            keys = itertools.chain([name], (f"{name}#{call}" for call in itertools.count(2)))
            # A copy, because the next layer may overwrite its input in place.
            rows[next(k for k in keys if k not in rows)] = pooled.numpy(force=True).copy()

        modules = {name: m for found in self.layers.values() for name, m in found.items()}
        with contextlib.ExitStack() as restore, torch.no_grad():
            for module in self.model.modules():
                restore.callback(setattr, module, "training", module.training)
                module.training = False
            for name, module in modules.items():
                restore.enter_context(module.register_forward_hook(functools.partial(hook, name)))
            self.model(*args, **kwargs)
        for pattern, found in self.layers.items():
            if rows.keys().isdisjoint(found):
                raise ValueError(
                    f"Layer {pattern!r} is never called. If it only holds other layers, as a "
                    f"ModuleList does, ask for {pattern + '.*'!r}."
                )
        return rows


def _matching(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    regex = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    found = {n: m for n, m in modules.items() if regex.fullmatch(n) and (n or not pattern)}
    if not found:
        near = difflib.get_close_matches(pattern, modules, n=5, cutoff=0)
        raise ValueError(f"The model has no layer {pattern!r}. The closest names are {near}.")
    return found


def _arguments(model: nn.Module, batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """The batch's inputs, on the model's device."""
    weight = next(itertools.chain(model.parameters(), model.buffers()), None)

    def move(x: Any) -> Any:
        return x.to(weight.device) if isinstance(x, Tensor) and weight is not None else x

    if isinstance(batch, tuple | list) and not isinstance(batch[0], str):
        batch = batch[0]
    if isinstance(batch, Mapping):
        return [], {k: move(v) for k, v in batch.items() if k not in ("label", "labels")}
    return [move(batch)], {}


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return next((t for t in map(_first_tensor, value) if t is not None), None)
    return value if isinstance(value, Tensor) and value.ndim else None


def _batch_first(returned: Any, count: int | None) -> Tensor:
    """What a layer returned, as a tensor of at least float32 with one entry per input."""
    output = _first_tensor(returned)
    if output is None:
        raise ValueError("it returns no tensor with a batch axis. Choose another layer.")
    if count is not None and len(output) != count:
        raise ValueError(
            f"its output has shape {tuple(output.shape)} for a batch of {count} inputs. The batch "
            "must be the first axis: choose another layer, or build it with batch_first=True."
        )
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _is_unsized(loader: Any) -> bool:
    """A DataLoader over an IterableDataset has `__len__`, but may raise from it."""
    return isinstance(getattr(loader, "dataset", None), data.IterableDataset)
