"""Forecasting chaotic systems: train on the start of a trajectory, test on what follows."""

import dataclasses
from functools import partial
from typing import Any, Literal

import jax
import matplotlib.pyplot as plt
import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.learn.autoregression import Autoregression, windows
from experiments.learn.systems import SYSTEMS, SystemName, lyapunov_exponent, trajectory
from ukpjax import kernels

Method = Literal["linear", "gaussian", "dense", "sparse"]


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    systems: tuple[SystemName, ...]
    methods: tuple[Method, ...]
    delay: Count
    train: Count
    test: Count
    starts: Count
    horizon: Positive  # In Lyapunov times.
    threshold: Positive
    steps: Count | None = None


def run(config: Config, out: Output) -> dict[str, Any]:
    results: dict[str, Any] = {}
    settings = [f.name for f in dataclasses.fields(config) if f.name not in ("systems", "methods")]
    figure, axes = plt.subplots(
        len(config.systems), figsize=(9, 2 * len(config.systems)), layout="constrained"
    )
    for ax, name in zip(np.atleast_1d(axes), config.systems, strict=True):
        exponent = out.cached(f"{name} exponent", partial(lyapunov_exponent, name), uses=[])
        results[name] = {"lyapunov_exponent": exponent / (SYSTEMS[name].interval or 1)}
        for method in config.methods:
            work = partial(_score, name, method, exponent, config)
            score = out.cached(f"{name} {method}", work, uses=settings)
            truth, forecast = score.pop("truth"), score.pop("forecast")
            results[name][method] = score
            ax.plot(exponent * np.arange(len(truth)), forecast, lw=0.8, label=method)
            print(
                f"{name:9}{method:9}one-step error {score['one_step_error']:.1e}   "
                f"valid time {score['valid_time']:5.2f}   escaped {score['escaped']:.0%}",
                flush=True,
            )
        ax.plot(exponent * np.arange(len(truth)), truth, "k", lw=2, alpha=0.25, label="truth")
        ax.set(ylabel=name, ylim=(truth.min() - 1, truth.max() + 1))
    ax.set_xlabel("Lyapunov times")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    out.figure("roll-outs", figure)
    return results


def _score(name: str, method: Method, exponent: float, config: Config) -> dict[str, Any]:
    """Errors are root mean squares over variables scaled to unit variance on the training part."""
    horizon, delay = int(np.ceil(config.horizon / exponent)), config.delay
    series = trajectory(name, config.train + config.test + delay + horizon, seed=config.seed)
    train = series[: config.train]
    train, test = np.split((series - train.mean(axis=0)) / train.std(axis=0), [config.train])
    model = _fit(method, train, config)

    pairs = windows(test[: config.test + delay], delay + 1)
    one_step = np.sqrt(np.mean((model.forecast(pairs[:, :-1])[:, 0] - pairs[:, -1]) ** 2))
    starts = np.linspace(0, config.test, config.starts).astype(int)
    runs = test[starts[:, None] + np.arange(delay + horizon)]
    with np.errstate(over="ignore", invalid="ignore"):
        forecasts = model.forecast(runs[:, :delay], steps=horizon)
        errors = np.sqrt(np.mean((forecasts - runs[:, delay:]) ** 2, axis=2))
    valid_steps = np.cumprod(errors < config.threshold, axis=1).sum(axis=1)
    bounded = (np.abs(forecasts) < 3 * np.abs(train).max(axis=0)).all(axis=(1, 2))
    return {
        "one_step_error": one_step,
        "valid_time": exponent * np.median(valid_steps),
        "escaped": 1 - bounded.mean(),
        "terms": 0 if method == "linear" else len(model.kernel.terms),
        "formula": None if method == "linear" else model.formula(),
        "truth": runs[0, delay:, 0],
        "forecast": forecasts[0, :, 0],
    }


def _fit(method: Method, train: np.ndarray, config: Config) -> Any:
    if method == "linear":
        return Autoregression.fit(windows(train, config.delay + 1))
    # Standardised delay vectors lie about √width apart. Its ridge is still chosen from the data.
    fixed = kernels.freeze(kernels.Gaussian((config.delay * train.shape[1]) ** 0.5))
    options: dict[str, Any] = {
        "gaussian": {"kernel": fixed, "trend": False},
        "dense": {"l1": 0.0, "refit": ukpjax.rho},
        "sparse": {},
    }[method]
    options |= {} if config.steps is None else {"steps": config.steps}
    key = jax.random.key(config.seed)
    return ukpjax.fit_forecaster(train, delay=config.delay, key=key, **options)
