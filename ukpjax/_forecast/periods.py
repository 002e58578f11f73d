"""Fitting the kernels on time: periods, days of the month, the logarithm, and the variances."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft, linalg, special

from ukpjax._door.calendars import marked_days, usual_gap
from ukpjax._door.series import Series
from ukpjax._forecast.seasons import LONGEST, Seasonal, Seasons, terms

USUAL_PERIODS = (4, 5, 7, 12, 24, 48, 52, 365.25 / 7, 168, 365.25)

# The prior means of the log variances, in units of the mean squared change; and their deviation.
_TREND_PRIOR, _SEASON_PRIOR, _DOUBT = (-2, -3, -2.5, -0.5, -3, -2.5), (-3, -3.5, -3), 2.5
_STEPS = 20
_USUAL_PRICE = 2.0  # In nats: that of a period which the dates do not suggest.
_SECOND_PRICE = 3.0
_CHANCE, _MOST_DAYS = 1e-4, 8  # A day of the month has an effect if luck gives one less often.

Runs = Float[np.ndarray, "runs length"]
Inputs = Float[np.ndarray, "runs length k"]


class _Fit(NamedTuple):
    nats: float
    seasonal: Seasonal
    excess: np.ndarray  # The periodogram over the fitted spectrum.
    pulls: Runs  # The slope of the log likelihood in each change.


def fit_seasons(series: Series) -> Seasons:
    """For each variable, the shortest description of its values or of their logarithms."""
    seasons = Seasons((), gap=None if series.gaps is None else usual_gap(series.gaps))
    latest, suggested = slice(-8 * LONGEST, None), series.cycles
    if seasons.gap:  # Irregular times may count months or hours, as rows do.
        suggested = suggested or tuple(period / seasons.gap for period in (1, *USUAL_PERIODS))
    for adding in [True] * _MOST_DAYS + [False]:
        ticks, inputs = seasons.split(seasons.known(series), series.stack.shape[1])
        ticks, inputs = ticks[:, latest], inputs[:, latest]
        variables = [*np.asarray(series.stack)[:, latest].transpose(2, 0, 1)]
        if not (adding and series.days is not None and series.cycles[2] > 14 and not seasons.gap):
            break
        week = tuple(p for p in series.cycles[:2] if 2 <= p <= ticks.shape[1] / 2)
        fits = (_fitted(runs, inputs, week, False) for runs in variables)
        days = (_telling_day(fit.pulls, series.days[:, latest], seasons.days) for fit in fits)
        if (day := next(filter(None, days), None)) is None:
            break
        seasons = dataclasses.replace(seasons, days=(*seasons.days, day))
    each = tuple(_seasonal(runs, inputs, ticks, seasons.fine, suggested) for runs in variables)
    return dataclasses.replace(seasons, each=each)


def _telling_day(pulls: Runs, days: np.ndarray, known: tuple[str, ...]) -> str | None:
    """The day of the month that the fit misses most, of those that it misses month after month."""
    pulls = np.diff(np.pad(pulls, ((0, 0), (1, 1)))).ravel()
    months = days.astype("M8[M]").astype(int) * len(days) + np.arange(len(days))[:, None]
    sizes = {}
    for name, marks in marked_days(days.ravel()).items():
        which = np.unique(months.ravel()[marks], return_inverse=True)[1]
        sums = np.bincount(which, pulls[marks])
        if len(sums) > 2 and sums.std() and name not in known:
            ratio = abs(sums.mean()) / sums.std() * (len(sums) - 1) ** 0.5
            if 2 * special.stdtr(len(sums) - 1, -ratio) < _CHANCE:
                sizes[name] = sums.sum() ** 2 / len(sums)
    return max(sizes, key=sizes.__getitem__, default=None)


def _seasonal(
    runs: Runs, inputs: Inputs, ticks: np.ndarray, fine: int, suggested: tuple[float, ...]
) -> Seasonal:
    """With up to two periods: `suggested` by the dates, usual, or a peak of the periodogram."""
    even = (runs, inputs) if fine == 1 else _on_rows(runs, inputs, ticks / fine)
    length, longest = even[0].shape[1], np.isfinite(runs).sum(axis=1).argmax()
    run = runs[longest], inputs[longest], ticks[longest]

    def grown(best: _Fit, price: float) -> tuple[float, _Fit]:
        peak = len(best.excess) / (1 + best.excess[1 : len(best.excess) // 2].argmax())
        prices = dict.fromkeys([peak, round(peak)], _USUAL_PRICE + np.log(length))
        prices |= dict.fromkeys(USUAL_PERIODS, _USUAL_PRICE)
        prices |= dict.fromkeys(suggested, _USUAL_PRICE if len(suggested) > 4 else -_USUAL_PRICE)
        prices |= dict.fromkeys(suggested[2:3], _USUAL_PRICE)  # Few series follow the month.
        have, logged = best.seasonal.periods, best.seasonal.logged
        fits = [
            (price + cost, _fitted(*even, (*have, float(period)), logged))
            for period, cost in prices.items()
            if 2 <= period <= length / 2 and period not in have
        ]
        options = [(best.nats, best), *((fit.nats + cost, fit) for cost, fit in fits)]
        return min(options, key=lambda option: option[0])

    nats, best = grown(_fitted(*even, (), False), 0)
    if np.nanmin(runs) > 0 and best.seasonal.size:
        other, logged = grown(_fitted(*even, (), True), 0)
        if other < nats and other + len(runs) * _misfit(logged.seasonal, fine, *run) < nats:
            best = logged
    seasonal = (grown(best, _SECOND_PRICE)[1] if best.seasonal.periods else best).seasonal
    return seasonal if len(runs) > 1 or not seasonal.size else _polished(seasonal, fine, *run)


def _on_rows(runs: Runs, inputs: Inputs, times: Runs) -> tuple[Runs, Inputs]:
    """At whole times, for a periodogram: on straight lines, and NaN far from any measurement."""
    grid = np.arange(max(np.ceil(times.min()), -8 * LONGEST), 1)
    both = np.full((len(runs), len(grid), 1 + inputs.shape[2]), np.nan)
    for even, run, known, when in zip(both, runs, inputs, times, strict=True):
        even[:, 1:] = np.reshape([np.interp(grid, when, u) for u in known.T], (-1, len(grid))).T
        if len(seen := np.flatnonzero(np.isfinite(run))):
            nearest = when[seen][np.rint(np.interp(grid, when[seen], range(len(seen)))).astype(int)]
            lines = np.interp(grid, when[seen], run[seen])
            even[:, 0] = np.where(abs(nearest - grid) <= 1, lines, np.nan)
    return both[..., 0], both[..., 1:]


def _measured(
    seasonal: Seasonal, fine: int, run: np.ndarray, inputs: np.ndarray, ticks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The changes between the latest measurements in units of `size`, and the lags between them."""
    seen = np.flatnonzero(~np.isnan(run))[-LONGEST:]
    seen = seen[ticks[seen] > ticks[seen[-1]] - 8 * LONGEST * fine]
    values = seasonal.undriven(run[None], inputs[None])[0][0, seen]
    return np.diff(values) / seasonal.size, np.abs(ticks[seen, None] - ticks[seen])


