"""Forecasts of weekly CO2 at Mauna Loa, which has gaps and a trend, and of yearly sunspots."""

import dataclasses
import itertools
from functools import partial
from typing import Any, Literal

import jax
import matplotlib.pyplot as plt
import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.learn.autoregression import Autoregression, windows


@dataclasses.dataclass(frozen=True)
class Series:
    name: Literal["co2", "sunspots"]
    delays: tuple[Count, ...]
    horizon: Count


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    series: tuple[Series, ...]
    test_share: Positive
    steps: Count | None = None

    def __post_init__(self) -> None:
        if self.test_share > 0.4:
            raise ValueError("test_share must be at most 0.4")


def run(config: Config, out: Output) -> dict[str, Any]:
    results = {}
    figure, axes = plt.subplots(
        len(config.series), figsize=(9, 3 * len(config.series)), layout="constrained"
    )
    for ax, series in zip(np.atleast_1d(axes), config.series, strict=True):
        result = out.cached(series.name, partial(_compare, series, config))
        for label, values in result.pop("long_run").items():
            ax.plot(values, label=label, **({"c": "k", "alpha": 0.3} if label == "truth" else {}))
        ax.set(ylabel=series.name, xlabel="steps into the test stretch")
        ax.legend()
        print(f"{series.name}: delay {result['delay']}; RMSE at 1 and over {series.horizon} steps")
        for method, errors in result["rmse"].items():
            print(f"  {method:12}{errors['one_step']:8.3f}{errors['horizon']:8.3f}")
        results[series.name] = result
    out.figure("long-runs", figure)
    return results


def load(name: str) -> np.ndarray:
    """The series on its regular grid, (length, 1), with NaN where it was not measured."""
    from statsmodels import datasets

    column = {"co2": "co2", "sunspots": "SUNACTIVITY"}[name]
    return getattr(datasets, name).load_pandas().data[[column]].to_numpy(float)


def _compare(series: Series, config: Config) -> dict[str, Any]:
    values = load(series.name)
    clock, seen = np.arange(len(values), dtype=float), np.isfinite(values[:, 0])
    split = int(len(values) * (1 - config.test_share))
    linear = _best_autoregression(values[:split], series, config.test_share)
    delay, timed = linear.delay, not seen.all()
    forecaster = ukpjax.fit_forecaster(
        values[:split][seen[:split]],
        delay=delay,
        times=clock[:split][seen[:split]] if timed else None,
        key=jax.random.key(config.seed),
        **({} if config.steps is None else {"steps": config.steps}),
    )

    def forecasts(runs: np.ndarray) -> dict[str, np.ndarray]:
        history, steps = runs[:, :delay], runs.shape[1] - delay
        times = clock[: delay + steps] if timed else None
        return {
            "persistence": history[:, -1:].repeat(steps, axis=1),
            "linear": linear.forecast(history, steps=steps),
            "sparse": forecaster.forecast(history, steps=steps, times=times),
        }

    runs = _complete(windows(values[split - delay :], delay + series.horizon))
    errors = {method: (f - runs[:, delay:]) ** 2 for method, f in forecasts(runs).items()}
    long_run = {
        method: f[0, :, 0] for method, f in forecasts(values[None, split - delay :]).items()
    }
    return {
        "delay": delay,
        "missing": int((~seen).sum()),
        "differenced_baseline": linear.differenced,
        "trend_found": not forecaster.levels,
        "formula": forecaster.formula([series.name]),
        "rmse": {
            method: {
                "one_step": np.sqrt(squares[:, 0].mean()),
                "horizon": np.sqrt(squares.mean()),
                "whole_stretch": np.sqrt(np.nanmean((long_run[method] - values[split:, 0]) ** 2)),
            }
            for method, squares in errors.items()
        },
        "long_run": {"truth": values[split:, 0]} | long_run,
    }


def _best_autoregression(train: np.ndarray, series: Series, share: float) -> Autoregression:
    """The delay and differencing that forecast the end of `train` best, refitted on all of it.

    The baseline needs a regular grid, so its gaps are filled by linear interpolation.
    """
    clock, seen = np.arange(len(train)), np.isfinite(train[:, 0])
    filled = np.interp(clock, clock[seen], train[seen, 0])[:, None]
    split = int(len(train) * (1 - share))

    def error(option: tuple[int, bool]) -> float:
        delay, differenced = option
        model = Autoregression.fit(windows(filled[:split], delay + 1), differenced=differenced)
        runs = windows(filled[split - delay :], delay + series.horizon)
        forecasts = model.forecast(runs[:, :delay], steps=series.horizon)
        return float(np.mean((forecasts - runs[:, delay:]) ** 2))

    delay, differenced = min(itertools.product(series.delays, [False, True]), key=error)
    return Autoregression.fit(windows(filled, delay + 1), differenced=differenced)


def _complete(runs: np.ndarray) -> np.ndarray:
    return runs[np.isfinite(runs).all(axis=(1, 2))]
