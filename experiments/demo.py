"""Both halves of the library on real data: compare networks, steer one, and learn a kernel."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.linear_model import RidgeCV

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared import datasets, networks
from experiments.shared.networks import MLP
from ukpjax import plot

_DIABETES_COLUMNS = ("age", "sex", "bmi", "bp", "tc", "ldl", "hdl", "tch", "ltg", "glu")
_CHECKPOINTS = 20


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    width: Count
    depths: tuple[Count, ...]
    steps: Count
    held_out: Count
    pull_steps: Count
    pull_weight: Positive
    fit_steps: Count

    def __post_init__(self) -> None:
        if not 2 <= self.held_out <= datasets.SIZES["digits"] // 2:
            raise ValueError("held_out must be from 2 to half of the 1,797 digits")


def run(config: Config, out: Output) -> dict[str, Any]:
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    x, y = datasets.digits()
    n = len(y) - config.held_out
    data = datasets.Split(x[:n], y[:n], x[n:], y[n:])

    models, comparison = _compare(data, config, axes[0])
    pulled = _pull(models, data, config, axes[1])
    kernel = _learn_kernel(config, axes[2])
    out.figure("demo", figure, dpi=100)
    print(f"\nFigure: {out.folder / 'demo.png'}")
    return {"comparison": comparison, "pull": pulled, "kernel": kernel}


def _compare(data: datasets.Split, config: Config, ax: plt.Axes) -> tuple[dict[str, MLP], Any]:
    print(f"\n1. UKP distances between networks trained on digits, on {config.held_out} new images")
    models = {}
    for depth in config.depths:
        for copy in "ab":
            seed = config.seed + len(models)
            model = MLP([data.x_train.shape[1], *[config.width] * depth, 10], seed=seed)
            models[f"depth {depth}{copy}"] = networks.train(
                model, data.x_train, data.y_train, steps=config.steps, learning_rate=3e-3, seed=seed
            )
    reps = [networks.features(model, data.x_test) for model in models.values()]
    distances = np.asarray(ukpjax.pairwise(reps))
    accuracy = [float(networks.accuracy(m, data.x_test, data.y_test)) for m in models.values()]

    print(" " * 10 + "".join(f"{name:>10}" for name in models) + "  accuracy")
    for name, row, score in zip(models, distances, accuracy, strict=True):
        print(f"{name:>10}" + "".join(f"{value:10.3f}" for value in row) + f"{score:10.1%}")
    plot.heatmap(distances, names=models, ax=ax).set_title("Compare networks")
    return models, {"names": list(models), "distances": distances, "accuracy": accuracy}


def _pull(models: dict[str, MLP], data: datasets.Split, config: Config, ax: plt.Axes) -> Any:
    (target_name, target), *_, (name, model) = models.items()
    print(f"\n2. Gradient steps that pull {name} towards {target_name}")
    optimizer = optax.adam(1e-3)

    @eqx.filter_jit
    def step(model: MLP, state: optax.OptState, x: jax.Array, y: jax.Array) -> tuple[MLP, Any]:
        def loss(model: MLP) -> jax.Array:
            penalty = ukpjax.squared_distance(model.features(x), target.features(x))
            return networks.cross_entropy(model(x), y) + config.pull_weight * penalty

        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    goal = ukpjax.reference(networks.features(target, data.x_test))
    history = []

    def record(done: int) -> None:
        distance = ukpjax.distance(networks.features(model, data.x_test), goal)
        accuracy = networks.accuracy(model, data.x_test, data.y_test)
        history.append({"step": done, "distance": float(distance), "accuracy": float(accuracy)})

    record(0)
    state, every = optimizer.init(model), max(config.pull_steps // _CHECKPOINTS, 1)  # type: ignore[arg-type]
    rows = networks.batches(
        len(data.y_train), steps=config.pull_steps, batch_size=128, seed=config.seed
    )
    for done, batch in enumerate(rows, 1):
        model, state = step(model, state, data.x_train[batch], data.y_train[batch])
        if done % every == 0:
            record(done)

    for entry in history[:: _CHECKPOINTS // 4]:
        print(
            "   step {step:4}: held-out distance {distance:.3f}, accuracy {accuracy:.1%}".format(
                **entry
            )
        )
    ax.plot([e["step"] for e in history], [e["distance"] for e in history], "o-", markersize=3)
    ax.set(title=f"Pull {name} towards {target_name}", xlabel="gradient step")
    ax.set(ylabel="UKP distance on held-out images", ylim=(0, None))
    return history


def _learn_kernel(config: Config, ax: plt.Axes) -> Any:
    print("\n3. A sparse kernel for diabetes progression", flush=True)
    x, y, x_test, y_test = datasets.regression("diabetes", 0, "")
    model = ukpjax.fit(x, y, key=jax.random.key(config.seed), steps=config.fit_steps)
    mean, std = model.predict(x_test, return_std=True)
    guesses = {
        "learned kernel": mean,
        "linear ridge": RidgeCV(np.geomspace(1e-4, 10, 20)).fit(x, y).predict(x_test),
        "the mean": y.mean(),
    }
    rmse = {name: np.sqrt(np.mean((guess - y_test) ** 2)) for name, guess in guesses.items()}
    coverage = np.mean(np.abs(mean - y_test) <= 1.96 * std)
    kept, terms = np.count_nonzero(model.kernel.theta), len(model.kernel.terms)

    print(f"{kept} of {terms} terms survive:\n{model.formula(_DIABETES_COLUMNS)}")
    print(f"Test RMSE on {len(y_test)} rows:", ", ".join(f"{k} {v:.1f}" for k, v in rmse.items()))
    print(f"95% intervals cover {coverage:.0%} of them")
    order = np.argsort(mean)
    rank, mean, std = np.arange(len(mean)), mean[order], std[order]
    ax.fill_between(rank, mean - 1.96 * std, mean + 1.96 * std, alpha=0.2, label="95% interval")
    ax.plot(rank, mean, label="prediction")
    ax.plot(rank, y_test[order], "k.", label="truth")
    ax.set(title=f"Learn a kernel: {kept} of {terms} terms kept", ylabel="diabetes progression")
    ax.set_xlabel("held-out patients, sorted by prediction")
    ax.legend(fontsize=8, loc="upper left", frameon=False)
    return {"formula": str(model), "rmse": rmse, "coverage": coverage}
