"""`fit` with its defaults against other regressors and classifiers, fold by fold."""

import dataclasses
import hashlib
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

import ukpjax
from experiments import Count, Output
from experiments.learn import methods
from experiments.shared import datasets
from experiments.shared.datasets import Split

Method = Literal["fit", "catboost", "lightgbm", "xrfm", "gp", "himalaya", "logistic"]


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    sets: tuple[str, ...]
    folds: Count
    himalaya_draws: Count = 20
    methods: tuple[Method, ...] = ("fit", "gp", "himalaya")
    rows: Count | None = None  # The most that are trained on.
    wild: tuple[Method, ...] = ()  # Run again, with 2% of the training targets multiplied by 100.


def run(config: Config, out: Output) -> dict[str, Any]:
    runs = [(m, False) for m in config.methods if methods.is_available(m)]
    runs += [(method, True) for method in config.wild if (method, False) in runs]
    results: dict[str, Any] = {}
    for name in config.sets:
        folds = [_fold(config, out, name, fold, runs) for fold in range(config.folds)]
        row = results[name] = {"folds": folds}
        for measure in ("rmse", "log_loss", "accuracy", "coverage", "quartiles", "terms"):
            having = [method for method, scores in folds[0].items() if measure in scores]
            if means := {m: np.mean([fold[m][measure] for fold in folds], axis=0) for m in having}:
                row[measure] = means
                shown = (
                    f"{m} {np.array2string(np.array(v), precision=4)}" for m, v in means.items()
                )
                print(f"{name:11}{measure:10}", "  ".join(shown), flush=True)
    ratios = {measure: _ratios(results, measure) for measure in ("rmse", "log_loss")}
    for measure in filter(ratios.get, ratios):
        shown = (f"{method} {ratio:.3f}" for method, ratio in ratios[measure].items())
        print(f"geometric mean of fit's {measure} over that of", "  ".join(shown))
    return {"geometric_mean_ratio": ratios["rmse"].get("gp"), "ratios": ratios, "sets": results}


def _fold(
    config: Config, out: Output, name: str, fold: int, runs: list[tuple[Method, bool]]
) -> dict[str, dict]:
    seed = config.seed + fold
    clean = datasets.regression(name, fold, config.folder).subsample(config.rows, seed)
    calls = {
        "fit": (partial(methods.kernel_flows, seed=seed), []),
        "catboost": (partial(methods.catboost, seed=seed), []),
        "lightgbm": (partial(methods.lightgbm, seed=seed), []),
        "xrfm": (partial(methods.xrfm, seed=seed), []),
        "gp": (methods.gaussian_process, []),
        "logistic": (methods.logistic, []),
        "himalaya": (
            partial(methods.multiple_kernel_ridge, seed=seed, draws=config.himalaya_draws),
            ["himalaya_draws"],
        ),
    }
    scores = {}
    for method, wild in runs:
        if clean.is_classification and (wild or method == "himalaya"):
            continue
        (call, uses), label = calls[method], method + "+wild" * wild
        key = f"{label}-{name}-{fold}" + f"-{_source_digest()}" * (method == "fit")
        compute = partial(call, _with_wild_targets(clean, seed) if wild else clean)
        scores[label] = out.cached(key, compute, uses=["folder", "seed", "rows", *uses])
    return scores


def _with_wild_targets(split: Split, seed: int) -> Split:
    y = split.y_train.copy()
    y[np.random.default_rng(seed).choice(len(y), round(0.02 * len(y)), replace=False)] *= 100
    return split._replace(y_train=y)


def _source_digest() -> str:
    """In the key of our own results, so that a change to ukpjax reruns those and no baseline."""
    files = sorted(Path(ukpjax.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]


def _ratios(results: dict[str, Any], measure: str) -> dict[str, float]:
    """The geometric mean over the sets of `fit`'s error over each other method's, if it has one."""
    rows = [row[measure] for row in results.values() if "fit" in row.get(measure, ())]
    others = [method for row in rows[:1] for method in row if method != "fit"]
    return {m: float(np.exp(np.nanmean([np.log(r["fit"] / r[m]) for r in rows]))) for m in others}
