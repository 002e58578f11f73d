"""Small ReLU classifiers, whose hidden layers are the representations that experiments compare."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int


class MLP(eqx.Module):
    """``MLP([784, 128, 128, 10], seed=0)``. It maps one row, or a batch of rows, to logits."""

    weights: list[Array]
    biases: list[Array]

    def __init__(self, sizes: Sequence[int], *, seed: int) -> None:
        # Drawn by NumPy: jax.random would compile a program for every new shape.
        rng = np.random.default_rng(seed)
        self.weights = [
            jax.device_put(rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out)).astype("float32"))
            for fan_in, fan_out in pairwise(sizes)
        ]
        self.biases = [jax.device_put(np.zeros(size, "float32")) for size in sizes[1:]]

    def features(self, x: Float[ArrayLike, "*n d"]) -> Float[Array, "*n width"]:
        """The last hidden layer, after its ReLU."""
        hidden = jnp.asarray(x)
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            hidden = jax.nn.relu(hidden @ weight + bias)
        return hidden

    def head(self, features: Float[Array, "*n width"]) -> Float[Array, "*n classes"]:
        return features @ self.weights[-1] + self.biases[-1]

    def __call__(self, x: Float[ArrayLike, "*n d"]) -> Float[Array, "*n classes"]:
        return self.head(self.features(x))


def cross_entropy(logits: Float[Array, "n classes"], y: Int[Array, " n"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def batches(n: int, *, steps: int, batch_size: int, seed: int) -> Int[np.ndarray, "steps batch"]:
    """Row numbers for each step, from shuffled passes over ``n`` rows; no batch repeats a row."""
    rng, batch_size = np.random.default_rng(seed), min(batch_size, n)
    per_pass = n // batch_size
    passes = [rng.permutation(n)[: per_pass * batch_size] for _ in range(-(-steps // per_pass))]
    return np.concatenate(passes).reshape(-1, batch_size)[:steps].astype(np.int32)


def train(
    model: MLP,
    x: Float[ArrayLike, "n d"],
    y: Int[ArrayLike, " n"],
    *,
    steps: int,
    seed: int,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
) -> MLP:
    """Minimise cross-entropy with Adam. Compiles once for each architecture and data size."""
    rows = batches(np.shape(x)[0], steps=steps, batch_size=batch_size, seed=seed)
    return fitted(model, x, y, rows, learning_rate)


def minimise(
    loss: Callable[[MLP, Array], Array],
    model: MLP,
    rows: Array,
    learning_rate: optax.ScalarOrSchedule,
) -> MLP:
    """One Adam step on ``loss(model, batch)`` for each batch in ``rows``. Call it under jit."""
    optimizer = optax.adam(learning_rate)

    def step(carry: tuple[MLP, optax.OptState], batch: Array) -> tuple[tuple, None]:
        model, state = carry
        updates, state = optimizer.update(jax.grad(loss)(model, batch), state)
        return (eqx.apply_updates(model, updates), state), None

    return jax.lax.scan(step, (model, optimizer.init(model)), rows)[0][0]  # type: ignore[arg-type]


@jax.jit
def fitted(model: MLP, x: Array, y: Array, rows: Array, learning_rate: float) -> MLP:
    """``model`` after a step on the cross-entropy of each batch in ``rows``."""

    def loss(model: MLP, batch: Array) -> Array:
        return cross_entropy(model(x[batch]), y[batch])

    return minimise(loss, model, rows, learning_rate)


@jax.jit
def features(model: MLP, x: Float[ArrayLike, "n d"]) -> Float[Array, "n width"]:
    """``model.features(x)`` as one compiled program."""
    return model.features(x)


@jax.jit
def accuracy(model: MLP, x: Float[ArrayLike, "n d"], y: Int[ArrayLike, " n"]) -> Float[Array, ""]:
    return jnp.mean(model(x).argmax(axis=-1) == y)
