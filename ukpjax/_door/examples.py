"""Inputs and targets to learn from, and rows to predict at."""

from typing import Any

from ukpjax._door.arrays import as_rows


def as_examples(x: Any, y: Any, *, minimum: int = 2) -> tuple[Any, Any]:
    """`x` as (n, d) and `y` as (n, k), with at least `minimum` rows."""
    x, y = as_rows(x, "x"), as_rows(y, "y")
    if len(x) != len(y):
        raise ValueError(
            f"`x` has {len(x)} rows and `y` has {len(y)}. Give one target row for each input row."
        )
    if len(x) < minimum:
        raise ValueError(f"`x` has {len(x)} sample(s). Give at least {minimum} rows.")
    return x, y


def as_queries(x: Any, width: int) -> Any:
    """`x` as (m, width): rows to predict at."""
    x = as_rows(x, "x")
    if x.shape[1] != width:
        raise ValueError(
            f"`x` has {x.shape[1]} column(s), but the model was fitted on {width}. "
            f"Pass shape (rows, {width}); a single row is x[None]."
        )
    return x
