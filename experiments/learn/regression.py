"""`fit` with its defaults against a Gaussian process and multiple-kernel ridge, fold by fold."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, Output
from experiments.shared import datasets
from experiments.shared.datasets import Split


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    folder: str
    sets: tuple[str, ...]
    folds: Count
    himalaya_draws: Count


def score(split: Split, mean: np.ndarray, std: np.ndarray | None = None) -> dict[str, float]:
    """Test RMSE and, with `std`, the share of test rows inside the 95% interval."""
    errors = np.abs(mean - split.y_test)
    scores = {"rmse": float(np.sqrt(np.mean(errors**2)))}
    return scores if std is None else scores | {"coverage": float(np.mean(errors <= 1.96 * std))}


def gaussian_process(split: Split) -> dict[str, float]:
    """scikit-learn's GP on standardised data: a lengthscale per column, and learned noise."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    kernel = ConstantKernel() * RBF(np.ones(split.x_train.shape[1])) + WhiteKernel()
    model = make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    with warnings.catch_warnings():
        # An irrelevant column's lengthscale rightly runs into its upper bound.
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(split.x_train, split.y_train)
    return score(split, *model.predict(split.x_test, return_std=True))


def multiple_kernel_ridge(split: Split, draws: int, seed: int) -> dict[str, float]:
    """himalaya's random search over the weights of fixed kernels, by 5-fold cross-validation."""
    from himalaya.kernel_ridge import MultipleKernelRidgeCV
    from sklearn.metrics.pairwise import laplacian_kernel, linear_kernel, rbf_kernel
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(split.x_train)
    train, test = scaler.transform(split.x_train), scaler.transform(split.x_test)
    width = train.shape[1]

    def grams(x: np.ndarray) -> np.ndarray:
        joint = [
            kernel(x, train, gamma=gamma / width)
            for kernel in (rbf_kernel, laplacian_kernel)
            for gamma in (0.1, 0.5, 2.5)
        ]
        single = [rbf_kernel(x[:, [j]], train[:, [j]], gamma=0.5) for j in range(width)]
        return np.stack([linear_kernel(x, train) / width, *joint, *single]).astype(np.float32)

    search = {"n_iter": draws, "alphas": np.logspace(-4, 1, 11), "progress_bar": False}
    model = MultipleKernelRidgeCV(
        "precomputed",
        solver_params=search,
        cv=KFold(5, shuffle=True, random_state=seed),
        random_state=seed,
    )
    centre = split.y_train.mean()
    model.fit(grams(train), (split.y_train - centre).astype(np.float32))
    return score(split, centre + model.predict(grams(test)))


def kernel_flows(split: Split, seed: int, **options: Any) -> dict[str, Any]:
    """`ukpjax.fit`."""
    model = ukpjax.fit(split.x_train, split.y_train, key=jax.random.key(seed), **options)
    scores = score(split, *model.predict(split.x_test, return_std=True))
    return scores | {"terms": int(np.count_nonzero(model.kernel.theta)), "formula": str(model)}


def run(config: Config, out: Output) -> dict[str, Any]:
    results = {}
    print(f"{'':10}{'fit':>9}{'GP':>9}{'himalaya':>10}{'fit/GP':>8}{'covered':>9}{'terms':>7}")
    for name in config.sets:
        folds = [_fold(config, out, name, fold) for fold in range(config.folds)]

        def mean(method: str, measure: str, folds: list[dict] = folds) -> float:
            return float(np.mean([fold[method][measure] for fold in folds]))

        rmse = {method: mean(method, "rmse") for method in folds[0]}
        row = results[name] = {
            "rmse": rmse,
            "ratio": rmse["fit"] / rmse["gp"],
            "coverage": {method: mean(method, "coverage") for method in ("fit", "gp")},
            "terms": mean("fit", "terms"),
            "folds": folds,
        }
        print(
            f"{name:10}{rmse['fit']:9.4g}{rmse['gp']:9.4g}{rmse['himalaya']:10.4g}"
            f"{row['ratio']:8.3f}{mean('fit', 'coverage'):9.1%}{row['terms']:7.1f}",
            flush=True,
        )
    ratio = float(np.exp(np.mean([np.log(row["ratio"]) for row in results.values()])))
    print(f"geometric mean of fit/GP: {ratio:.3f}")
    return {"geometric_mean_ratio": ratio, "sets": results}


def _fold(config: Config, out: Output, name: str, fold: int) -> dict[str, dict]:
    split, seed = datasets.regression(name, fold, config.folder), config.seed + fold
    methods = {
        "fit": (partial(kernel_flows, split, seed), ["seed"]),
        "gp": (partial(gaussian_process, split), []),
        "himalaya": (
            partial(multiple_kernel_ridge, split, config.himalaya_draws, seed),
            ["seed", "himalaya_draws"],
        ),
    }
    return {
        method: out.cached(f"{method}-{name}-{fold}", compute, uses=["folder", *uses])
        for method, (compute, uses) in methods.items()
    }
