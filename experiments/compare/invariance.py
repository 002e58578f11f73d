"""The kernel decides which changes to a representation count. Which copies fall together?"""

import dataclasses
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from scipy.sparse.csgraph import connected_components

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared.zoo import Zoo, train_zoo
from ukpjax import kernels, plot


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    zoo: Zoo
    components: Count
    shear: Positive
    lam: Positive
    small_lam: Positive
    together: Positive

    def __post_init__(self) -> None:
        if len(self.zoo.shapes) != 2:
            raise ValueError("zoo must hold two networks: one to copy, and one for scale")
        if not 2 <= self.components <= min(*self.zoo.widths, self.zoo.held_out):
            raise ValueError("components must be from 2 to the narrowest of zoo.widths")


def run(config: Config, out: Output) -> dict[str, Any]:
    activations = train_zoo(config.zoo, config.seed, out)[0].values()
    original, other = (_leading_components(rep, config.components) for rep in activations)
    reps = _copies(original, config) | {"another network": other}
    names, width = list(reps), config.components
    # Rows have mean squared norm 1, so L1 distances between them grow like √width.
    probes = {
        "Gaussian": (kernels.Gaussian(1.0), config.lam),
        "Laplace": (kernels.Laplace(width**0.5), config.lam),
        "Gaussian, a lengthscale a column": (
            kernels.Gaussian(np.geomspace(0.5, 2, width)),
            config.lam,
        ),
        "linear": (kernels.Linear(), config.lam),
        "linear, small λ": (kernels.Linear(), config.small_lam),
    }

    results = {}
    figure, axes = plt.subplots(1, len(probes), figsize=(17, 4.2), layout="constrained")
    for ax, (probe, (kernel, lam)) in zip(axes, probes.items(), strict=True):
        matrix = np.asarray(ukpjax.pairwise(list(reps.values()), kernel=kernel, lam=lam))
        relative = matrix / matrix[0, -1]
        count, label = connected_components(relative < config.together)
        groups = [[names[i] for i in np.flatnonzero(label == group)] for group in range(count)]
        results[probe] = {"lam": lam, "distances": matrix, "relative": relative, "groups": groups}
        print(f"{probe}:", " | ".join(", ".join(group) for group in groups))
        plot.heatmap(relative, names=names, ax=ax)
        ax.set_title(probe)
    out.figure("invariance", figure)
    return {"names": names, "kernels": results}


def _leading_components(rep: np.ndarray, count: int) -> np.ndarray:
    """Principal components. They have full rank, which a layer with dead units has not."""
    left, values, _ = np.linalg.svd(rep - rep.mean(axis=0, dtype=np.float64), full_matrices=False)
    return left[:, :count] * values[:count]


def _copies(rep: np.ndarray, config: Config) -> dict[str, np.ndarray]:
    rng, width = np.random.default_rng(config.seed), rep.shape[1]
    rotation = scipy.stats.ortho_group.rvs(width, random_state=rng)
    sheared = rep @ (np.eye(width) + config.shear * np.eye(width, k=1))
    return {
        "original": rep,
        "scaled, shifted": 10 * rep + rng.standard_normal(width),
        "permuted": np.roll(rep, width // 2, axis=1),
        "rotated": rep @ rotation,
        "sheared": sheared,
        "sheared, rotated": sheared @ rotation,
    }
