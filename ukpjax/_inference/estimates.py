"""A measure's value on a sample and its limit: their intervals, and when to doubt them."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ukpjax._inference.subsamples import Values

_DIMENSION = 0.1  # Effective dimension over draws, up to which the bias follows its model.


class Estimate(NamedTuple):
    value: Values
    corrected: Values
    contrasts: Float[np.ndarray, "splits ..."]  # They vary about 0 as `value` does about its mean.
    widening: Values  # By how much `corrected` varies more.
    noise: Values  # The error of the computation itself.
    bend: Values  # What quarters changed in `corrected`, over the standard errors that they may.
    dimension: Values  # The larger effective dimension; 0 for measures that have none.
    collapsed: Bool[np.ndarray, "..."]
    collapses: list[str]
    rows: int
    draws: int  # Independent rows, or groups of them.
    fewest: int  # The draws that an error bar needs.
    level: float

    @property
    def standard_error(self) -> Values:
        return np.sqrt(np.square(self.contrasts).mean(axis=0))

    @property
    def spread(self) -> Values:
        """The standard error of `corrected`."""
        return np.hypot(self.widening * self.standard_error, self.noise)

    def interval(self, least: float = -math.inf) -> tuple[Values, Values]:
        from scipy.special import stdtrit  # Slow to import.

        margin = stdtrit(len(self.contrasts), (1 + self.level) / 2) * self.spread
        return np.maximum(self.corrected - margin, least), self.corrected + margin

    def p_value(self) -> Values:
        """Two-sided, for a limit of 0."""
        from scipy.special import stdtr

        return 2 * stdtr(len(self.contrasts), -np.abs(self.corrected) / self.spread)

    def difference(self, first: int, second: int) -> "Estimate":
        """One entry of a single row, less another."""

        def of(field: np.ndarray, combined: np.ufunc = np.subtract) -> Values:
            return combined(field[..., 0, first], field[..., 0, second])

        names = "value", "corrected", "contrasts", "bend"
        differences: dict[str, Any] = {name: of(getattr(self, name)) for name in names}
        return self._replace(
            **differences,
            widening=of(self.widening, np.maximum),
            noise=of(self.noise, np.hypot),
            dimension=of(self.dimension, np.maximum),
            collapsed=of(self.collapsed, np.logical_or),
        )

    def judged(self) -> tuple[Bool[np.ndarray, "..."], tuple[str, ...]]:
        """Where intervals can be trusted; and why some cannot, with what to change."""
        n, share = self.rows, np.minimum(self.dimension / self.draws, 0.9)
        bent = np.abs(self.bend) / np.hypot(self.standard_error, self.noise)
        few, crowded = self.draws < self.fewest, share > _DIMENSION
        short = (few | crowded | (bent > 1)) & ~self.collapsed
        sound, problems = ~short & ~self.collapsed, tuple(dict.fromkeys(self.collapses))
        if not short.any():
            return sound, problems

        draws = f"{self.draws} {'rows' if self.draws == n else 'groups'}"
        if few:
            cause = f"{draws} are too few for an error bar."
        elif crowded[short].any():
            cause = (
                f"An effective dimension of {self.dimension[short].max():.1f} is too large for "
                f"{draws}, so the estimate is biased."
            )
        else:
            cause = "The bias changes too fast with the number of rows to be corrected."
        # More rows show more dimensions, by up to this factor. In standard errors, the bend falls
        # as n^−1.5; aim for half its limit.
        growth = 1 / (1 - share)
        factors = np.maximum(share * growth / _DIMENSION, (2 * bent * growth**2) ** (2 / 3))
        needed = math.ceil(max(n * self.fewest / self.draws, n * factors[short].max()))
        step = 10 ** max(len(str(needed)) - 2, 0)
        other = ", or a larger `lam`" if share.any() and not few else ""
        return sound, (*problems, f"{cause} Use about {-(-needed // step) * step:,} rows{other}.")
