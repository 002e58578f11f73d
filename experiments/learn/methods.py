"""`fit` and its rivals, each at its defaults. Each trains on a split and returns its test scores.

A split whose targets are integers is a classification, and is scored by log-loss.
"""

import importlib.util
import warnings
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments.shared.datasets import Split

Scores = dict[str, Any]
_OF_THE_EXTRA = ("catboost", "lightgbm", "xrfm", "gpjax")
_MOST_LENGTHSCALES = 32  # scikit-learn keeps an n × n gradient for each.


def is_available(method: str) -> bool:
    """Whether it can be run here. If not, say why."""
    if method in _OF_THE_EXTRA and not importlib.util.find_spec(method):
        print(f"Leaving out {method}: pip install 'ukpjax[tabular]'")
        return False
    return True


def score(split: Split, mean: np.ndarray, std: np.ndarray | None = None) -> Scores:
    """RMSE and, with `std`, the share inside the 95% interval, also by quartile of `mean`."""
    errors = np.abs(mean - split.y_test)
    scores: Scores = {"rmse": float(np.sqrt(np.mean(errors**2)))}
    if std is None:
        return scores
    inside = (errors <= 1.96 * std)[np.argsort(mean)]
    quartiles = [float(part.mean()) for part in np.array_split(inside, 4)]
    return scores | {"coverage": float(inside.mean()), "quartiles": quartiles}


def kernel_flows(split: Split, seed: int, **options: Any) -> Scores:
    """`ukpjax.fit`, or the classifier around it, on the columns as they come."""
    if split.is_classification:
        from ukpjax.sklearn import KernelFlowClassifier

        return _tested(KernelFlowClassifier(random_state=seed, **options), split)
    model = ukpjax.fit(split.x_train, split.y_train, key=jax.random.key(seed), **options)
    scores = score(split, *model.predict(split.x_test, return_std=True))
    return scores | {"terms": int(np.count_nonzero(model.kernel.theta)), "formula": str(model)}


def gaussian_process(split: Split) -> Scores:
    """scikit-learn's GP on standardised data: a lengthscale per column, and learned noise."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    split = _standardised(split)
    width = split.x_train.shape[1]
    # With one for each column, the classifier takes minutes on a fold.
    shared = width > _MOST_LENGTHSCALES or split.is_classification
    kernel = ConstantKernel() * RBF(width**0.5 if shared else np.ones(width))
    with warnings.catch_warnings():
        # An irrelevant column's lengthscale rightly runs into its upper bound.
        warnings.simplefilter("ignore", ConvergenceWarning)
        if split.is_classification:
            return _tested(GaussianProcessClassifier(kernel), split)
        model = GaussianProcessRegressor(kernel + WhiteKernel(), normalize_y=True)
        model.fit(split.x_train, split.y_train)
    return score(split, *model.predict(split.x_test, return_std=True))


def logistic(split: Split) -> Scores:
    """scikit-learn's logistic regression on standardised data."""
    from sklearn.linear_model import LogisticRegression

    return _tested(LogisticRegression(max_iter=1000), _standardised(split))


def multiple_kernel_ridge(split: Split, seed: int, draws: int) -> Scores:
    """himalaya's random search over the weights of fixed kernels, by 5-fold cross-validation."""
    from himalaya.kernel_ridge import MultipleKernelRidgeCV
    from sklearn.metrics.pairwise import laplacian_kernel, linear_kernel, rbf_kernel
    from sklearn.model_selection import KFold

    train, _, test, _ = _standardised(split)
    width = train.shape[1]

    def grams(x: np.ndarray) -> np.ndarray:
        joint = [
            kernel(x, train, gamma=gamma / width)
            for kernel in (rbf_kernel, laplacian_kernel)
            for gamma in (0.1, 0.5, 2.5)
        ]
        single = [rbf_kernel(x[:, [j]], train[:, [j]], gamma=0.5) for j in range(width)]
        return np.stack([linear_kernel(x, train) / width, *joint, *single], dtype=np.float32)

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


def catboost(split: Split, seed: int) -> Scores:
    """CatBoost, told which columns are categories. Among those it needs a gap to be a level."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = _text_columns(split)
    kind = CatBoostClassifier if split.is_classification else CatBoostRegressor
    model = kind(cat_features=text, random_seed=seed, verbose=False, allow_writing_files=False)
    return _tested(model, split.mapped(lambda x: x.fillna(dict.fromkeys(text, "")) if text else x))


def lightgbm(split: Split, seed: int) -> Scores:
    """LightGBM, with its own handling of categories and gaps."""
    import pandas as pd
    from lightgbm import LGBMClassifier, LGBMRegressor

    types = dict.fromkeys(_text_columns(split), "category")
    kind = LGBMClassifier if split.is_classification else LGBMRegressor
    frames = split.mapped(lambda x: pd.DataFrame(x).astype(types))
    return _tested(kind(random_state=seed, verbose=-1), frames)


def xrfm(split: Split, seed: int) -> Scores:
    """xRFM on standardised data. It needs a fifth of the training rows to choose its iteration."""
    from xrfm import xRFM

    x, y, test, _ = _standardised(split)
    shift, scale = y.mean(), y.std()
    y = y if split.is_classification else (y - shift) / scale
    held, kept = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 5])
    metric = "logloss" if split.is_classification else "mse"
    model = xRFM(device="cpu", tuning_metric=metric, random_state=seed, verbose=False)
    model.fit(x[kept], y[kept], x[held], y[held])
    if split.is_classification:
        return _log_loss(split, model.predict_proba(test))
    return score(split, shift + scale * model.predict(test)[:, 0])


def _tested(estimator: Any, split: Split) -> Scores:
    estimator.fit(split.x_train, split.y_train)
    if split.is_classification:
        return _log_loss(split, estimator.predict_proba(split.x_test))
    return score(split, estimator.predict(split.x_test))


def _log_loss(split: Split, probabilities: np.ndarray) -> Scores:
    of_truth = probabilities[np.arange(len(probabilities)), split.y_test]
    accuracy = np.mean(probabilities.argmax(axis=1) == split.y_test)
    return {"log_loss": float(-np.log(of_truth).mean()), "accuracy": float(accuracy)}


def _text_columns(split: Split) -> list[str]:
    x: Any = split.x_train
    return [] if isinstance(x, np.ndarray) else list(x.select_dtypes(exclude="number"))


def _encoded(split: Split, *steps: Any) -> Split:
    """Numbers alone: categories one-hot, and gaps filled with the median and flagged."""
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _text_columns(split)),
        remainder=make_pipeline(SimpleImputer(strategy="median", add_indicator=True), *steps),
    )
    return split.mapped(encoder.fit(split.x_train).transform)


def _standardised(split: Split) -> Split:
    from sklearn.preprocessing import StandardScaler

    return _encoded(split, StandardScaler())
