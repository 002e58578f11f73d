"""What a fitted model makes of each column: its share, effect and slope; and its formula."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from ukpjax._door import listed
from ukpjax._linalg.batching import rows_at
from ukpjax.kernels import Dictionary, Kernel, Warped
from ukpjax.kernels._base import number_text, within
from ukpjax.kernels._measured import is_measured

if TYPE_CHECKING:
    from ukpjax._regression.model import Model

_SHUFFLED_ROWS = 512
_AVERAGED_ROWS = 64
_GRID = 50
_STRAIGHT = 0.99
_ENTRIES = 2**24  # In the rows that are predicted at once.
_MOST_COLUMNS, _MOST_NAMES, _MOST_OUTPUTS = 64, 16, 4  # Past these, the text gives no detail.


def _training_rows(model: "Model", count: int) -> Float[np.ndarray, "rows p"]:
    """Standardised training rows, or landmarks, evenly through their shuffled order."""
    used = model._count
    rows = np.arange(min(count, used)) * used // min(count, used)
    return np.asarray(jax.device_get(rows_at(model._ridge.x, rows)), np.float64)


def shuffled(model: "Model", chosen: np.ndarray) -> tuple[Float[np.ndarray, "chosen k"], ...]:
    """Half the mean squared change in the standardised prediction when a column is shuffled.

    For independent columns that is Sobol's total effect, times the prediction's variance. It also
    gives the slope of that change in the column's own, or 0 unless a line explains nearly all.
    """
    rows, owners = _training_rows(model, _SHUFFLED_ROWS), model._encoder.owners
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
        seen = model.x_shift[place] + scale * _training_rows(model, 4096)[:, place]
        low, high = np.quantile(seen, [0.01, 0.99])
        shown = grid = np.linspace(low, high, _GRID)
        if kind != "number":
            shown = np.rint(grid * 86400).astype("m8[s]" if kind == "duration" else "M8[s]")
    table = np.where(np.arange(schema.width) == place, grid[:, None], encoding.fills)
    values = (encoding(table) - model.x_shift) / model.x_scale
    rows = _training_rows(model, _AVERAGED_ROWS)
    moments = [model._joint(np.where(own, value, rows)) for value in values]
    mean = np.stack([mean.mean(axis=0) for mean, _ in moments])
    return shown, mean, np.sqrt(np.maximum([cov.mean(axis=(0, 1)) for _, cov in moments], 0))


def formula_of(model: "Model", names: Sequence[str]) -> str:
    """The terms in the data's units, then the columns that play no part, and the lines."""
    labels, kept = model._encoder.names(list(names)), model.kernel.pruned()
    unused, slopes = _roles(model)
    scale = np.where(unused[model._encoder.owners], np.inf, jax.device_get(model.x_scale))
    parts = (k._in_units(scale) if _has_numbers(k) else k for k in kept.terms)
    terms = [Dictionary([k], kept.theta[i : i + 1]) for i, k in enumerate(parts)]
    nugget = number_text(jax.device_get(model._precise._ridge.nugget))
    lines = [
        "k = " + "\n  + ".join(term.formula(labels) for term in terms),
        f"on {listed(labels, _MOST_NAMES)}, with nugget {nugget}",
    ]
    if unused.any():
        lines.append(f"unused: {listed(np.flatnonzero(unused), _MOST_NAMES, lambda j: names[j])}")
    for i, own in enumerate(slopes.T if slopes.shape[1] <= _MOST_OUTPUTS else ()):
        if line := [f"{own[j]:+.3g} * {names[j]}" for j in np.flatnonzero(own).tolist()]:
            output = f" of y{i}" * (slopes.shape[1] > 1)
            lines.append(f"linear part{output}: {listed(line, _MOST_NAMES, between=' ')}")
    return "\n".join(lines)


def _has_numbers(kernel: Kernel) -> bool:
    return any(map(eqx.is_inexact_array, jax.tree.leaves(kernel)))


def _roles(model: "Model") -> tuple[np.ndarray, np.ndarray]:
    """Which columns are unused; and in the data's units, the slopes of those that act as lines."""
    width, deep = model.schema.width, any(isinstance(k, Warped) for k in within(model.kernel))
    if width > _MOST_COLUMNS or deep or is_measured(model.kernel):
        return np.zeros(width, bool), np.zeros((width, 0))
    variances, slopes = shuffled(model, np.arange(width))
    nugget, calibration = jax.device_get((model._ridge.nugget, model.calibration))
    x_scale, y_scale = jax.device_get((model.x_scale, model.y_scale))
    # An effect that could not pay for a few parameters is no more than fitted noise.
    noise, n = np.ravel(calibration) ** 2 * np.ravel(nugget), model._count
    unused = (variances <= np.minimum(3 * np.log(n) / n * noise, 0.01) + 1e-8).all(axis=1)
    numeric = ~unused & (np.array(model.schema.kinds) != "category")
    return unused, slopes * (numeric / x_scale[:width])[:, None] * np.ravel(y_scale)
