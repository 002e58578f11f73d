"""Code length, test error and number of terms along `fit`'s path, and what each criterion picks."""

import dataclasses
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import ukpjax
from experiments import Output
from experiments.shared import datasets


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    sets: tuple[str, ...]
    fold: int


def _path(config: Config, name: str) -> list[dict[str, Any]]:
    split = datasets.regression(name, config.fold, config.folder)
    model = ukpjax.fit(split.x_train, split.y_train, key=jax.random.key(config.seed))
    train, test = ((x - model.x_shift) / model.x_scale for x in (split.x_train, split.x_test))
    y = (split.y_train - model.y_shift) / model.y_scale
    rows = []
    for candidate in model.path:
        ridge = ukpjax.kernel_ridge(candidate.kernel, train, y, nugget=candidate.nugget)
        errors = model.y_shift + model.y_scale * np.asarray(ridge.predict(test)) - split.y_test
        scores = {key: getattr(candidate, key) for key in ("terms", "code_length")}
        rows.append(
            scores | {"rho_length": candidate.rho_length, "rmse": np.sqrt(np.mean(errors**2))}
        )
    return rows


def run(config: Config, out: Output) -> dict[str, Any]:
    panels = {"code_length": "code length (nats)", "rmse": "test RMSE", "terms": "terms"}
    count = len(config.sets)
    figure, grid = plt.subplots(
        3, count, figsize=(4.2 * count, 6), sharex="col", squeeze=False, layout="constrained"
    )
    results = {}
    for name, axes in zip(config.sets, grid.T, strict=True):
        rows = out.cached(
            name, lambda name=name: _path(config, name), uses=["seed", "folder", "fold"]
        )
        choices = {
            label: int(np.argmin([row[key] for row in rows]))
            for label, key in (("equation 10", "code_length"), ("equation 13", "rho_length"))
        }
        results[name] = {"path": rows, "choices": choices}
        print(f"{name}\n{'terms':>7}{'code':>9}{'eq. 13':>8}{'RMSE':>9}")
        for i, row in enumerate(rows):
            marks = ", ".join(label for label, choice in choices.items() if choice == i)
            print(
                f"{row['terms']:7}{row['code_length']:9.1f}{row['rho_length']:8.2f}"
                f"{row['rmse']:9.4g}  {marks}"
            )
        for ax, (key, label) in zip(axes, panels.items(), strict=True):
            ax.plot([row[key] for row in rows], ".-", color="0.3")
            for (criterion, i), marker in zip(choices.items(), "os", strict=True):
                ax.plot(i, rows[i][key], marker, ms=11, mfc="none", mew=2, label=criterion)
            ax.set_ylabel(label)
            ax.margins(y=0.12)
        axes[0].set_title(name)
        axes[-1].set_xticks(range(len(rows)))
        axes[-1].set_xlabel("candidate, in the order of the path")
    grid[0, 0].legend()
    out.figure("description-length", figure)
    return results
