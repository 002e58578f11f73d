"""Which measures follow what networks do? After Ding et al. (2021) and ReSi (2024).

Every measure runs at its defaults. One group of networks differs in its seeds alone, and another
in how many images each trained on.
"""

import dataclasses
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import jensenshannon, pdist, squareform
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import ukpjax
from experiments import Count, Output
from experiments.shared import datasets, networks
from ukpjax import kernels, measures


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    data: datasets.ImageSet
    held_out: Count
    n: Count
    models: Count
    width: Count
    depth: Count
    steps: Count
    fewest_images: Count
    matched: Count
    deleted: Count
    folder: str = datasets.FASHION_MNIST

    def __post_init__(self) -> None:
        if not self.n < self.held_out <= datasets.SIZES[self.data] - self.fewest_images:
            raise ValueError("held_out must exceed n, and leave fewest_images to train on")
        if self.models < max(4, 2 * self.depth, self.matched, self.deleted):
            raise ValueError("models must be at least 4, twice depth, matched and deleted")
        if self.matched % (self.models // self.depth) or self.width <= self.models:
            raise ValueError("matched must be a multiple of models / depth, and width above models")


def _unlike(measure: str, **options: Any) -> Callable[[Any], Any]:
    return lambda reps: 1 - measures.pairwise(reps, measure=measure, **options)


MEASURES = {
    "UKP": ukpjax.pairwise,
    "UKP, relative": partial(ukpjax.pairwise, relative=True),
    "GULP": partial(measures.pairwise, measure="gulp"),
    "linear CKA": _unlike("cka"),
    "Gaussian CKA": _unlike("cka", kernel=kernels.Gaussian(), normalize="median"),
    "distance correlation": _unlike("distance_correlation"),
    "Procrustes": partial(measures.pairwise, measure="procrustes"),
    "CCA": _unlike("cca"),
    "SVCCA": _unlike("svcca"),
    "PWCCA": _unlike("pwcca"),
    "RSA": _unlike("rsa"),
    "mutual neighbours": _unlike("mutual_knn"),
}


def run(config: Config, out: Output) -> dict[str, Any]:
    groups, labels = _trained(config, out)
    n, seeds = config.n, groups["seeds"]
    behaviour = {name: _behaviour(nets, labels[n:], n) for name, nets in groups.items()}
    size = config.models // config.depth  # Lists of one length share their programs.
    stacks = [
        [layer for net in seeds[i : i + size] for layer in net["layers"]]
        for i in range(0, config.matched, size)
    ]
    kept = _components(config)
    cuts = [_deletions(net["last"], labels, kept, n) for net in seeds[: config.deleted]]

    def scores(measure: Callable[[Any], Any]) -> dict[str, Any]:
        last = {g: np.array(measure([x["layers"][-1] for x in nets])) for g, nets in groups.items()}
        found: dict[str, Any] = {
            f"{group}: {name}": _correlation((last[group] + last[group].T) / 2, gaps)
            for group in groups
            for name, gaps in behaviour[group][0].items()
        }
        found["layers matched"] = np.mean([_matched(measure(s), config.depth) for s in stacks])
        noticed = []
        for i, (reps, lost) in enumerate(cuts):
            beyond = np.array(measure(reps))[0] > np.delete(last["seeds"][i], i).mean()
            first = beyond.argmax() if beyond.any() else -1
            noticed.append([kept[first], lost[first]])
        found["components left"], found["accuracy lost"] = np.mean(noticed, axis=0)
        return found

    table = {name: out.cached(name, partial(scores, measure)) for name, measure in MEASURES.items()}
    accuracies = {group: found[1] for group, found in behaviour.items()}
    for group, values in accuracies.items():
        print(f"{len(values)} networks by {group}: {values.min():.1%} to {values.max():.1%}")
    print("measure", *table["UKP"], sep=" | ")
    for name, row in table.items():
        *correlations, layers, left, lost = row.values()
        cells = ["{:.2f} ± {:.2f}".format(*pair) for pair in correlations]
        print(name, *cells, f"{layers:.0%}", f"{left:.1f}", f"{lost:.1%}", sep=" | ")
    return {"accuracy": accuracies, "measures": table}


def _trained(config: Config, out: Output) -> tuple[dict[str, list[dict[str, Any]]], np.ndarray]:
    """Each group's networks, as what they make of the held-out images; and those images' labels."""
    x, y = datasets.images(config.data, config.folder)
    most = len(y) - config.held_out
    on_device = cache(lambda: jax.device_put((x[:most], y[:most])))

    def train(seed: int, images: int) -> dict[str, Any]:
        model = networks.MLP([x.shape[1], *[config.width] * config.depth, 10], seed=seed)
        rows = networks.batches(images, steps=config.steps, batch_size=100, seed=seed)
        model = jax.device_get(networks.fitted(model, *on_device(), rows, 1e-3))
        layers = [x[most:]]
        for weight, bias in zip(model.weights[:-1], model.biases[:-1], strict=True):
            layers.append(np.maximum(layers[-1] @ weight + bias, 0))
        seen = [layer[: config.n] for layer in layers[1:]]
        return {"layers": seen, "last": layers[-1], "logits": model.head(layers[-1])}

    sizes = np.geomspace(config.fewest_images, most, config.models).round().astype(int).tolist()
    seeds = itertools.count(2 * config.models * config.seed)
    groups = {
        group: [
            out.cached(f"{group} {i}", partial(train, next(seeds), images))
            for i, images in enumerate(counts)
        ]
        for group, counts in {"seeds": [most] * config.models, "sizes": sizes}.items()
    }
    return groups, y[most:]


def _behaviour(nets: list[Any], labels: np.ndarray, n: int) -> tuple[dict[str, Any], np.ndarray]:
    """Matrices of how networks differ on the images after the first `n`; and accuracies."""
    chances = softmax(np.float64([net["logits"][n:] for net in nets]), axis=-1)
    answers = chances.argmax(axis=-1)
    accuracy = (answers == labels).mean(axis=1)
    pairs = itertools.combinations(chances, 2)
    gaps = {
        "disagreement": pdist(answers, "hamming"),
        "divergence": [np.nan_to_num(jensenshannon(p, q, axis=1) ** 2).mean() for p, q in pairs],
        "accuracy gap": pdist(accuracy[:, None]),
    }
    return {name: squareform(gap) for name, gap in gaps.items()}, accuracy


def _correlation(distances: np.ndarray, gaps: np.ndarray) -> tuple[float, float]:
    """Spearman's over all pairs, and its standard error from leaving out each network in turn."""

    def among(nets: np.ndarray) -> float:
        rows, columns = nets[np.array(np.triu_indices(len(nets), 1))]
        return spearmanr(distances[rows, columns], gaps[rows, columns]).statistic

    nets = np.arange(len(gaps))
    return among(nets), np.std([among(np.delete(nets, i)) for i in nets]) * (len(nets) - 1) ** 0.5


def _matched(distances: Any, depth: int) -> float:
    """How often a layer's nearest in another network is the one at its own depth."""
    count = len(distances) // depth
    nearest = np.reshape(distances, (count, depth, count, depth)).argmin(axis=-1)
    right = nearest.swapaxes(1, 2) == np.arange(depth)
    return right[~np.eye(count, dtype=bool)].mean()


def _components(config: Config) -> np.ndarray:
    """How many principal components to keep: all, and then ever fewer, down to one."""
    steps = np.arange(config.models)
    return np.round(steps + np.geomspace(1, config.width - steps[-1], len(steps))).astype(int)[::-1]


def _deletions(
    layer: np.ndarray, labels: np.ndarray, kept: np.ndarray, n: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """The first `n` rows without their lesser components, and what a linear probe loses by that."""
    mean = layer.mean(axis=0)
    directions = np.linalg.svd(layer - mean, full_matrices=False)[2]
    scores, middle = (layer - mean) @ directions.T, (n + len(layer)) // 2
    accuracy = [
        LinearDiscriminantAnalysis()
        .fit(scores[n:middle, :k], labels[n:middle])
        .score(scores[middle:, :k], labels[middle:])
        for k in kept
    ]
    reps = [mean + scores[:n, :k] @ directions[:k] for k in kept]
    return reps, accuracy[0] - np.array(accuracy)
