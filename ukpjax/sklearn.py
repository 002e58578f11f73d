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

from ukpjax._door import (
    aligned,
    as_floats,
    as_spelled,
    check_finite,
    check_present,
    is_table,
    time_unit,
)
from ukpjax._learn.fitting import fit
from ukpjax._learn.losses import Loss, marginal_likelihood, rho
from ukpjax._learn.precision import in_float64
from ukpjax._learn.step import Optimizer
from ukpjax.kernels import Kernel

__all__ = ["KernelFlowClassifier", "KernelFlowRegressor"]


@dataclasses.dataclass(repr=False, eq=False)
class _KernelFlow(BaseEstimator):
    """An estimator that was pickled before it had one of these attributes takes the default."""

    kernel: Kernel | None = None
    _: dataclasses.KW_ONLY
    standardize: bool = True
    l1: float | None = None
    search: Literal["path", "exact"] = "path"
    criterion: Literal["mdl", "rho"] = "mdl"
    loss: Loss = rho
    refit: Loss = marginal_likelihood
    optimizer: Optimizer | None = None
    steps: int = 75
    batch_size: int = 256
    rank: int | None = None
    memory_limit: int | None = None
    progress: bool = False
    random_state: int | np.random.RandomState | None = None

    _unit = None  # in which a frame of dates was counted; not a parameter

    def _examples(self, X: Any, y: Any, **checks: Any) -> tuple[Any, np.ndarray]:
        """`X` for the door, and `y` in its order, after the checks that scikit-learn asks for."""
        X, y = aligned({"X": X, "y": y})
        x = X if is_table(X) else _matrix(X, self)
        validate_data(self, x, y, skip_check_array=True)
        if is_regressor(self) and is_table(y):
            y, given = as_floats(as_spelled(y, "y"), "y"), y
            check_finite(y.reshape(len(y), -1), "y", source=given)
        check_present(y, "y")
        rows = np.zeros((len(x), 1))  # Only their number is checked.
        y = check_X_y(rows, y, ensure_min_samples=2, estimator=self, **checks)[1]
        self._unit = time_unit(x)
        return as_spelled(x, "X", self._unit), y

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
        schema, X = self.model_.schema, as_spelled(X, "X", self._unit or time_unit(X))
        if schema.names is None and hasattr(self, "feature_names_in_"):  # A pickle of version 0.1.
            return dataclasses.replace(schema, names=tuple(self.feature_names_in_)).rows(X, "X")
        return X


def _matrix(X: Any, estimator: BaseEstimator) -> np.ndarray:
    """An array. What scikit-learn would misread, or refuse without naming the cell, is ours."""
    text = isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.kind in "OSUT")
    ours = text or np.ma.is_masked(X) or hasattr(X, "detach")
    floats = [np.float64, np.float32, np.float16]  # Their precision tells what is constant.
    x = as_floats(as_spelled(X, "X"), "X") if ours else X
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