def _covariance(seasonal: Seasonal, lags: np.ndarray, fine: int) -> np.ndarray:
    return np.diff(np.diff(seasonal.table(lags.max() + 1, fine)[lags], axis=0), axis=1)


def _misfit(logged: Seasonal, fine: int, *run: np.ndarray) -> float:
    """The nats that one-step forecasts lose as a median and a σ in the series' own units.

    That is how they are reported, and a wide lognormal is far from any normal.
    """
    changes, lags = _measured(logged, fine, *run)
    factor = np.linalg.cholesky(_covariance(logged, lags, fine))
    scores = linalg.solve_triangular(factor, changes, lower=True)
    deviation = np.diag(factor) * logged.size
    median, std = logged.in_units(-scores * deviation, deviation)  # As shares of each value.
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.sum(np.log(std / deviation) + (((1 - median) / std) ** 2 - scores**2) / 2))


def _polished(seasonal: Seasonal, fine: int, *run: np.ndarray) -> Seasonal:
    """Under the exact likelihood. In a periodogram, a strong season leaks over a weak noise."""
    changes, lags = _measured(seasonal, fine, *run)
    table = terms(seasonal.periods, np.arange(lags.max() + 1) / fine)
    for _ in range(_STEPS // 2):
        precision = np.linalg.inv(_covariance(seasonal, lags, fine))
        weights, variances = np.diff(np.pad(precision @ changes, 1)), np.array(seasonal.variances)
        sums = np.outer(weights, weights), np.diff(np.diff(np.pad(precision, 1), axis=0), axis=1)
        found, expected = (table @ np.bincount(lags.ravel(), s.ravel()) for s in sums)
        logs = _stepped(np.log(variances), *(variances * np.maximum([found, expected], 0)))
        seasonal = dataclasses.replace(seasonal, variances=tuple(np.exp(logs).tolist()))
    return seasonal


def _prior(count: int) -> np.ndarray:
    return np.append(_TREND_PRIOR, np.resize(_SEASON_PRIOR, count - len(_TREND_PRIOR)))


def _stepped(logs: np.ndarray, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A Newton step in the log variances, from the sum of squares that each term explains."""
    slope = (found - expected) / 2 - (logs - _prior(len(logs))) / _DOUBT**2
    curvature = (found + expected) / 4 + _DOUBT**-2
    return np.maximum(logs + 1.3 * np.clip(slope / curvature, -2, 2), -25)


def _fitted(runs: np.ndarray, inputs: np.ndarray, periods: tuple[float, ...], logged: bool) -> _Fit:
    """The most probable variances under Whittle's likelihood of the changes.

    The periodogram is set against its exact expectation, which allows for gaps and a short series.
    """
    values = np.log(runs) if logged else runs
    changes = np.diff(np.concatenate([values[..., None], inputs], axis=2), axis=1)
    seen, count = ~np.isnan(changes[..., 0]), changes.shape[1]
    if not seen.any():
        raise ValueError(
            "`series` has too few successive rows without a missing value. Drop the rows that have "
            "one: `times` tells the forecaster of the gaps."
        )
    changes = np.where(seen[..., None], changes, 0)
    largest = np.abs(changes).max(axis=(0, 1))
    changes /= np.where(largest > 0, largest, 1)
    sizes = np.sqrt(np.square(changes).sum(axis=(0, 1)) / seen.sum())
    taper = seen * np.where(np.arange(count) % (count - 1), 1, 0.5)
    taper /= np.sqrt(np.square(taper).sum(axis=1).mean())
    points = fft.next_fast_len(4 * count)
    share = seen.sum() / points
    waves = np.fft.fft(changes / np.where(sizes > 0, sizes, 1) * taper[..., None], points, axis=1)
    powers = np.einsum("rfi,rfj->fij", waves.conj(), waves).real / len(runs)
    overlap = np.fft.ifft(np.abs(np.fft.fft(taper, points)) ** 2).real[:, :count].mean(axis=0)
    table = terms(periods, np.arange(count + 1.0))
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
    pulls = np.fft.ifft(waves @ np.append(1, -effects) / spectrum).real[:, :count] * seen
    return _Fit(nats, Seasonal(periods, variances, float(size), slopes, logged), excess, pulls)
