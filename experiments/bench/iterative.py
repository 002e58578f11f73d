"""`fit` on more rows than can be factored, and its solve against GPyTorch's conjugate gradients."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.fit import show, timed
from experiments.learn.methods import score
from experiments.shared import datasets
from ukpjax import kernels


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    data: str
    memory_limit: Count
    solve_rows: Count
    preconditioners: tuple[Count, ...]  # The ranks that GPyTorch tries. Its best time counts.
    tol: Positive = 1e-2  # GPyTorch's default for prediction.


def by_gpytorch(x: np.ndarray, y: np.ndarray, nugget: float, tol: float, rank: int) -> np.ndarray:
    import gpytorch
    import torch

    kernel, settings = gpytorch.kernels.RBFKernel(), gpytorch.settings
    kernel.lengthscale = 1.0
    with (
        torch.no_grad(),
        settings.cg_tolerance(tol),
        settings.max_cg_iterations(5000),
        settings.max_preconditioner_size(rank),
        settings.max_cholesky_size(0),
    ):
        system = kernel(torch.tensor(x)).evaluate_kernel().add_jitter(nugget)
        return system.solve(torch.tensor(y)[:, None])[:, 0].numpy()


def by_ukpjax(x: np.ndarray, y: np.ndarray, nugget: float, tol: float) -> np.ndarray:
    return np.asarray(ukpjax.kernel_ridge(kernels.Gaussian(), x, y, nugget=nugget, tol=tol).weights)


def residual(x: np.ndarray, y: np.ndarray, nugget: float, weights: np.ndarray) -> float:
    """Relative to y, in float64."""
    x, half = np.float64(x), np.square(np.float64(x)).sum(axis=1) / 2
    parts = np.array_split(np.arange(len(x)), -(-len(x) // 1000))
    image = np.concatenate([np.exp(x[i] @ x.T - half[i, None] - half) @ weights for i in parts])
    return float(np.linalg.norm(image + nugget * weights - y) / np.linalg.norm(y))


def run(config: Config, out: Output) -> dict[str, Any]:
    split, key = datasets.regression(config.data, 0, config.folder), jax.random.key(config.seed)

    def whole() -> dict[str, Any]:
        model = ukpjax.fit(split.x_train, split.y_train, key=key, memory_limit=config.memory_limit)
        return score(split, *model.predict(split.x_test, return_std=True)) | {"formula": str(model)}

    results = {"fit": timed(whole)}
    show(f"fit, {len(split.y_train):,} rows", results["fit"])
    print(f"  RMSE over the target's spread {results['fit']['rmse'] / split.y_train.std():.4f}")

    # Both solve one system: a Gaussian kernel, with lengthscales and noise learned from a sample.
    x, y = split.x_train[: config.solve_rows], split.y_train[: config.solve_rows]
    small = ukpjax.fit(x[:2000], y[:2000], kernels.Gaussian(np.ones(x.shape[1])), key=key)
    x = np.float32((x - small.x_shift) / small.x_scale / small.kernel.terms[0].lengthscale)
    y, nugget = np.float32((y - y.mean()) / y.std()), float(small.ridge.nugget)
    solves = {"kernel_ridge": partial(by_ukpjax, x, y, nugget, config.tol)} | {
        f"GPyTorch, rank {rank}": partial(by_gpytorch, x, y, nugget, config.tol, rank)
        for rank in config.preconditioners
    }
    print(f"One solve on {len(x):,} rows at nugget {nugget:.2g}, from a cold start")
    for name, solve in solves.items():
        weights, seconds, peak = timing.once(solve)
        row = {
            "seconds": seconds,
            "added_bytes": peak.added,
            "residual": residual(x, y, nugget, weights),
        }
        print(
            f"  {name:24}{seconds:8.1f} s {peak.added / 1e6:7.0f} MB   "
            f"residual {row['residual']:.2g}",
            flush=True,
        )
        results[name] = row
    return results
