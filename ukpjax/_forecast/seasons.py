"""Trend and season, as a kernel on time.

A short, noisy series cannot teach a rule on delay vectors a whole season. Here a variable is a sum
of noise, two memories that fade, a random walk, a slope that wanders, a slope that stays, and for
each period a smooth, a rough and a changing season. Only their variances are learned. The kernel
is one of differences, so a forecast needs neither the level nor the phase of the training series.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.fft import next_fast_len
from scipy.linalg import cho_factor, cho_solve

from ukpjax._forecast.rollouts import product
from ukpjax._forecast.stretches import Z90
from ukpjax._linalg.devices import check_memory, host_device
from ukpjax._pickles import Portable

LONGEST = 1024  # Rows that a forecast reads.
TOO_GAPPY = (
    "`series` has too few successive rows without a missing value. Drop the rows that have one: "
    "`times` tells the forecaster of the gaps."
)

# The prior means of the log variances, in units of the mean squared change; and their deviation.
_TREND_PRIOR, _SEASON_PRIOR, _DOUBT = (-2, -3, -2.5, -0.5, -3, -2.5), (-3, -3.5, -3), 2.5
_STEPS = 20
_HARMONICS = 100
USUAL_PERIODS = (4, 5, 7, 12, 24, 48, 52, 365.25 / 7, 168, 365.25)
_USUAL_PRICE = 2.0  # In nats: that of a period which the dates do not suggest.
_SECOND_PRICE = 3.0
_WIDER = 1.05  # The variances are estimates, and the future brings changes that the past lacked.


@dataclasses.dataclass(frozen=True)
class Seasonal(Portable):
    """The kernel on time of one variable.

    Attributes:
        periods: In rows.
        variances: One for each term, in units of `size` squared.
        size: The RMS change in one step.
        effects: The change for a unit change of each input.
        logged: Whether all this describes the variable's logarithm, so that seasons multiply.
    """

    periods: tuple[float, ...]
    variances: tuple[float, ...]
    size: float
    effects: tuple[float, ...]
    logged: bool

    def ahead(
        self, history: Float[Any, "n rows"], inputs: Float[Any, "n rows+steps k"], xp: Any = np
    ) -> tuple[Float[Any, "n steps"], Float[Any, "n steps"]]:
        """The median and σ. On the host, NaN in `history` is a row that was not measured."""
        centre, deviation = self._moments(history, inputs, xp)
        if not self.logged:
            return centre, deviation
        with np.errstate(over="ignore"):
            return xp.exp(centre), xp.exp(centre) * xp.sinh(Z90 * deviation) / Z90

    def paths(
        self,
        history: Float[np.ndarray, "n rows"],
        inputs: Any,
        draws: Float[np.ndarray, "c n steps"],
    ) -> Float[np.ndarray, "c n steps"]:
        """The futures that these standard normal `draws` stand for."""
        _check_room(draws.shape[2], draws.shape[2])
        paths = self._moments(history, inputs, np)[0] + np.zeros_like(draws)
        rows, steps = history.shape[1], np.arange(draws.shape[2])
        for seen, which in self._alike(history, np):
            table, _, cross, gain = self._conditioned(seen, len(steps))
            away = table[rows - np.flatnonzero(seen)[-1] + steps]
            prior = table[np.abs(steps[:, None] - steps)] - away[:, None] - away + table[0]
            values, vectors = np.linalg.eigh(prior - cross.T @ gain)
            root = _WIDER * self.size * vectors * np.sqrt(np.maximum(values, 0))
            paths[:, which] += draws[:, which] @ root.T
        with np.errstate(over="ignore"):
            return np.exp(paths) if self.logged else paths

    def __str__(self) -> str:
        seasons = [f"a season of {period:.5g} rows" for period in self.periods]
        parts = ["trend", *seasons, *["the inputs"] * bool(self.effects)]
        return " + ".join(parts) + ", of the logarithm" * self.logged

    def _moments(self, history: Any, inputs: Any, xp: Any) -> tuple[Any, Any]:
        rows, steps = history.shape[1], inputs.shape[1] - history.shape[1]
        driven = (inputs * np.array(self.effects)[None, None]).sum(axis=2)
        history = (xp.log(history) if self.logged else history) - driven[:, :rows]
        parts, places = [], []
        for seen, which in self._alike(history, xp):
            table, times, cross, gain = self._conditioned(seen, steps)
            values = history[which][:, times]
            centre = values[:, -1:] + product(xp.diff(values, axis=1), gain, xp)
            prior = 2 * (table[0] - table[rows - times[-1] + np.arange(steps)])
            deviation = _WIDER * self.size * np.sqrt(np.maximum(prior - (cross * gain).sum(0), 0))
            parts.append(xp.stack([centre, xp.broadcast_to(deviation, centre.shape)]))
            places.append(which)
        centre, deviation = xp.concatenate(parts, axis=1)[:, np.argsort(np.concatenate(places))]
        return centre + driven[:, rows:], deviation

    @staticmethod
    def _alike(history: Any, xp: Any) -> list[tuple[Bool[np.ndarray, " rows"], np.ndarray]]:
        """Each pattern of measured rows, and the histories that have it. They share a solve."""
        seen = ~np.isnan(history) if xp is np else np.ones(history.shape, bool)
        patterns, kinds = np.unique(seen, axis=0, return_inverse=True)
        return [(pattern, np.flatnonzero(kinds == i)) for i, pattern in enumerate(patterns)]

    def _conditioned(self, seen: np.ndarray, steps: int) -> tuple[np.ndarray, ...]:
        """The kernel by lag, the times that were seen, and for the changes between those times:
        their covariance with each later row's change since the last, and their gain on it."""
        _check_room(len(seen), steps)
        table = _steadied(np.array(self.variances) @ _terms(self.periods, len(seen) + steps))
        times = np.flatnonzero(seen)
        every = np.append(times, len(seen) + np.arange(steps))
        changes = np.diff(table[np.abs(times[:, None] - every)], axis=0)
        past, later = np.split(changes, [len(times)], axis=1)
        cross = later - past[:, -1:]
        gain = cho_solve(cho_factor(np.diff(past, axis=1)), cross) if len(cross) else cross
        return table, times, cross, gain


