"""Which measure ranks pairs of networks by how differently kernel ridge predicts from them?

The measures and the tasks see disjoint images. The tasks are solved by SciPy in float64, so the
quantity being predicted owes nothing to the library.
"""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy.linalg
import scipy.stats
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared.zoo import Zoo, train_zoo
from ukpjax import kernels, measures


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    zoo: Zoo
    n: Count
    task_train: Count
    task_test: Count
    tasks: Count
    lams: tuple[Positive, ...]
    lengthscales: tuple[Positive, ...]

    def __post_init__(self) -> None:
        if self.n + self.task_train + self.task_test > self.zoo.held_out:
            raise ValueError("n + task_train + task_test must be at most zoo.held_out")
        if self.tasks < 2:
            raise ValueError("tasks must be at least 2")
        if len(self.zoo.shapes) < 3:
            raise ValueError("zoo must hold at least three networks, to have pairs to rank")


def run(config: Config, out: Output) -> dict[str, Any]:
    activations, accuracies = train_zoo(config.zoo, config.seed, out)
    reps = [rep[: config.n] for rep in activations.values()]
    distances = {
        name: squareform(out.cached(name, compute, uses=["zoo", "seed", "n"]), checks=False)
        for name, compute in _measures(reps, config).items()
    }
    gaps = {}
    for lengthscale in (*config.lengthscales, None):
        solve = partial(_disagreements, list(activations.values()), lengthscale, config)
        for lam, gap in zip(config.lams, out.cached(f"tasks {lengthscale}", solve), strict=True):
            gaps[_setting(lengthscale, lam)] = gap

    tables = {
        "mean disagreement over the tasks": {
            m: {s: _spearman(d, gap.mean(axis=0, keepdims=True)) for s, gap in gaps.items()}
            for m, d in distances.items()
        },
        "each task's disagreement, averaged": {
            m: {s: _spearman(d, gap) for s, gap in gaps.items()} for m, d in distances.items()
        }
        | {"the other tasks": {s: _between_tasks(gap) for s, gap in gaps.items()}},
    }
    gaussian = list(itertools.product(config.lengthscales, config.lams))
    print(f"{len(reps)} networks, accuracy {min(accuracies.values()):.1%} to ", end="")
    print(f"{max(accuracies.values()):.1%}")
    matched = {}
    for title, table in tables.items():
        print(f"Spearman's correlation with {title}")
        print(f"{'':26}" + "".join(f"{setting:>17}" for setting in gaps) + "  Gaussian mean")
        for measure, row in table.items():
            mean = np.mean([row[_setting(*pair)] for pair in gaussian])
            print(f"{measure:26}" + "".join(f"{v:17.2f}" for v in row.values()) + f"{mean:15.2f}")
        matched[title] = {s: table[f"UKP {s}"][s] for s in itertools.starmap(_setting, gaussian)}
        print(f"UKP at the tasks' own setting: mean {np.mean(list(matched[title].values())):.3f}")

    dimensions = {}
    for scale, lam in gaussian:
        report = ukpjax.diagnose(reps[0], reps[-1], kernel=kernels.Gaussian(scale), lam=lam)
        dimensions[_setting(scale, lam)] = round(max(report.effective_dimension), 1)
    print("Effective dimension of the first or last network:", dimensions)
    out.figure("spearman", _draw_table(next(iter(tables.values()))))
    out.figure("scatter", _draw_pairs(distances, gaps, config))
    return {"accuracy": accuracies, "matched": matched, "spearman": tables, "dimension": dimensions}


def _setting(lengthscale: float | None, lam: float) -> str:
    return f"linear λ={lam:g}" if lengthscale is None else f"ℓ={lengthscale:g} λ={lam:g}"


