"""The share of a real training step that the penalty takes, beside CKA's."""

import dataclasses
from functools import partial
from typing import Any

import jax
import optax

import ukpjax
from experiments import Count, Output
from experiments.bench import timing
from experiments.shared import datasets, networks

_PENALTIES = {
    "no penalty": lambda a, b: 0.0,
    "linear CKA": lambda a, b: 1 - ukpjax.measures.cka(a, b),
    "Gaussian CKA": lambda a, b: 1 - ukpjax.measures.cka(a, b, kernel=ukpjax.kernels.Gaussian()),
    "squared_distance": ukpjax.squared_distance,
}


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    data: datasets.ImageSet
    rows: tuple[Count, ...]
    hidden: tuple[Count, ...]
    repeats: Count = 5


def run(config: Config, out: Output) -> dict[str, Any]:
    images, labels = datasets.images(config.data)
    sizes, optimizer = [images.shape[1], *config.hidden, 10], optax.adam(1e-3)
    student, teacher = (networks.MLP(sizes, seed=config.seed + i) for i in range(2))
    teacher = networks.train(teacher, images, labels, steps=100, seed=config.seed)

    def step(penalty: Any, model: Any, state: Any, x: Any, y: Any, target: Any) -> Any:
        def loss(model: networks.MLP) -> jax.Array:
            features = model.features(x)
            return networks.cross_entropy(model.head(features), y) + penalty(features, target)

        updates, state = optimizer.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, updates), state

    results = {}
    for n in config.rows:
        x, y = jax.device_put((images[:n], labels[:n]))
        data = student, optimizer.init(student), x, y, networks.features(teacher, x)
        calls = {name: partial(jax.jit(partial(step, f)), *data) for name, f in _PENALTIES.items()}
        rows = timing.compare(f"An Adam step of {sizes} on {n} rows", calls, repeats=config.repeats)
        shares = {name: 1 - row["speedup"] for name, row in list(rows.items())[1:]}
        print("  share of the step:", ", ".join(f"{name} {s:.0%}" for name, s in shares.items()))
        results[str(n)] = rows | {"shares": shares}
    return results
