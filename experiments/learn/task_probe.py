"""Learn a kernel on a task, then ask UKP with that kernel which models will disagree on it.

The task is to recover an image's leading principal components from a classifier's last hidden
layer. The kernel is learned on one network, which then takes no part in the comparison.
"""

import dataclasses
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
from scipy.spatial.distance import pdist

import ukpjax
from experiments import Count, NonNegative, Output, Positive
from experiments.shared import datasets, oracles
from experiments.shared.zoo import Zoo, train_zoo
from ukpjax import kernels, measures


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    zoo: Zoo
    components: Count
    steps: Count
    l1: NonNegative
    nugget: Positive

    def __post_init__(self) -> None:
        if len(self.zoo.shapes) < 4:
            raise ValueError("zoo must hold at least four networks")


def run(config: Config, out: Output) -> dict[str, Any]:
    layers = train_zoo(config.zoo, config.seed, out)[0].values()
    teacher, *reps = (oracles.normalized(layer).astype(np.float32) for layer in layers)
    images = datasets.images(config.zoo.data, config.zoo.folder)[0][-config.zoo.held_out :]
    left = np.linalg.svd(images - images.mean(axis=0), full_matrices=False)[0]
    y = left[:, : config.components] * len(images) ** 0.5
    # Labelled rows to fit on, rows to measure disagreement on, and unlabelled rows to probe with.
    fitted, tested, probed = np.array_split(np.arange(len(y)), 3)

    # Scalar lengthscales on normalised rows apply to a layer of any width.
    terms = [kernels.Linear(), kernels.Gaussian(1.0), kernels.Matern32(1.0), kernels.Matern12(1.0)]
    learned = ukpjax.learn_kernel(
        kernels.Dictionary(terms),
        teacher[fitted],
        y[fitted],
        key=jax.random.key(config.seed),
        l1=config.l1,
        steps=config.steps,
        batch_size=128,
        nugget=config.nugget,
        loss=ukpjax.losses.leave_one_out_error,
    ).kernel.pruned()
    lam = config.nugget / len(fitted)

    def predictions(kernel: kernels.Kernel) -> np.ndarray:
        fit = ukpjax.kernel_ridge
        ridges = (fit(kernel, rep[fitted], y[fitted], nugget=config.nugget) for rep in reps)
        return np.stack([r.predict(rep[tested]) for r, rep in zip(ridges, reps, strict=True)])

    outputs = {"learned": predictions(learned), "gaussian": predictions(kernels.Gaussian(1.0))}
    errors = {name: np.sqrt(np.mean((p - y[tested]) ** 2)) for name, p in outputs.items()}
    disagreement = pdist(outputs["learned"].reshape(len(reps), -1)) / y[tested].size ** 0.5
    unlabelled, upper = [rep[probed] for rep in reps], np.triu_indices(len(reps), 1)
    matrices = {
        "UKP, learned kernel": ukpjax.pairwise(unlabelled, kernel=learned, lam=lam),
        "the same, default λ": ukpjax.pairwise(unlabelled, kernel=learned),
        "UKP, defaults": ukpjax.pairwise(unlabelled),
        "GULP, same λ": ukpjax.pairwise(unlabelled, kernel=kernels.Linear(), lam=lam),
        "1 − CKA": 1 - measures.pairwise(unlabelled, measure="cka"),
    }

    print(f"k = {learned}\ntask RMSE:", *(f"{k} {v:.3f}" for k, v in errors.items()))
    figure, axes = plt.subplots(1, len(matrices), figsize=(15, 3.2), sharey=True)
    spearman = {}
    for ax, (name, matrix) in zip(axes, matrices.items(), strict=True):
        distances = np.asarray(matrix)[upper]
        spearman[name] = scipy.stats.spearmanr(distances, disagreement).statistic
        print(f"{name:22}Spearman {spearman[name]:.3f}")
        ax.scatter(distances, disagreement, s=10)
        ax.set(xlabel=name, title=f"Spearman {spearman[name]:.2f}")
    axes[0].set_ylabel("disagreement on the task")
    out.figure("disagreement", figure)
    return {"kernel": str(learned), "lam": lam, "task_rmse": errors, "spearman": spearman}
