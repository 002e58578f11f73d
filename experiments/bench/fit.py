"""`fit` from a cold start and warm, against an earlier commit, Gaussian processes and CatBoost."""

import dataclasses
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, Output
from experiments.bench import timing
from experiments.bench.processes import in_new_process
from experiments.learn.methods import gaussian_process, is_available, kernel_flows, score
from experiments.shared import datasets
from experiments.shared.datasets import Split


@dataclasses.dataclass(frozen=True)
class Case:
    data: str
    rows: Count


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    cases: tuple[Case, ...] = ()  # Against scikit-learn, cold.
    warm: tuple[Case, ...] = ()  # Against CatBoost.
    gpjax: tuple[Case, ...] = ()
    earlier: tuple[Case, ...] = ()  # Against `commit`.
    commit: str = "38c3954"
    stacked: Count | None = None  # Data sets of 100 rows under one `vmap`.

    def split(self, case: Case) -> Split:
        return datasets.regression(case.data, 0, self.folder).subsample(case.rows, self.seed)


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
        split = config.split(case)
        print(f"Fit and predict, {len(split.y_train):,} rows of {case.data}")
        show("fit", ours := timed(kernel_flows, split, config.seed))
        show("Gaussian process", baseline := timed(gaussian_process, split))
        speedup = baseline["seconds"] / ours["seconds"]
        print(f"  speedup {speedup:.2f}x, RMSE ratio {ours['rmse'] / baseline['rmse']:.3f}")
        results[f"{case.data}-{case.rows}"] = {"fit": ours, "gp": baseline, "speedup": speedup}
    for case in config.warm if is_available("catboost") else ():
        results[f"{case.data}-{case.rows}-warm"] = _beside_catboost(case, config)
    for case in config.gpjax if is_available("gpjax") else ():
        results[f"{case.data}-{case.rows}-gpjax"] = _beside_gpjax(case, config)
    for case in config.earlier:
        results[f"{case.data}-{case.rows}-earlier"] = _beside_earlier(case, config)
    if config.stacked:
        results["stacked"] = _stacked(config.stacked, config.seed)
    return results


def _first_and_warm(x: np.ndarray, y: np.ndarray) -> list[float]:
    import time

    import jax

    import ukpjax

    seconds, key = [], jax.random.key(0)
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(ukpjax.fit(x, y, key=key))
        seconds.append(time.perf_counter() - start)
    return [seconds[0], min(seconds[1:])]


def _beside_earlier(case: Case, config: Config) -> dict[str, Any]:
    """The quicker of two new processes on each side, which take turns."""
    data, commits = config.split(case)[:2], (None, config.commit)
    turns = [[in_new_process(_first_and_warm, *data, commit=c) for c in commits] for _ in range(2)]
    ours, earlier = np.min(turns, axis=0)
    print(f"Fit, {len(data[0]):,} rows of {case.data}, over commit {config.commit}")
    for name, now, then in zip(("first", "warm"), ours, earlier, strict=True):
        print(f"  {name:6}{now:6.2f} s / {then:.2f} s = {now / then:.2f}", flush=True)
    return {"fit": ours, "earlier": earlier}


def _beside_gpjax(case: Case, config: Config) -> dict[str, Any]:
    """Both learn a Matérn-5/2 kernel with a lengthscale for each column, and the noise."""
    split = config.split(case)
    kernel = ukpjax.kernels.Matern52(np.ones(split.x_train.shape[1]))
    print(f"Fit and predict with one kernel, {len(split.y_train):,} rows of {case.data}")
    show("fit", ours := timed(kernel_flows, split, config.seed, kernel=kernel))
    with jax.enable_x64():  # As GPJax's manual asks.
        show("GPJax", peer := timed(_gpjax, split))
    return {"fit": ours, "gpjax": peer}


def _gpjax(split: Split) -> dict[str, Any]:
    """Its exact regression, trained by L-BFGS on the marginal likelihood of standardised data."""
    import gpjax

    x, y, test, _ = split
    x, test = ((rows - x.mean(axis=0)) / x.std(axis=0) for rows in (x, test))
    data = gpjax.Dataset(*jax.device_put((x, (y[:, None] - y.mean()) / y.std())))
    kernel = gpjax.kernels.Matern52(lengthscale=jax.numpy.ones(x.shape[1]))
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)
    model, _ = gpjax.fit_scipy(
        model=prior * gpjax.likelihoods.Gaussian(),
        objective=lambda model, data: -gpjax.objectives.conjugate_mll(model, data),
        train_data=data,
        verbose=False,
    )
    found = model.likelihood(model.predict(jax.device_put(test), train_data=data))
    mean, std = np.asarray(found.mean), np.sqrt(np.asarray(found.variance))
    return score(split, y.mean() + y.std() * mean, y.std() * std)


def _stacked(count: int, seed: int) -> dict[str, Any]:
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    x = rng.normal(size=(count, 100, 3)).astype(np.float32)
    y = np.sin(2 * x[..., 0]) + x[..., 1] + rng.normal(0, 0.1, x.shape[:2]).astype(np.float32)
    together = jax.jit(jax.vmap(lambda x, y: ukpjax.fit(x, y, key=key)))
    calls = {
        "one at a time": lambda: [ukpjax.fit(*data, key=key) for data in zip(x, y, strict=True)],
        "vmap": lambda: together(x, y),
    }
    return timing.compare(f"Fit, {count} data sets of 100 rows", calls, repeats=1)


def _beside_catboost(case: Case, config: Config) -> dict[str, Any]:
    from catboost import CatBoostRegressor

    x, y, _, _ = config.split(case)
    calls = {
        "CatBoost": lambda: CatBoostRegressor(verbose=False, allow_writing_files=False).fit(x, y),
        "fit": lambda: ukpjax.fit(x, y, key=jax.random.key(config.seed)),
    }
    return timing.compare(f"Fit, {len(x):,} × {x.shape[1]} of {case.data}", calls)
