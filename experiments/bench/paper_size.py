"""Exact all pairs at the UKP paper's size. The published algorithm's total is extrapolated."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.activations import random_layers
from experiments.bench.pairwise import compare_spectra, decompose


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int = 0
    models: Count = 50
    rows: Count = 5000
    width: Count = 256
    lam: Positive = 1e-2
    memory_limit: Positive = 6e9


def published_seconds(reps: list[np.ndarray], lam: float, first_pair: float) -> float:
    """The published algorithm's time, from three models and a pair, on which ours must agree."""
    lams = np.float32([lam])
    spectra, seconds, _ = zip(*(timing.once(partial(decompose, x)) for x in reps[:3]), strict=True)
    model = float(np.median(seconds))
    pair = timing.measure(lambda: compare_spectra(spectra[0], spectra[1], lams), repeats=3).warm
    np.testing.assert_allclose(first_pair, compare_spectra(*spectra[:2], lams), rtol=1e-2)
    return len(reps) * model + math.comb(len(reps), 2) * pair


def run(config: Config, out: Output) -> dict[str, Any]:
    reps = random_layers(config.models, config.rows, config.width, config.seed)
    distances, ours, peak = timing.once(
        lambda: np.asarray(ukpjax.pairwise(reps, lam=config.lam, memory_limit=config.memory_limit))
    )
    baseline = published_seconds(reps, config.lam, distances[0, 1])
    print(
        f"All pairs of {config.models} × {config.rows} × {config.width}\n"
        f"  published, extrapolated: {baseline:.0f} s\n"
        f"  pairwise, compilation included: {ours:.1f} s, "
        f"{baseline / ours:.1f}x, process peak {peak.total / 1e9:.2f} GB"
    )
    return {
        "seconds": ours,
        "extrapolated_baseline_seconds": baseline,
        "speedup": baseline / ours,
        "process_peak_bytes": peak.total,
    }
