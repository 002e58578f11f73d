"""How fast does UKP's estimate approach its large-sample value? The paper's rate is 1/√n."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared.zoo import Zoo, train_zoo


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    zoo: Zoo
    sizes: tuple[Count, ...]
    lams: tuple[Positive, ...]
    repeats: Count

    def __post_init__(self) -> None:
        if len(self.zoo.shapes) != 2:
            raise ValueError("zoo must hold exactly the two networks to compare")
        if len(set(self.sizes)) < 2 or min(self.sizes) < 2 or max(self.sizes) >= self.zoo.held_out:
            raise ValueError("sizes must be two or more numbers from 2 to below zoo.held_out")


def run(config: Config, out: Output) -> dict[str, Any]:
    a, b = train_zoo(config.zoo, config.seed, out)[0].values()

    def distance(rows: np.ndarray | slice, lam: float) -> float:
        return float(ukpjax.distance(a[rows], b[rows], lam=lam))

    def estimates(n: int) -> list[list[float]]:
        rng = np.random.default_rng([config.seed, n])
        draws = [rng.choice(len(a), n, replace=False) for _ in range(config.repeats)]
        return [[distance(rows, lam) for rows in draws] for lam in config.lams]

    # The small samples are meant to be too small.
    with warnings.catch_warnings(action="ignore", category=ukpjax.ResolutionWarning):
        limits = [
            out.cached(f"limit {lam}", partial(distance, slice(None), lam), uses=["zoo", "seed"])
            for lam in config.lams
        ]
        sampled = np.array([out.cached(f"n {n}", partial(estimates, n)) for n in config.sizes])

    sizes, results = np.array(config.sizes), {}
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    print(f"{'λ':>8} {'limit':>8} {'slope':>6}  RMS relative error at n = {config.sizes}")
    for i, (lam, limit) in enumerate(zip(config.lams, limits, strict=True)):
        ratio = sampled[:, i] / limit
        error = np.sqrt(np.mean((ratio - 1) ** 2, axis=1))
        slope = np.polyfit(np.log(sizes), np.log(error), 1)[0]
        results[f"{lam:g}"] = {
            "limit": limit,
            "rms_error": error,
            "bias": ratio.mean(axis=1) - 1,
            "spread": ratio.std(axis=1),
            "slope": slope,
        }
        print(f"{lam:8g} {limit:8.4f} {slope:6.2f} ", *(f"{value:6.1%}" for value in error))
        left.loglog(sizes, error, "o-", label=f"λ = {lam:g}: slope {slope:.2f}")
        right.errorbar(sizes, ratio.mean(axis=1), ratio.std(axis=1), fmt="o-", capsize=3)
    left.loglog(sizes, sizes**-0.5 / 2, "k--", label="slope −1/2")
    left.set(xlabel="n", ylabel="RMS relative error")
    left.legend(fontsize=8)
    right.axhline(1, color="black", linewidth=0.8)
    right.set(xscale="log", xlabel="n", ylabel=f"estimate / value at n = {len(a):,} (mean ± s.d.)")
    out.figure("convergence", figure)
    return {"sizes": sizes, "lams": results}
