"""The options of `fit`, which can be checked without the data."""

from typing import Any, NamedTuple

import numpy as np

from ukpjax._door import is_concrete, options
from ukpjax._flows.losses import Loss
from ukpjax._flows.proximal import Optimizer, check_optimizer
from ukpjax.kernels import Dictionary, trainable
from ukpjax.kernels._base import as_kernel

CRITERIA = {"mdl": "code_length", "rho": "rho_length"}

_MOST_TERMS_FOR_EXACT_SEARCH = 10


class Settings(NamedTuple):
    """As in `fit`."""

    robust: bool
    standardize: bool
    l1: float | None
    search: str
    criterion: str
    loss: Loss | None
    refit: Loss | None
    optimizer: Optimizer | None
    steps: int
    batch_size: int
    rank: int | None
    memory_limit: int | None
    progress: bool

    @property
    def losses(self) -> tuple[Loss | None, Loss | None]:
        return self.loss, self.refit

    def check(self, kernel: Any) -> None:
        """Refuse options that are wrong, or that do not go with each other or with `kernel`."""
        options.check_choice(self.search, "search", ["path", "exact"])
        options.check_choice(self.criterion, "criterion", CRITERIA)
        options.check_count(self.steps, "steps")
        options.check_count(self.batch_size, "batch_size", minimum=2)
        optional: dict[str, Any] = {
            "l1": options.check_not_negative,
            "loss": options.check_loss,
            "refit": options.check_loss,
            "optimizer": lambda value, _: check_optimizer(value),
            "rank": lambda value, name: options.check_count(value, name, minimum=2),
            "memory_limit": options.check_positive,
        }
        for name, check in optional.items():
            if (value := getattr(self, name)) is not None:
                check(value, name)
        if not is_concrete(self.l1):
            raise TypeError("`l1` decides the stages of `fit`, so it cannot be traced.")
        if kernel is None and not self.standardize:
            raise ValueError(
                "The default dictionary needs standardised x. With `standardize=False`, pass a "
                "`kernel` whose lengthscales suit the data's own units."
            )
        if self.search == "exact" and self.l1 is not None:
            raise ValueError("`l1` has no part in `search='exact'`. Pass one or the other.")
        count = 0 if kernel is None else len(as_dictionary(kernel).terms)
        if self.search == "exact" and count > _MOST_TERMS_FOR_EXACT_SEARCH:
            raise ValueError(
                f"`search='exact'` would refit {2**count - 1:,} subsets of {count} terms. "
                f"Give at most {_MOST_TERMS_FOR_EXACT_SEARCH} terms, or use `search='path'`."
            )


def as_dictionary(kernel: Any) -> Dictionary:
    """With θ frozen, or with a `gram` of its own, a dictionary is one term: nothing is selected."""
    given: Any = as_kernel(kernel)
    plain = isinstance(given, Dictionary) and type(given).gram is Dictionary.gram
    if not plain or trainable(given).raw_theta is not True:
        return Dictionary([given])
    if is_concrete(given) and not np.any(given.theta):
        raise ValueError("`kernel` has every θ at 0. Give at least one term a weight.")
    return given
