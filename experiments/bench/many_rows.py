"""How the time and the memory of one distance with `tol` grow with the rows."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.activations import trained_layers
from experiments.shared import datasets


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    data: datasets.ImageSet
    rows: tuple[Count, ...]
    tol: Positive = 1e-3


def measured(a: np.ndarray, b: np.ndarray, tol: float) -> dict[str, float]:
    distance, seconds, peak = timing.once(lambda: float(ukpjax.distance(a, b, tol=tol)))
    return {"distance": distance, "seconds": seconds, "process_peak_bytes": peak.total}


def run(config: Config, out: Output) -> dict[str, Any]:
    a, b = trained_layers(2, max(config.rows), config.data, config.seed)
    order, results = np.random.default_rng(config.seed).permutation(len(a)), {}
    print(f"One distance at tol={config.tol:g}, each in a new process, with compilation")
    for n in config.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            row = process.submit(measured, a[order[:n]], b[order[:n]], config.tol).result()
        print(
            f"  {n:9,} rows {row['seconds']:7.1f} s {row['process_peak_bytes'] / 1e9:6.2f} GB   "
            f"distance {row['distance']:.4f}",
            flush=True,
        )
        results[str(n)] = row
    return results
