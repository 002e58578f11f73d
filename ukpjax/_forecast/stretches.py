"""Forecasts of held-out stretches, which choose a rule and size its error bars."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ukpjax._forecast.bases import Basis
from ukpjax._forecast.delays import Embedding, Record
from ukpjax._forecast.rollouts import Dynamics, limits_of

FOLDS = 4
Z90 = 1.6448536269514722  # 90% of a normal distribution lies within this many deviations.

_KNOTS = np.arange(41) / 2  # Spreads are kept at horizons of two to these powers.
_ORIGINS = 16  # In each fold.
_FARTHEST = 512
_WORST = 2.0  # An error of more standard deviations is no worse: the forecast is lost anyway.


class Proposal(NamedTuple):
    """A fitted rule on the host."""

    embedding: Embedding
    basis: Basis
    weights: Float[np.ndarray, "folds+1 m d"]  # Fitted without each fold, then on everything.
    memory: int  # The rows that it reads.
    noise: Float[np.ndarray, "2 d"] | None = None  # As in `Dynamics`.
    loss: float = np.inf
    ridge: float = 0.0


class Stretches:
    """A record cut into `FOLDS` stretches, for rules of this `form` with up to its lags."""

    def __init__(self, record: Record, form: Embedding) -> None:
        self.record, self.filled, self.form, reach = record, record.filled(), form, form.lags
        self.limits, self.unit = limits_of(record, form.levels), record.unit
        self._begun = record.begun()
        starts = np.flatnonzero(self._begun.reshape(-1, record.length).cumsum(axis=1) >= reach)
        starts = starts if len(starts) >= FOLDS else np.arange(len(record.rows))
        self._parts = np.array_split(starts, FOLDS)
        self.horizon = max(1, min(128, len(self._parts[-1]) // 2, (record.length - reach) // 2))

    def origins(self, count: int, horizon: int = 1) -> Int[np.ndarray, "folds count"]:
        """Evenly spaced rows of each fold, whose next `horizon` rows lie in it."""
        places = [np.linspace(0, len(part) - horizon, count).astype(int) for part in self._parts]
        return np.stack([part[at] for part, at in zip(self._parts, places, strict=True)])

    def outside(self, fold: int, rows: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Which rows train the rule for `fold`. The one after the last fold has them all."""
        kept = np.searchsorted([part[0] for part in self._parts[1:]], rows, side="right") != fold
        return kept | ~kept.any()

    def errors(
        self, rule: Proposal, weights: Any, origins: Int[np.ndarray, "c m"], steps: int
    ) -> Float[np.ndarray, "c m steps d"]:
        """Those of each of `weights` from its own origins, in standard deviations.

        They are NaN where nothing was measured, there or before the origin.
        """
        rows, known = self.record.around(origins.ravel(), rule.memory, steps)
        history = self.filled.around(origins.ravel(), rule.memory, 0)[0]
        change = partial(rule.basis.changes, weights)
        ahead = Dynamics(rule.embedding, change, self.limits, rule.noise).ahead(history, known)[0]
        with np.errstate(over="ignore"):
            errors = (np.nan_to_num(ahead[:, 1:], nan=np.inf) - rows[:, rule.memory :]) / self.unit
        errors[~self._begun[origins.ravel()]] = np.nan
        return errors.clip(-1e100, 1e100).reshape(*origins.shape, steps, -1)

    def losses(self, rule: Proposal, weights: Any, folds: Sequence[int] = range(FOLDS)) -> Any:
        """The `loss` of c rules, whose weights (folds, c, m, d) were fitted without each fold."""
        origins, weights = self.origins(_ORIGINS // 2, self.horizon), weights[: len(folds)]
        origins = origins[list(folds)].repeat(weights.shape[1], axis=0)
        errors = self.errors(rule, np.concatenate(weights), origins, self.horizon)
        return loss(errors).reshape(*weights.shape[:2], -1).mean(axis=(0, 2))

    def spread(self, rule: Proposal) -> Float[np.ndarray, "knots d"]:
        """The log of each variable's σ at the knots: 90% of held-out errors lie within 1.645 σ.

        Past the longest held-out forecast it goes on growing as it last did: a level's error at
        that rate until it is no better than a random level, and any other as that power.
        """
        steps = int(np.clip(self.record.length // 3, 1, _FARTHEST))
        errors = self.errors(rule, rule.weights[:FOLDS], self.origins(_ORIGINS), steps)
        knots = np.rint(2 * np.log2(np.arange(1, steps + 1)))
        level = rule.embedding.is_level(len(self.unit))
        spread = np.empty((len(_KNOTS), len(level)))
        for i, column in enumerate(np.abs(np.concatenate(errors)).T):
            pools = {k / 2: column[knots == k] for k in np.unique(knots)}
            pools = {k: pool[~np.isnan(pool)] for k, pool in pools.items()}
            pools = {k: pool for k, pool in pools.items() if len(pool) >= _ORIGINS} or {0: [Z90]}
            tails = [np.quantile(pool, 0.9, method="higher") / Z90 for pool in pools.values()]
            spread[:, i] = _extended(np.array([*pools]), np.log(np.maximum(tails, 1e-15)), level[i])
        return spread + np.log(self.unit)


def loss(errors: Float[np.ndarray, "*forecasts steps d"]) -> Float[np.ndarray, "*forecasts"]:
    """The log of the RMS error up to each horizon, averaged over horizons.

    The log lets the steps that can be forecast count, beside those at which chaos has won.
    """
    squares = np.nan_to_num(np.minimum(np.abs(errors), _WORST) ** 2).sum(axis=-1).cumsum(axis=-1)
    counts = np.isfinite(errors).sum(axis=-1).cumsum(axis=-1)
    logs = np.log(squares / np.maximum(counts, 1) + 1e-30) / 2
    return np.mean(logs * (counts > 0), axis=-1)


def _extended(knots: np.ndarray, logs: np.ndarray, level: bool) -> Float[np.ndarray, " knots"]:
    last, back = knots[-1], max(knots[-1] - 2, 0)
    rise = max(logs[-1] - np.interp(back, knots, logs), 0)
    beyond = np.maximum(_KNOTS, last)
    power = np.clip(rise / max(last - back, 1) / np.log(2), 0.5, 1.5)
    added = power * np.log(2) * (beyond - last)
    if level:
        added = rise * (2**beyond - 2**last) / (2**last - 2**back) if last else added
        added = np.minimum(added, max(np.log(2) / 2 - logs[-1], 0))
    return np.interp(_KNOTS, knots, logs) + added


def spread_at(spread: Float[Any, "knots d"], horizons: Any, xp: Any) -> Float[Any, "... d"]:
    """σ so many steps ahead."""
    place = np.minimum(2 * np.log2(np.maximum(horizons, 1)), len(_KNOTS) - 1.001)
    below, share = place.astype(int), place[..., None] % 1
    return xp.exp(spread[below] * (1 - share) + spread[below + 1] * share)
