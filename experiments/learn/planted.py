"""Does `fit` find the terms that made the data, and does its path match the exact search?"""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, NonNegative, Output
from ukpjax import kernels

FAMILIES = (kernels.Linear, kernels.Gaussian, kernels.Matern12)


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    n: Count
    columns: Count
    noise: NonNegative
    seeds: Count
    exact_seeds: Count

    def __post_init__(self) -> None:
        if self.columns < len(FAMILIES):
            raise ValueError(f"columns must be at least {len(FAMILIES)}, one for each true term")


def problem(
    n: int, columns: int, noise: float, seed: int
) -> tuple[np.ndarray, np.ndarray, kernels.Dictionary, list[int]]:
    """x, y, a dictionary of every family on every column, and the places of the true terms.

    y is a line, a smooth random function and a rough one, each of variance 1 and each on its own
    random column, plus noise.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, columns))
    chosen = rng.permutation(columns)[: len(FAMILIES)]
    line, smooth, rough = x[:, chosen].T

    def draw(gram: np.ndarray) -> np.ndarray:
        return np.linalg.cholesky(gram + 1e-9 * np.eye(n)) @ rng.normal(size=n)

    parts = [
        line,
        draw(np.exp(-0.5 * ((smooth[:, None] - smooth) / 0.5) ** 2)),
        draw(np.exp(-np.abs(rough[:, None] - rough))),
    ]
    y = sum(part / part.std() for part in parts) + noise * rng.normal(size=n)
    terms = [kernels.Columns(family(), j) for family in FAMILIES for j in range(columns)]
    return x, y, kernels.Dictionary(terms), [i * columns + int(j) for i, j in enumerate(chosen)]


def _select(
    x: np.ndarray, y: np.ndarray, dictionary: kernels.Dictionary, seed: int, **options: Any
) -> dict[str, Any]:
    model = ukpjax.fit(x, y, dictionary, key=jax.random.key(seed), **options)
    best = min(model.path, key=lambda candidate: candidate.code_length)
    return {
        "found": np.flatnonzero(model.kernel.theta).tolist(),
        "code_length": best.code_length,
        "subsets": len(model.path),
    }


def _recover(config: Config, seed: int) -> dict[str, Any]:
    x, y, dictionary, true = problem(config.n, config.columns, config.noise, seed)
    return {"true": true} | _select(x, y, dictionary, seed)


def _compare(config: Config, seed: int) -> dict[str, Any]:
    """Six terms: the true ones, and for each a rival of another family on the same column."""
    x, y, dictionary, true = problem(config.n, 3, config.noise, seed)
    x = x[:, [place % 3 for place in true]]
    small = kernels.Dictionary([dictionary.terms[place] for place in (0, 4, 8, 3, 7, 5)])
    return {search: _select(x, y, small, seed, search=search) for search in ("path", "exact")}


def run(config: Config, out: Output) -> dict[str, Any]:
    first, uses = config.seed, ["n", "columns", "noise"]
    recovery = [
        out.cached(f"recover-{seed}", partial(_recover, config, seed), uses=uses)
        for seed in range(first, first + config.seeds)
    ]
    exact = sum(trial["found"] == trial["true"] for trial in recovery)
    print(f"exactly the 3 true terms of {3 * config.columns}: {exact} of {config.seeds} seeds")

    searches = [
        out.cached(f"compare-{seed}", partial(_compare, config, seed), uses=uses)
        for seed in range(first, first + config.exact_seeds)
    ]
    print("6 terms, of which [0, 1, 2] are true:")
    for pair in searches:
        for search, trial in pair.items():
            print(
                f"  {search:5} {trial['found']!s:14} {trial['code_length']:8.1f} nats, "
                f"{trial['subsets']} subsets"
            )
    return {"recovered": exact, "recovery": recovery, "searches": searches}
