"""From the user's table to standardised, weighted rows, each of which stands once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ukpjax._door import AnyArray, Schema, as_floats, described_weighted, is_concrete, listed, warn
from ukpjax._flows.units import shift_and_scale, standardised
from ukpjax._linalg.batching import rows_at
from ukpjax._linalg.programs import is_traced
from ukpjax._regression.copies import originals
from ukpjax._regression.encoding import Encoding, levels_of
from ukpjax._regression.outliers import slips
from ukpjax.kernels import Kernel
from ukpjax.kernels._levels import Levels, with_levels


class Prepared(NamedTuple):
    """A table that is ready to learn from. `rows` of `x` go with the rows of `y` and `weights`."""

    x: Float[AnyArray, "n p"]  # Encoded and standardised.
    rows: Int[np.ndarray, " m"]
    y: Float[np.ndarray, "m k"]  # In its own units, with NaN where it is missing.
    weights: Float[np.ndarray, " m"]
    places: Int[np.ndarray, " given"]  # Where each of the user's rows went; −1 if nowhere.
    schema: Schema
    encoding: Encoding
    levels: Levels
    x_shift: Float[np.ndarray, " p"]
    x_scale: Float[np.ndarray, " p"]
    targets: Schema
    outputs: tuple[int, ...]
    labels: Any  # Those of the user's rows, if they had any.

    def named(self, marked: Bool[Any, " m"]) -> str:
        """Some of the rows, as the user would look them up."""
        return _listed(np.flatnonzero(np.append(marked, False)[self.places]), self.labels)


def prepared(
    x: Any, y: Any, weights: Any, own: Kernel | None, *, scaled: bool, merged: bool, checked: bool
) -> Prepared:
    """For the user's `own` kernel, if any. Unless `scaled`, x keeps its units.

    With `merged`, copies become one heavier row. If the targets are `checked`, a slip is set aside.
    """
    if not is_concrete(x, y, weights):
        return _as_given(x, y, weights, own, scaled)
    if is_traced():  # Work on the device could not be read back.
        x, y = (jax.device_get(a) if isinstance(a, jax.Array) else a for a in (x, y))
    outputs, labels = as_floats(y, "y").shape[1:], x.index if hasattr(x, "iloc") else None
    x, y, weights, schema, targets = described_weighted(x, y, weights)
    y, given = np.asarray(jax.device_get(y), np.float64), len(y)
    warn_of_gaps(y[weights > 0], np.flatnonzero(weights > 0), labels)
    if checked:
        y = _without_slips(x, y, weights > 0, schema, labels)
    kept = np.flatnonzero((weights > 0) & ~np.isnan(y).all(axis=1))
    if (counts := (~np.isnan(y[kept])).sum(axis=0)).min() < 2:
        raise ValueError(
            f"`y` has {counts.min()} sample(s) with a target and a weight above zero"
            f"{f' in column {counts.argmin()}' * (len(counts) > 1)}. Give at least 2."
        )
    if len(kept) < given:
        x, y, weights = rows_at(x, kept), y[kept], weights[kept]

    shift, scale = shift_and_scale(x, schema.eps, weights)
    encoding = Encoding.of(x, schema, shift, extended=own is None)
    if encoding.seen.any() or encoding.dated.size:
        x = encoding(x)
        extra = np.zeros(x.shape[1] - schema.width)
        shift, scale = shift_and_scale(x, np.append(schema.eps, extra), weights)
    levels = levels_of(x, schema)
    codes = levels.categorical(x.shape[1])
    # The data say nothing of a constant column, so predictions ignore it.
    scale = np.where(scale > 0, scale, np.inf)
    points = standardised(x, shift, np.where(codes, 1, scale))
    if not scaled:
        shiftable = with_levels(own, levels, len(codes))._shiftable(len(codes))
        shift, scale = shift * shiftable, np.ones_like(scale)
    shift, scale = np.where(codes, 0, shift), np.where(codes, 1, scale)

    rows = sets = np.arange(len(y))
    if merged and len((found := originals(points, _over_spread(y)))[0]) > 1:
        rows, sets = found
    places = np.full(given, -1)
    places[kept] = sets
    x = points if scaled and not codes.any() else standardised(x, shift, scale)
    units = schema, encoding, levels, shift, scale, targets, outputs, labels
    return Prepared(x, rows, y[rows], np.bincount(sets, weights), places, *units)


def _as_given(x: Any, y: Any, weights: Any, kernel: Kernel | None, scaled: bool) -> Prepared:
    """Traced arrays, whose values can decide no shape."""
    outputs = as_floats(y, "y").shape[1:]
    x, y, weights, schema, targets = described_weighted(x, y, weights)
    (shift, scale), rows = shift_and_scale(x, schema.eps, weights), np.arange(len(x))
    encoding, levels = Encoding.plain(shift), Levels.of([None] * schema.width)
    scale = jnp.where(scale > 0, scale, np.inf)
    if kernel is not None and not scaled:
        shift, scale = shift * kernel._shiftable(schema.width), jnp.ones_like(scale)
    units: Any = schema, encoding, levels, shift, scale, targets, outputs, None
    return Prepared(standardised(x, shift, scale), rows, y, weights, rows, *units)


def _without_slips(x: Any, y: np.ndarray, used: np.ndarray, schema: Schema, labels: Any) -> Any:
    marks = slips(x, np.where(used[:, None], y, np.nan), np.array(schema.kinds) == "category")
    if marks.any():
        warn(
            f"`y` in {_listed(np.flatnonzero(marks.any(axis=1)), labels)} lies far from every "
            "other target, and no column explains it, so it is set aside as a slip. If it is "
            "right, pass `robust=False`.",
            UserWarning,
        )
    return np.where(marks, np.nan, y)


def _over_spread(y: np.ndarray) -> np.ndarray:
    """`y` over a spread that wild values do not sway. A missing target is far from every other."""
    spreads = []
    for column in y.T:
        values = np.unique(column[~np.isnan(column)])
        low, high = np.quantile(values, [0.16, 0.84])
        spreads.append((low, (high - low) / 2 or 1.0))
    low, spread = np.transpose(spreads)
    return np.nan_to_num((y - low) / spread, nan=1e8)


def warn_of_gaps(y: np.ndarray, rows: np.ndarray, labels: Any = None) -> None:
    """Say which of these `rows` lack a target."""
    if (gaps := np.isnan(y)).any():
        warn(
            f"`y` lacks {gaps.sum():,} target(s), in {_listed(rows[gaps.any(axis=1)], labels)}. "
            "They are skipped.",
            UserWarning,
        )


def _listed(rows: np.ndarray, labels: Any) -> str:
    def named(row: int) -> str:
        same = labels is None or str(labels[row]) == str(row)
        return str(row) if same else f"{row} (index {labels[row]})"

    return f"row{'s' * (len(rows) > 1)} {listed(rows, 20, named)}"
