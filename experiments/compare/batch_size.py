"""How small may a batch be for a given λ? Measured on the penalty, its gradient, and a student."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax.flatten_util import ravel_pytree

from experiments import Count, Output, Positive
from experiments.compare import students
from experiments.shared import networks


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    lesson: students.Lesson
    batch_sizes: tuple[Count, ...]
    lams: tuple[Positive, ...]
    large: Count
    repeats: Count
    weights: tuple[Positive, ...]
    learning_rate: Positive
    seeds: Count

    def __post_init__(self) -> None:
        if (
            not 2
            <= min(self.batch_sizes)
            <= max(self.batch_sizes)
            <= self.large
            <= self.lesson.pool
        ):
            raise ValueError("batch_sizes must be from 2 to large, and large at most the pool")


def run(config: Config, out: Output) -> dict[str, Any]:
    material, _ = students.prepare(config.lesson, config.seed, out)
    shape = len(config.batch_sizes), len(config.lams)
    tables = {name: np.empty(shape) for name in ("share", "cosine", "accuracy")}
    # Penalty and gradient are taken at a student that has learned from its few labels alone.
    student = networks.train(
        students.new_student(config.lesson, material, config.seed),
        material.x[: config.lesson.labels],
        material.y[: config.lesson.labels],
        steps=config.lesson.steps,
        seed=config.seed,
    )

    def sample(lam: float, size: int, repeats: int) -> tuple[np.ndarray, np.ndarray]:
        rows = networks.batches(config.large, steps=repeats, batch_size=size, seed=config.seed)
        return jax.device_get(_values_and_gradients(student, material, rows, students.UKP(lam)))

    def accuracy(lam: float, size: int, scale: float) -> float:
        teach = partial(
            students.teach,
            config.lesson,
            material,
            students.UKP(lam),
            learning_rate=config.learning_rate,
            batch_size=size,
        )
        seeds = range(config.seed, config.seed + config.seeds)
        trials = [[teach(weight=w / scale, seed=seed) for seed in seeds] for w in config.weights]
        best = max(trials, key=lambda runs: sum(scores["validation"] for scores in runs))
        return float(np.mean([scores["test"] for scores in best]))

    limits = [sample(lam, config.large, 1) for lam in config.lams]
    for (i, size), (j, lam) in itertools.product(
        *map(enumerate, (config.batch_sizes, config.lams))
    ):
        (limit,), (direction,) = limits[j]
        values, gradients = sample(lam, size, config.repeats)
        lengths = np.linalg.norm(gradients, axis=1) * np.linalg.norm(direction)
        tables["share"][i, j] = np.sqrt(values.mean() / limit)
        tables["cosine"][i, j] = np.mean(gradients @ direction / lengths)
        tables["accuracy"][i, j] = out.cached(
            f"batch {size} lam {lam}",
            partial(accuracy, lam, size, float(values.mean())),
            uses=["seed", "lesson", "large", "repeats", "weights", "learning_rate", "seeds"],
        )

    titles = {
        "share": f"distance, as a share of its value on {config.large:,} rows",
        "cosine": f"cosine with the gradient on {config.large:,} rows",
        "accuracy": "student's test accuracy",
    }
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
    for ax, (name, table) in zip(axes, tables.items(), strict=True):
        print(
            f"{titles[name]}\n{'batch':>6}" + "".join(f"{f'λ={lam:g}':>10}" for lam in config.lams)
        )
        for size, row in zip(config.batch_sizes, table, strict=True):
            print(f"{size:6}" + "".join(f"{value:10.3f}" for value in row))
        ax.plot(config.batch_sizes, table, "o-", label=[f"λ = {lam:g}" for lam in config.lams])
        ax.set_xscale("log", base=2)
        ax.set_xticks(config.batch_sizes, map(str, config.batch_sizes))
        ax.set(xlabel="batch size", title=titles[name])
    axes[0].legend()
    out.figure("batch_size", figure)
    return {"batch_sizes": config.batch_sizes, "lams": config.lams} | tables


@jax.jit
def _values_and_gradients(
    student: networks.MLP, material: students.Material, rows: jax.Array, penalty: students.Penalty
) -> tuple[jax.Array, jax.Array]:
    def on_batch(batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, target = material.x[batch], material.teacher_features[batch]
        value, gradient = jax.value_and_grad(lambda s: penalty(s.features(x), target))(student)
        return value, ravel_pytree(gradient)[0]

    return jax.lax.map(on_batch, rows)
