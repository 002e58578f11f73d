"""From a table's columns, with their categories, gaps and dates, to the numbers a kernel sees.

Column j stays column j. A gap is filled with the column's mean, and a category is its code. For the
default dictionary more columns follow: where the gaps were, and where dates lie in their cycles.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ukpjax._door import AnyArray, Schema, is_concrete, listed, warn
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax.kernels._levels import GAP, Levels

_CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
_MARKED = 192  # Levels with a feature of their own, in all. `Additive` tells the rest apart.


class Encoding(Stored):
    """What was learned from the training table's gaps and dates."""

    fills: Float[np.ndarray, " d"]  # What stands for a gap in each column.
    seen: Bool[np.ndarray, " d"]  # The columns that had a gap.
    flagged: Int[np.ndarray, " flags"]  # Those with enough to learn from, which get a second one.
    dated: Int[np.ndarray, " cycles"]  # The column of each cycle, which gets a cosine and a sine.
    periods: Float[np.ndarray, " cycles"]  # In days.

    @classmethod
    def of(cls, x: Any, schema: Schema, means: np.ndarray, *, extended: bool) -> Self:
        """For the rows `x`, whose columns have these `means` where they are present."""
        gaps, categorical = gap_counts(x), np.array(schema.kinds) == "category"
        fills = np.where(categorical, np.where(gaps > 0, GAP, _unseen(schema)), means)
        common = np.minimum(gaps, len(x) - gaps) >= max(3, len(x) / 100)
        dates = [j for j, kind in enumerate(schema.kinds) if kind == "date" and extended]
        cycles = [(j, days) for j in dates for days in _CYCLES.values() if _cycles(x[:, j], days)]
        dated, periods = np.reshape(cycles, (-1, 2)).T
        flagged = np.flatnonzero(common & ~categorical & extended)
        return cls(fills, gaps > 0, flagged.astype(np.int32), dated.astype(np.int32), periods)

    @classmethod
    def plain(cls, means: np.ndarray) -> Self:
        """For a table of numbers that had no gaps."""
        none = np.zeros(0, np.int32)
        return cls(means, np.zeros(len(means), bool), none, none, np.zeros(0))

    def __call__(self, rows: Float[AnyArray, "n d"]) -> Float[AnyArray, "n p"]:
        on_host = isinstance(rows, np.ndarray) and is_concrete(self)
        return _encoded(jax.device_get(self), rows, np) if on_host else _on_device(self, rows, jnp)

    def read(self, rows: Any, schema: Schema) -> tuple[Any, Bool[np.ndarray, "n d"] | None]:
        """New rows encoded; and the gaps and levels that the fit knows nothing of, if any."""
        if not is_concrete(rows, self):  # No warning can be given, so NaN must show.
            unseen = (jnp.isnan(rows) & ~self.seen[None]).any(axis=1, keepdims=True)
            return jnp.where(unseen, jnp.nan, self(rows)), None
        gaps, categorical = gap_counts(rows) > 0, np.array(schema.kinds) == "category"
        if not (gaps.any() or categorical.any() or self.flagged.size or self.dated.size):
            return rows, None
        if (new := np.flatnonzero(gaps & ~self.seen)).size:
            columns = listed(new, 8, lambda j: repr(schema.names[j]) if schema.names else str(j))
            warn(
                f"`x` has missing values in column(s) {columns}, which had none in the fit. They "
                "are taken as typical values, and widen the standard deviations.",
                UserWarning,
            )
        cells, seen, flagged = jax.device_get((rows, self.seen, self.flagged))
        learned = seen & categorical
        learned[flagged] = True
        guessed = np.isnan(cells) & ~learned | (cells == _unseen(schema)) & categorical
        return self(rows), guessed if guessed.any() else None

    @property
    def owners(self) -> Int[np.ndarray, " p"]:
        """The table's column that each encoded one comes from."""
        return np.concatenate([np.arange(len(self.fills)), self.flagged, self.dated, self.dated])

    def names(self, names: list[str]) -> list[str]:
        """Those of the encoded columns, from the table's."""
        cycles = [min(_CYCLES, key=lambda c: abs(_CYCLES[c] - days)) for days in self.periods]
        waves = [f"({names[j]} in {cycle})" for j, cycle in zip(self.dated, cycles, strict=True)]
        flags = [f"missing({names[j]})" for j in self.flagged]
        return [*names, *flags, *(wave + rest for wave in ("cos", "sin") for rest in waves)]


def _unseen(schema: Schema) -> Int[np.ndarray, " d"]:
    """The code of a level that the fit never saw."""
    return np.array([len(levels) for levels in schema.categories])


def _encoded(encoding: Encoding, rows: Any, xp: Any) -> Any:
    gaps = xp.isnan(rows)
    filled = xp.where(gaps, encoding.fills[None].astype(rows.dtype), rows)
    if not encoding.flagged.size + encoding.dated.size:
        return filled
    angles = 2 * np.pi * (filled[:, encoding.dated] / encoding.periods[None] % 1)
    waves = [xp.where(gaps[:, encoding.dated], 0, wave(angles)) for wave in (xp.cos, xp.sin)]
    return xp.concatenate([filled, gaps[:, encoding.flagged], *waves], axis=1, dtype=rows.dtype)


_on_device = compiled(_encoded)


def gap_counts(x: Any) -> Int[np.ndarray, " d"]:
    return np.isnan(x).sum(axis=0) if isinstance(x, np.ndarray) else jax.device_get(_counted(x))


@compiled
def _counted(x: Any) -> Any:
    return jnp.isnan(x).sum(axis=0)


def _cycles(days: np.ndarray, period: float) -> bool:
    """Whether the dates go round a cycle more than once, in steps short enough to follow it."""
    days = np.unique(days[~np.isnan(days)])
    if len(days) < 4 or np.ptp(days) < 1.5 * period:
        return False
    # A change of the clocks moves midnight by an hour, which is no time of day.
    spread = 1 - abs(np.exp(2j * np.pi * days / period).mean())
    return bool(spread > 0.05 and np.quantile(np.diff(days), 0.1) < 2 * period)


def levels_of(x: Any, schema: Schema) -> Levels:
    """The features of encoded rows: the commonest levels, and one for any that was not seen."""
    columns = [j for j, kind in enumerate(schema.kinds) if kind == "category"]
    counts = {j: np.unique(x[:, j].astype(int), return_counts=True) for j in columns}
    ranked = sorted((-n, j, code) for j in columns for code, n in zip(*counts[j], strict=True))
    marked = {j: [int(_unseen(schema)[j])] for j in counts}
    for count, j, code in ranked[:_MARKED]:
        marked[j] += [int(code)] if -count > 1 else []
    return Levels.of([marked.get(j) for j in range(x.shape[1])])
