"""What a fitted model makes of each column: its share, its effect, and its slope."""

from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Float

from ukpjax._linalg.batching import rows_at

if TYPE_CHECKING:
    from ukpjax._regression.model import Model

_SHUFFLED_ROWS = 512
_AVERAGED_ROWS = 64
_GRID = 50
_STRAIGHT = 0.99
_ENTRIES = 2**24  # In the rows that are predicted at once.


def training_rows(model: "Model", count: int) -> Float[np.ndarray, "rows p"]:
    """Standardised training rows, or landmarks, evenly through their shuffled order."""
    used = model._count
    rows = np.arange(min(count, used)) * used // min(count, used)
    return np.asarray(jax.device_get(rows_at(model._ridge.x, rows)), np.float64)


def shuffled(model: "Model", chosen: np.ndarray) -> tuple[Float[np.ndarray, "chosen k"], ...]:
    """Half the mean squared change in the standardised prediction when a column is shuffled.

    For independent columns that is Sobol's total effect, times the prediction's variance. It also
    gives the slope of that change in the column's own, or 0 unless a line explains nearly all.
    """
    rows, owners = training_rows(model, _SHUFFLED_ROWS), model._encoder.owners
    turns = range(1, min(len(rows), 1 + -(-_SHUFFLED_ROWS // len(rows))))
    order = np.random.default_rng(0).permutation(len(rows))
    others = np.vstack([rows[np.roll(order, turn)] for turn in turns] or [rows])
    rows = np.resize(rows[order], others.shape)
    before, width = model._standard(rows), len(chosen)
    variances, slopes = [], []
    for columns in np.array_split(chosen, min(-(-width * rows.size // _ENTRIES), width)):
        mixed = np.where(columns[:, None, None] == owners, others, rows).reshape(-1, len(owners))
        after = model._standard(mixed).reshape(len(columns), *before.shape)
        changes, steps = (after - before).astype(float), (others - rows).T[columns, :, None]
        total, reach = np.square(changes).mean(axis=1), np.square(steps).mean(axis=1)
        slope = (changes * steps).mean(axis=1) / np.where(reach > 0, reach, 1)
        variances.append(total / 2)
        slopes.append(np.where(slope**2 * reach > _STRAIGHT * total, slope, 0))
    return np.concatenate(variances), np.concatenate(slopes)


def effect_of(model: "Model", place: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid of the column's values, and the mean and σ there of the average over training rows."""
    schema, encoding = model.schema, model._encoder
    kind, own = schema.kinds[place], encoding.owners == place
    if kind == "category":
        shown = np.array(schema.categories[place], object)
        grid = np.arange(len(shown), dtype=float)
    else:
        scale = np.where(np.isinf(model.x_scale[place]), 0, model.x_scale[place])
        seen = model.x_shift[place] + scale * training_rows(model, 4096)[:, place]
        low, high = np.quantile(seen, [0.01, 0.99])
        shown = grid = np.linspace(low, high, _GRID)
        if kind != "number":
            shown = np.rint(grid * 86400).astype("m8[s]" if kind == "duration" else "M8[s]")
    table = np.where(np.arange(schema.width) == place, grid[:, None], encoding.fills)
    values = (encoding(table) - model.x_shift) / model.x_scale
    rows = training_rows(model, _AVERAGED_ROWS)
    moments = [model._joint(np.where(own, value, rows)) for value in values]
    mean = np.stack([mean.mean(axis=0) for mean, _ in moments])
    return shown, mean, np.sqrt(np.maximum([cov.mean(axis=(0, 1)) for _, cov in moments], 0))
