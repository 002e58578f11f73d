"""All pairs with `tol`, against the exact route, the published algorithm and its own products."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.activations import trained_layers
from experiments.bench.paper_size import published_seconds
from experiments.shared import datasets, oracles
from ukpjax._linalg import programs
from ukpjax._linalg.products import matmul
from ukpjax.solvers.deflated import PROBES


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    data: datasets.ImageSet
    models: Count
    rows: Count
    lam: Positive = 1e-2
    tol: Positive = 1e-3
    grid: tuple[Positive, ...] = ()
    published: bool = True


def cold(reps: list[np.ndarray], **options: Any) -> tuple[np.ndarray, float, list[int]]:
    """`pairwise` with nothing compiled: its result, its time, and each decomposition's rank."""
    jax.clear_caches()
    with programs.recording() as calls:
        distances, seconds, _ = timing.once(lambda: np.asarray(ukpjax.pairwise(reps, **options)))
    groups = [args for function, args, *_ in calls if function.__name__ == "_decomposed"]
    return distances, seconds, [max(args[2]) for args in groups for _ in args[0].rows]


def product_seconds(rows: int, width: int, ranks: list[int]) -> float:
    """What the two passes' products would take at the rate of one large product."""
    x = jax.device_put(np.ones((2048, 512), np.float32))
    product = jax.jit(lambda x: matmul(x, x.T))
    rate = 2 * 2048**2 * 512 / timing.measure(lambda: product(x), repeats=5).warm
    passes = sum(2 * width + 3 * rank + 4 * PROBES for rank in ranks)
    return rows**2 * (passes + len(ranks) ** 2) / rate


def worst(found: np.ndarray, exact: np.ndarray) -> tuple[float, tuple[Any, ...]]:
    errors = np.abs(found - exact) / np.where(exact > 0, exact, 1)
    return float(errors.max()), np.unravel_index(errors.argmax(), errors.shape)


def run(config: Config, out: Output) -> dict[str, Any]:
    reps = trained_layers(config.models, config.rows, config.data, config.seed)
    found, seconds, ranks = cold(reps, lam=config.lam, tol=config.tol)
    exact, exact_seconds, _ = cold(reps, lam=config.lam)
    error, (i, j) = worst(found, exact)
    results = {
        "seconds": seconds,
        "over_products": seconds / product_seconds(*reps[0].shape, ranks) if ranks else math.nan,
        "highest_rank": max(ranks, default=0),
        "exact_seconds": exact_seconds,
        "speedup_over_exact": exact_seconds / seconds,
        "worst_error": error,
    }
    if config.published:
        results["published_seconds"] = published_seconds(reps, config.lam, exact[0, 1])
        results["speedup_over_published"] = results["published_seconds"] / seconds
        truth = oracles.distance(reps[i], reps[j], config.lam)
        results["worst_pair_against_float64"] = abs(found[i, j] / truth - 1)
    if config.grid:
        found, grid_seconds, _ = cold(reps, lam=config.grid, tol=config.tol)
        exact = np.asarray(ukpjax.distance(reps[i], reps[j], lam=config.grid))
        results["grid_seconds"], results["grid_over_one"] = grid_seconds, grid_seconds / seconds
        results["grid_error_of_that_pair"] = worst(found[:, i, j], exact)[0]
    print(f"All pairs of {config.models} × {config.rows} × 256 at tol={config.tol:g}, cold")
    for name, value in results.items():
        print(f"  {name.replace('_', ' '):28}{value:10.4g}")
    return results
