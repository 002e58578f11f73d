"""A first small `distance` against an earlier commit, and the command's second run."""

import dataclasses
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from experiments import Count, Output
from experiments.bench import timing
from experiments.bench.activations import random_layers
from experiments.bench.processes import fresh_call, in_new_process


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    rows: Count
    width: Count
    columns: Count
    repeats: Count
    commits: tuple[str, ...] = ()


def command(*arguments: str) -> None:
    from ukpjax.cli import main

    if main(list(arguments)):
        raise SystemExit(1)


def fit_seconds(rng: np.random.Generator, rows: int, columns: int, folder: str) -> float:
    """The whole of `ukpjax fit` on a new table, with the programs that `folder` has kept."""
    x, table = rng.normal(size=(rows, columns)), Path(folder, "table.csv")
    y = np.sin(2 * x[:, 0]) + x[:, -1] + 0.1 * rng.normal(size=rows)
    header = ",".join([*(f"x{i}" for i in range(columns)), "y"])
    np.savetxt(table, np.column_stack([x, y]), delimiter=",", header=header, comments="")
    arguments, cache = ("fit", str(table), "--target", "y"), {"XDG_CACHE_HOME": folder}
    return timing.once(lambda: in_new_process(command, *arguments, environment=cache))[1]


def run(config: Config, out: Output) -> dict[str, Any]:
    pair = random_layers(2, config.rows, config.width, config.seed)
    times: dict[str | None, list[float]] = {commit: [] for commit in (None, *config.commits)}
    for commit in list(times) * config.repeats:
        times[commit].append(fresh_call("distance", *pair, commit=commit).first)
    results = {f"distance, {c or 'now'}": statistics.median(each) for c, each in times.items()}
    rng = np.random.default_rng(config.seed)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("ukpjax fit, first", "ukpjax fit, second"):
            results[name] = fit_seconds(rng, config.rows, config.columns, folder)
    print(f"First calls on {config.rows} rows, each in a new process")
    for name, seconds in results.items():
        print(f"  {name:22}{seconds:6.2f} s")
    return results
