"""What each stage of `fit` buys, and how far its error depends on the key."""

import contextlib
import dataclasses
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from experiments import Count, Output
from experiments.bench.processes import in_new_process
from experiments.learn import methods
from experiments.shared import datasets
from ukpjax import losses
from ukpjax._flows import losses as weights
from ukpjax._regression import flow, path

# The options of `fit`, and what is replaced inside it.
VARIANTS: dict[str, tuple[dict[str, Any], Any]] = {
    "whole": ({}, None),
    "no flow": ({}, patch.object(flow.Flow, "__call__", lambda _, state, *rest: state)),
    "no pruning": ({"l1": 0.0}, None),
    "no last refit": ({}, patch.object(path.Path, "refitted", lambda _, winner, larger: winner)),
    "likelihood alone": (dict.fromkeys(["loss", "refit"], losses.marginal_likelihood), None),
    "no log ρ": ({}, patch.object(weights, "RHO", 0.0)),
    "no neighbours": ({}, patch.object(flow, "_CLOSE_WIDTH", 0)),
}
_TRACED_IN = "no log ρ", "no neighbours"  # Programs that were compiled without them do not serve.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    sets: tuple[str, ...]
    rows: Count
    folds: Count
    keys: Count
    commit: str
    nearly_exact: tuple[str, ...] = ()  # These are compared with `commit`, and not ablated.

    def split(self, name: str, fold: int) -> datasets.Split:
        return datasets.regression(name, fold, self.folder).subsample(self.rows, self.seed + fold)


def run(config: Config, out: Output) -> dict[str, Any]:
    def error(variant: str, name: str, fold: int, key: int) -> float:
        split, options = config.split(name, fold), VARIANTS[variant][0]
        fit = partial(methods.kernel_flows, split, config.seed + key, **options)
        uses = ["seed", "folder", "rows"]
        return out.cached(f"{variant}-{name}-{fold}-{key}", fit, uses=uses)["rmse"]

    results: dict[str, Any] = {"keys": {}, "nearly_exact": {}, "variants": {}}
    for name in config.sets + config.nearly_exact:
        errors = results["keys"][name] = [error("whole", name, 0, k) for k in range(config.keys)]
        print(f"{name:11} worst RMSE over best: {max(errors) / min(errors):.3f}", flush=True)
    for name in config.nearly_exact:
        split, ours = config.split(name, 0), results["keys"][name]
        then = in_new_process(_errors, *split, config.seed, config.keys, commit=config.commit)
        results["nearly_exact"][name] = {"fit": ours, "earlier": then}
        print(f"{name:11} median RMSE {np.median(ours):.3g}, and {np.median(then):.3g} earlier")
    for variant, (_, change) in VARIANTS.items():
        if variant in _TRACED_IN:
            jax.clear_caches()
        with change or contextlib.nullcontext():
            errors = [[error(variant, s, f, f) for f in range(config.folds)] for s in config.sets]
        results["variants"][variant] = dict(zip(config.sets, np.mean(errors, axis=1), strict=True))
        ratios = np.mean(errors, axis=1) / list(results["variants"]["whole"].values())
        print(f"{variant:17}{np.exp(np.log(ratios).mean()):6.3f}", ratios.round(2), flush=True)
    jax.clear_caches()
    return results


def _errors(x: Any, y: Any, test: Any, truth: Any, seed: int, keys: int) -> list[float]:
    import jax
    import numpy as np

    import ukpjax

    models = (ukpjax.fit(x, y, key=jax.random.key(seed + key)) for key in range(keys))
    return [float(np.sqrt(np.mean((model.predict(test) - truth) ** 2))) for model in models]
