"""A fitted model as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np

from ukpjax._regression.effects import shuffled
from ukpjax.kernels import Dictionary, Kernel, Warped
from ukpjax.kernels._base import number_text, within
from ukpjax.kernels._measured import is_measured

if TYPE_CHECKING:
    from ukpjax._regression.model import Model

_MOST_COLUMNS, _MOST_NAMES, _MOST_OUTPUTS = 64, 16, 4  # Past these, the text gives no detail.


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
        f"on {_listed(labels)}, with nugget {nugget}",
    ]
    if unused.any():
        lines.append(f"unused: {_listed([names[j] for j in np.flatnonzero(unused).tolist()])}")
    for i, own in enumerate(slopes.T if slopes.shape[1] <= _MOST_OUTPUTS else ()):
        if line := [f"{own[j]:+.3g} * {names[j]}" for j in np.flatnonzero(own).tolist()]:
            lines.append(f"linear part{f' of y{i}' * (slopes.shape[1] > 1)}: {_listed(line, ' ')}")
    return "\n".join(lines)


def _has_numbers(kernel: Kernel) -> bool:
    return any(map(eqx.is_inexact_array, jax.tree.leaves(kernel)))


def _roles(model: "Model") -> tuple[np.ndarray, np.ndarray]:
    """Which columns are unused; and in the data's units, the slopes of those that act as lines."""
    width, deep = model.schema.width, any(isinstance(k, Warped) for k in within(model.kernel))
    if width > _MOST_COLUMNS or deep or is_measured(model.kernel):
        return np.zeros(width, bool), np.zeros((width, 0))
    variances, slopes = shuffled(model, np.arange(width))
    nugget, calibration, x_scale, y_scale = jax.device_get(
        (model._ridge.nugget, model.calibration, model.x_scale, model.y_scale)
    )
    # An effect that could not pay for a few parameters is no more than fitted noise.
    noise, n = np.ravel(calibration) ** 2 * np.ravel(nugget), model._count
    unused = (variances <= np.minimum(3 * np.log(n) / n * noise, 0.01) + 1e-8).all(axis=1)
    numeric = ~unused & (np.array(model.schema.kinds) != "category")
    return unused, slopes * (numeric / x_scale[:width])[:, None] * np.ravel(y_scale)


def _listed(items: Sequence[str], between: str = ", ") -> str:
    more = f" and {len(items) - _MOST_NAMES:,} more" * (len(items) > _MOST_NAMES)
    return between.join(items[:_MOST_NAMES]) + more
