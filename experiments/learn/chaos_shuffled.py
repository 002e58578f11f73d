"""One-step forecasts under the protocol of the Sparse Kernel Flows paper (arXiv 2301.10321).

Its folds are shuffled, so every test window has overlapping neighbours in the training set. This
measures interpolation along one trajectory; `chaos` measures forecasting.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, Output
from experiments.learn.autoregression import Autoregression, windows
from experiments.learn.systems import SystemName, trajectory


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    systems: tuple[SystemName, ...]
    length: Count
    delay: Count
    folds: Count
    steps: Count | None = None

    def __post_init__(self) -> None:
        if self.folds < 2:
            raise ValueError("folds must be at least 2")


def run(config: Config, out: Output) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in config.systems:
        scores = [
            out.cached(f"{name} fold {fold}", partial(_score, name, fold, config))
            for fold in range(config.folds)
        ]
        means = {method: np.mean([score[method] for score in scores]) for method in scores[0]}
        results[name] = {"smape_percent": means, "folds": scores}
        print(f"{name:9}SMAPE (%):", *(f"{k} {v:.1e}" for k, v in means.items()), flush=True)
    return results


def _score(name: str, fold: int, config: Config) -> dict[str, float]:
    series = trajectory(name, config.length, seed=config.seed)
    examples = windows((series - series.mean(axis=0)) / series.std(axis=0), config.delay + 1)
    held = np.random.default_rng(config.seed).permutation(len(examples)) % config.folds == fold
    train, histories, truth = examples[~held], examples[held, :-1], examples[held, -1:]
    options = {} if config.steps is None else {"steps": config.steps}
    key = jax.random.key(config.seed)
    models = {
        "linear": Autoregression.fit(train),
        # Each window is passed as a run of its own.
        "sparse": ukpjax.fit_forecaster(train, delay=config.delay, key=key, **options),
    }
    return {method: _smape(model.forecast(histories), truth) for method, model in models.items()}


def _smape(forecast: np.ndarray, truth: np.ndarray) -> float:
    """The symmetric mean absolute percentage error, from 0 to 200."""
    return 200 * float(np.mean(np.abs(forecast - truth) / (np.abs(forecast) + np.abs(truth))))
