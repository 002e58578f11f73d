"""All pairs of UKP distances, against the published algorithm in SciPy."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

import ukpjax
from experiments import Count, Output, Positive
from experiments.bench import timing
from experiments.bench.activations import random_layers
from experiments.bench.processes import fresh_call


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int = 0
    models: Count = 16
    rows: Count = 1500
    width: Count = 256
    lam: Positive = 1e-2
    grid: tuple[Positive, ...] = ()
    repeats: Count = 3
    commits: tuple[str, ...] = ()


def gram_over_n(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(axis=0)
    x /= np.sqrt((x * x).sum(axis=1).mean())
    half_norms = (x * x).sum(axis=1) / 2
    return np.exp(x @ x.T - half_norms[:, None] - half_norms[None, :]) / len(x)


def decompose(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The published step for one model, with LAPACK's fastest driver."""
    return scipy.linalg.eigh(gram_over_n(x), driver="evd", overwrite_a=True, check_finite=False)


def compare_spectra(a: Any, b: Any, lam: np.ndarray) -> np.ndarray:
    """The published step for one pair. Its n³ product is shared by every λ."""
    f, g = (values / (values + lam[:, None]) for values in (a[0], b[0]))
    overlaps = a[1].T @ b[1]
    overlaps *= overlaps
    return np.sqrt((f * f).sum(1) + (g * g).sum(1) - 2 * ((f @ overlaps) * g).sum(1))


def published(reps: list[np.ndarray], lam: Any) -> np.ndarray:
    lam = np.atleast_1d(np.float32(lam))
    spectra = [decompose(x) for x in reps]
    out = np.zeros((len(lam), len(reps), len(reps)), np.float32)
    for i, j in itertools.combinations(range(len(reps)), 2):
        out[:, i, j] = out[:, j, i] = compare_spectra(spectra[i], spectra[j], lam)
    return out


def run(config: Config, out: Output) -> dict[str, Any]:
    reps = random_layers(config.models, config.rows, config.width, config.seed)
    ours = ukpjax.pairwise(reps[:3], lam=config.lam)
    np.testing.assert_allclose(ours, published(reps[:3], config.lam)[0], rtol=1e-2)
    results = {}
    for name, lam in {"one λ": config.lam, f"{len(config.grid)} λ": np.array(config.grid)}.items():
        if np.size(lam):
            calls = {"published, SciPy": partial(published, reps, lam)} | {
                f"pairwise, {method}": partial(ukpjax.pairwise, reps, lam=lam, method=method)
                for method in ("auto", "eigh")
            }
            title = f"All pairs of {config.models} × {config.rows} × {config.width}, {name}"
            results[name] = timing.compare(title, calls, repeats=config.repeats)
    for commit in (None, *config.commits) if config.commits else ():
        warm = fresh_call("pairwise", reps, lam=config.lam, commit=commit, repeats=5).warm
        print(f"One λ, warm, in a new process, {commit or 'now'}: {warm:.2f} s", flush=True)
        results[commit or "now"] = {"warm": warm}
    return results
