"""How far fingerprint distances lie from exact ones, and whether the stated error covers that."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

import ukpjax
from experiments import Count, Output, Positive
from experiments.shared import datasets
from experiments.shared.zoo import Zoo, train_zoo

_LINE = (
    "{data:10}{rows:6}{pairs:6}{rank:6}{lam:7g}{rms:8.2%}{worst:8.2%}{stated:8.2%}{covered:9.1%}"
)


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    zoo: Zoo
    lams: tuple[Positive, ...]
    ranks: tuple[Count, ...]
    keys: Count
    activations: str = ""


def run(config: Config, out: Output) -> dict[str, Any]:
    groups = _published(Path(config.activations)) if config.activations else {}
    zoo = config.zoo
    pixels = datasets.images(zoo.data, zoo.folder)[0][-zoo.held_out :]
    groups["networks"] = [*train_zoo(zoo, config.seed, out)[0].values(), pixels]

    print(f"{'':10}{'rows':>6}{'pairs':>6}{'rank':>6}{'lam':>7}", end="")
    print(f"{'RMS':>8}{'worst':>8}{'stated':>8}{'covered':>9}")
    rows = []
    for name, reps in groups.items():
        exact = out.cached(
            f"exact {name}",
            functools.partial(ukpjax.pairwise, reps, lam=config.lams),
            uses=["seed", "zoo", "lams", "activations"],
        )
        first, second = np.triu_indices(len(reps), 1)
        to_pixels = (second == len(reps) - 1) & (name == "networks")
        for rank in config.ranks:
            work = functools.partial(_estimates, reps, config, rank)
            found, stated = out.cached(f"fingerprints {name} {rank}", work)
            truth = exact[:, first, second]
            misses = np.abs(found[..., first, second] - truth) / truth
            bars = stated[..., first, second] / truth
            for (label, pairs), (i, lam) in itertools.product(
                {name: ~to_pixels, "to pixels": to_pixels}.items(), enumerate(config.lams)
            ):
                if pairs.any():
                    row = {"data": label, "rows": len(reps[0]), "pairs": pairs.sum(), "rank": rank}
                    rows.append(
                        row | {"lam": lam} | _summary(misses[:, i, pairs], bars[:, i, pairs])
                    )
                    print(_LINE.format(**rows[-1]), flush=True)
    return {"errors": rows}


def _published(path: Path) -> dict[str, list[np.ndarray]]:
    """The arrays of an .npz file, grouped by what precedes the underscore in their names."""
    if not path.is_file():
        raise datasets.MissingData(f'{path} not found. Name another file, or set activations = "".')
    groups: dict[str, list[np.ndarray]] = {}
    with np.load(path) as file:
        for name, array in file.items():
            groups.setdefault(name.split("_")[0], []).append(array)
    return groups


def _estimates(reps: list[np.ndarray], config: Config, rank: int) -> np.ndarray:
    """Distances and their stated errors, shaped (2, keys, lams, M, M)."""
    results = []
    for key in range(config.seed, config.seed + config.keys):
        fps = [ukpjax.fingerprint(rep, lam=config.lams, rank=rank, key=key) for rep in reps]
        results.append([ukpjax.pairwise(fps), ukpjax.fingerprint_error(fps)])
    return np.swapaxes(np.array(results), 0, 1)


def _summary(misses: np.ndarray, bars: np.ndarray) -> dict[str, float]:
    return {
        "rms": np.sqrt(np.mean(misses**2)),
        "worst": misses.max(),
        "stated": np.median(bars),
        "covered": np.mean(misses <= bars),
    }
