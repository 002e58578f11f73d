"""Linear and polynomial autoregression, the baselines of the forecasting experiments."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ukpjax._forecast.bases import Basis, least_squares, monomial_count, spread_out
from ukpjax._forecast.stretches import loss

_FEATURES, _CENTRES = 500, 256  # As many as `delay="auto"` has.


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


@dataclasses.dataclass(frozen=True)
class Tapped:
    """The next change from `taps` rows that lie `stride` apart, by ridge regression on `basis`.

    With a polynomial basis this is the next-generation reservoir computer of Gauthier, Bollt,
    Griffith and Barbosa (Nature Communications 12, 2021). It holds a rule for each of `weights`.
    """

    taps: int
    stride: int
    basis: Basis
    weights: np.ndarray

    @property
    def delay(self) -> int:
        return (self.taps - 1) * self.stride + 1

    @classmethod
    def fit(
        cls, series: np.ndarray, taps: int, stride: int, degree: int, ridges: np.ndarray
    ) -> "Tapped":
        """Degree 0 stands for a Gaussian kernel as wide as the distance between delay vectors."""
        runs = windows(series, (taps - 1) * stride + 2)
        z = runs[:, :-1:stride].reshape(len(runs), -1)
        shift, scale = z.mean(axis=0), z.std(axis=0)
        kernel = None if degree else z.shape[1] ** 0.5
        centres = spread_out((z - shift) / scale, 1 if degree else _CENTRES)
        basis = Basis(shift, scale, degree, kernel, centres)
        features, changes = basis.features(z), runs[:, -1] - runs[:, -2]
        fits = least_squares(features, changes, ridges * len(z), [features.shape[1]])
        return cls(taps, stride, basis, basis.weights(fits))

    def errors(self, seen: np.ndarray, truth: np.ndarray, starts: np.ndarray, steps: int) -> Any:
        """The RMS error of each rule, start and step, up to 1. It stops once all have reached 1."""
        starts, errors = np.tile(starts, len(self.weights)), []
        window, lost = seen[starts[:, None] + np.arange(-self.delay, 0)], False
        with np.errstate(all="ignore"):
            while len(errors) < steps and not np.all(lost):
                z = window[:, :: self.stride].reshape(len(window), -1)
                row = window[:, -1] + self.basis.changes(self.weights, z)
                window = np.concatenate([window[:, 1:], row[:, None]], axis=1)
                error = np.sqrt(np.mean((row - truth[starts + len(errors)]) ** 2, axis=1))
                lost = lost | ~(error < 1)
                errors.append(np.where(lost, 1, error))
        errors = np.pad(errors, ((0, steps - len(errors)), (0, 0)), constant_values=1)
        return errors.T.reshape(len(self.weights), -1, steps)


def validated(
    train: np.ndarray, families: dict[str, list[tuple[int, int, int]]], ridges: np.ndarray
) -> dict[str, Tapped]:
    """For each family of (taps, stride, degree), the member and ridge that best forecast the last
    quarter of `train` from the rest, refitted on all of it."""
    split, steps = 3 * len(train) // 4, min(128, len(train) // 8)
    starts = np.linspace(split, len(train) - steps, 8).astype(int)

    @functools.cache
    def score(member: tuple[int, int, int]) -> tuple[float, float]:
        errors = Tapped.fit(train[:split], *member, ridges).errors(train, train, starts, steps)
        losses = loss(errors[..., None]).mean(axis=1)
        return losses.min(), ridges[losses.argmin()]

    def best(members: list[tuple[int, int, int]]) -> Tapped:
        width = train.shape[1]
        small = [m for m in members if monomial_count(m[0] * width, m[2]) <= _FEATURES]
        member = min(small, key=score)
        return Tapped.fit(train, *member, np.array(score(member)[1:]))

    return {name: best(members) for name, members in families.items()}
