"""Delay embedding: from a series and what is known beside it to the examples of a regression."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ukpjax._flows.units import shift_and_scale

Stack = Float[np.ndarray, "runs length d"]

_DRIFT_CORRELATION = 0.5
_LEVEL_GAIN = 0.9  # Levels are kept if they cut the squared error to less than this share.


class Embedding(NamedTuple):
    """What a rule sees of the last `lags` rows: the latest `levels`, and every change.

    Successive rows of a smooth series are nearly equal, so a kernel on the rows themselves can
    hardly see the direction of motion. Yet noise swamps the changes, and a ridge on the rows is
    what keeps a rule of high order stable. So if `lagged`, the `levels` come as past rows.
    """

    lags: int
    levels: tuple[int, ...]
    timed: bool = False
    lagged: bool = False

    def vectors(
        self, windows: Float[Any, "n lags d"], known: Float[Any, "n lags+1 e"], xp: Any = np
    ) -> Float[Any, "n p"]:
        """The levels; then the past, the gaps and the inputs, each newest first."""
        past = windows[:, 1:] - windows[:, :-1]
        if self.lagged:
            past = xp.where(self.is_level(windows.shape[2])[None, None], windows[:, :-1], past)
        gaps, inputs = known[:, 1:, : int(self.timed)], known[:, :, int(self.timed) :]
        blocks = [block[:, ::-1].reshape(len(windows), -1) for block in (past, gaps, inputs)]
        return xp.concatenate([windows[:, -1, np.array(self.levels, int)], *blocks], axis=1)

    def is_level(self, width: int) -> Bool[np.ndarray, " d"]:
        return np.array([i in self.levels for i in range(width)])

    def columns(self, variables: Sequence[str], inputs: Sequence[str]) -> list[str]:
        """The name of each column of `vectors`."""
        when = ["[t+1]", "[t]", *(f"[t-{lag}]" for lag in range(1, self.lags))]
        columns = [f"{variables[i]}[t]" for i in self.levels]
        columns += [
            f"{name}{when[lag + 1]}" if self.lagged and i in self.levels else f"Δ{name}{when[lag]}"
            for lag in range(1, self.lags)
            for i, name in enumerate(variables)
        ]
        columns += [f"gap{time}" for time in when[:-1] if self.timed]
        return columns + [f"{name}{time}" for time in when for name in inputs]


class Record(NamedTuple):
    """Runs of one length, end to end."""

    rows: Float[np.ndarray, "n d"]  # NaN where nothing was measured.
    known: Float[np.ndarray, "n e"]  # Of each row: the gap that leads to it, then its inputs.
    length: int  # The rows in a run.

    @classmethod
    def of(cls, stack: Stack, known: Float[np.ndarray, "runs length e"]) -> "Record":
        return cls(np.concatenate(stack), np.concatenate(known), stack.shape[1])

    @property
    def unit(self) -> Float[np.ndarray, " d"]:
        """Each variable's standard deviation, or 1."""
        scale = shift_and_scale(self.filled().rows)[1]
        return np.where(scale > 0, scale, 1)

    def filled(self) -> "Record":
        """With straight lines across what is missing, which never lead to another run."""
        rows = self.rows.copy()
        for run in rows.reshape(-1, self.length, rows.shape[1]):
            for values in run.T:
                seen, clock = np.flatnonzero(np.isfinite(values)), np.arange(self.length)
                values[:] = np.interp(clock, seen, values[seen]) if len(seen) else 0
        return self._replace(rows=rows)

    def begun(self) -> Bool[np.ndarray, " n"]:
        """The rows before which their run has measured every variable."""
        seen = np.isfinite(self.rows).reshape(-1, self.length, self.rows.shape[1])
        return (seen.cumsum(axis=1) > seen).all(axis=2).ravel()

    def targets(self, lags: int) -> Int[np.ndarray, " m"]:
        """The rows that were measured, as were the `lags` before them in their run."""
        missing = np.append(0, np.cumsum(np.isnan(self.rows).any(axis=1)))
        rows = np.flatnonzero(np.arange(len(self.rows)) % self.length >= lags)
        return rows[missing[rows + 1] == missing[rows - lags]]

    def around(self, origins: Int[np.ndarray, " m"], before: int, after: int) -> tuple[Any, Any]:
        """The rows and what is known of them, from `before` each origin. NaN outside its run."""
        places = origins[:, None] + np.arange(-before, after)
        first = (origins - origins % self.length)[:, None]
        inside = np.clip(places, first, first + self.length - 1)
        rows = np.where((inside == places)[..., None], self.rows[inside], np.nan)
        return rows, self.known[inside]

    def examples(self, embedding: Embedding) -> tuple[np.ndarray, np.ndarray]:
        """The delay vector before each of the `targets`, and the change that came next."""
        rows, known = self.around(self.targets(embedding.lags), embedding.lags, 1)
        return embedding.vectors(rows[:, :-1], known), rows[:, -1] - rows[:, -2]


def without_wobble(record: Record, eps: Float[np.ndarray, " d"]) -> Record:
    """With each variable that varies only by rounding made constant, so that its changes are 0."""
    shift, scale = shift_and_scale(record.filled().rows, eps)
    return record._replace(rows=np.where(scale > 0, record.rows, shift))


def drifting(record: Record, lags: int, timed: bool) -> Bool[np.ndarray, " d"]:
    """Which variables have a trend, so that their past levels say little about future ones.

    These correlate with time. So may a short stretch of a recurrent series, but there the levels
    help a linear fit to the first three quarters to predict the last.
    """
    record = record.filled()
    clock = np.arange(len(record.rows), dtype=float)[:, None] % record.length
    correlation = np.mean(_standardised(record.rows) * _standardised(clock), axis=0)
    suspects = (np.abs(correlation) > _DRIFT_CORRELATION) & (lags > 1)
    if not suspects.any():
        return suspects

    def late_error(levels: np.ndarray) -> float:
        x, y = map(_standardised, record.examples(Embedding(lags, tuple(levels), timed)))
        x = np.hstack([x, np.ones((len(x), 1))])
        late = record.targets(lags) % record.length - lags >= 3 * (record.length - lags) // 4
        coefficients = np.linalg.lstsq(x[~late], y[~late])[0]
        return float(np.mean((y[late] - x[late] @ coefficients) ** 2))

    everything = np.arange(len(suspects))
    helped = late_error(everything) < _LEVEL_GAIN * late_error(everything[~suspects])
    return suspects & (not helped)


def _standardised(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    shift, scale = shift_and_scale(rows)
    return (rows - shift) / np.where(scale > 0, scale, 1)
