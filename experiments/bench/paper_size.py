"""Default all pairs from a cold start, against the exact route and the published algorithm."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.activations import random_layers, trained_layers
from experiments.bench.pairwise import compare_spectra, decompose, gram_over_n
from experiments.bench.processes import fresh_call
from experiments.shared import datasets

_LAM = 1e-2  # The default.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    models: Count
    rows: Count
    grid: tuple[Positive, ...]
    checked: Count  # Models whose pairs are checked in float64, at one λ and on the grid.
    grid_checked: Count
    data: datasets.ImageSet | None = None  # To train networks on. Without it, layers are random.
    exact_memory_limit: Positive | None = None  # Without it, the exact route is not timed.


def published_seconds(reps: list[np.ndarray], grids: list[Any]) -> list[float]:
    """The published algorithm's time on each grid, extrapolated from three models and a pair."""
    spectra, seconds, _ = zip(*(timing.once(partial(decompose, x)) for x in reps[:3]), strict=True)
    pairs = [timing.measure(partial(compare_spectra, *spectra[:2], np.float32(g))) for g in grids]
    return [len(reps) * np.median(seconds) + math.comb(len(reps), 2) * pair.warm for pair in pairs]


def in_float64(reps: list[np.ndarray], lam: float) -> np.ndarray:
    """All pairs from `H = I − λ (S + λI)⁻¹`, in LAPACK.

    Rounding each H afterwards halves the memory, and moves a distance by under 1e-7 of ‖H‖.
    """
    n = len(reps[0])
    below, smoothers = np.tri(n, k=-1, dtype=bool), np.empty((len(reps), n * (n + 1) // 2), "f4")
    for row, x in zip(smoothers, reps, strict=True):
        s = gram_over_n(x.astype(np.float64))
        s.flat[:: n + 1] += lam
        h = -lam * lapack.dpotri(lapack.dpotrf(s.T, overwrite_a=True)[0], overwrite_c=True)[0].T
        row[:n], row[n:] = 1 + np.diag(h), math.sqrt(2) * h[below]
    slabs = (slab.astype(np.float64) for slab in np.array_split(smoothers, n, axis=1))
    dots = sum(slab @ slab.T for slab in slabs)
    return np.sqrt(np.diag(dots)[:, None] + np.diag(dots) - 2 * dots)


def worst_error(found: np.ndarray, truth: np.ndarray) -> float:
    """The largest relative error among the pairs that `truth` holds."""
    pairs = ..., *np.triu_indices(truth.shape[-1], 1)
    return float(np.abs(found[pairs] / truth[pairs] - 1).max())


def run(config: Config, out: Output) -> dict[str, Any]:
    if config.data:
        reps = trained_layers(config.models, config.rows, config.data, config.seed)
    else:
        reps = random_layers(config.models, config.rows, 256, config.seed)
    calls = {
        "default": fresh_call("pairwise", reps),
        "grid": fresh_call("pairwise", reps, lam=config.grid),
    }
    if limit := config.exact_memory_limit:
        calls["exact"] = fresh_call("pairwise", reps, method="cholesky", memory_limit=limit)
    published = published_seconds(reps, [[_LAM], config.grid])
    truth = in_float64(reps[: config.checked], _LAM)
    grid_truth = np.array([in_float64(reps[: config.grid_checked], lam) for lam in config.grid])
    print(f"All pairs of {config.models} × {config.rows} × 256, with compilation")
    results = {}
    for name, call in calls.items():
        baseline = published[name == "grid"]
        error = worst_error(call.result, grid_truth if name == "grid" else truth)
        print(
            f"  {name:8}{call.first:7.1f} s {call.peak_bytes / 1e9:5.2f} GB {error:8.1e} from "
            f"float64 {baseline / call.first:6.1f}x the published {baseline:.0f} s"
        )
        results[name] = {
            "seconds": call.first,
            "process_peak_bytes": call.peak_bytes,
            "worst_error": error,
            "published_seconds": baseline,
            "speedup": baseline / call.first,
        }
    return results
