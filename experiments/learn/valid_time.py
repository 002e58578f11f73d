"""How long forecasts of chaotic systems stay valid, with or without noise and hidden variables.

Each method learns from the start of a trajectory, and forecasts from several places after it.
"""

import dataclasses
import itertools
import warnings
from functools import partial
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import ukpjax
from experiments import Count, NonNegative, Output, Positive
from experiments.learn import attractors
from experiments.learn.autoregression import validated
from ukpjax._forecast.stretches import Z90

_OURS = "fit_forecaster"
_COVERED = (1, 10, 100, 300)  # Horizons at which coverage is counted.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    length: Count
    train: Count
    starts: Count
    horizon: Count  # In rows.
    threshold: Positive
    taps: tuple[Count, ...]
    strides: tuple[Count, ...]
    noises: tuple[NonNegative, ...] = (0.0,)
    systems: tuple[str, ...] | None = None  # By default, all of `dysts`.
    seen: Count | None = None  # How many of the first variables are measured; by default all.

    def __post_init__(self) -> None:
        if self.train + self.horizon > self.length:
            raise ValueError("length must be at least train + horizon")


def run(config: Config, out: Output) -> dict[str, Any]:
    settings = [f.name for f in dataclasses.fields(config) if f.name not in ("systems", "noises")]
    results: dict[str, Any] = {}
    for noise in config.noises:
        scores = {}
        for name, system in attractors.each(config.systems, config.length, config.seed, out):
            work = partial(_scores, system, noise, config)
            scores[name] = out.cached(f"{name} at {noise}", work, uses=settings)
            times = (f"{method} {time:.2f}" for method, time in scores[name]["valid"].items())
            print(f"{name:24}noise {noise:g}:", *times, flush=True)
        groups = attractors.groups(scores, config.systems)
        summaries = {group: _summary(own, config.horizon) for group, own in groups.items()}
        print(f"noise {noise:g}:", summaries)
        results[f"noise {noise:g}"] = {"summary": summaries, "systems": scores}
        out.figure(f"valid-time-{noise:g}", _figure(scores))
    return results


def _scores(system: dict[str, Any], noise: float, config: Config) -> dict[str, Any]:
    """Errors are RMS over variables of unit variance, against the noise-free trajectory."""
    truth, train, steps = system["rows"][:, : config.seen], config.train, config.horizon
    truth = (truth - truth[:train].mean(axis=0)) / truth[:train].std(axis=0)
    seen = truth + noise * np.random.default_rng(config.seed).standard_normal(truth.shape)
    starts = np.linspace(train, config.length - steps, config.starts).astype(int)

    def members(*degrees: int) -> list[tuple[int, int, int]]:
        grid = itertools.product(config.taps, config.strides, degrees)
        return [(taps, stride if taps > 1 else 1, degree) for taps, stride, degree in grid]

    families = {"linear": members(1), "fixed kernel": members(0), "reservoir": members(2, 3)}
    families["polynomial"] = members(1, 2, 3, 4, 5)
    ridges = 10.0 ** (np.arange(-10, 0, 1.25) if noise else np.arange(-24, -2, 3))
    baselines = validated(seen[:train], families, ridges)
    errors = {name: rule.errors(seen, truth, starts, steps)[0] for name, rule in baselines.items()}

    forecaster = ukpjax.fit_forecaster(seen[:train], delay="auto", key=jax.random.key(config.seed))
    histories = seen[starts[:, None] + np.arange(-forecaster.delay, 0)]
    future = starts[:, None] + np.arange(steps)
    with warnings.catch_warnings(record=True, action="always") as held:
        mean, std = forecaster.forecast(histories, steps=steps, return_std=True)
    errors[_OURS] = np.sqrt(np.mean((mean - truth[future]) ** 2, axis=2))
    covered = (np.abs(mean - seen[future]) <= Z90 * std).mean(axis=(0, 2))
    valid = {
        m: np.cumprod(e < config.threshold, axis=1).sum(axis=1).mean() for m, e in errors.items()
    }
    return {
        "valid": {method: system["exponent"] * rows for method, rows in valid.items()},
        "valid_rows": valid,
        "last_error": {method: error[:, -1].mean() for method, error in errors.items()},
        "coverage": {h: covered[h - 1] for h in _COVERED if h <= steps},
        "held": bool(held),
        "finite": bool(np.isfinite(mean).all()),
        "formula": forecaster.formula(),
    }


def _summary(scores: dict[str, Any], horizon: int) -> dict[str, Any]:
    def column(field: str, key: str) -> np.ndarray:
        return np.array([score[field][key] for score in scores.values()])

    first = next(iter(scores.values()))
    rows = {method: np.maximum(column("valid_rows", method), 1) for method in first["valid"]}
    ours, against = rows.pop(_OURS), {}
    for method, theirs in (rows | {"best baseline": np.max([*rows.values()], axis=0)}).items():
        against[method] = {
            "longer": int((ours > theirs).sum()),
            "equal": int((ours == theirs).sum()),  # As where both last the whole horizon.
            "geometric_mean_ratio": float(np.exp(np.log(ours / theirs).mean())),
        }
    return {
        "count": len(scores),
        "median": {method: float(np.median(column("valid", method))) for method in first["valid"]},
        "against": against,
        "whole_horizon": int((ours == horizon).sum()),
        "worst": sorted(
            (s["valid"][_OURS], name)
            for name, s in scores.items()
            if s["valid_rows"][_OURS] < horizon
        )[:10],
        "coverage": {h: float(column("coverage", h).mean()) for h in first["coverage"]},
    }


def _figure(scores: dict[str, Any]) -> Any:
    figure, ax = plt.subplots(figsize=(5, 5), layout="constrained")
    ax.loglog(*([s["valid"][m] for s in scores.values()] for m in ("reservoir", _OURS)), ".")
    ax.axline((1, 1), (2, 2), color="grey", linewidth=1)
    ax.set(xlabel="reservoir computer", ylabel=_OURS, title="Valid Lyapunov times")
    return figure
