"""Limit drift while fine-tuning on a second task: how much of the first is forgotten?

The first task is MNIST, the second MNIST with its pixels permuted; each has its own head on shared
hidden layers. Of the first task, fine-tuning keeps only a few unlabelled images, the anchors.
"""

import dataclasses
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from sklearn.linear_model import RidgeClassifier

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared import datasets, networks
from experiments.shared.networks import MLP
from ukpjax import measures

_METHODS = ("none", "CKA", "UKP", "squared error")
_SCORES = ("old_head", "refitted_head", "second_task")


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    validation: Count
    test: Count
    hidden: tuple[Count, ...]
    steps: Count
    learning_rate: Positive
    batch_size: Count
    anchors: Count
    lam: Positive
    weights: tuple[Positive, ...]
    seeds: Count

    def __post_init__(self) -> None:
        if not 2 <= self.anchors <= datasets.SIZES["mnist"] - self.validation - self.test:
            raise ValueError("anchors must be from 2 to the images that validation and test leave")


def run(config: Config, out: Output) -> dict[str, Any]:
    x, y = datasets.mnist()
    n = len(y) - config.validation - config.test
    splits = {"validation": slice(n, -config.test), "test": slice(-config.test, None)}
    permuted = x[:, np.random.default_rng(config.seed).permutation(x.shape[1])]
    settings = {"steps": config.steps, "batch_size": config.batch_size}

    @cache
    def pretrain(seed: int) -> MLP:
        model = MLP([x.shape[1], *config.hidden, 10], seed=seed)
        rate = config.learning_rate
        return networks.train(model, x[:n], y[:n], learning_rate=rate, seed=seed, **settings)

    def fine_tune(method: str, weight: float, seed: int) -> dict[str, dict[str, float]]:
        before, rows = pretrain(seed), networks.batches(n, seed=seed, **settings)
        anchors = x[np.random.default_rng(seed).choice(n, config.anchors, replace=False)]
        after = _fine_tune(before, permuted[:n], y[:n], rows, anchors, weight, method, config)
        return score(before, after)

    def score(before: MLP, after: MLP) -> dict[str, dict[str, float]]:
        first, second = (np.asarray(networks.features(after, task)) for task in (x, permuted))
        probe = RidgeClassifier().fit(first[:n].astype(np.float64), y[:n])
        predictions = (
            np.argmax(before.head(first), axis=1),
            probe.predict(first),
            np.argmax(after.head(second), axis=1),
        )
        right = dict(zip(_SCORES, np.array(predictions) == y, strict=True))
        return {name: {s: right[s][rows].mean() for s in _SCORES} for name, rows in splits.items()}

    def trial(method: str, weight: float, seed: int) -> dict[str, dict[str, float]]:
        return out.cached(f"{method} {weight} {seed}", partial(fine_tune, method, weight, seed))

    seeds = range(config.seed, config.seed + config.seeds)
    tests = {"before": [score(pretrain(seed), pretrain(seed))["test"] for seed in seeds]}
    chosen, tuning = {}, {}
    for method in _METHODS:
        weights = (0.0,) if method == "none" else config.weights
        tuning[method] = {w: trial(method, w, seeds.stop)["validation"] for w in weights}
        chosen[method] = weights[np.argmax([sum(s.values()) for s in tuning[method].values()])]
        tests[method] = [trial(method, chosen[method], seed)["test"] for seed in seeds]

    table = {m: np.array([[run[s] for s in _SCORES] for run in runs]) for m, runs in tests.items()}
    forgetting = {m: np.mean(table["before"] - table[m], axis=0)[:2] for m in _METHODS}
    print(f"{'':14}{'weight':>7}" + "".join(f"{s.replace('_', ' '):>17}" for s in _SCORES))
    for method, runs in table.items():
        cells = "".join(f"{f'{s.mean():.1%} ± {s.std():.1%}':>17}" for s in runs.T)
        print(f"{method:14}{chosen.get(method, ''):7}{cells}")
    for method, (old, refitted) in forgetting.items():
        print(f"{method}: forgets {100 * old:.1f} points, {100 * refitted:.1f} after refitting")
    out.figure("drift", _draw(table))
    return {"weight": chosen, "forgetting": forgetting, "test": tests, "validation": tuning}


@partial(jax.jit, static_argnames=("method", "config"))
def _fine_tune(
    model: MLP,
    x: Array,
    y: Array,
    rows: Array,
    anchors: Array,
    weight: float,
    method: str,
    config: Config,
) -> MLP:
    before = model.features(anchors)
    frozen = ukpjax.reference(before, lam=config.lam)  # factored once, outside the loop
    penalty = {
        "none": lambda _: 0.0,
        "CKA": lambda now: 1 - measures.cka(now, before),
        "UKP": lambda now: ukpjax.squared_distance(now, frozen),
        "squared error": lambda now: jnp.mean((now - before) ** 2) / before.var(axis=0).mean(),
    }[method]

    def loss(model: MLP, batch: Array) -> Array:
        drift = penalty(model.features(anchors))
        return networks.cross_entropy(model(x[batch]), y[batch]) + weight * drift

    return networks.minimise(loss, model, rows, config.learning_rate)


def _draw(table: dict[str, np.ndarray]) -> plt.Figure:
    figure, ax = plt.subplots(figsize=(7.5, 3.5))
    for i, (method, runs) in enumerate(table.items()):
        at = np.arange(len(_SCORES)) + 0.16 * (i - 2)
        ax.bar(at, 100 * runs.mean(axis=0), 0.15, yerr=100 * runs.std(axis=0), label=method)
    ax.set_xticks(range(3), ["first task, old head", "first task, refitted head", "second task"])
    ax.set(ylabel="test accuracy, %", ylim=(0, 100))
    ax.legend(title="penalty", loc="upper left", bbox_to_anchor=(1, 1))
    return figure
