"""Representations for benchmarks."""

import math

import jax
import numpy as np

from experiments.shared import datasets, networks


def random_layers(count: int, rows: int, width: int, seed: int) -> list[np.ndarray]:
    """Random ReLU layers on the same inputs, for jobs whose time ignores the values."""
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((rows, 32), np.float32)
    return [
        np.maximum(inputs @ rng.standard_normal((32, width), np.float32), 0) for _ in range(count)
    ]


def trained_layers(count: int, rows: int, data: datasets.ImageSet, seed: int) -> list[np.ndarray]:
    """Last hidden layers of `count` classifiers of width 256 and depth 1 to 3, each trained anew.

    They are read on the last `rows` images. If there are too few, mirror images come first.
    """
    x, y = datasets.images(data)
    side = math.isqrt(x.shape[1])
    mirrored = x[: max(rows - len(x), 0)].reshape(-1, side, side)[:, :, ::-1].reshape(-1, side**2)
    train, shown = jax.device_put(((x[:20_000], y[:20_000]), np.vstack([mirrored, x[-rows:]])))
    layers = []
    for i in range(count):
        model = networks.MLP([x.shape[1], *[256] * (1 + i % 3), 10], seed=seed + i)
        model = networks.train(model, *train, steps=300, seed=seed + i)
        layers.append(np.array(networks.features(model, shown)))
    return layers
