"""`fit` from a cold start, compilation included, against scikit-learn's Gaussian process.

Once compiled, it is timed against CatBoost. Neither predicts then.
"""

import dataclasses
from typing import Any

import jax

import ukpjax
from experiments import Count, Output
from experiments.bench import timing
from experiments.learn.methods import gaussian_process, is_available, kernel_flows
from experiments.shared import datasets


@dataclasses.dataclass(frozen=True)
class Case:
    data: str
    rows: Count


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    cases: tuple[Case, ...] = ()
    warm: tuple[Case, ...] = ()


def timed(method: Any, *args: Any, **options: Any) -> dict[str, Any]:
    """The scores from one call of `method` with nothing compiled, and its time and memory."""
    jax.clear_caches()
    scores, seconds, peak = timing.once(lambda: method(*args, **options))
    return scores | {"seconds": seconds, "peak_bytes": peak.total}


def show(name: str, row: dict[str, Any]) -> None:
    print(
        f"  {name:24}{row['seconds']:8.1f} s {row['peak_bytes'] / 1e6:7.0f} MB   "
        f"RMSE {row['rmse']:.4g}, {row['coverage']:.1%} covered",
        flush=True,
    )


def run(config: Config, out: Output) -> dict[str, Any]:
    results = {}
    for case in config.cases:
        split = datasets.regression(case.data, 0, config.folder).subsample(case.rows, config.seed)
        print(f"Fit and predict, {len(split.y_train):,} rows of {case.data}")
        show("fit", ours := timed(kernel_flows, split, config.seed))
        show("Gaussian process", baseline := timed(gaussian_process, split))
        speedup = baseline["seconds"] / ours["seconds"]
        print(f"  speedup {speedup:.2f}x, RMSE ratio {ours['rmse'] / baseline['rmse']:.3f}")
        results[f"{case.data}-{case.rows}"] = {"fit": ours, "gp": baseline, "speedup": speedup}
    for case in config.warm if is_available("catboost") else ():
        results[f"{case.data}-{case.rows}-warm"] = _beside_catboost(case, config)
    return results


def _beside_catboost(case: Case, config: Config) -> dict[str, Any]:
    from catboost import CatBoostRegressor

    x, y, _, _ = datasets.regression(case.data, 0, config.folder).subsample(case.rows, config.seed)
    calls = {
        "CatBoost": lambda: CatBoostRegressor(verbose=False, allow_writing_files=False).fit(x, y),
        "fit": lambda: ukpjax.fit(x, y, key=jax.random.key(config.seed)),
    }
    return timing.compare(f"Fit, {len(x):,} × {x.shape[1]} of {case.data}", calls)