def _check_room(rows: int, steps: int) -> None:
    what = f"A seasonal forecast of {steps:,} steps"
    check_memory(48 * rows * steps, what, "Ask for fewer `steps`.", host_device())


def _terms(periods: tuple[float, ...], count: int) -> Float[np.ndarray, "terms count"]:
    """Each term's kernel at each lag, up to a constant. Slow terms keep pace with the seasons."""
    lag, pace = np.arange(count, dtype=float), max(1, max(periods, default=0) / 12)
    wander = 40 * pace
    slopes = [-(lag / wander + np.expm1(-lag / wander)) * wander**2, -(lag**2) / 2]
    terms = [lag == 0, np.exp(-lag / 1.5), np.exp(-lag / (8 * pace)), -lag / 24]
    terms += [slope / 144 for slope in slopes]
    for period in periods:
        orders = np.arange(1.0, min(period // 2, _HARMONICS) + 1)
        shares = orders ** -np.array([[2], [0], [1]])
        waves = np.cos(2 * np.pi / period * orders[:, None] * lag)
        smooth, rough, changing = shares / shares.sum(axis=1, keepdims=True) @ waves
        terms += [smooth * max(1, period / 12), rough, changing * np.exp(-lag / (8 * period))]
    return np.array(terms)


class _Fit(NamedTuple):
    nats: float
    seasonal: Seasonal
    excess: np.ndarray  # The periodogram over the fitted spectrum.


def fit_seasonal(
    runs: Float[np.ndarray, "runs length"],
    inputs: Float[np.ndarray, "runs length k"],
    suggested: tuple[float, ...],
) -> Seasonal:
    """The shortest description with up to two periods, of the values or of their logarithms.

    Periods are those `suggested` by the dates, the usual ones, and the peaks of the periodogram.
    """
    runs, inputs = runs[:, -8 * LONGEST :], inputs[:, -8 * LONGEST :]
    if np.isnan(np.diff(runs, axis=1)).all():
        raise ValueError(TOO_GAPPY)
    forms = [False, True] if np.nanmin(runs) > 0 else [False]

    def grown(best: _Fit, price: float) -> tuple[float, _Fit]:
        peak = len(best.excess) / (1 + best.excess[1 : len(best.excess) // 2].argmax())
        prices = dict.fromkeys([peak, round(peak)], _USUAL_PRICE + np.log(runs.shape[1]))
        prices |= dict.fromkeys(USUAL_PERIODS, _USUAL_PRICE) | dict.fromkeys(
            suggested, -_USUAL_PRICE
        )
        have, logged = best.seasonal.periods, best.seasonal.logged
        fits = [
            (price + cost, _fitted(runs, inputs, (*have, float(period)), logged))
            for period, cost in prices.items()
            if 2 <= period <= runs.shape[1] / 2 and period not in have
        ]
        options = [(best.nats, best), *((fit.nats + cost, fit) for cost, fit in fits)]
        return min(options, key=lambda option: option[0])

    firsts = [grown(_fitted(runs, inputs, (), logged), 0) for logged in forms]
    best = min(firsts, key=lambda option: option[0])[1]
    seasonal = (grown(best, _SECOND_PRICE)[1] if best.seasonal.periods else best).seasonal
    if len(runs) > 1 or not seasonal.size:
        return seasonal
    return _polished(seasonal, runs[0], inputs[0])


def _polished(seasonal: Seasonal, run: np.ndarray, inputs: np.ndarray) -> Seasonal:
    """Under the exact likelihood. In a periodogram, a strong season leaks over a weak noise."""
    times = np.flatnonzero(~np.isnan(run))[-LONGEST:]
    values = (np.log(run) if seasonal.logged else run) - inputs @ np.array(seasonal.effects)
    changes, lags = np.diff(values[times]) / seasonal.size, np.abs(times[:, None] - times)
    terms, logs = _terms(seasonal.periods, lags.max() + 1), np.log(seasonal.variances)
    for _ in range(_STEPS // 2):
        table = _steadied(np.exp(logs) @ terms)
        precision = np.linalg.inv(np.diff(np.diff(table[lags], axis=0), axis=1))
        weights = np.diff(np.pad(precision @ changes, 1))
        sums = np.outer(weights, weights), np.diff(np.diff(np.pad(precision, 1), axis=0), axis=1)
        found, expected = (terms @ np.bincount(lags.ravel(), s.ravel()) for s in sums)
        logs = _stepped(logs, *(np.exp(logs) * np.maximum([found, expected], 0)))
    return dataclasses.replace(seasonal, variances=tuple(np.exp(logs).tolist()))


def _prior(count: int) -> np.ndarray:
    return np.append(_TREND_PRIOR, np.resize(_SEASON_PRIOR, count - len(_TREND_PRIOR)))


def _stepped(logs: np.ndarray, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A Newton step in the log variances, from the sum of squares that each term explains."""
    slope = (found - expected) / 2 - (logs - _prior(len(logs))) / _DOUBT**2
    return np.maximum(
        logs + 1.3 * np.clip(slope / ((found + expected) / 4 + _DOUBT**-2), -2, 2), -25
    )


def _steadied(table: np.ndarray) -> np.ndarray:
    """With enough noise that rounding leaves a Gram matrix of changes positive definite."""
    return table + 1e-10 * max(1, np.abs(table[:LONGEST]).max()) * (np.arange(len(table)) == 0)


def _fitted(runs: np.ndarray, inputs: np.ndarray, periods: tuple[float, ...], logged: bool) -> _Fit:
    """The most probable variances under Whittle's likelihood of the changes.

    The periodogram is set against its exact expectation, which allows for gaps and a short series.
    """
    values = np.log(runs) if logged else runs
    changes = np.diff(np.concatenate([values[..., None], inputs], axis=2), axis=1)
    seen, count = ~np.isnan(changes[..., 0]), changes.shape[1]
    changes = np.where(seen[..., None], changes, 0)
    largest = np.abs(changes).max(axis=(0, 1))
    changes /= np.where(largest > 0, largest, 1)
    sizes = np.sqrt(np.square(changes).sum(axis=(0, 1)) / seen.sum())
    taper = seen * np.where(np.arange(count) % (count - 1), 1, 0.5)
    taper /= np.sqrt(np.square(taper).sum(axis=1).mean())
    points = next_fast_len(4 * count)
    share = seen.sum() / points
    waves = np.fft.fft(changes / np.where(sizes > 0, sizes, 1) * taper[..., None], points, axis=1)
    powers = np.einsum("rfi,rfj->fij", waves.conj(), waves).real / len(runs)
    overlap = np.fft.ifft(np.abs(np.fft.fft(taper, points)) ** 2).real[:, :count].mean(axis=0)
    table = _terms(periods, count + 1)
    covariances = -np.diff(np.hstack([table[:, 1:2], table]), 2, axis=1)
    spectra = 2 * np.fft.fft(covariances * overlap, points).real - covariances[:, :1]
    spectra = np.maximum(spectra, 1e-12)
    logs = _prior(len(table))
    for _ in range(_STEPS):
        spectrum = np.exp(logs) @ spectra
        moments = share * np.tensordot(1 / spectrum, powers, 1)
        effects = np.linalg.solve(moments[1:, 1:] + np.eye(inputs.shape[2]), moments[1:, 0])
        excess = powers @ np.append(1, -effects) @ np.append(1, -effects) / spectrum
        parts = share * np.exp(logs)[:, None] * spectra / spectrum
        logs = _stepped(logs, parts @ excess, parts.sum(axis=1))
    size, *units = sizes * largest
    nats = share * np.sum(excess + np.log(spectrum)) / 2 + seen.sum() * np.log(size or 1)
    nats += values[:, 1:][seen].sum() * logged
    slopes = tuple(float(e * size / (unit or 1)) for e, unit in zip(effects, units, strict=True))
    variances = tuple(np.exp(logs).tolist())
    return _Fit(nats, Seasonal(periods, variances, float(size), slopes, logged), excess)
