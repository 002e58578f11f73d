"""The non-parametric Kernel Flow unwinds two spirals, and carries held-out points along."""

import dataclasses
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import LogisticRegression

import ukpjax
from experiments import Count, NonNegative, Output, Positive

_SNAPSHOTS = (0.0, 0.03, 0.1, 0.3, 1.0)


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    turns: tuple[Positive, ...]
    noise: NonNegative
    train: Count
    test: Count
    repeats: Count


def spirals(
    n: int, *, turns: float, noise: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Points on two interleaved arms of outer radius 1, and their labels, ±1."""
    labels = np.resize([1.0, -1.0], n)
    last = 2 * np.pi * (turns + 0.25)
    angles = rng.uniform(np.pi / 2, last, n)
    arms = (labels * angles / last)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return arms + noise * rng.standard_normal((n, 2)), labels


def run(config: Config, out: Output) -> dict[str, Any]:
    results, rng, n = {}, np.random.default_rng(config.seed), config.train
    shape = len(config.turns), len(_SNAPSHOTS)
    figure, axes = plt.subplots(*shape, figsize=(13, 2.7 * shape[0]), squeeze=False)
    for row, turns in zip(axes, config.turns, strict=True):
        before, after = [], []
        for key in jax.random.split(jax.random.key(config.seed), config.repeats):
            x, y = spirals(n + config.test, turns=turns, noise=config.noise, rng=rng)
            flow = ukpjax.flow_points(x[:n], y[:n], key=key)
            before.append(_linear_accuracy(x, y, n))
            after.append(_linear_accuracy(np.asarray(flow.transform(x)), y, n))
        for ax, share in zip(row, _SNAPSHOTS, strict=True):
            steps = int(share * len(flow.history))
            moved = np.asarray(flow.transform(x, steps=steps))
            ax.scatter(*moved[n:].T, c=y[n:], s=6, cmap="coolwarm")
            ax.set(title=f"step {steps}", xticks=[], yticks=[])
        row[0].set_ylabel(f"{turns:g} turns, held out")
        results[f"{turns:g} turns"] = {"before": before, "after": after}
        print(f"{turns:g} turns: linear accuracy {np.mean(before):.3f} ->", np.round(after, 3))
    out.figure("spirals", figure)
    return results


def _linear_accuracy(x: np.ndarray, y: np.ndarray, n: int) -> float:
    """On the rows after the first `n`, of a line fitted to those."""
    return LogisticRegression(C=100, max_iter=1000).fit(x[:n], y[:n]).score(x[n:], y[n:])
