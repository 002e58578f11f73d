"""Record the outputs of named layers over a data loader."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from ukpjax._door import check_choice, warn
from ukpjax._progress import progress_bar
from ukpjax.torch._batches import Batch, Mask
from ukpjax.torch._layouts import Layout, find_layouts, takes_time_first
from ukpjax.torch._loaders import check_loader
from ukpjax.torch._modules import evaluating, hooked, masks_seen, matching, tensors_in
from ukpjax.torch._pooling import POOLS, Pool, batch_axis, pool_rows, unpacked

Rows = dict[str, np.ndarray]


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

    The model runs in eval mode without gradients, and is left as it was. A few trial runs on the
    first input show where each layer keeps its batch and its features. Layers come back in the
    order in which they ran. One that runs twice in a pass gives `name` and `name#2`.

    Args:
        model: Any `torch.nn.Module`.
        loader: Batches, in a fixed order. A tensor is passed as `model(batch)`, a tuple or list
            as `model(batch[0])` with any padding mask that it holds, and a mapping as
            `model(**batch)` without its `labels`.
        layers: Names from `model.named_modules()`. `*` stands for any text without a dot, as in
            `"encoder.layer.*"`, and `""` is the model itself. Of a layer that returns several
            things, the first tensor is taken.
        pool: How tokens or pixels become rows: `"mean"`, `"max"`, the `"first"` or `"last"`
            unmasked one, `"tokens"` (each is a row), `"flatten"`, or a function
            `(output, mask) -> rows`, which gets the batch on the first axis.
        feature_axis: Where the features are in a layer's output. By default this is found out
            for each layer.
        mask: A function from a batch to an (n, tokens) tensor that is false on padding. By
            default, the batch's `attention_mask` or `src_key_padding_mask`, or a tuple's mask.
        progress: Show a progress bar.

    Returns:
        NumPy arrays by layer name: float64 from a float64 model, otherwise float32.
    """
    recorder = _Recorder(model, loader, layers, pool, feature_axis, mask)
    parts: dict[str, list[np.ndarray]] = {}
    # A DataLoader over an IterableDataset has `__len__`, but may raise from it.
    unsized = isinstance(getattr(loader, "dataset", None), data.IterableDataset)
    total = None if unsized else operator.length_hint(loader) or None
    with progress_bar(total, "activations", progress) as bar, evaluating(model):
        for rows in recorder.over(loader, contextlib.nullcontext):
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
    recorder = _Recorder(model, loader, layer, pool, feature_axis, mask)

    def batches() -> Iterator[np.ndarray]:
        # The model is its own self again at every yield.
        for rows in recorder.over(loader, evaluating):
            if len(rows) > 1:
                raise ValueError(f"`layer` must give one output, but gives {list(rows)}.")
            yield from rows.values()

    return batches


