"""All pairs of Gaussian CKA, against ckatorch."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from experiments import Count, Output
from experiments.bench import timing
from experiments.bench.activations import random_layers
from experiments.shared import datasets
from ukpjax import kernels, measures


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int = 0
    models: Count = 16
    rows: Count = 1500
    width: Count = 256
    repeats: Count = 1


def run(config: Config, out: Output) -> dict[str, Any]:
    try:
        import ckatorch
        import torch
    except ImportError:
        raise datasets.MissingData("install ckatorch, which is in the `baselines` extra") from None

    reps = random_layers(config.models, config.rows, config.width, config.seed)
    tensors = [torch.from_numpy(x) for x in reps]

    def pair_by_pair() -> np.ndarray:
        pairs = itertools.combinations(tensors, 2)
        return np.array([ckatorch.cka_base(a, b, kernel="rbf").item() for a, b in pairs])

    def grams_once() -> np.ndarray:
        """What a careful user can build from its parts, in float32."""
        grams = [ckatorch.center_gram_matrix(ckatorch.rbf_kernel(x)).ravel() for x in tensors]
        flat = torch.nn.functional.normalize(torch.stack(grams), dim=1)
        return (flat @ flat.T).numpy()

    calls = {
        "ckatorch.cka_base (float64)": pair_by_pair,
        "ckatorch, each Gram once": grams_once,
        "measures.pairwise": lambda: measures.pairwise(reps, kernel=kernels.Gaussian()),
    }
    title = f"All-pairs Gaussian CKA of {config.models} × {config.rows} × {config.width}"
    return timing.compare(title, calls, repeats=config.repeats)
