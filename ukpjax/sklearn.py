"""`ukpjax.fit` as scikit-learn estimators. They compute in float64 and return NumPy arrays."""

import dataclasses
from typing import Any, Literal, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from ukpjax._door import aligned, as_floats, is_table
from ukpjax._door.arrays import as_spelled, opened, time_unit
from ukpjax._door.examples import check_present
from ukpjax._door.tables import Table
from ukpjax._flows.losses import Loss
from ukpjax._flows.precision import in_float64
from ukpjax._flows.proximal import Optimizer
from ukpjax._regression.classifier import fit_classifier
from ukpjax._regression.fitting import fit
from ukpjax.kernels import Kernel

__all__ = ["KernelFlowClassifier", "KernelFlowRegressor"]


@dataclasses.dataclass(repr=False, eq=False)
class _KernelFlow(BaseEstimator):
    """An estimator that was pickled before it had one of these attributes takes the default."""

    kernel: Kernel | None = None
    _: dataclasses.KW_ONLY
    robust: bool = True
    standardize: bool = True
    l1: float | None = None
    search: Literal["path", "exact"] = "path"
    criterion: Literal["mdl", "rho"] = "mdl"
    loss: Loss | None = None
    refit: Loss | None = None
    optimizer: Optimizer | None = None
    steps: int = 120
    batch_size: int = 256
    rank: int | None = None
    memory_limit: int | None = None
    progress: bool = False
    random_state: int | np.random.RandomState | None = None

    _unit = None  # in which a frame of dates was counted; not a parameter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _examples(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, dict[str, Any]]:
        """`X` for the door, `y` in its order, and the rest of `fit`'s arguments."""
        X, y, sample_weight = aligned({"X": X, "y": y, "sample_weight": sample_weight})
        x = X if is_table(X) else _matrix(X, self)
        validate_data(self, x, y, skip_check_array=True)
        self._unit = time_unit(x)
        options = self.get_params(deep=False)
        seed = check_random_state(options.pop("random_state")).randint(2**31 - 1)
        options |= {"key": jax.random.key(seed), "sample_weight": sample_weight}
        return as_spelled(x, "X", self._unit), y, options

    def _queries(self, X: Any) -> Any:
        check_is_fitted(self)
        schema = self.model_.schema
        if not is_table(X):
            X = _matrix(X, self)
            if X.shape[1] != self.n_features_in_:
                raise ValueError(
                    f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
        if not isinstance(table := opened(X, "X"), Table):
            return table
        if schema.names is None and hasattr(self, "feature_names_in_"):  # A pickle of version 0.1.
            schema = dataclasses.replace(schema, names=tuple(self.feature_names_in_))
        table = schema.matched(table, "X")
        if table.names and schema.names:  # It is in their order now.
            table = table._replace(names=schema.names)
        return as_spelled(table, "X", self._unit or time_unit(X), schema.kinds)


def _matrix(X: Any, estimator: BaseEstimator) -> np.ndarray:
    """An array that has passed scikit-learn's checks. Its text and gaps are left to the door."""
    if isinstance(X, list | tuple) or np.ma.is_masked(X) or hasattr(X, "detach"):
        X = np.array(X, object) if isinstance(read := opened(X, "X"), Table) else read
    cells = X.flat if isinstance(X, np.ndarray) and X.dtype.kind in "OUT" else ()
    floats = [np.float64, np.float32, np.float16]  # Their precision tells what is constant.
    dtype = None if any(isinstance(cell, str) for cell in cells) else floats
    return check_array(X, dtype=dtype, ensure_all_finite=False, estimator=estimator)


def _checked_targets(x: Any, y: Any, estimator: BaseEstimator, **checks: Any) -> np.ndarray:
    rows = np.zeros((x.shape[0], 1))  # Only their number is checked.
    return check_X_y(rows, y, ensure_min_samples=2, estimator=estimator, **checks)[1]


@dataclasses.dataclass(repr=False, eq=False)
class KernelFlowRegressor(MultiOutputMixin, RegressorMixin, _KernelFlow):
    """Kernel ridge regression with a kernel learned by `ukpjax.fit`, for one or many outputs.

    The parameters are those of `ukpjax.fit`, with `random_state` in place of `key`. Data are read
    as `ukpjax.fit` reads them: a frame may hold categories, dates and gaps, and its columns are
    matched by name. A missing target is refused, as scikit-learn expects.

    Attributes:
        model_: The `ukpjax.Model`, which prints as a formula.
        kernel_: The learned dictionary, on standardised inputs.
    """

    noise: Any = dataclasses.field(default=None, kw_only=True)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the kernel and the predictor from `X` (n, d) and `y` (n,) or (n, k)."""
        x, y, options = self._examples(X, y, sample_weight)
        check_present(y)
        table: Any = as_spelled(y, "y") if is_table(y) else None
        y = as_floats(table, "y") if table else y
        y = _checked_targets(x, y, self, multi_output=True, y_numeric=True)
        with in_float64():
            # Several outputs keep their names, by which `score` and `update` match them.
            self.model_ = fit(x, table if table and table.width > 1 else y, **options)
        self.kernel_ = self.model_.kernel
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; with `return_std`, also the standard deviation of a new observation."""
        x = self._queries(X)
        return self.model_.predict(x, return_std=True) if return_std else self.model_.predict(x)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², with rows and outputs matched by their labels."""
        X, y, sample_weight = aligned({"X": X, "y": y, "sample_weight": sample_weight})
        check_is_fitted(self)
        return super().score(X, self.model_._targets(y), sample_weight)


class KernelFlowClassifier(ClassifierMixin, _KernelFlow):
    """Kernel logistic regression, with a kernel that `ukpjax.fit` learns from labels coded as ±1.

    Leave-one-out predictions calibrate the probabilities. The parameters and the data are those of
    `KernelFlowRegressor`, without `noise`.

    Attributes:
        classes_: The labels, sorted.
        model_: The `ukpjax.Model` of the ±1 labels, with its formula and importances.
        kernel_: The learned dictionary, on standardised inputs.
    """

    _classifier = None  # A pickle of version 0.1 has none, and its scores are those of `model_`.

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the kernel and the predictor from `X` (n, d) and labels `y` (n,)."""
        x, y, options = self._examples(X, y, sample_weight)
        check_present(y)
        check_classification_targets(y := _checked_targets(x, y, self))
        classes, codes = np.unique(y, return_inverse=True)
        with in_float64():
            self._classifier = fit_classifier(x, codes, **options)
        self.classes_, self.model_ = classes, self._classifier.model
        self.kernel_ = self.model_.kernel
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, (n, classes)."""
        x = self._queries(X)
        if self._classifier is None:
            raise ValueError("Version 0.1 fitted this classifier without probabilities. Refit it.")
        return np.exp(self._classifier.log_probabilities(x))

    def decision_function(self, X: Any) -> np.ndarray:
        """Log-probabilities (n, classes); for two classes (n,), the log-odds of `classes_[1]`."""
        x = self._queries(X)
        if self._classifier is None:
            return np.asarray(self.model_.predict(x))
        logs = self._classifier.log_probabilities(x)
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, with rows matched by their labels."""
        return super().score(*aligned({"X": X, "y": y, "sample_weight": sample_weight}))
