"""Linear autoregression, the baseline of the forecasting experiments."""

import dataclasses

import numpy as np


def windows(series: np.ndarray, length: int) -> np.ndarray:
    """Every run of `length` consecutive rows, as (runs, length, d)."""
    return series[np.arange(len(series) - length + 1)[:, None] + np.arange(length)]


@dataclasses.dataclass(frozen=True)
class Autoregression:
    """The next row as an affine function of the last `delay` rows, of all the variables.

    If `differenced`, it sees only the changes between those rows, which suits a trend.
    """

    coefficients: np.ndarray
    delay: int
    differenced: bool

    @classmethod
    def fit(cls, examples: np.ndarray, *, differenced: bool = False) -> "Autoregression":
        """Least squares, in float64, on windows of shape (n, delay + 1, d)."""
        design = _design(examples[:, :-1], differenced)
        coefficients = np.linalg.lstsq(design, examples[:, -1] - examples[:, -2])[0]
        return cls(coefficients, examples.shape[1] - 1, differenced)

    def forecast(self, histories: np.ndarray, *, steps: int = 1) -> np.ndarray:
        """(m, steps, d) from histories of shape (m, length, d)."""
        window, rows = histories[:, -self.delay :], []
        for _ in range(steps):
            rows.append(window[:, -1] + _design(window, self.differenced) @ self.coefficients)
            window = np.concatenate([window[:, 1:], rows[-1][:, None]], axis=1)
        return np.stack(rows, axis=1)


def _design(window: np.ndarray, differenced: bool) -> np.ndarray:
    columns = [np.diff(window, axis=1).reshape(len(window), -1), np.ones((len(window), 1))]
    return np.hstack(columns if differenced else [window[:, -1], *columns])
