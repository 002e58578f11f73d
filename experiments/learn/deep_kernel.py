"""A Gaussian kernel on a small convolutional network, trained only through ρ, on MNIST."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import scipy.linalg
from jaxtyping import Array, Float, PRNGKeyArray

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared import datasets
from ukpjax import kernels


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    train: Count
    test: Count
    repeats: Count
    channels: Count
    features: Count
    steps: Count
    batch_size: Count
    learning_rate: Positive
    nugget: Positive
    lengthscales: tuple[Positive, ...]  # For the baselines, over the rows' root mean square spread.
    nuggets: tuple[Positive, ...]

    def __post_init__(self) -> None:
        if self.train + self.test > datasets.SIZES["mnist"]:
            raise ValueError(f"train + test must be at most {datasets.SIZES['mnist']}")


def _pooled(maps: Float[Array, "c side side"]) -> Float[Array, "c half half"]:
    return jax.nn.relu(maps.reshape(len(maps), maps.shape[1] // 2, 2, -1, 2).max(axis=(2, 4)))


class ConvNet(eqx.Module):
    """Two pooled convolutions and a projection, from one 28 × 28 image to a unit vector."""

    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d
    projection: eqx.nn.Linear

    def __init__(self, channels: int, features: int, *, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.first = eqx.nn.Conv2d(1, channels, 5, key=keys[0])
        self.second = eqx.nn.Conv2d(channels, 2 * channels, 5, key=keys[1])
        self.projection = eqx.nn.Linear(2 * channels * 16, features, key=keys[2])

    def __call__(self, image: Float[Array, "784"]) -> Float[Array, " features"]:
        hidden = _pooled(self.second(_pooled(self.first(image.reshape(1, 28, 28)))))
        features = self.projection(hidden.ravel())
        return features / jnp.linalg.norm(features)


def run(config: Config, out: Output) -> dict[str, Any]:
    x, labels = (rows[: config.train + config.test] for rows in datasets.mnist())
    schedule = optax.cosine_decay_schedule(config.learning_rate, config.steps)
    train = partial(_train, x, labels, optax.adam(schedule), config)
    grid = ["train", "test", "lengthscales", "nuggets"]
    plain = out.cached("plain", partial(_best_gaussian, x, labels, config), uses=grid)
    network = ConvNet(config.channels, config.features, key=jax.random.key(config.seed))
    untrained = out.cached(
        "untrained", lambda: _best_gaussian(np.asarray(jax.vmap(network)(x)), labels, config)
    )
    runs = [out.cached(f"deep {i}", partial(train, config.seed + i)) for i in range(config.repeats)]

    figure, ax = plt.subplots(figsize=(6, 3.5))
    for result in runs:
        ax.semilogy(result["history"], lw=0.6)
    ax.set(xlabel="step", ylabel="ρ")
    out.figure("rho", figure)
    deep = [result["accuracy"] for result in runs]
    print(f"best Gaussian on pixels: {plain['accuracy']:.3f}")
    print(f"best Gaussian on the untrained network: {untrained['accuracy']:.3f}")
    print("deep kernel:", np.round(deep, 3))
    return {"plain": plain, "untrained": untrained, "deep": deep}


def _train(
    x: np.ndarray, labels: np.ndarray, optimizer: Any, config: Config, seed: int
) -> dict[str, Any]:
    n, y = config.train, _targets(labels)
    network_key, key = jax.random.split(jax.random.key(seed))
    network = ConvNet(config.channels, config.features, key=network_key)
    learned = ukpjax.learn_kernel(
        kernels.Warped(kernels.Gaussian(1.0), network),
        x[:n],
        y[:n],
        key=key,
        optimizer=optimizer,
        steps=config.steps,
        batch_size=config.batch_size,
        nugget=config.nugget,
    )
    ridge = ukpjax.kernel_ridge(learned.kernel, x[:n], y[:n], nugget=config.nugget)
    predicted = np.argmax(ridge.predict(x[n:]), axis=1)
    return {"accuracy": np.mean(predicted == labels[n:]), "history": learned.history}


def _best_gaussian(x: np.ndarray, labels: np.ndarray, config: Config) -> dict[str, float]:
    """The grid's best on the test rows themselves, which no honest tuning could beat."""
    n, y, results = config.train, _targets(labels), []
    spread = float(np.sqrt(x.var(axis=0).sum()))
    for lengthscale in config.lengthscales:
        gram = np.asarray(kernels.Gaussian(lengthscale * spread)(x, x[:n]))
        for nugget in config.nuggets:
            factor = scipy.linalg.cho_factor(gram[:n] + nugget * np.eye(n, dtype=gram.dtype))
            predicted = np.argmax(gram[n:] @ scipy.linalg.cho_solve(factor, y[:n]), axis=1)
            accuracy = float(np.mean(predicted == labels[n:]))
            results.append({"accuracy": accuracy, "lengthscale": lengthscale, "nugget": nugget})
    return max(results, key=lambda result: result["accuracy"])


def _targets(labels: np.ndarray) -> np.ndarray:
    return np.eye(10, dtype=np.float32)[labels] - 0.1
