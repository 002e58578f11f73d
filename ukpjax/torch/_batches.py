"""A batch as the model's arguments, with its padding."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ukpjax.torch._modules import is_dense, tensors_in

Mask = Callable[[Any], Tensor] | None
_KEEPS, _HIDES = "attention_mask", "src_key_padding_mask"


@dataclasses.dataclass(frozen=True)
class Batch:
    """The arguments of one call, each with one entry per input along its first axis.

    Attributes:
        values: The positional argument under the key 0, and the others by name.
        keep: The tokens to pool, (n, tokens).
        real: The tokens that are not padding, where that is known.
        turned: The keys of those that the model takes as (tokens, n, ...).
    """

    values: dict[Any, Any]
    keep: Tensor | None
    real: Tensor | None
    turned: tuple[Any, ...]

    @classmethod
    def read(cls, model: nn.Module, batch: Any, mask: Mask, time_first: bool = False) -> "Batch":
        given, extras = batch, []
        if isinstance(batch, tuple | list) and not isinstance(batch[0], str):
            batch, *extras = batch
        values: dict[Any, Any] = {0: batch}
        if isinstance(batch, Mapping):
            values = {k: v for k, v in batch.items() if k not in ("label", "labels")}
        turned = _sequences(values) if time_first else ()
        values = _transposed(values, turned)
        inputs, keep = _main(values), None
        if mask is not None:
            keep = _oriented(torch.as_tensor(mask(given)).bool(), inputs, time_first)
        if values.get(_KEEPS) is not None:
            real = torch.as_tensor(values[_KEEPS]).bool()
        elif values.get(_HIDES) is not None:
            real = ~values[_HIDES].bool()
        else:
            real, marks = _padding(inputs, extras, keep, time_first)
            values |= {} if real is None else _mask_argument(model, real, marks, values)
        if (weight := next(itertools.chain(model.parameters(), model.buffers()), None)) is not None:
            values = {
                k: v.to(weight.device) if torch.is_tensor(v) else v for k, v in values.items()
            }
        return cls(values, real if keep is None else keep, real, turned)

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

    def mapped(self, function: Callable[[Any], Any]) -> "Batch":
        """With `function` applied to each tensor, the masks too."""
        values = {k: function(v) if torch.is_tensor(v) else v for k, v in self.values.items()}
        keep, real = (None if m is None else function(m) for m in (self.keep, self.real))
        return Batch(values, keep, real, self.turned)

    def rows(self, rows: list[int]) -> "Batch":
        """Some of the inputs."""
        n = self.count
        taken = self.mapped(lambda x: x[rows] if x.shape[:1] == (n,) else x)
        lists = {k: v for k, v in self.values.items() if isinstance(v, list) and len(v) == n}
        taken.values.update({k: [v[row] for row in rows] for k, v in lists.items()})
        return taken

    def tokens(self, *index: Any) -> "Batch":
        """With `index` applied to each tensor that has an entry for each input and token."""
        shape = self.inputs.shape[:2]
        return self.mapped(lambda x: x[index] if x.shape[:2] == shape else x)

    def leads(self) -> list[int]:
        """How much padding comes before each input, unless the batch gives the positions."""
        if self.real is None or not self.resizable or "position_ids" in self.values:
            return []
        if self.real.ndim != 2 or self.inputs.shape[:2] != self.real.shape:
            return []
        return self.real.int().argmax(dim=1).tolist()

    def padded_right(self) -> "Batch":
        """With the padding that came before each input moved behind it."""
        n, length = self.inputs.shape[:2]
        order = (torch.arange(length) + torch.tensor(self.leads())[:, None]) % length
        return self.tokens(torch.arange(n)[:, None], order)

    def unpadded(self) -> list["Batch"]:
        """The inputs in order, in smaller batches with no padding before them."""
        leads = self.leads()
        runs = itertools.groupby(range(len(leads)), leads.__getitem__)
        return [self.rows(list(rows)).tokens(slice(None), slice(lead, None)) for lead, rows in runs]


def _data(values: dict[Any, Any]) -> dict[Any, Tensor]:
    tensors = {k: v for k, v in values.items() if torch.is_tensor(v) and v.ndim}
    return {k: v for k, v in tensors.items() if not str(k).endswith("mask")}


def _main(values: dict[Any, Any]) -> Any:
    return next(iter(_data(values).values()), None)


def _sequences(values: dict[Any, Any]) -> tuple[Any, ...]:
    """The keys of the tensors whose second axis is as long as the main input's."""
    return tuple(k for k, v in _data(values).items() if v.shape[1:2] == _main(values).shape[1:2])


def _transposed(values: dict[Any, Any], keys: tuple[Any, ...]) -> dict[Any, Any]:
    return values | {key: values[key].transpose(0, 1) for key in keys}


def _oriented(mask: Tensor, inputs: Any, time_first: bool) -> Tensor:
    """`mask` as (n, tokens), though beside a sequence-first input it may be (tokens, n)."""
    if not time_first or mask.ndim != 2 or mask.T.shape != inputs.shape[:2]:
        return mask
    as_given = mask.shape == inputs.shape[:2] and (
        _is_filler(inputs, mask != 0) or not _is_filler(inputs, mask.T != 0)
    )
    return mask if as_given else mask.T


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
                readings += [(real, extra) for real in (ones, ~ones) if _ends_are_cut(real)]
    return readings


def _ends_are_cut(real: Tensor) -> bool:
    """Whether each row is one run of True, as a padding mask's is."""
    starts = real[:, :1].sum(dim=1) + (real[:, 1:] & ~real[:, :-1]).sum(dim=1)
    return bool((starts == 1).all() and (real[:, 0] | real[:, -1]).all())


def _is_filler(inputs: Tensor, real: Tensor) -> bool:
    """Whether all that `real` hides is one token."""
    hidden = inputs[~real.to(inputs.device)].nan_to_num()
    return bool((hidden == hidden[:1]).all())


def _mask_argument(model: nn.Module, real: Tensor, marks: Any, values: Any) -> dict[str, Tensor]:
    """The padding in the form in which the model asks for it, if it does."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    try:
        parameters = inspect.signature(model.forward).parameters
    except ValueError:  # TorchScript.
        return {}
    for name in sorted(parameters, key=lambda name: name not in (_KEEPS, _HIDES)):
        wanted = not real.all() or parameters[name].default is inspect.Parameter.empty
        if "mask" in name and name not in values and wanted:
            if name == _HIDES:
                return {name: ~real}
            if name == _KEEPS:
                return {name: real.to(torch.long if marks is None else marks.dtype)}
            if marks is not None:
                return {name: marks}
    return {}
