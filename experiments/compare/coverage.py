"""How often do the intervals of `diagnose` cover the large-sample distance?

The held-out images are the population. Samples are drawn from it with replacement, so the distance
on all of it is their exact limit.
"""

import dataclasses
import itertools
from functools import partial
from typing import Any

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
        if min(self.sizes) < 4:
            raise ValueError("sizes must be at least 4")


def run(config: Config, out: Output) -> dict[str, Any]:
    reps = list(train_zoo(config.zoo, config.seed, out)[0].values())
    limits = out.cached("limits", partial(ukpjax.pairwise, reps, lam=config.lams))
    pairs = list(itertools.combinations(range(len(reps)), 2))

    def simulate(n: int, lam: float, limit: np.ndarray) -> list[dict[str, float]]:
        rng, trials = np.random.default_rng([config.seed, n]), []
        for i, j in itertools.islice(itertools.cycle(pairs), config.repeats):
            rows = rng.integers(config.zoo.held_out, size=n)
            report = ukpjax.diagnose(reps[i][rows], reps[j][rows], lam=lam)
            trials.append(
                {
                    "sound": report.sound,
                    "covered": report.interval[0] <= limit[i, j] <= report.interval[1],
                    "share": report.distance / limit[i, j],
                    "dimension": max(report.effective_dimension),
                }
            )
        return trials

    print("      λ     n   tr H  estimate/limit  sound  covered  if sound")
    cells = []
    for (lam, limit), n in itertools.product(zip(config.lams, limits, strict=True), config.sizes):
        trials = out.cached(f"n {n} lam {lam}", partial(simulate, n, lam, limit))
        cell = {"lam": lam, "n": n} | {key: np.mean([t[key] for t in trials]) for key in trials[0]}
        trusted = [trial["covered"] for trial in trials if trial["sound"]]
        cells.append(cell | {"covered_if_sound": np.mean(trusted) if trusted else np.nan})
        print(
            "{lam:7g}{n:6}{dimension:7.1f}{share:16.1%}{sound:7.0%}{covered:9.1%}"
            "{covered_if_sound:10.1%}".format(**cells[-1]),
            flush=True,
        )
    return {"cells": cells}