def _measures(reps: list[np.ndarray], config: Config) -> dict[str, Callable[[], Any]]:
    """Each measure's matrix, not yet computed, signed so that larger means more different."""

    def dissimilarity(measure: str, **options: Any) -> np.ndarray:
        return 1 - np.asarray(measures.pairwise(reps, measure=measure, **options))

    table: dict[str, Callable[[], Any]] = {}
    for scale, lam in itertools.product(config.lengthscales, config.lams):
        table[f"UKP {_setting(scale, lam)}"] = partial(
            ukpjax.pairwise, reps, kernel=kernels.Gaussian(scale), lam=lam
        )
    for lam in config.lams:
        table[f"GULP λ={lam:g}"] = partial(measures.pairwise, reps, measure="gulp", lam=lam)
    for scale in config.lengthscales:
        table[f"Gaussian CKA ℓ={scale:g}"] = partial(
            dissimilarity, "cka", kernel=kernels.Gaussian(scale)
        )
    table["linear CKA"] = partial(dissimilarity, "cka")
    table["CCA"] = partial(dissimilarity, "cca")
    return table


def _disagreements(reps: list[np.ndarray], lengthscale: float | None, config: Config) -> np.ndarray:
    """Mean squared gap between two networks' held-out predictions: (lams, tasks, pairs)."""
    n = config.task_train
    labels = np.random.default_rng(config.seed).standard_normal((n, config.tasks))
    gram = linear_kernel if lengthscale is None else partial(rbf_kernel, gamma=0.5 / lengthscale**2)
    predictions = np.empty((len(config.lams), config.tasks, len(reps), config.task_test))
    for i, rep in enumerate(reps):
        rows = rep[config.n : config.n + n + config.task_test].astype(np.float64)
        rows -= rows[:n].mean(axis=0)
        rows /= np.sqrt(np.mean(np.sum(rows[:n] ** 2, axis=1)))
        train, test = np.split(gram(rows, rows[:n]), [n])
        for j, lam in enumerate(config.lams):
            factor = scipy.linalg.cho_factor(train + n * lam * np.eye(n), overwrite_a=True)
            predictions[j, :, i] = (test @ scipy.linalg.cho_solve(factor, labels)).T
    gaps = [[pdist(task, "sqeuclidean") for task in tasks] for tasks in predictions]
    return np.array(gaps) / config.task_test


def _spearman(distance: np.ndarray, gaps: np.ndarray) -> float:
    return float(np.mean([scipy.stats.spearmanr(distance, gap).statistic for gap in gaps]))


def _between_tasks(gaps: np.ndarray) -> float:
    """How well the other tasks predict one: about the best that a task-free measure can do."""
    return float(np.mean([_spearman(gaps.sum(axis=0) - gap, gap[None]) for gap in gaps]))


def _draw_table(spearman: dict[str, dict[str, float]]) -> plt.Figure:
    values = np.array([list(row.values()) for row in spearman.values()])
    figure, ax = plt.subplots(figsize=(7.5, 6))
    ax.imshow(values, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    for (i, j), value in np.ndenumerate(values):
        weight = "bold" if value == values[:, j].max() else "normal"
        colour = "white" if abs(value) > 0.6 else "black"
        ax.text(j, i, f"{value:.2f}", ha="center", va="center", color=colour, weight=weight)
    settings = [setting.replace(" ", "\n") for setting in next(iter(spearman.values()))]
    ax.set_xticks(range(len(settings)), settings, fontsize=8)
    ax.set_yticks(range(len(spearman)), list(spearman))
    ax.set(xlabel="kernel and ridge of the tasks")
    ax.set(title="Spearman's correlation with mean held-out disagreement (best in bold)")
    return figure


def _draw_pairs(
    distances: dict[str, np.ndarray], gaps: dict[str, np.ndarray], config: Config
) -> plt.Figure:
    scale, lam = config.lengthscales[-1], config.lams[len(config.lams) // 2]
    setting = _setting(scale, lam)
    shown = [f"UKP {setting}", f"GULP λ={lam:g}", f"Gaussian CKA ℓ={scale:g}", "linear CKA", "CCA"]
    figure, axes = plt.subplots(1, len(shown), figsize=(13, 2.8), sharey=True)
    for ax, name in zip(axes, shown, strict=True):
        ax.scatter(distances[name], np.sqrt(gaps[setting].mean(axis=0)), s=4, alpha=0.5)
        ax.set_xlabel(name if name.startswith(("UKP", "GULP")) else f"1 − {name}")
    axes[0].set_ylabel("RMS gap in predictions")
    figure.suptitle(f"Each point is a pair of networks; tasks with {setting}")
    return figure
