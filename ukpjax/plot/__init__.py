"""Figures, with matplotlib (the `plot` extra).

Every function draws on `ax`, or on a new figure, and returns the axes.
`names` label the rows of a result and `other_names` its columns; a dict gives its keys. `label`
says what was measured, and `relative` whether with `relative=True`.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Figures need matplotlib: install it, or ukpjax's `plot` extra.", name=error.name
    ) from error

from ukpjax.plot._distances import against_lam, dendrogram, heatmap, layer_curves, layers, model_map
from ukpjax.plot._explanations import differing_inputs, task_ends
from ukpjax.plot._forecasts import forecast
from ukpjax.plot._learning import effect, history, l1_path

__all__ = [
    "against_lam",
    "dendrogram",
    "differing_inputs",
    "effect",
    "forecast",
    "heatmap",
    "history",
    "l1_path",
    "layer_curves",
    "layers",
    "model_map",
    "task_ends",
]
