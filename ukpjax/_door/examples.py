"""Inputs and targets to learn from, and rows to predict at."""

from typing import Any

import numpy as np

from ukpjax._door.alignment import aligned
from ukpjax._door.schema import Schema, described
from ukpjax._door.tables import array_table, as_table


def described_examples(
    x: Any, y: Any, *, minimum: int = 2, **allowed: bool
) -> tuple[Any, Any, Schema, Schema]:
    """`x` as (n, d) and `y` as (n, k), with at least `minimum` rows, and the schema of each.

    `allowed` are the options of `described`, for `x`.
    """
    x, y = aligned({"x": x, "y": y})
    (x, inputs), (y, targets) = described(x, "x", **allowed), described(y, "y")
    if len(x) != len(y):
        raise ValueError(
            f"`x` has {len(x)} rows and `y` has {len(y)}. Give one target row for each input row."
        )
    if len(x) < minimum:
        raise ValueError(f"`x` has {len(x)} sample(s). Give at least {minimum} rows.")
    return x, y, inputs, targets


def as_examples(x: Any, y: Any, *, minimum: int = 2) -> tuple[Any, Any]:
    """`x` as (n, d) and `y` as (n, k), with at least `minimum` rows."""
    return described_examples(x, y, minimum=minimum)[:2]


def check_present(labels: Any, name: str) -> None:
    """Refuse labels of any kind among which one is missing or masked."""
    table = as_table(labels) or array_table(np.asanyarray(labels))
    for i in range(table.width):
        if (missing := table.column(i, name).missing).any():
            raise ValueError(
                f"`{name}` holds NaN, a masked entry or no value, first in "
                f"{table.place(int(missing.argmax()), i)}. Drop or fill those rows."
            )
