"""`ukpjax.fit` as scikit-learn estimators. They compute in float64 and return NumPy arrays."""

import dataclasses
from typing import Any, Literal, Self

import jax
import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MultiOutputMixin,
    RegressorMixin,
    is_regressor,
)
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from ukpjax._door import aligned, as_floats, check_finite, check_present, is_table
from ukpjax._learn.fitting import fit
from ukpjax._learn.losses import Loss, marginal_likelihood, rho
from ukpjax._learn.precision import in_float64
from ukpjax._learn.step import Optimizer
from ukpjax.kernels import Kernel

__all__ = ["KernelFlowClassifier", "KernelFlowRegressor"]


class _KernelFlow(BaseEstimator):
    optimizer: Optimizer | None = None  # Estimators pickled by release 0.1 have none of their own.

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        standardize: bool = True,
        l1: float | None = None,
        search: Literal["path", "exact"] = "path",
        criterion: Literal["mdl", "rho"] = "mdl",
        loss: Loss = rho,
        refit: Loss = marginal_likelihood,
        optimizer: Optimizer | None = None,
        steps: int = 75,
        batch_size: int = 256,
        rank: int | None = None,
        memory_limit: int | None = None,
        progress: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.kernel = kernel
        self.standardize = standardize
        self.l1 = l1
        self.search = search
        self.criterion = criterion
        self.loss = loss
        self.refit = refit
        self.optimizer = optimizer
        self.steps = steps
        self.batch_size = batch_size
        self.rank = rank
        self.memory_limit = memory_limit
        self.progress = progress
        self.random_state = random_state

    def _examples(self, X: Any, y: Any, **checks: Any) -> tuple[Any, np.ndarray]:
        """`X` for the door, and `y` in its order, after the checks that scikit-learn asks for."""
        X, y = aligned({"X": X, "y": y})
        x = X if is_table(X) else _matrix(X, self)
        validate_data(self, x, y, skip_check_array=True)
        if is_regressor(self) and is_table(y):
            y, given = as_floats(y, "y"), y
            check_finite(y.reshape(len(y), -1), "y", source=given)
        check_present(y, "y")
        rows = np.zeros((len(x), 1))  # Only their number is checked.
        return x, check_X_y(rows, y, ensure_min_samples=2, estimator=self, **checks)[1]

    def _fit(self, x: Any, y: np.ndarray) -> Self:
        options = self.get_params(deep=False)
        seed = check_random_state(options.pop("random_state")).randint(2**31 - 1)
        with in_float64():
            self.model_ = fit(x, y, key=jax.random.key(seed), **options)
        self.kernel_ = self.model_.kernel
        return self

    def _queries(self, X: Any) -> Any:
        check_is_fitted(self)
        if not is_table(X):
            x = _matrix(X, self)
            if x.shape[1] != self.n_features_in_:
                raise ValueError(
                    f"X has {x.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            return x
        schema = self.model_.schema
        if schema.names is None and hasattr(self, "feature_names_in_"):  # A pickle of version 0.1.
            return dataclasses.replace(schema, names=tuple(self.feature_names_in_)).rows(X, "X")
        return X


def _matrix(X: Any, estimator: BaseEstimator) -> np.ndarray:
    """An array. What scikit-learn would misread, or refuse without naming the cell, is ours."""
    ours = np.ma.is_masked(X) or hasattr(X, "detach") or getattr(X, "dtype", None) == np.dtype("O")
    floats = [np.float64, np.float32, np.float16]  # Their precision tells what is constant.
    x = as_floats(X, "X") if ours or isinstance(X, list | tuple) else X
    x = check_array(x, dtype=floats, ensure_all_finite=False, estimator=estimator)
    check_finite(x, "X", source=X)
    return x


class KernelFlowRegressor(MultiOutputMixin, RegressorMixin, _KernelFlow):
    """Kernel ridge regression with a kernel learned by `ukpjax.fit`, for one or many outputs.

    The parameters are those of `ukpjax.fit`, with `random_state` in place of `key`. Data are read
    as `ukpjax.fit` reads them: a frame's columns are matched by name.

    Attributes:
        model_: The `ukpjax.Model`, which prints as a formula.
        kernel_: The learned dictionary, on standardised inputs.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the kernel and the predictor from `X` (n, d) and `y` (n,) or (n, k)."""
        return self._fit(*self._examples(X, y, multi_output=True, y_numeric=True))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; with `return_std`, also the standard deviation of a new observation."""
        x = self._queries(X)
        return self.model_.predict(x, return_std=True) if return_std else self.model_.predict(x)


class KernelFlowClassifier(ClassifierMixin, _KernelFlow):
    """Least-squares classification: `ukpjax.fit` on labels coded as ±1, one output a class.

    The parameters are those of `ukpjax.fit`, with `random_state` in place of `key`. For
    probabilities, wrap it in `sklearn.calibration.CalibratedClassifierCV`.

    Attributes:
        classes_: The labels, sorted.
        model_: The `ukpjax.Model`, which prints as a formula.
        kernel_: The learned dictionary, on standardised inputs.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the kernel and the predictor from `X` (n, d) and labels `y` (n,)."""
        x, y = self._examples(X, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("`y` holds only one class. Give examples of at least two.")
        self.classes_ = classes
        signs = 2 * np.eye(len(classes))[labels] - 1
        return self._fit(x, signs[:, 1] if len(classes) == 2 else signs)

    def decision_function(self, X: Any) -> np.ndarray:
        """Scores (n, classes); for two classes (n,), where positive means `classes_[1]`."""
        x = self._queries(X)
        return np.asarray(self.model_.predict(x))

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]
