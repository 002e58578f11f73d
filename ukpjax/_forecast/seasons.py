"""Trend and season, as a kernel on time.

A short, noisy series cannot teach a rule on delay vectors a whole season. Here a variable is a sum
of noise, two memories that fade, a random walk, a slope that wanders, a slope that stays, and for
each period a smooth, a rough and a changing season. Only their variances are learned. The kernel
is one of differences, so a forecast needs neither the level nor the phase of the training series.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.linalg import cho_factor, cho_solve

from ukpjax._door import is_concrete
from ukpjax._door.calendars import marked_days
from ukpjax._door.series import Series
from ukpjax._forecast.rollouts import product
from ukpjax._forecast.stretches import Z90
from ukpjax._linalg.devices import check_memory
from ukpjax._pickles import Portable
from ukpjax.kernels import Dictionary, Kernel

LONGEST = 1024  # Rows that a forecast reads.
_HARMONICS = 100
_TICKS = 32  # Irregular times are rounded to this many parts of their usual gap.
_BLOCK = 256  # Steps of a path that are drawn at once.
_WIDER = 1.05  # The variances are estimates, and the future brings changes that the past lacked.

Ticks = Int[np.ndarray, "n rows+steps"]


def terms(periods: tuple[float, ...], lag: Any, xp: Any = np) -> Float[Any, "terms lags"]:
    """Each term's kernel at each lag, up to a constant. Slow terms keep pace with the seasons."""
    pace = max(1, max(periods, default=0) / 12)
    wander = 40 * pace
    slopes = [-(lag / wander + xp.expm1(-lag / wander)) * wander**2, -(lag**2) / 2]
    found = [1.0 * (lag == 0), xp.exp(-lag / 1.5), xp.exp(-lag / (8 * pace)), -lag / 24]
    found += [slope / 144 for slope in slopes]
    for period in periods:
        orders = np.arange(1.0, min(period // 2, _HARMONICS) + 1)
        shares = orders ** -np.array([[2], [0], [1]])
        waves = xp.cos(2 * np.pi / period * orders[:, None] * lag[None])
        smooth, rough, changing = product(shares / shares.sum(axis=1, keepdims=True), waves, xp)
        found += [smooth * max(1, period / 12), rough, changing * xp.exp(-lag / (8 * period))]
    return xp.stack(found)


@dataclasses.dataclass(frozen=True)
class Seasonal(Portable):
    """The kernel on time of one variable."""

    periods: tuple[float, ...]  # In rows.
    variances: tuple[float, ...]  # One for each of the `terms`, in units of `size` squared.
    size: float  # The RMS change in one step.
    effects: tuple[float, ...]  # The change for a unit change of each input.
    logged: bool  # Whether all this describes the variable's logarithm, so that seasons multiply.

    def table(self, count: int, fine: int) -> np.ndarray:
        """The kernel by lag, in ticks of which `fine` make a row.

        It has enough noise that rounding leaves a Gram matrix of changes positive definite.
        """
        check_memory(8 * _HARMONICS * count, "A kernel on time", "Forecast less far.", None)
        table = np.array(self.variances) @ terms(self.periods, np.arange(count) / fine)
        table[0] += 1e-10 * max(1, np.abs(table[: fine * LONGEST]).max())
        return table

    def undriven(self, values: Any, inputs: Any, xp: Any = np) -> tuple[Any, Any]:
        """The values, as the kernel sees them; and what the inputs add to each row and step."""
        driven = (inputs * np.array(self.effects)[None, None]).sum(axis=2)
        return (xp.log(values) if self.logged else values) - driven[:, : values.shape[1]], driven

    def in_units(self, centre: Any, deviation: Any, xp: Any = np) -> tuple[Any, Any]:
        """The median and σ of the variable itself."""
        if not self.logged:
            return centre, deviation
        with np.errstate(over="ignore"):
            return xp.exp(centre), xp.exp(centre) * xp.sinh(Z90 * deviation) / Z90


class TrendAndPeriodic(Kernel):
    """A variable's kernel on time, in rows: the covariance of its changes since time 0."""

    seasonal: Seasonal = eqx.field(static=True)

    def gram(self, x: Float[Array, "n 1"], y: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        def at(lags: Array) -> Array:
            values = terms(self.seasonal.periods, jnp.abs(lags).ravel(), jnp)
            return product(np.array(self.seasonal.variances), values, jnp).reshape(lags.shape)

        x, y = x[:, :1], y[:, :1].T
        return self.seasonal.size**2 * (at(x - y) - at(x) - at(y) + at(0 * x))

    def formula(self, names: Sequence[str] | None = None) -> str:
        return f"{type(self).__name__}(periods={[*self.seasonal.periods]})"


@dataclasses.dataclass(frozen=True)
class Seasons(Portable):
    """The part of a forecaster that holds a kernel on time for each variable."""

    each: tuple[Seasonal, ...]
    days: tuple[str, ...] = ()  # Those of `marked_days` with an effect. They follow the inputs.
    gap: float | None = None  # For irregular times, the usual gap, which stands for a row.

    @property
    def periods(self) -> list[float]:
        return [period for seasonal in self.each for period in seasonal.periods]

    @property
    def fine(self) -> int:
        return _TICKS if self.gap else 1

    @property
    def in_use(self) -> Dictionary:
        return Dictionary([*map(TrendAndPeriodic, self.each)], np.ones(len(self.each)))

    def formula(self, names: Sequence[str]) -> list[str]:
        lines, days = [], [f"{day} of the month" for day in self.days]
        for name, s in zip(names, self.each, strict=True):
            lengths = [f"{p * self.gap:.5g}" if self.gap else f"{p:.5g} rows" for p in s.periods]
            parts = ["trend", *(f"a season of {length}" for length in lengths), *days]
            parts += ["the inputs"] * (len(s.effects) > len(days))
            lines.append(f"{name} = {' + '.join(parts)}{', of the logarithm' * s.logged}")
        return lines

    def known(self, series: Series) -> Any:
        """What is known of each row beforehand: any gap that leads to it, its inputs, its day."""
        if self.gap and not is_concrete(series.known):
            raise TypeError("A kernel on irregular time needs constant `times` and `inputs`.")
        if not self.days:
            return series.known
        if series.days is None:
            raise ValueError(f"This model depends on {self.days[0]} of the month. Date `history`.")
        marks = np.stack([marked_days(series.days)[day] for day in self.days], axis=2)
        return (np if is_concrete(series.inputs) else jnp).concatenate([series.known, marks], 2)

    def split(self, known: Any, rows: int) -> tuple[Ticks, Any]:
        """When each row and step falls, and its inputs. No two rows share a tick."""
        order = np.arange(known.shape[1])
        if not self.gap:
            return order[None].repeat(len(known), axis=0), known
        times = np.cumsum(np.asarray(known[..., 0]), axis=1) * self.fine / self.gap
        ticks = np.rint(times - times[:, rows - 1, None]).astype(int)
        spare = (ticks - order)[:, rows - 1 :: -1]
        ticks[:, :rows] = np.minimum.accumulate(spare, axis=1)[:, ::-1] + order[:rows]
        ticks[:, rows:] = ticks[:, rows:].clip(1)
        return ticks, known[..., 1:]

    def moments(self, series: Series) -> list[Any]:
        for i in [i for i, seasonal in enumerate(self.each) if seasonal.logged]:
            if is_concrete(series.stack) and (series.stack[..., i] <= 0).any():
                raise ValueError(
                    "`history` has values of 0 or less, but the forecaster takes logarithms, as "
                    "its training series was positive. Fit it again, on this history."
                )
        return self.ahead(series.stack.astype(np.float64), self.known(series))

    def ahead(self, stack: Any, known: Any) -> list[Any]:
        """The median and σ of each step. On the host, NaN in `stack` was not measured."""
        xp, rows = np if is_concrete(stack, known) else jnp, stack.shape[1]
        (ticks, inputs), moments = self.split(known, rows), []
        for i, seasonal in enumerate(self.each):
            values, driven = seasonal.undriven(stack[..., i], inputs, xp)
            parts, places = [], []
            for which, seen, past, later, table in self._alike(seasonal, values, ticks):
                centre, cross, gain = _conditioned(table, past, later, values[which][:, seen], xp)
                variance = 2 * (table[0] - table[later - past[-1]]) - (cross * gain).sum(axis=0)
                deviation = _WIDER * seasonal.size * np.sqrt(np.maximum(variance, 0))
                parts.append(xp.stack([centre, xp.broadcast_to(deviation, centre.shape)]))
                places.append(which)
            centre, deviation = xp.concatenate(parts, axis=1)[:, np.argsort(np.concatenate(places))]
            moments.append(seasonal.in_units(centre + driven[:, rows:], deviation, xp))
        return [xp.stack(part, axis=2) for part in zip(*moments, strict=True)]

    def paths(self, series: Series, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, runs, steps, d). A block is drawn given the latest rows, and a few older ones."""
        rows = series.stack.shape[1]
        ticks, inputs = self.split(self.known(series), rows)
        paths = np.zeros((count, len(ticks), ticks.shape[1] - rows, len(self.each)))
        for i, seasonal in enumerate(self.each):
            values, driven = seasonal.undriven(series.stack[..., i], inputs)
            memory = int(np.clip(2 * max(seasonal.periods, default=0), max(rows, _BLOCK), LONGEST))
            for which, seen, past, later, table in self._alike(seasonal, values, ticks):
                path, drawn = np.tile(values[which][:, seen], (count, 1)), []
                later, repeats = np.unique(later, return_inverse=True)
                for block in np.split(later, np.arange(_BLOCK, len(later), _BLOCK)):
                    centre, cross, gain = _conditioned(table, past, block, path, np)
                    away = table[block - past[-1]]
                    prior = table[np.abs(block[:, None] - block)] - away[:, None] - away + table[0]
                    sizes, vectors = np.linalg.eigh(prior - cross.T @ gain)
                    root = _WIDER * seasonal.size * vectors * np.sqrt(np.maximum(sizes, 0))
                    drawn.append(centre + rng.standard_normal(centre.shape) @ root.T)
                    path, past = np.c_[path, drawn[-1]], np.r_[past, block]
                    older = np.linspace(0, max(len(past) - memory, 0), _BLOCK // 4).astype(int)
                    kept = np.union1d(older, np.arange(older[-1], len(past)))
                    path, past = path[:, kept], past[kept]
                paths[..., i][:, which] = np.split(np.hstack(drawn)[:, repeats], count)
            paths[..., i] = seasonal.in_units(paths[..., i] + driven[:, rows:], 0)[0]
        return paths

    def _alike(self, seasonal: Seasonal, values: Any, ticks: Ticks) -> Iterator[tuple[Any, ...]]:
        """Histories that were measured at the same times share a solve. For each group: which they
        are, their measured rows, the ticks of those and of the steps, and the kernel by lag."""
        rows = values.shape[1]
        seen = ~np.isnan(values) if is_concrete(values) else np.ones(values.shape, bool)
        patterns, kinds = np.unique(np.c_[seen, ticks], axis=0, return_inverse=True)
        for i, pattern in enumerate(patterns):
            measured, times = np.flatnonzero(pattern[:rows]), pattern[rows:]
            measured = measured[times[measured] > times[measured[-1]] - 4 * LONGEST * self.fine]
            table = seasonal.table(times[-1] - times[measured[0]] + 1, self.fine)
            yield np.flatnonzero(kinds == i), measured, times[measured], times[rows:], table


def _conditioned(table: np.ndarray, past: Any, later: Any, values: Any, xp: Any) -> tuple[Any, ...]:
    """The mean at the `later` ticks; and for the changes between the `past` ones, their covariance
    with each later change since the last, and their gain on it."""
    what = f"A seasonal forecast of {len(later):,} steps"
    check_memory(48 * len(past) * len(later), what, "Ask for fewer `steps`.", None)
    changes = np.diff(table[np.abs(past[:, None] - np.append(past, later))], axis=0)
    before, after = np.split(changes, [len(past)], axis=1)
    cross = after - before[:, -1:]
    gain = cho_solve(cho_factor(np.diff(before, axis=1)), cross) if len(cross) else cross
    return values[:, -1:] + product(xp.diff(values, axis=1), gain, xp), cross, gain
