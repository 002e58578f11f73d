"""A fitted forecaster: its forecasts, their error bars, and sample paths."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax._door import (
    Schema,
    Series,
    check_count,
    check_key,
    described_series,
    fetched,
    host_rng,
    is_concrete,
    warn,
)
from ukpjax._door.dates import following
from ukpjax._door.series import lengthened
from ukpjax._flows.precision import in_float64, working_dtype
from ukpjax._flows.predictor import Predictor
from ukpjax._forecast.bases import monomials, padded
from ukpjax._forecast.delays import Embedding
from ukpjax._forecast.rollouts import Dynamics
from ukpjax._forecast.seasons import Seasonal
from ukpjax._forecast.stretches import spread_at
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled, without_derivative
from ukpjax._pytrees import Stored
from ukpjax.kernels import Dictionary

_CHUNK = 256  # Histories rolled out at once.
SPARE = 32  # Rows before the last `delay` that are read, from which to predict missing values.
_POOL = 64  # The fewest paths by whose spread a sample is scaled.


class Forecaster(Stored):
    """A learned rule for a series' next row, made by `fit_forecaster`. It prints as a formula.

    With `z` the delay vector, the next row is the latest one plus
    `drift + kernel((z − shift) / scale, inputs) @ weights`. With `delay="auto"` a polynomial in `z`
    joins that, and a kernel on time may stand beside the rule or in its place, as `formula` tells.

    Attributes:
        kernel: the chosen dictionary, without its dropped terms.
        inputs: the kernel's centres: standardised delay vectors of the training series, (n, p).
        weights: the kernel ridge coefficients, in the series' units, (n, d).
        drift: the intercept, which is about the mean change in one step, (d,).
        shift: the mean delay vector, (p,).
        scale: each of its columns' standard deviation, (p,).
        delay: how many rows a forecast starts from. With a noise filter or a kernel on time, that
            is more than a delay vector holds, and a history may have fewer.
        levels: the variables whose level is an input: those without a trend.
        timed: whether it was fitted with `times`.
    """

    _kernel: Dictionary  # With the dropped terms in their places.
    inputs: Float[np.ndarray, "n p"]
    weights: Float[np.ndarray, "n d"]
    drift: Float[np.ndarray, " d"]
    shift: Float[np.ndarray, " p"]
    scale: Float[np.ndarray, " p"]
    _rounding: tuple[np.ndarray, ...]  # What float32 would round away from each other array.
    delay: int = eqx.field(static=True)
    levels: tuple[int, ...] = eqx.field(static=True)
    timed: bool = eqx.field(static=True)
    schema: Schema = eqx.field(static=True)
    _polynomial: Float[np.ndarray, "q d"] | None = None  # The weights of `monomials`.
    _limits: Float[np.ndarray, "4 d"] | None = None  # As in `Dynamics`.
    _noise: Float[np.ndarray, "2 d"] | None = None  # Likewise.
    _spread: Float[np.ndarray, "knots d"] | None = None  # From `Stretches.spread`.
    _degree: int = eqx.field(static=True, default=0)
    _lags: int | None = eqx.field(static=True, default=None)  # Those that `delay="auto"` chose.
    _seasonals: tuple[Seasonal, ...] = eqx.field(static=True, default=())  # One for each variable.
    _share: float = eqx.field(static=True, default=1.0)  # The rule's; they have the rest.
    _input_schema: Schema | None = eqx.field(static=True, default=None)

    @property
    def kernel(self) -> Dictionary:
        return self._kernel.pruned() if is_concrete(self._kernel) else self._kernel

    def forecast(
        self,
        history: Float[ArrayLike, "*batch length d"],
        *,
        steps: int = 1,
        times: Float[ArrayLike, "*batch length+steps"] | None = None,
        inputs: Float[ArrayLike, "*batch length+steps k"] | None = None,
        return_std: bool = False,
        as_frame: bool = False,
    ) -> Any:
        """The next `steps` rows, each predicted from the ones before it, in one device loop.

        It computes in float64: on the CPU in JAX's 32-bit mode, unless it is part of a program of
        yours. The result is a NumPy float64 array, or a JAX array of the default type under `jit`
        and `vmap`. Derivatives need `jax.enable_x64()` around the whole transformed call.

        Args:
            history: (length, d), (length,) for one variable, or a stack (m, length, d). The last
                `delay` rows are read. A data frame is sorted by its dates, and its columns are
                matched by name. After `delay="auto"`, values and dates may be missing, and 32 more
                rows are read.
            steps: how many rows to predict.
            times: if the fit had them, the time of each row of `history` and then of each row to
                predict. A stack takes one such vector, or one for each history.
            inputs: if the fit had them, likewise a row for each row of `history` and then for each
                row to predict. Where both have dates, rows are matched by those.
            return_std: also give σ: 90% of measurements should lie within 1.645 σ of the forecast.
                A rule's comes from held-out stretches, and a kernel on time's from its posterior.
            as_frame: give pandas frames, whose index holds the dates to come, or else the steps.

        Returns:
            (steps, d), or (m, steps, d) for a stack; with `return_std`, a pair of those.
        """
        series = self._read(history, steps, times, inputs, return_std)
        dtype, concrete = (
            working_dtype(),
            is_concrete(self, series.stack, series.gaps, series.inputs),
        )
        if as_frame and (series.stacked or not concrete):
            raise ValueError("`as_frame` needs a single `history`, outside `jit`. Leave it out.")
        with in_float64():
            results = self._moments(series, np if concrete else jnp, return_std)
            if not is_concrete(results):
                results = [
                    r if dtype == np.float64 else _without_derivative(r.astype(dtype))
                    for r in results
                ]
        if is_concrete(results):
            results = _without_overflow(results)
        if as_frame:
            index = _index(history, series, times, steps)
            results = [_frame(result[0], index, self.schema.names) for result in results]
        elif not series.stacked:
            results = [result[0] for result in results]
        return tuple(results) if return_std else results[0]

    def sample(
        self,
        history: Float[ArrayLike, "*batch length d"],
        *,
        key: PRNGKeyArray,
        count: int = 8,
        steps: int = 1,
        times: Float[ArrayLike, "*batch length+steps"] | None = None,
        inputs: Float[ArrayLike, "*batch length+steps k"] | None = None,
    ) -> Float[np.ndarray, "count *batch steps d"]:
        """`count` possible futures, each shaped like the result of `forecast`.

        A path follows the rule with a random error at every step. Its offset from the forecast is
        scaled, at each horizon, to the σ of `return_std`. It cannot be traced.
        """
        check_key(key)
        check_count(count, "count")
        if not is_concrete(self, history, key, times, inputs):
            raise TypeError("`sample` draws on the host, so it cannot be traced.")
        series = self._read(history, steps, times, inputs, True)
        rng = host_rng(key)
        shape = max(count, _POOL), len(series.stack), steps, len(self.drift)
        draws, paths = rng.standard_normal(shape), np.zeros(shape)
        with in_float64(), np.errstate(over="ignore", invalid="ignore"):
            mean, std = self._moments(series, np, True)
            if self._share:
                paths += self._share * self._kicked(series, draws, rng)
            for i, seasonal in enumerate(self._seasonals):
                own = seasonal.paths(self._history_of(series, i), series.inputs, draws[..., i])
                paths[..., i] += (1 - self._share) * own
            offsets = (paths - mean) / np.where(std > 0, std, 1)
            size = np.sqrt(np.mean(offsets**2, axis=0))
            paths = mean + std * offsets / np.where(size > 0, size, 1) if self._share else paths
        paths = _without_overflow([paths[:count].reshape(-1, *shape[2:])])[0]
        return paths.reshape(count, *shape[1:]) if series.stacked else paths

    def formula(self, names: Sequence[str] | None = None) -> str:
        """The rule as text, with its inputs in order. `names` are those of the variables."""
        width = len(self.drift)
        if names is not None and len(names) != width:
            raise ValueError(f"`names` has {len(names)} entries. Pass one per variable: {width}.")
        names = (self.schema.names or [f"x{i}" for i in range(width)]) if names is None else names
        lines = [f"{name} = {s}" for name, s in zip(names, self._seasonals, strict=False)]
        if not self._share:
            return "\n".join(lines)
        driven = self._input_schema or Schema.numeric(0)
        inputs = driven.names or [f"u{i}" for i in range(driven.width)]
        columns = self._embedding.columns(names, inputs)
        terms = [f"a polynomial of degree {self._degree}"] * bool(self._degree)
        terms += [f"k = {self.kernel.formula(columns)}"] * bool(not terms or np.any(self.weights))
        units = "" if (self.scale == 1).all() else "standardised "
        lines += ["averaged with"] * bool(lines)
        lines += [", and ".join(terms), f"on {units}{', '.join(columns)}"]
        if self._noise is not None:
            sizes = ", ".join(f"{size:.2g}" for size in self._noise[0])
            lines.append(f"after a filter of {self.delay} rows, for noise of {sizes}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.formula() if self._is_single(self.drift, 1) else super().__repr__()

    __repr__ = __str__

    @property
    def _embedding(self) -> Embedding:
        return Embedding(self._lags or self.delay, self.levels, self.timed, self._lags is not None)

    def _read(self, history: Any, steps: int, times: Any, inputs: Any, bars: bool) -> Series:
        check_count(steps, "steps")
        driven = self._input_schema is not None
        for name, given, wanted in ("times", times, self.timed), ("inputs", inputs, driven):
            if wanted != (given is not None):
                fitted, remedy = ("with", "Pass") if wanted else ("without", "Leave out")
                raise ValueError(
                    f"The forecaster was fitted {fitted} `{name}`. {remedy} `{name}` here."
                )
        if bars and self._share and self._spread is None:
            raise ValueError(
                "This forecaster was saved by ukpjax 0.1, without error bars. Fit it again."
            )
        gappy = self._lags is not None
        series = described_series(
            history,
            "history",
            times=times,
            inputs=inputs,
            schema=self.schema,
            input_schema=self._input_schema,
            last=self.delay + SPARE * gappy,
            fewest=self._embedding.lags,
            steps=int(steps),
            gappy=gappy,
        )
        if series.gaps is not None and is_concrete(series.gaps, self):
            step = self._regular_step()
            if step is not None and not np.allclose(series.gaps, step, rtol=0.01, atol=0):
                raise ValueError(
                    f"Every step in training was {step:.6g}, so the forecaster knows no other. "
                    "Space `times` by that, or fit it on irregular steps."
                )
        return series

    def _regular_step(self) -> float | None:
        """The step between the training series' times, if it never varied."""
        lags = self._embedding.lags
        first = len(self.levels) + (lags - 1) * len(self.drift)
        gaps = np.asarray(self.inputs[:, first : first + lags])
        if np.ptp(gaps) > 0:
            return None
        return float(self.shift[first] + gaps[0, 0])  # Standardised it is 0, and else unscaled.

    def _moments(self, series: Series, xp: Any, bars: bool) -> list[Any]:
        """The forecast of each history, and its σ if `bars`."""
        steps = series.inputs.shape[1] - series.stack.shape[1]
        parts = []
        if self._share:
            mean, held = self._rolled_out(series.stack, series.known)
            if is_concrete(held) and held.any():
                warn(
                    f"A forecast leaves the range of the series from step {held.argmax() + 1} on, "
                    "and is held at three times its largest swing. Do not trust it past there.",
                    RuntimeWarning,
                )
            std = spread_at(self._spread, steps, xp)[None].astype(np.float64) if bars else None
            parts.append([mean, xp.broadcast_to(std, mean.shape)] if bars else [mean])
        if self._seasonals:
            own = np if is_concrete(series.stack, series.inputs) else jnp
            pairs = enumerate(self._seasonals)
            moments = [s.ahead(self._history_of(series, i), series.inputs, own) for i, s in pairs]
            parts.append(
                [own.stack(part, axis=2) for part in zip(*moments, strict=True)][: 1 + bars]
            )
        if len(parts) == 1:
            return parts[0]
        return [self._share * a + (1 - self._share) * b for a, b in zip(*parts, strict=True)]

    def _history_of(self, series: Series, i: int) -> Any:
        """A variable as its kernel on time reads it."""
        values = series.stack[..., i].astype(np.float64)
        if self._seasonals[i].logged and is_concrete(values) and (values <= 0).any():
            message = "`history` has values of 0 or less where the training series was positive"
            if not (values > 0).any(axis=1).all():
                raise ValueError(f"{message}. Fit on a series that has such values too.")
            warn(f"{message}. They are taken as missing; fit again to use them.", UserWarning)
            return np.where(values > 0, values, np.nan)
        return values

    def _rolled_out(self, stack: Any, known: Any, kicks: Any = None) -> tuple[Any, Any]:
        """The rule's rows, and the steps at which any met a limit."""
        lags, rows = self._embedding.lags, stack.shape[1]
        whole = not is_concrete(stack) or np.isfinite(stack[:, -lags:]).all()
        if self._lags is None or (whole and self._noise is None):
            stack, known = stack[:, -lags:], known[:, rows - lags :]
        else:  # Histories of any length share a program.
            short = self.delay + SPARE - rows
            stack, known = lengthened(stack, short, np.nan), lengthened(known, short)
        return fetched(_roll_out(self._rule(), stack, known, kicks))

    def _kicked(self, series: Series, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rule's paths under errors of its one-step σ, or through a filter, of its own."""
        stack, known = (np.tile(a, (len(draws), 1, 1)) for a in (series.stack, series.known))
        measured, own = 0, spread_at(self._spread, 1, np)
        if self._noise is not None:  # The start is uncertain too, by a share of the noise.
            measured, own = self._noise[0], np.maximum(self._noise[1], self._noise[0] / 30)
        paths = self._rolled_out(stack, known, np.concatenate(own * draws))[0]
        return paths.reshape(draws.shape) + measured * rng.standard_normal(draws.shape)

    def _rule(self) -> "_Rule":
        """Undo the rounding to float32 of a forecaster that was an argument of a 32-bit `jit`.

        With a tiny ridge the weights are huge and nearly cancel, so that rounding would ruin them.
        """
        floats, rest = eqx.partition(dataclasses.replace(self, _rounding=()), eqx.is_inexact_array)
        arrays, structure = jax.tree.flatten(floats)
        for i, lost in enumerate(self._rounding):
            if arrays[i].dtype != np.float64:
                arrays[i] = arrays[i].astype(np.float64) + lost.astype(np.float64)
        f = eqx.combine(jax.tree.unflatten(structure, arrays), rest)
        centres = padded(f.inputs, f.weights) if is_concrete(f) else (f.inputs, f.weights)
        predictor = Predictor(f._kernel, *centres)
        arrays = [f.drift, f.shift, f.scale, f._polynomial, f._limits, f._noise]
        return _Rule(self._embedding, self._degree, predictor, *arrays)

    def _with_rounding(self) -> "Forecaster":
        """With what `_rule` needs to undo a rounding to float32."""
        arrays = jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array))
        with np.errstate(over="ignore", invalid="ignore"):  # A constant column's scale is infinite.
            lost = tuple(np.asarray(np.nan_to_num(a - a.astype(np.float32))) for a in arrays)
        return dataclasses.replace(self, _rounding=lost)

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "kernel" in fields:
            fields["_kernel"] = fields.pop("kernel")
            fields["schema"] = Schema.numeric(len(fields["drift"]))
        return fields


