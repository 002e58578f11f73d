"""Distil a teacher into a narrow student through unlabelled images: no penalty, CKA, or UKP."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from experiments import Count, Output, Positive
from experiments.compare import students


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    lesson: students.Lesson
    batch_size: Count
    seeds: Count
    tuning_seeds: Count
    learning_rates: tuple[Positive, ...]
    weights: tuple[Positive, ...]
    lams: tuple[Positive, ...]
    cka_lengthscales: tuple[Positive, ...]

    def __post_init__(self) -> None:
        if len(self.lams) != len(self.cka_lengthscales) + 1:
            raise ValueError(
                "lams must have one entry more than cka_lengthscales, so that with linear CKA "
                "both penalties get the same number of trials"
            )


def run(config: Config, out: Output) -> dict[str, Any]:
    material, teacher = students.prepare(config.lesson, config.seed, out)
    penalties: dict[str, dict[str, students.Penalty | None]] = {
        "none": {"": None},
        "CKA": {"linear": students.CKA(None)}
        | {f"ℓ={scale:g}": students.CKA(scale) for scale in config.cka_lengthscales},
        "UKP": {f"λ={lam:g}": students.UKP(lam) for lam in config.lams},
    }

    def scores(method: str, trial: dict[str, Any], seeds: range, split: str) -> list[float]:
        teach = partial(
            students.teach,
            config.lesson,
            material,
            penalties[method][trial["variant"]],
            weight=trial["weight"],
            learning_rate=trial["learning_rate"],
            batch_size=config.batch_size,
        )
        uses = ["lesson", "seed", "batch_size"]
        return [
            out.cached(f"{method} {trial} {seed}", partial(teach, seed=seed), uses=uses)[split]
            for seed in seeds
        ]

    reported = range(config.seed, config.seed + config.seeds)
    tuning = range(reported.stop, reported.stop + config.tuning_seeds)
    results: dict[str, Any] = {}
    print(f"teacher: {teacher:.1%}")
    for method, variants in penalties.items():
        weights = (0.0,) if method == "none" else config.weights
        trials = [
            {"variant": variant, "weight": weight, "learning_rate": rate}
            for variant, weight, rate in itertools.product(variants, weights, config.learning_rates)
        ]
        validation = [np.mean(scores(method, trial, tuning, "validation")) for trial in trials]
        chosen = trials[np.argmax(validation)]
        test = scores(method, chosen, reported, "test")
        results[method] = {
            "chosen": chosen,
            "test": test,
            "mean": np.mean(test),
            "trials": [t | {"validation": v} for t, v in zip(trials, validation, strict=True)],
        }
        print(f"{method:>7}: {np.mean(test):.1%} ± {np.std(test):.1%}, with {chosen}", flush=True)

    accuracy = 100 * np.array([result["test"] for result in results.values()])
    print(f"UKP adds {np.mean(accuracy[2] - accuracy[0]):.1f} points, and leads CKA by ", end="")
    print(f"{np.mean(accuracy[2] - accuracy[1]):.1f} ({sum(accuracy[2] > accuracy[1])} seeds won)")
    figure, ax = plt.subplots(figsize=(4.5, 3.5))
    ax.plot(list(results), accuracy, "o-", color="C0", alpha=0.6)
    ax.axhline(100 * teacher, color="black", linestyle="--", label="teacher")
    ax.set(xlabel="penalty (a line for each seed)", ylabel="student's test accuracy, %")
    ax.legend()
    out.figure("distillation", figure)
    return {"teacher": teacher, "students": results}
