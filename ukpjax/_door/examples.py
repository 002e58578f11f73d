"""Inputs and targets to learn from, and rows to predict at."""

from typing import Any

import jax
import numpy as np

from ukpjax._door.alignment import aligned
from ukpjax._door.arrays import as_floats, is_concrete
from ukpjax._door.schema import Schema, described
from ukpjax._door.tables import array_table, as_table


def described_examples(x: Any, y: Any, *, minimum: int = 2) -> tuple[Any, Any, Schema, Schema]:
    """`x` as (n, d) and `y` as (n, k), with at least `minimum` rows, and the schema of each."""
    x, y = aligned({"x": x, "y": y})
    (x, inputs), (y, targets) = described(x, "x"), described(y, "y")
    check_paired(x, y, minimum)
    return x, y, inputs, targets


def described_weighted(x: Any, y: Any, weights: Any) -> tuple[Any, Any, np.ndarray, Schema, Schema]:
    """The same for a table with categories, dates and gaps, and with a weight for each row."""
    x, y, weights = aligned({"x": x, "y": y, "sample_weight": weights})
    x, inputs = described(x, "x", categories=True, dates=True, missing=True)
    y, targets = described(y, "y", missing=True)
    check_paired(x, y, 2)
    weights = np.ones(len(x)) if weights is None else as_floats(weights, "sample_weight")
    weights = np.asarray(jax.device_get(weights), np.float64) if is_concrete(weights) else weights
    if weights.shape != (len(x),):
        raise ValueError(
            f"`sample_weight` has shape {weights.shape}. Pass one weight for each row: {len(x)}."
        )
    if is_concrete(weights) and (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"`sample_weight` must be zero or positive, and finite, but is {weights[bad][0]} in "
            f"row {bad.argmax()}."
        )
    return x, y, weights, inputs, targets


def check_paired(x: Any, y: Any, minimum: int) -> None:
    if len(x) != len(y):
        raise ValueError(
            f"`x` has {len(x)} rows and `y` has {len(y)}. Give one target row for each input row."
        )
    if len(x) < minimum:
        raise ValueError(f"`x` has {len(x)} sample(s). Give at least {minimum} rows.")


def as_examples(x: Any, y: Any) -> tuple[Any, Any]:
    """`x` as (n, d) and `y` as (n, k), with at least 2 rows."""
    return described_examples(x, y)[:2]


def check_present(labels: Any) -> None:
    """Refuse labels of any kind among which one is missing or masked."""
    table = as_table(labels) or array_table(np.asanyarray(labels))
    for i in range(table.width):
        if (missing := table.column(i, "y").missing).any():
            raise ValueError(
                "`y` holds NaN, a masked entry or no value, first in "
                f"{table.place(int(missing.argmax()), i)}. Drop or fill those rows."
            )