class _Rule(NamedTuple):
    """What a roll-out needs of a forecaster, so that nothing else decides its program."""

    embedding: Embedding
    degree: int
    predictor: Predictor
    drift: Any
    shift: Any
    scale: Any
    polynomial: Any
    limits: Any
    noise: Any

    def change(self, z: Float[Array, "n p"]) -> Float[Array, "n d"]:
        z = (z - self.shift[None]) / self.scale[None]
        change = self.drift[None] + self.predictor.moments(z)[0]
        if self.polynomial is None:
            return change
        return change + matmul(monomials(z, self.degree, jnp), self.polynomial)


@compiled
def _roll_out(rule: _Rule, stack: Array, known: Array, kicks: Array | None) -> tuple[Array, Array]:
    dynamics = Dynamics(rule.embedding, rule.change, rule.limits, rule.noise, jnp)

    def from_history(start: Any) -> tuple[Array, Array]:
        rows, held = dynamics.ahead(*jax.tree.map(lambda a: a[None].astype(np.float64), start))
        return rows[0], held

    rows, held = lax.map(from_history, (stack, known, kicks), batch_size=min(_CHUNK, len(stack)))
    return rows, held.any(axis=0)


def _without_overflow(results: list[Any]) -> list[np.ndarray]:
    """Infinite from the first step that is not finite. Other histories are still of use."""
    lost = np.logical_or.accumulate(~np.isfinite(results).all(axis=(0, 3)), axis=1)
    if lost.any():
        warn(
            f"A forecast grows without bound, and is infinite from step {lost.any(0).argmax() + 1} "
            "on. Ask for fewer `steps`, or check that `history` is in the training series' units.",
            RuntimeWarning,
        )
    return [np.where(lost[..., None], np.inf, result) for result in results]


# The backward pass would run after the float64 scope has closed.
_without_derivative = without_derivative(
    ValueError,
    "A forecast is differentiated in 32-bit mode, where its huge weights would not cancel. "
    "Put `with jax.enable_x64():` around the whole transformed call.",
)


def _index(history: Any, series: Series, times: Any, steps: int) -> Any:
    """The labels of the rows to come: their times, their dates, or the steps ahead."""
    import pandas as pd

    if times is not None:
        return pd.Index(times if np.ndim(times) == 1 else times[0])[-steps:]
    if series.dates is None:
        return pd.RangeIndex(1, steps + 1, name="step")
    index = history.index if hasattr(history, "iloc") else None
    later = following(series.dates, series.schema.clock, steps, index)
    return later.rename(getattr(index, "name", None))


def _frame(rows: np.ndarray, index: Any, names: tuple[str, ...] | None) -> Any:
    import pandas as pd

    return pd.DataFrame(rows, index, names and list(names))
