"""ρ of a network's last hidden layer as a regulariser, added to the cross-entropy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

import ukpjax
from experiments import Count, NonNegative, Output, Positive
from experiments.shared import datasets, networks
from ukpjax import kernels

_HELD_OUT_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    train: Count
    validation: Count
    width: Count
    steps: Count
    batch_size: Count
    learning_rate: Positive
    nugget: Positive
    weights: tuple[NonNegative, ...]
    repeats: Count

    def __post_init__(self) -> None:
        if self.train + self.validation >= datasets.SIZES["mnist"]:
            raise ValueError(f"train + validation must be below {datasets.SIZES['mnist']}")


def run(config: Config, out: Output) -> dict[str, Any]:
    edges = [config.train, config.train + config.validation]
    train, validation, test = zip(*(np.split(a, edges) for a in datasets.mnist()), strict=True)

    def trial(weight: float, seed: int) -> dict[str, Any]:
        model = networks.MLP([784, config.width, config.width, 10], seed=seed)
        rows = networks.batches(
            config.train, steps=config.steps, batch_size=config.batch_size, seed=seed
        )
        model = _train(model, *train, rows, weight, config.nugget, config.learning_rate)
        x, labels = (part[:_HELD_OUT_BATCH] for part in test)
        return {
            "validation": networks.accuracy(model, *validation),
            "test": networks.accuracy(model, *test),
            "test_rho": _layer_rho(networks.features(model, x), labels, config.nugget),
        }

    results = []
    for weight in config.weights:
        trials = [
            out.cached(f"weight {weight} seed {seed}", lambda w=weight, s=seed: trial(w, s))
            for seed in range(config.seed, config.seed + config.repeats)
        ]
        means = {name: np.mean([t[name] for t in trials]) for name in trials[0]}
        results.append({"weight": weight, **means, "trials": trials})
        print(f"weight {weight:<5g}", *(f"{name} {mean:.4f} " for name, mean in means.items()))
    chosen = max(results, key=lambda result: result["validation"])["weight"]
    print("chosen on the validation rows:", chosen)
    return {"chosen_weight": chosen, "weights": results}


@jax.jit
def _layer_rho(features: Array, labels: Array, nugget: float) -> Array:
    """ρ at a lengthscale that follows the layer's spread, so that rescaling it gains nothing."""
    scaled = features / jnp.sqrt(features.var(axis=0).sum())
    targets = jax.nn.one_hot(labels, 10) - 0.1
    return ukpjax.rho(kernels.Gaussian(1.0), scaled, targets, nugget=nugget)


@jax.jit
def _train(
    model: networks.MLP,
    x: Array,
    labels: Array,
    rows: Array,
    weight: float,
    nugget: float,
    learning_rate: float,
) -> networks.MLP:
    def loss(model: networks.MLP, batch: Array) -> Array:
        features = model.features(x[batch])
        penalty = _layer_rho(features, labels[batch], nugget)
        return networks.cross_entropy(model.head(features), labels[batch]) + weight * penalty

    falling = optax.cosine_decay_schedule(learning_rate, len(rows))
    return networks.minimise(loss, model, rows, falling)
