"""Do models of one architecture cluster? Dendrograms and maps by UKP, CKA and GULP."""

import dataclasses
import importlib.util
from functools import partial
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import silhouette_score

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared import datasets
from experiments.shared.zoo import Zoo, train_zoo
from ukpjax import measures, plot


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    source: Literal["pretrained", "zoo"]
    models: dict[str, str]
    folder: str
    n: Count
    lams: tuple[Positive, ...]
    zoo: Zoo

    def __post_init__(self) -> None:
        families = list(_families(self).values())
        if not 2 <= len(set(families)) < len(families):
            raise ValueError("models (or zoo.depths) must give two families, one with two members")
        if self.source == "zoo" and self.n > self.zoo.held_out:
            raise ValueError("n must be at most zoo.held_out")


def run(config: Config, out: Output) -> dict[str, Any]:
    families = _families(config)
    if config.source == "zoo":
        reps = [rep[: config.n] for rep in train_zoo(config.zoo, config.seed, out)[0].values()]
    else:
        reps = [
            out.cached(name, partial(_features, name, config), uses=["seed", "folder", "n"])
            for name in families
        ]
    matrices = {f"UKP λ={lam:g}": ukpjax.pairwise(reps, lam=lam) for lam in config.lams}
    for lam in config.lams:
        matrices[f"GULP λ={lam:g}"] = measures.pairwise(reps, measure="gulp", lam=lam)
    # √(2 − 2 CKA) is the Euclidean distance between centred Gram matrices of unit norm.
    similarity = np.asarray(measures.pairwise(reps, measure="cka"))
    matrices["linear CKA"] = np.sqrt(np.maximum(2 - 2 * similarity, 0))

    names, groups = [name.rpartition("/")[2] for name in families], list(families.values())
    shown = [f"UKP λ={config.lams[0]:g}", "linear CKA", f"GULP λ={config.lams[0]:g}"]
    figure, axes = plt.subplots(2, len(shown), figsize=(17, 7), layout="constrained")
    results = {}
    for measure, matrix in matrices.items():
        matrix = np.asarray(matrix) * (1 - np.eye(len(reps)))
        nearest = np.argsort(matrix + np.diag([np.inf] * len(reps)), axis=1)[:, 0]
        kin = sum(groups[i] == groups[j] for i, j in enumerate(nearest))
        silhouette = silhouette_score(matrix, groups, metric="precomputed")
        results[measure] = {"distances": matrix, "silhouette": silhouette, "nearest_is_kin": kin}
        print(f"{measure:14} silhouette {silhouette:5.2f}; nearest is kin for {kin} of {len(reps)}")
        if measure in shown:
            top, bottom = axes[:, shown.index(measure)]
            label = "√(2 − 2 CKA)" if measure == "linear CKA" else "distance"
            plot.dendrogram(matrix, names=names, label=label, ax=top).set_title(measure)
            plot.model_map(matrix, names=names, groups=groups, ax=bottom)
    out.figure("architectures", figure)
    return {"families": families, "measures": results}


def _families(config: Config) -> dict[str, str]:
    if config.source == "pretrained":
        return config.models
    return {f"{width}x{depth}": f"depth {depth}" for width, depth in config.zoo.shapes}


def _features(name: str, config: Config) -> np.ndarray:
    if importlib.util.find_spec("transformers") is None:
        raise datasets.MissingData('pretrained models need PyTorch: pip install ".[torch]"')
    from experiments.compare import pretrained

    images, _ = datasets.fashion_mnist(config.folder)
    rows = np.random.default_rng(config.seed).choice(len(images), config.n, replace=False)
    print(f"running {name} on {config.n} images", flush=True)
    return pretrained.features(name, images[rows])
