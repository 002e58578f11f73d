"""A batch as the model's arguments, with its padding."""

import contextlib
import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ukpjax.torch._modules import is_dense, tensors_in

Mask = Callable[[Any], Tensor] | None
_KEEPS, _HIDES = "attention_mask", "src_key_padding_mask"
_MASKS = re.compile(r"(?:src_|(.*_))?(attention|key_padding)_mask")
_APART = ("decoder", "tgt", "pixel")  # These never share the main input's tokens.


@dataclasses.dataclass(frozen=True)
class Batch:
    """The arguments of one call, each with one entry per input along its first axis.

    A sequence of tokens goes by the prefix of its arguments' names. The main one's is empty.
    """

    values: dict[Any, Any]  # The positional argument under the key 0, and the others by name.
    real: dict[str, Tensor]  # By sequence, the tokens that are not padding, where that is known.
    keep: Tensor | None  # The tokens to pool, if the user has chosen others than those.
    turned: tuple[Any, ...]  # The keys of those that the model takes as (tokens, n, ...).

    @classmethod
    def read(
        cls, model: nn.Module, batch: Any, mask: Mask, time_first: bool, pads: dict[Any, int]
    ) -> "Batch":
        """`pads` holds the id that marks padding, for arguments that the model embeds so."""
        given, extras = batch, []
        if isinstance(batch, tuple | list) and not isinstance(batch[0], str):
            batch, *extras = batch
        values: dict[Any, Any] = {0: batch}
        if isinstance(batch, Mapping):
            values = {k: v for k, v in batch.items() if k not in ("label", "labels")}
        sizes = {k: v.shape[1:2] for k, v in _data(values).items() if time_first}
        turned = tuple(k for k, size in sizes.items() if size == _main(values).shape[1:2])
        values = _transposed(values, turned)
        inputs, keep, real = _main(values), None, {}
        if mask is not None:
            keep = _oriented(torch.as_tensor(mask(given)).bool(), inputs, time_first).cpu()
        for name, marks in values.items():
            if marks is not None and (named := _MASKS.fullmatch(str(name))):
                prefix, ones = (named[1] or "").rstrip("_"), torch.as_tensor(marks).bool().cpu()
                if not prefix or any(str(key).startswith(prefix) for key in _data(values)):
                    real[prefix] = ones if named[2] == "attention" else ~ones
        ids = {_owner(key, real): values[key] != pad for key, pad in pads.items()}
        if "" not in real:
            found, marks = _padding(inputs, extras, keep, time_first)
            if (found := ids.get("") if found is None else found) is not None:
                real[""] = found.cpu()
                values |= _mask_argument(model, found, marks, values)
        for prefix in ids.keys() - real.keys():  # A decoder may start from the padding id.
            real[prefix] = ids[prefix].cpu().index_fill(1, torch.tensor(0), True)
        if (weight := next(itertools.chain(model.parameters(), model.buffers()), None)) is not None:
            values |= {k: v.to(weight.device) for k, v in values.items() if torch.is_tensor(v)}
        same = keep is None or ("" in real and torch.equal(keep, real[""]))
        return cls(values, real, None if same else keep, turned)

    @property
    def inputs(self) -> Any:
        """The main input: the first tensor that is not a mask. None if there is none."""
        return _main(self.values)

    @property
    def count(self) -> int | None:
        return next((tensor.size(0) for tensor in tensors_in([self.inputs, self.values])), None)

    @property
    def resizable(self) -> bool:
        """Whether inputs can be taken out of it, as they cannot from sparse or nested tensors."""
        return self.inputs is not None and all(map(is_dense, tensors_in(self.values)))

    def run(self, model: nn.Module) -> None:
        values = _transposed(self.values, self.turned)
        model(*([values.pop(0)] if 0 in values else []), **values)

    def mapped(self, function: Callable[[Any], Any], prefix: str | None = None) -> "Batch":
        """With `function` applied to each tensor and mask, or to those of one sequence."""

        def of(key: Any, x: Any) -> Any:
            chosen = torch.is_tensor(x) and prefix in (None, _owner(key, self.real))
            return function(x) if chosen else x

        values, real = ({k: of(k, v) for k, v in d.items()} for d in (self.values, self.real))
        return Batch(values, real, of("", self.keep), self.turned)

    def rows(self, rows: list[int]) -> "Batch":
        n = self.count
        taken = self.mapped(lambda x: x[rows] if x.shape[:1] == (n,) else x)
        lists = {k: v for k, v in self.values.items() if isinstance(v, list) and len(v) == n}
        taken.values.update({k: [v[row] for row in rows] for k, v in lists.items()})
        return taken

    def tokens(self, prefix: str, order: Tensor) -> "Batch":
        """With these tokens of one sequence: the same for all inputs, or a row for each."""
        shape = self.real[prefix].shape
        index = torch.arange(shape[0])[:, None], order

        def taken(x: Tensor) -> Tensor:
            return x[index] if x.shape[:2] == shape else x.mT[index].mT if _has(x, shape) else x

        return self.mapped(taken, prefix)

    def spans(self) -> dict[str, Tensor]:
        """By sequence, each input's first real token and the one after its last: shape (n, 2)."""
        data = _data(self.values).items()
        return {
            prefix: torch.stack([x.int().argmax(1), x.shape[1] - x.int().flip(1).argmax(1)], dim=1)
            for prefix, x in self.real.items()
            if self.resizable and x.ndim == 2
            if any(_has(v, x.shape) and _owner(k, self.real) == prefix for k, v in data)
        }

    @property
    def shifted(self) -> bool:
        """Whether padding comes before an input, in a batch that does not give the positions."""
        led = any(span[:, 0].any() for span in self.spans().values())
        return led and "position_ids" not in self.values

    def padded_right(self) -> "Batch":
        """With the padding that came before each input moved behind it."""
        batch = self
        for prefix, span in self.spans().items() if self.shifted else ():
            length = self.real[prefix].shape[1]
            batch = batch.tokens(prefix, (torch.arange(length) + span[:, :1]) % length)
        return batch

    def unpadded(self) -> Iterator[tuple[int, "Batch"]]:
        """The inputs in order, in smaller batches with no padding, each after its first's index."""
        each = torch.stack(list((spans := self.spans()).values()), dim=1).tolist()
        for ends, run in itertools.groupby(range(len(each)), each.__getitem__):
            piece = self.rows(rows := list(run))
            for prefix, (start, stop) in zip(spans, ends, strict=True):
                piece = piece.tokens(prefix, torch.arange(start, stop))
            yield rows[0], piece


