"""Fitting a rule and the true states together, when every row is measured with noise.

Least squares on noisy delay vectors shrinks a rule towards no motion, so its forecasts drift.
Here the states x obey `x[t] = rule(x[t−lags:t]) + error` and are measured as `y = x + noise`.
Linearised about a guess at x, the rule's residuals on y are `A·noise + error` with a banded A.
So each Gauss–Newton step is a ridge regression whitened by a banded Cholesky factor, in which
every row's error counts through all the later steps that it reaches.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import fft, linalg, ndimage, sparse
from scipy.linalg.lapack import dtbtrs

from ukpjax._forecast.bases import Basis, Matrix, least_squares
from ukpjax._forecast.delays import Embedding, Record
from ukpjax._forecast.rollouts import Dynamics
from ukpjax._forecast.stretches import FOLDS, Proposal, Stretches

Sizes = Float[np.ndarray, " d"]

_STEPS = 6
_ORDER = 6  # Differences of this order leave little of a finely sampled signal.
_MEMORY = 128  # Rows that the filter reads.


def roughness(record: Record) -> Sizes:
    """An upper bound on the noise, which is tight if the series is finely sampled."""
    rows = record.around(record.targets(_ORDER), _ORDER, 1)[0]
    sizes = np.median(np.abs(np.diff(rows, _ORDER, axis=1)), axis=(0, 1))
    return sizes / 0.6745 / math.comb(2 * _ORDER, _ORDER) ** 0.5


def smoothed(record: Record, noise: Sizes) -> Record:
    """Without the frequencies at which there is only noise."""
    spectrum = fft.dct(record.filled().rows / noise, axis=0, norm="ortho")
    power = ndimage.uniform_filter1d(np.minimum(spectrum**2, 1e6), 41, axis=0)
    rows = noise * fft.idct(spectrum * (1 - 1.5 / np.maximum(power, 1.5)), axis=0, norm="ortho")
    return record._replace(rows=np.where(np.isnan(record.rows), np.nan, rows))


def denoised(stretches: Stretches, embedding: Embedding, basis: Basis, noise: Sizes) -> Proposal:
    """The most likely rule on `basis`, from a first guess at the `noise`.

    The likelihood also sets the noise, the rule's own error, a ridge for each monomial, and one for
    the kernel. Everything is in units of that first guess.
    """
    record, lags, width = stretches.record, embedding.lags, len(noise)
    targets, states = record.targets(lags), smoothed(record, noise)
    z, changes = states.examples(embedding)
    features, changes = basis.features(z), changes / noise
    count = features.shape[1]
    coefficients = least_squares(features, changes, [1e-4 * len(z)], [count])[0]
    measured, own = 1.0, np.mean((changes - features @ coefficients) ** 2, axis=0) + 1e-6
    ridges = np.repeat(1 / (changes.var(axis=0) + 1e-6), count)
    groups = np.minimum(np.arange(count), basis.monomials) + count * np.arange(width)[:, None]
    for _ in range(_STEPS):
        change = partial(basis.changes, basis.weights(coefficients[None] * noise))
        dynamics = Dynamics(embedding, change, None, np.stack([noise, noise]))
        guess, known = states.around(targets, lags, 1)
        slopes = dynamics.slopes(guess[:, :-1], known)[1] * np.tile(noise, lags) / noise[:, None]
        links = _links(slopes, targets, record.rows.size)
        offsets = links @ ((record.rows - states.rows) / noise).ravel()
        sides = (guess[:, -1] - guess[:, -2]) / noise + offsets.reshape(-1, width)
        features = basis.features(embedding.vectors(guess[:, :-1], known))
        bands = _bands(links @ links.T, (lags + 1) * width).reshape(-1, *sides.shape)
        design = np.einsum("ij,nm->nijm", np.eye(width), features).reshape(sides.size, -1)
        whitened = dtbtrs(_factor(bands, measured, own), np.c_[design, sides.ravel()], "L")[0]
        moments = whitened.T @ whitened
        flat, ridges = _relevant(moments, ridges, groups.ravel())
        coefficients = flat.reshape(width, count).T
        residuals = (sides - features @ coefficients).ravel()
        measured, own = _likeliest(bands, residuals, measured, own)
        pulls = linalg.cho_solve_banded((_factor(bands, measured, own), True), residuals)
        moves = measured * noise * (links.T @ pulls).reshape(-1, width)
        states = record._replace(rows=record.rows - moves)

    def without(fold: int) -> np.ndarray:
        held = whitened[~stretches.outside(fold, targets).repeat(width)]
        rest = moments - held.T @ held
        return np.linalg.solve(rest[:-1, :-1] + np.diag(ridges), rest[:-1, -1])

    folds = np.stack([*map(without, range(FOLDS)), flat]).reshape(-1, width, count).swapaxes(1, 2)
    sizes = noise * np.sqrt([np.full(width, measured), own])
    memory = max(lags + 1, min(_MEMORY, record.length // 4))
    return Proposal(embedding, basis, basis.weights(folds * noise), memory, sizes)


def _links(slopes: Float[np.ndarray, "n d lags*d"], targets: np.ndarray, size: int) -> Any:
    """A: how the noise in each of `size` values enters the residual of each of the `targets`."""
    n, width, before = slopes.shape
    values = np.concatenate([-slopes, np.eye(width)[None].repeat(n, axis=0)], axis=2)
    columns = width * targets.repeat(width)[:, None] + np.arange(-before, width)
    starts = np.arange(n * width + 1) * (before + width)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (n * width, size))


def _bands(matrix: Any, count: int) -> np.ndarray:
    return np.stack([np.pad(matrix.diagonal(-band), (0, band)) for band in range(count)])


def _factor(bands: np.ndarray, measured: float, own: Sizes) -> np.ndarray:
    covariance = measured * bands
    covariance[0] += own + 1e-10 * covariance[0]
    return linalg.cholesky_banded(covariance.reshape(len(bands), -1), lower=True)


def _relevant(moments: Matrix, ridges: np.ndarray, groups: np.ndarray) -> tuple[Any, Any]:
    """The coefficients, after MacKay's updates of the ridge that each group of them shares."""
    for _ in range(3):
        used, covariance = ridges, np.linalg.inv(moments[:-1, :-1] + np.diag(ridges))
        flat = covariance @ moments[:-1, -1]
        determined = np.bincount(groups, np.maximum(1 - ridges * np.diag(covariance), 0))
        ridges = ((determined + 1e-3) / (np.bincount(groups, flat**2) + 1e-9))[groups]
    return flat, used


def _likeliest(bands: np.ndarray, residuals: np.ndarray, measured: float, own: Sizes) -> Any:
    """One round of a search along each of the variances."""

    def length(measured: float, own: Sizes) -> float:
        factor = _factor(bands, measured, own)
        return np.log(factor[0]).sum() + np.sum(dtbtrs(factor, residuals[:, None], "L")[0] ** 2) / 2

    for axis in np.eye(len(own)):
        own = min((own * step**axis for step in (0.1, 0.3, 1, 3)), key=partial(length, measured))
    tried = (measured * step for step in (0.3, 0.7, 1, 1.4))
    return min(tried, key=partial(length, own=own)), np.maximum(own, 1e-6 * measured)