class _Recorder:
    def __init__(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        layers: str | Iterable[str],
        pool: Pool,
        feature_axis: int | None,
        mask: Mask,
    ) -> None:
        if not callable(pool):
            check_choice(pool, "pool", POOLS)
        check_loader(loader)
        patterns = [layers] if isinstance(layers, str) else list(layers)
        if not patterns:
            raise ValueError("`layers` is empty. Name at least one of `model.named_modules()`.")
        self.model, self.pool, self.feature_axis, self.mask = model, pool, feature_axis, mask
        self.layers = {pattern: matching(model, pattern) for pattern in patterns}
        self.modules = {name: m for found in self.layers.values() for name, m in found.items()}
        self.time_first, self.layouts = False, dict[str, Layout]()

    def over(self, loader: Iterable[Any], mode: Callable[[nn.Module], Any]) -> Iterator[Rows]:
        """Each batch's rows by layer, recorded within the context `mode(model)`."""
        expected = None
        for index, batch in enumerate(loader):
            with mode(self.model), torch.no_grad():
                if index == 0 and not self.layouts:
                    self.study(batch, getattr(loader, "collate_fn", None) is data.default_collate)
                rows = self.record(Batch.read(self.model, batch, self.mask, self.time_first))
            if _widths(rows) != (expected := expected or _widths(rows)):
                raise ValueError(
                    f"Batch {index} gives layers and widths {_widths(rows)}, but the first gave "
                    f"{expected}. Check `pool` and `feature_axis`."
                )
            yield rows
        if expected is None:
            raise ValueError("`loader` gave no batches. If it is a used iterator, make a new one.")

    def study(self, first: Any, stacked: bool) -> None:
        """Learn the layouts from the first batch, which the loader may have `stacked` by rows."""
        self.time_first = takes_time_first(self.model, Batch.read(self.model, first, self.mask))
        if self.time_first and stacked:
            raise ValueError(
                "`loader` stacks the inputs along the first axis, but the model takes that axis "
                "for time, and so mixes them. Build its layers with batch_first=True, or give the "
                "loader a `collate_fn` that returns (tokens, batch, ...)."
            )
        batch = Batch.read(self.model, first, self.mask, self.time_first)
        features = self.feature_axis is None and not callable(self.pool) and self.pool != "flatten"
        batch = batch.padded_right() if any(batch.leads()) else batch
        self.layouts = find_layouts(self.model, self.modules, batch, features)

    def record(self, batch: Batch) -> Rows:
        """The rows that each input gives when no padding comes before it and shifts positions."""
        if not any(batch.leads()):
            return self.run(batch)
        by_token = all(layout.ndim > 2 for layout in self.layouts.values())
        if by_token and "attention_mask" in batch.values and not callable(self.pool):
            return self.run(batch.padded_right())
        # A head or a `pool` of the user's may read either end, so the padding has to go.
        with contextlib.suppress(RuntimeError, AssertionError, IndexError, ValueError):
            first, *others = pieces = [self.run(piece) for piece in batch.unpadded()]
            if all(_widths(other) == _widths(first) for other in others):
                return {name: np.concatenate([rows[name] for rows in pieces]) for name in first}
        return self.run(batch)  # A model of one length only: the padding is part of its input.

    def run(self, batch: Batch) -> Rows:
        rows: Rows = {}
        spoiled: list[str] = []  # Layers that hold any padding that there is.

        def take(name: str, returned: Any) -> None:
            spoiled.extend(name for x in tensors_in(returned)[:1] if x.ndim > 2 and not x.is_nested)
            try:
                pooled = self.pooled(name, returned, batch)
            except ValueError as error:
                raise ValueError(f"Layer {name!r}: {error}") from error
            # A copy, because the next layer may overwrite its input in place.
            rows[name] = pooled.numpy(force=True).copy()

        unaware = batch.keep is None and not callable(self.pool)
        with hooked(self.modules, take), masks_seen(self.model, unaware) as masks:
            batch.run(self.model)
        read = slice(1 if self.pool == "first" else None)
        if spoiled and any(mask[..., read].any() for mask in masks):
            warn(
                f"The model masks padding, but the batch does not say where it is, so layer "
                f"{spoiled[0]!r} is pooled over it. Pass `mask=`, as in `lambda ids: ids != 0`.",
                UserWarning,
            )
        for pattern, found in self.layers.items():
            if rows.keys().isdisjoint(found):
                raise ValueError(
                    f"Layer {pattern!r} is never called. If it only holds other layers, as a "
                    f"ModuleList does, ask for {pattern + '.*'!r}. If the model is compiled, pass "
                    "the original, after `torch.compiler.reset()`."
                )
        return rows

    def pooled(self, name: str, returned: Any, batch: Batch) -> Tensor:
        axis, features = 0, self.feature_axis
        if (ragged := unpacked(returned, batch.keep)) is not None:
            output, keep = ragged
            features = -1 if features is None else features
        elif tensors := tensors_in(returned):
            output, keep = tensors[0], batch.keep
            layout = self.layouts.get(name) or self.layouts.get(name.partition("#")[0])
            if layout is None or layout.ndim != output.ndim:
                layout = Layout(output.ndim, None, None)
            axis = batch_axis(output, layout, batch.count)
            features = layout.features if features is None else features
        else:
            raise ValueError("it returns no tensor with a batch axis. Choose another layer.")
        order = [axis, *(i for i in range(output.ndim) if i != axis)]
        if output.ndim <= 2 or callable(self.pool) or self.pool == "flatten":
            features = -1
        elif features is None:
            features = 2 if output.ndim == 3 else 1
            warn(
                f"Nothing in the model shows where layer {name!r} keeps its features, so axis "
                f"{order[features]} of its {output.ndim} is taken. Pass `feature_axis`.",
                UserWarning,
            )
        elif not -output.ndim <= features < output.ndim or features % output.ndim == axis:
            raise ValueError(
                f"its output has shape {tuple(output.shape)}, with the inputs on axis {axis}, so "
                f"`feature_axis` cannot be {features}."
            )
        else:
            features = order.index(features % output.ndim)
        output = output.permute(order).to(torch.promote_types(output.dtype, torch.float32))
        return pool_rows(output, keep, self.pool, features)


def _widths(rows: Rows) -> dict[str, int]:
    return {name: block.shape[1] for name, block in rows.items()}
