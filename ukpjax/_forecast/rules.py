"""The part of a forecaster that predicts each row from those before it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._door import fetched, is_concrete, warn
from ukpjax._door.series import Series, between, lengthened
from ukpjax._flows.predictor import Predictor
from ukpjax._flows.sample import padded_size
from ukpjax._forecast.bases import PlainPolynomial, monomials
from ukpjax._forecast.delays import Embedding
from ukpjax._forecast.rollouts import Dynamics
from ukpjax._forecast.stretches import spread_at
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax.kernels import Dictionary

_CHUNK = 256  # Histories rolled out at once.
_NODES = 6  # A time between the rule's own steps lies on the polynomial through this many.
_MOST_STEPS = 10**6


class Rule(Stored):
    """With `z` the standardised delay vector, the next change is
    `drift + kernel(z, centres) @ weights + monomials(z, degree) @ polynomial`."""

    kernel: Dictionary | None  # With the dropped terms in their places.
    centres: Float[np.ndarray, "n p"]
    weights: Float[np.ndarray, "n d"]
    drift: Float[np.ndarray, " d"]
    shift: Float[np.ndarray, " p"]
    scale: Float[np.ndarray, " p"]
    form: tuple[Any, ...] = eqx.field(static=True)  # The fields of an `Embedding`.
    degree: int = eqx.field(static=True, default=0)
    polynomial: Float[np.ndarray, "q d"] | None = None
    limits: Float[np.ndarray, "4 d"] | None = None  # These two are as in `Dynamics`.
    noise: Float[np.ndarray, "2 d"] | None = None
    spread: Float[np.ndarray, "knots d"] | None = None  # From `Stretches.spread`.
    gaps: Any = None  # The least, usual and greatest gap between the training series' times.
    rounding: tuple[np.ndarray, ...] = ()  # What float32 would take from each array above.

    @property
    def embedding(self) -> Embedding:
        return Embedding(*self.form)

    @property
    def in_use(self) -> Any:
        """The polynomial's kernel, and the terms of `kernel` that were not dropped."""
        if not is_concrete(self):
            return self.kernel
        used = self.kernel and (self.weights.any() or not self.degree)
        kept = self.kernel.pruned() if self.kernel and used else None
        if not self.degree:
            return kept
        terms, theta = (kept.terms, np.asarray(kept.theta)) if kept else ((), np.zeros(0))
        return Dictionary([PlainPolynomial(self.degree), *terms], np.append(1.0, theta))

    def formula(self, names: Sequence[str], inputs: Sequence[str]) -> list[str]:
        columns = self.embedding.columns(names, inputs)
        terms = [f"a polynomial of degree {self.degree}"] * bool(self.degree)
        if self.kernel and (not terms or self.weights.any()):
            terms.append(f"k = {self.kernel.formula(columns)}")
        units = "" if (self.scale == 1).all() else "standardised "
        return [", and ".join(terms), f"on {units}{', '.join(columns)}"]

    def moments(self, series: Series, reads: int, bars: bool) -> list[Any]:
        """The forecast of each history, and its σ if `bars`. A history has up to `reads` rows."""
        known, horizons = self._steps(series)
        mean, held = self._rolled_out(series.stack, known, reads)
        xp = np if is_concrete(mean) else jnp
        if is_concrete(held) and (held := held[: int(np.ceil(horizons.max()))]).any():
            warn(
                "A forecast leaves the range of the series from step "
                f"{(horizons > held.argmax()).any(axis=0).argmax() + 1} on, and is held at three "
                "times its largest swing. Do not trust it past there.",
                RuntimeWarning,
            )
        mean, rough = between(mean, horizons, _NODES), between(mean, horizons, _NODES - 2)
        if self.gaps is not None and not is_concrete(series.gaps, self.gaps):
            known = jnp.cumprod(self._knows(series), axis=1)[..., None]
            mean = jnp.where(known, mean, jnp.nan)
        if not bars:
            return [mean]
        std = spread_at(self.spread, horizons, xp).astype(np.float64)
        return [mean, xp.hypot(std, mean - rough) if (horizons % 1).any() else std]

    def paths(self, series: Series, reads: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, runs, steps, d), under errors of its one-step σ or, with a filter, its own."""
        known, horizons = self._steps(series)
        stack, known, horizons = (np.vstack([a] * count) for a in (series.stack, known, horizons))
        measured, own = 0, spread_at(self.spread, np.ones(1), np)
        if self.noise is not None:  # The start is uncertain too, by a share of the noise.
            measured, own = self.noise[0], np.maximum(self.noise[1], self.noise[0] / 30)
        kicks = own * rng.standard_normal((*known[:, stack.shape[1] :].shape[:2], len(self.drift)))
        paths = between(self._rolled_out(stack, known, reads, kicks)[0], horizons, _NODES)
        paths = paths + measured * rng.standard_normal(paths.shape)
        return paths.reshape(count, -1, *paths.shape[1:])

    def with_rounding(self) -> "Rule":
        arrays = jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array))
        with np.errstate(over="ignore", invalid="ignore"):  # A constant column's scale is infinite.
            lost = tuple(np.asarray(np.nan_to_num(a - a.astype(np.float32))) for a in arrays)
        return dataclasses.replace(self, rounding=lost)

    def change(self, z: Float[Array, "n p"]) -> Float[Array, "n d"]:
        z, change = (z - self.shift[None]) / self.scale[None], jnp.asarray(self.drift[None])
        if self.kernel is not None:
            change = change + Predictor(self.kernel, self.centres, self.weights).moments(z)[0]
        if self.polynomial is None:
            return change
        return change + matmul(monomials(z, self.degree, jnp), self.polynomial)

    def _knows(self, series: Series) -> Any:
        """Which of the gaps to come are like those that it was fitted on."""
        gaps, (least, _, most) = series.gaps[:, series.stack.shape[1] - 1 :], self.gaps
        slack = 0.01 + 0.24 * (most > least)
        return (gaps > (1 - slack) * least) & (gaps < (1 + slack) * most)

    def _steps(self, series: Series) -> tuple[Any, np.ndarray]:
        """What is known of the history and of each step to take; and the steps to each time asked.

        In continuous time it takes steps of the usual gap, so the times asked for change nothing.
        """
        known, rows = series.known, series.stack.shape[1]
        horizons = np.arange(1, known.shape[1] - rows + 1)[None].repeat(len(known), axis=0)
        if self.gaps is None or not is_concrete(series.gaps, self.gaps):
            return known, horizons
        least, usual, most = np.asarray(self.gaps, np.float64)
        # Inputs may jump from one row to the next, so their own steps are kept if they can be.
        if (least == most or series.inputs.shape[2]) and self._knows(series).all():
            return known, horizons
        if least == most:
            raise ValueError(
                f"Every step in training was {usual:.6g}, so the forecaster knows no other. "
                "Space `times` by that, or fit it on irregular steps."
            )
        times = series.times / usual
        if (count := max(int(times.max()) + _NODES // 2, _NODES)) > _MOST_STEPS:
            raise ValueError(f"`times` runs {count:,} usual gaps past `history`. Check its units.")
        nodes = np.arange(1, padded_size(count) + 1)
        places = np.array([np.interp(nodes, run, np.arange(len(run))) for run in times])
        xp = np if is_concrete(known) else jnp
        inputs = between(series.inputs, places, 2)
        ahead = xp.concatenate([np.full((*places.shape, 1), usual), inputs], axis=2)
        return xp.concatenate([known[:, :rows], ahead], axis=1), times[:, rows:].round(9)

    def _rolled_out(self, stack: Any, known: Any, reads: int, kicks: Any = None) -> tuple[Any, Any]:
        """The last row and those after it, and the steps at which any met a limit."""
        lags, rows = self.embedding.lags, stack.shape[1]
        if self.noise is None and (not is_concrete(stack) or np.isfinite(stack[:, -lags:]).all()):
            stack, known = stack[:, -lags:], known[:, rows - lags :]
        else:  # Histories of any length share a program.
            stack, known = lengthened(stack, reads - rows, np.nan), lengthened(known, reads - rows)
        return fetched(_roll_out(self._restored(), stack, known, kicks))

    def _restored(self) -> "Rule":
        """What a roll-out needs, with any rounding to float32 by a caller's `jit` undone.

        With a tiny ridge the weights are huge and nearly cancel, so that rounding would ruin them.
        """
        floats, rest = eqx.partition(dataclasses.replace(self, rounding=()), eqx.is_inexact_array)
        arrays, structure = jax.tree.flatten(floats)
        for i, lost in enumerate(self.rounding):
            if arrays[i].dtype != np.float64:
                arrays[i] = arrays[i].astype(np.float64) + lost.astype(np.float64)
        rule = eqx.combine(jax.tree.unflatten(structure, arrays), rest)
        centres, weights = rule.centres, rule.weights
        if is_concrete(rule) and len(centres):  # A few sizes share compiled programs.
            extra = (0, padded_size(len(centres)) - len(centres)), (0, 0)
            centres, weights = np.pad(centres, extra, "edge"), np.pad(weights, extra)
        return dataclasses.replace(rule, centres=centres, weights=weights, spread=None, gaps=None)


@compiled
def _roll_out(rule: Rule, stack: Array, known: Array, kicks: Array | None) -> tuple[Array, Array]:
    dynamics = Dynamics(rule.embedding, rule.change, rule.limits, rule.noise, jnp)

    def from_history(start: Any) -> tuple[Array, Array]:
        rows, held = dynamics.ahead(*jax.tree.map(lambda a: a[None].astype(np.float64), start))
        return rows[0], held

    rows, held = lax.map(from_history, (stack, known, kicks), batch_size=min(_CHUNK, len(stack)))
    return rows, held.any(axis=0)
