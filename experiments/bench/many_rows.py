"""How the time and the memory of one default `distance` grow with the rows."""

import dataclasses
from typing import Any

import numpy as np

from experiments import Count, Output
from experiments.bench.activations import trained_layers
from experiments.bench.processes import fresh_call
from experiments.shared import datasets


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    data: datasets.ImageSet
    rows: tuple[Count, ...]


def run(config: Config, out: Output) -> dict[str, Any]:
    a, b = trained_layers(2, max(config.rows), config.data, config.seed)
    order, results = np.random.default_rng(config.seed).permutation(len(a)), {}
    print("One distance, each in a new process, with compilation")
    for n in config.rows:
        found, seconds, _, peak = fresh_call("distance", a[order[:n]], b[order[:n]])
        print(f"  {n:9,} rows {seconds:7.1f} s {peak / 1e9:6.2f} GB   {found:.4f}", flush=True)
        results[str(n)] = {"distance": float(found), "seconds": seconds, "process_peak_bytes": peak}
    return results