def _has(x: Tensor, tokens: torch.Size) -> bool:
    return x.shape[:2] == tokens or (x.ndim == 3 and x.shape[::2] == tokens)  # As in a spectrogram.


def _owner(key: Any, known: dict[str, Tensor]) -> str:
    """The sequence that an argument belongs to."""
    return max((p for p in ["", *known, *_APART] if str(key).startswith(p)), key=len)


def _data(values: dict[Any, Any]) -> dict[Any, Tensor]:
    tensors = {k: v for k, v in values.items() if torch.is_tensor(v) and v.ndim}
    return {k: v for k, v in tensors.items() if not str(k).endswith("mask")}


def _main(values: dict[Any, Any]) -> Any:
    return next(iter(_data(values).values()), None)


def _transposed(values: dict[Any, Any], keys: tuple[Any, ...]) -> dict[Any, Any]:
    return values | {key: values[key].transpose(0, 1) for key in keys}


def _oriented(mask: Tensor, inputs: Any, time_first: bool) -> Tensor:
    """`mask` as (n, tokens), though beside a sequence-first input it may be (tokens, n)."""
    if not time_first or mask.ndim != 2 or mask.T.shape != inputs.shape[:2]:
        return mask
    plausible = mask.shape == inputs.shape[:2] and _is_filler(inputs, mask != 0)
    neither = mask.shape == inputs.shape[:2] and not _is_filler(inputs, mask.T != 0)
    return mask if plausible or neither else mask.T


def _padding(inputs: Any, extras: list[Any], keep: Tensor | None, time_first: bool) -> Any:
    """The real tokens if they are known, and the member of a tuple batch that marks them."""
    if inputs is None or not is_dense(inputs) or inputs.ndim < 2:
        return None, None
    tokens = inputs.ndim == 3 or (inputs.ndim == 2 and not inputs.is_floating_point())
    readings = _readings(inputs, extras, time_first) if tokens else []
    if inputs.ndim == 3 and not readings:  # (n, channels, tokens), if the values bear it out.
        inputs, given = inputs.mT, inputs
        readings = [r for r in _readings(inputs, extras, False) if _is_filler(inputs, r[0])]
        inputs = inputs if readings else given
    for real, extra in readings:
        if keep is not None and torch.equal(real, keep.to(real.device)):
            return real, extra
    padded = [(real, extra) for real, extra in readings if not real.all()]
    certain = [(real, extra) for real, extra in padded if _is_filler(inputs, real)]
    if len(certain) == 1:
        return certain[0]
    if keep is not None:  # A mask that hides real words only chooses what to pool.
        return keep if keep.shape == inputs.shape[:2] and _is_filler(inputs, keep) else None, None
    if padded:
        raise ValueError(
            "A batch holds a tensor of 0s and 1s that may be a padding mask, or targets. If it is "
            "a mask, say so, as in `mask=lambda batch: batch[1]`; if not, leave it out."
        )
    return readings[0] if readings else (None, None)


def _readings(inputs: Tensor, extras: list[Any], time_first: bool) -> list[tuple[Tensor, Tensor]]:
    """Each way to read one of `extras` as a padding mask: the real tokens, and that tensor."""
    readings = []
    for extra in extras:
        if torch.is_tensor(extra) and is_dense(extra) and extra.ndim == 2:
            ones = _oriented(extra.bool(), inputs, time_first)
            if ones.shape == inputs.shape[:2] and ((extra == 0) | (extra == 1)).all():
                for real in (ones, ~ones):  # Each row is one run of True, which reaches an end.
                    if (real.any(dim=1) & (real.diff().sum(dim=1) <= 1)).all():
                        readings.append((real, extra))
    return readings


def _is_filler(inputs: Tensor, real: Tensor) -> bool:
    """Whether all that `real` hides is one token."""
    hidden = inputs[~real.to(inputs.device)].nan_to_num()
    return bool((hidden == hidden[:1]).all())


def _mask_argument(model: nn.Module, real: Tensor, marks: Any, values: Any) -> dict[str, Tensor]:
    """The padding in the form in which the model asks for it, if it does."""
    model, parameters = getattr(model, "_orig_mod", model), dict[str, Any]()
    wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    with contextlib.suppress(ValueError):  # TorchScript has no signature.
        parameters |= inspect.signature((model.module if wrapped else model).forward).parameters
    for name in sorted(parameters, key=lambda name: name not in (_KEEPS, _HIDES)):
        wanted = not real.all() or parameters[name].default is inspect.Parameter.empty
        if "mask" in name and name not in values and wanted:
            ones = real.to(torch.long if marks is None else marks.dtype)
            if (argument := {_HIDES: ~real, _KEEPS: ones}.get(name, marks)) is not None:
                return {name: argument}
    return {}
