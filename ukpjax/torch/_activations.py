"""Record the outputs of named layers over a data loader."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from ukpjax._compare.tokens import few_of_each
from ukpjax._door import Tokens, check_choice, check_count
from ukpjax._progress import progress_bar
from ukpjax.torch._batches import Batch, Mask
from ukpjax.torch._layouts import Layout, find_inputs, find_layouts
from ukpjax.torch._loaders import check_loader
from ukpjax.torch._modules import evaluating, hooked, matching, seeded, tensors_in
from ukpjax.torch._pooling import POOLS, Pool, pooled, unpacked

Rows = dict[str, np.ndarray]


def activations(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layers: str | Iterable[str],
    pool: Pool = "robust",
    per_input: int | None = None,
    feature_axis: int | None = None,
    mask: Mask = None,
    progress: bool = False,
) -> dict[str, np.ndarray]:
    """Run `model` over `loader` and return each layer's rows by name, as NumPy arrays (n, width).

    The model runs in eval mode, seeded and without gradients, and is left as it was.

    Args:
        loader: Batches in a fixed order: tensors, tuples that begin with the input, or mappings.
        layers: Names from `model.named_modules()`, in which `*` stands for any text without a dot.
        pool: How tokens or pixels become rows: "robust" (the mean, without huge tokens), "mean",
            "max", "first", "last", "flatten", "tokens", or a function `(output, mask) -> rows`.
        per_input: With "tokens", the most to take from an input: the same for every model.
        feature_axis: Where the features are in a layer's output, if that cannot be found out.
        mask: A function from a batch to the (n, tokens) to keep, in place of each layer's own.
    """
    recorder = _Recorder(model, loader, layers, pool, per_input, feature_axis, mask)
    parts: dict[str, list[np.ndarray]] = {}
    # A DataLoader over an IterableDataset has `__len__`, but may raise from it.
    unsized = isinstance(getattr(loader, "dataset", None), data.IterableDataset)
    total = None if unsized else operator.length_hint(loader) or None
    with progress_bar(total, "activations", progress) as bar, evaluating(model):
        for rows in recorder.batches(contextlib.nullcontext):
            for name, block in rows.items():
                parts.setdefault(name, []).append(block)
            bar.update(1)
    return {name: Tokens.joined(parts.pop(name)) for name in list(parts)}


def stream(
    model: nn.Module, loader: Any, *, layer: str | None = None, layers: Any = None, **options: Any
) -> Callable[[], Iterator[Any]]:
    """`activations` by batches, for `fingerprint`: an array of `layer`, or a dict of `layers`."""
    if (names := layer if layers is None else layers) is None or None not in (layer, layers):
        raise TypeError("Pass either `layer` or `layers`.")
    if isinstance(loader, Iterator):
        raise TypeError("`loader` is an iterator, but is read twice. Pass a DataLoader or a list.")
    recorder = _Recorder(model, loader, names, **options)

    def batches() -> Iterator[Any]:
        for rows in recorder.batches(evaluating):  # The model is itself again at every yield.
            if layers is None and len(rows) > 1:
                raise ValueError(f"`layer` must give one output, not {list(rows)}. Use `layers`.")
            yield from rows.values() if layers is None else [rows]

    return batches


@dataclasses.dataclass
class _Recorder:
    model: nn.Module
    loader: Iterable[Any]
    names: str | Iterable[str]
    pool: Pool = "robust"
    per_input: int | None = None
    feature_axis: int | None = None
    mask: Mask = None

    def __post_init__(self) -> None:
        if self.per_input is not None:
            check_count(self.per_input, "per_input")
        if self.per_input or not callable(self.pool):
            check_choice(self.pool, "pool", ["tokens"] if self.per_input else POOLS)
        check_loader(self.loader)
        if not (patterns := [self.names] if isinstance(self.names, str) else list(self.names)):
            raise ValueError("`layers` is empty. Name at least one of `model.named_modules()`.")
        self.layers = {pattern: matching(self.model, pattern) for pattern in patterns}
        self.modules = {name: m for found in self.layers.values() for name, m in found.items()}
        self.layouts: dict[str, Layout] = {}

    def batches(self, mode: Callable[[nn.Module], Any]) -> Iterator[Rows]:
        """Each batch's rows by layer, recorded within the context `mode(model)`."""
        expected, start = None, 0
        for index, given in enumerate(self.loader):
            with mode(self.model), torch.no_grad(), seeded(self.model, index):
                if index == 0 and not self.layouts:
                    self.study(given)
                batch = Batch.read(self.model, given, self.mask, *self.inputs)
                rows = self.record(batch, start)
            start += batch.count or len(given)
            if _widths(rows) != (expected := expected or _widths(rows)):
                raise ValueError(
                    f"Batch {index} gives layers and widths {_widths(rows)}, but the first gave "
                    f"{expected}. Check `pool` and `feature_axis`."
                )
            yield rows
        if expected is None:
            raise ValueError("`loader` gave no batches. If it is a used iterator, make a new one.")

    def study(self, first: Any) -> None:
        self.inputs = find_inputs(self.model, Batch.read(self.model, first, self.mask, False, {}))
        if self.inputs[0] and getattr(self.loader, "collate_fn", None) is data.default_collate:
            raise ValueError(
                "`loader` stacks the inputs along the first axis, but the model takes that axis "
                "for time, and so mixes them. Build its layers with batch_first=True, or give the "
                "loader a `collate_fn` that returns (tokens, batch, ...)."
            )
        batch = Batch.read(self.model, first, self.mask, *self.inputs)
        features = self.feature_axis is None and not callable(self.pool) and self.pool != "flatten"
        self.layouts = find_layouts(self.model, self.modules, batch.padded_right(), features)

    def record(self, batch: Batch, start: int) -> Rows:
        """The rows that each input gives without padding. `start` inputs came before these."""
        by_token = all(layout.ndim > 2 for layout in self.layouts.values())
        movable = by_token and "attention_mask" in batch.values and not callable(self.pool)
        if movable or not batch.shifted:
            with contextlib.suppress(*[ValueError] * bool(batch.spans())):
                return self.run(batch.padded_right(), start)
        # No mask fits frames, and a head or a user's `pool` may read either end: cut the padding.
        with contextlib.suppress(RuntimeError, AssertionError, IndexError, ValueError):
            pieces = [self.run(piece, start + first) for first, piece in batch.unpadded()]
            if all(_widths(piece) == _widths(pieces[0]) for piece in pieces):
                return {name: Tokens.joined([rows[name] for rows in pieces]) for name in pieces[0]}
        return self.run(batch, start)  # A model of one length: the padding is part of its input.

    def run(self, batch: Batch, start: int) -> Rows:
        taken: dict[str, tuple[Tensor, Any]] = {}
        model, exposed, hidden = self.model, list[str](), list[Tensor]()

        def take(name: str, returned: Any) -> None:
            exposed.extend(name for x in tensors_in(returned)[:1] if x.ndim > 2 and not x.is_nested)
            try:
                rows, inputs = self.rows_of(name, returned, batch, start)
            except ValueError as error:
                raise ValueError(f"Layer {name!r}: {error}") from error
            taken[name] = rows.clone(), inputs  # The next layer may overwrite its input in place.

        def note(module: nn.Module, args: Any, kwargs: Any) -> None:
            for mask in tensors_in([args[2:3], kwargs.get("src_key_padding_mask")]):
                hidden.append(mask[..., 0] if self.pool == "first" else mask)

        unaware = not batch.real and batch.keep is None and not callable(self.pool)
        kinds = (nn.TransformerEncoder, nn.TransformerEncoderLayer) if unaware else ()
        with hooked(self.modules, take, note, (m for m in model.modules() if isinstance(m, kinds))):
            batch.run(model)
        if exposed and any(mask.any() for mask in hidden):
            raise ValueError(
                f"The model masks padding, but the batch does not say where it is, so layer "
                f"{exposed[0]!r} would be pooled over it. Pass `mask=`, as in `lambda x: x != 0`."
            )
        for pattern, found in self.layers.items():
            if taken.keys().isdisjoint(found):
                raise ValueError(
                    f"Layer {pattern!r} is never called. If it only holds other layers, as a "
                    f"ModuleList does, ask for {pattern + '.*'!r}. If the model is compiled, pass "
                    "the original, after `torch.compiler.reset()`."
                )
        return {name: Tokens.of(rows.numpy(force=True), of) for name, (rows, of) in taken.items()}

    def rows_of(self, name: str, returned: Any, batch: Batch, start: int) -> tuple[Tensor, Any]:
        """A layer's rows on its device; and if they are tokens, the input that each belongs to."""
        if (ragged := unpacked(returned)) is not None:
            (output, real), layout = ragged, Layout(ragged[0].ndim, (0,), -1)
            chosen = batch.real.get("") if batch.keep is None else batch.keep
            masks = [real if chosen is None else real & chosen[:, : real.shape[1]]]
        elif tensors := tensors_in(returned):
            output, known = tensors[0], self.layouts.get(name, self.layouts.get(name.split("#")[0]))
            layout = known if known and known.ndim == output.ndim else Layout(output.ndim)
            masks = [real for prefix, real in batch.real.items() if prefix not in layout.free]
            masks = masks if batch.keep is None else [batch.keep]
        else:
            raise ValueError("it returns no tensor with a batch axis. Choose another layer.")
        shape, ndim, padded = tuple(output.shape), output.ndim, not all(m.all() for m in masks)
        axis = layout.batch_axis(shape, batch.count)
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        if callable(self.pool):
            mask = masks[0].to(output.device, non_blocking=True) if masks else None
            output = self.pool(output.movedim(axis, 0), mask)
            return output.reshape(len(output), -1), None
        if output.ndim > 2 and self.pool == "flatten" and padded:
            raise ValueError('pool="flatten" would make features of the padding. Use another.')
        if output.ndim <= 2 or self.pool == "flatten":
            return output.movedim(axis, 0).reshape(shape[axis], -1), None

        features = layout.features if self.feature_axis is None else self.feature_axis
        if features is None or features not in {*range(-ndim, ndim)} - {axis, axis - ndim}:
            raise ValueError(
                f"its output has shape {shape}, with the inputs on axis {axis}. Pass the axis of "
                f"its features as `feature_axis`, which cannot be {features} here."
            )
        values = output.movedim((axis, features), (0, -1))
        if layout.rigid and ndim == 3:  # Padding cannot be cut, but frames may have a whole stride.
            t = values.shape[1]
            masks = [m if m.shape[1] % t else m[:, :: m.shape[1] // t] for m in masks]
        if padded and [mask.shape for mask in masks] != [values.shape[:-1]]:
            raise ValueError(
                f"a mask of shape {tuple(masks[0].shape)} does not fit its output's {shape}. "
                "Set `feature_axis` or `mask`, or pass a function as `pool`."
            )
        values = values.flatten(1, -2)
        keep = masks[0].flatten(1) if padded else torch.ones(values.shape[:2], dtype=torch.bool)
        if self.per_input:
            keep = torch.from_numpy(few_of_each(keep.numpy(), self.per_input, start))
        # In a convolution's map, a few large pixels or frames are the signal.
        plain = self.pool == "robust" and (ndim, features % ndim) != (3, 2)
        rows = pooled(values, keep, "mean" if plain else self.pool)
        return rows, start + keep.nonzero()[:, 0].numpy() if self.pool == "tokens" else None


def _widths(rows: Rows) -> dict[str, int]:
    return {name: block.shape[1] for name, block in rows.items()}
