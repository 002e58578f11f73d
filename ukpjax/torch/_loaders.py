"""Refuse a loader whose batches would not come in the same order for another model."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def check_loader(loader: Any) -> None:
    if isinstance(loader, Tensor | np.ndarray | Mapping):
        raise TypeError("`loader` must yield batches, but is a single batch. Pass `[batch]`.")
    loader = getattr(loader, "iterable", loader)  # A progress bar around it.
    if not getattr(loader, "in_order", True) and loader.num_workers > 1:
        raise ValueError("`loader` gives batches as its workers finish. Pass in_order=True.")
    batched = getattr(loader, "batch_sampler", None)
    if _shuffles(getattr(loader, "sampler", ()) if batched is None else batched):
        raise ValueError(
            "`loader` shuffles, so the rows of two models would not describe the same inputs. "
            "Make it, and any sampler of its own, with shuffle=False."
        )


def _shuffles(sampler: Any) -> bool:
    inner = sampler
    while inner is not None:
        if isinstance(inner, _RANDOM) or getattr(inner, "shuffle", False) is True:
            return True
        if isinstance(inner, Iterator):  # Looking would use it up.
            return False
        inner = getattr(inner, "sampler", None)
    # A sampler of the user's own shows what it does when it is asked again.
    first, *others = (list(map(str, itertools.islice(sampler, 256))) for _ in range(3))
    return any(first != other for other in others)
