"""A grid of trained classifiers, kept as their last hidden layers on held-out images."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from experiments import Count, Output, Positive
from experiments.shared import datasets, networks


@dataclasses.dataclass(frozen=True)
class Zoo:
    """One network for each width and depth. The last ``held_out`` images are never trained on."""

    data: datasets.ImageSet
    widths: tuple[Count, ...]
    depths: tuple[Count, ...]
    epochs: Count
    held_out: Count
    batch_size: Count = 512
    learning_rate: Positive = 1e-3
    folder: str = datasets.FASHION_MNIST

    def __post_init__(self) -> None:
        if self.held_out >= datasets.SIZES[self.data]:
            raise ValueError(
                f"zoo.held_out must be below the {datasets.SIZES[self.data]} images of {self.data}"
            )
        if len(set(self.shapes)) < 2:
            raise ValueError("zoo.widths and zoo.depths must give at least two different networks")

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(itertools.product(self.widths, self.depths))


def train_zoo(zoo: Zoo, seed: int, out: Output) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Each network's activations, (held_out, width), and its accuracy on the same images.

    A network is named ``WIDTHxDEPTH``. The config must call these settings ``zoo`` and ``seed``.
    """

    @functools.cache
    def split() -> datasets.Split:
        x, y = datasets.images(zoo.data, zoo.folder)
        n = len(y) - zoo.held_out
        return jax.device_put(datasets.Split(x[:n], y[:n], x[n:], y[n:]))

    def train(width: int, depth: int, seed: int) -> dict[str, Any]:
        x, y, x_test, y_test = split()
        model = networks.train(
            networks.MLP([x.shape[1], *[width] * depth, 10], seed=seed),
            x,
            y,
            steps=zoo.epochs * max(len(y) // zoo.batch_size, 1),
            batch_size=zoo.batch_size,
            learning_rate=zoo.learning_rate,
            seed=seed,
        )
        accuracy = networks.accuracy(model, x_test, y_test)
        return {"features": networks.features(model, x_test), "accuracy": accuracy}

    activations, accuracies = {}, {}
    for i, (width, depth) in enumerate(tqdm(zoo.shapes, "networks", disable=None)):
        name = f"{width}x{depth}"
        work = functools.partial(train, width, depth, seed * len(zoo.shapes) + i)
        trained = out.cached(f"network {name}", work, uses=["zoo", "seed"])
        activations[name], accuracies[name] = trained["features"], trained["accuracy"]
    return activations, accuracies
