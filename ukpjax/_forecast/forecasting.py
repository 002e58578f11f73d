"""A fitted forecaster: its forecasts, their error bars, and sample paths."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax._door import Schema, check_count, check_key, host_rng, is_concrete, warn
from ukpjax._door.calendars import MONTH
from ukpjax._door.series import TIMED, Reading, Series, described_series
from ukpjax._flows.precision import in_float64, working_dtype
from ukpjax._forecast.rules import Rule
from ukpjax._forecast.seasons import Seasons
from ukpjax._linalg.programs import without_derivative
from ukpjax._linalg.threads import one_thread
from ukpjax._pytrees import Stored
from ukpjax.kernels import Dictionary

SPARE = 32  # Rows before the last `delay` that are read, from which to predict missing values.
_POOL = 64  # The fewest paths by whose spread a sample is scaled.


def _of_rule(name: str) -> Any:
    return property(lambda self: getattr(self._rule, name, None))


class Forecaster(Stored):
    """A rule for a series' next row, kernels on time, or their average, made by `fit_forecaster`.

    It prints as a formula. With `z` the delay vector, a rule's next row is the latest one plus
    `drift + kernel((z − shift) / scale, inputs) @ weights`, where a polynomial term is summed
    apart, by its monomials. Those five attributes are None if there is no rule.

    Attributes:
        kernel: the rule's dictionary, without its dropped terms. If there is no rule, each
            variable's kernel on time, in rows.
        inputs: the kernel's centres: standardised delay vectors of the training series, (n, p).
        weights: the kernel ridge coefficients, in the series' units, (n, d).
        drift: the intercept, which is about the mean change in one step, (d,).
        shift: the mean delay vector, (p,).
        scale: each of its columns' standard deviation, (p,).
        delay: how many rows a forecast starts from. With a noise filter or a kernel on time, that
            is more than a delay vector holds, and a history may have fewer.
        levels: the variables whose level is an input: those without a trend.
        timed: whether it was fitted with `times`, or on irregular dates.
    """

    _rule: Rule | None
    _seasons: Seasons | None = eqx.field(static=True)
    delay: int = eqx.field(static=True)
    schema: Schema = eqx.field(static=True)
    _input_schema: Schema | None = eqx.field(static=True, default=None)
    _bars: Float[np.ndarray, "2 d"] | None = None  # From `slips`, if it sets slips aside.

    inputs, weights, drift = map(_of_rule, ("centres", "weights", "drift"))
    shift, scale = map(_of_rule, ("shift", "scale"))

    @property
    def kernel(self) -> Dictionary:
        return (self._rule or self._seasons).in_use  # type: ignore[union-attr]

    @property
    def levels(self) -> tuple[int, ...]:
        return self._rule.embedding.levels if self._rule else ()

    @property
    def timed(self) -> bool:
        return self.schema.clock in TIMED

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

        It computes in float64. The result is a NumPy array, or under `jit` and `vmap` a JAX array
        of the default type. Derivatives need `jax.enable_x64()` around the whole transformed call.

        Args:
            history: (length, d), (length,) or a stack (m, length, d), of which the last `delay`
                rows are read. After `delay="auto"`, values may be missing, and 32 more are read.
            steps: how many rows to predict.
            times: if the fit had them, the time of each row of `history` and then of each row to
                predict; the latter alone, if `history` has dates. A stack takes one such vector,
                or one for each history.
            inputs: if the fit had them, likewise a row for each row of `history` and then for each
                row to predict. Where both have dates, rows are matched by those.
            return_std: also give σ: 90% of measurements should lie within 1.645 σ of the forecast.
            as_frame: give pandas frames, whose index holds the dates to come, or else the steps.

        Returns:
            (steps, d), or (m, steps, d) for a stack; with `return_std`, a pair of those.
        """
        series = self._read(history, steps, times, inputs, return_std, as_frame)
        if as_frame and (series.stacked or not is_concrete(self, history, times, inputs)):
            raise ValueError("`as_frame` needs a single `history`, outside `jit`. Leave it out.")
        dtype = working_dtype()
        with in_float64(), one_thread():
            results = self._moments(series, return_std)
            if is_concrete(results):
                results = _without_overflow(results)
            elif dtype != np.float64:
                results = [_without_derivative(result.astype(dtype)) for result in results]
        if as_frame:
            results = [_frame(result[0], series) for result in results]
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
        series, rng = self._read(history, steps, times, inputs, True), host_rng(key)
        pool, parts = max(count, _POOL), []
        with in_float64(), one_thread(), np.errstate(over="ignore", invalid="ignore"):
            mean, std = self._moments(series, True)
            if self._rule:
                parts.append(self._rule.paths(series, self.delay + SPARE, pool, rng))
            if self._seasons:
                parts.append(self._seasons.paths(series, pool, rng))
            paths = _picked(sum(parts) / len(parts), series)
            if self._rule:
                offsets = (paths - mean) / np.where(std > 0, std, 1)
                size = np.sqrt(np.mean(offsets**2, axis=0))
                paths = mean + std * offsets / np.where(size > 0, size, 1)
        paths = _without_overflow([np.concatenate(paths[:count])])[0]
        return paths.reshape(count, *mean.shape) if series.stacked else paths

    def formula(self, names: Sequence[str] | None = None) -> str:
        """The rule as text, with its inputs in order. `names` are those of the variables."""
        width, driven = self.schema.width, self._input_schema or Schema.numeric(0)
        if names is not None and len(names) != width:
            raise ValueError(f"`names` has {len(names)} entries. Pass one per variable: {width}.")
        names = (self.schema.names or [f"x{i}" for i in range(width)]) if names is None else names
        lines = self._seasons.formula(names) if self._seasons else []
        if rule := self._rule:
            lines += ["averaged with"] * bool(lines)
            lines += rule.formula(names, driven.names or [f"u{i}" for i in range(driven.width)])
            if rule.noise is not None:
                sizes = ", ".join(f"{size:.2g}" for size in rule.noise[0])
                lines.append(f"after a filter of {self.delay} rows, for noise of {sizes}")
        return "\n".join(lines)

    def __str__(self) -> str:
        single = not self._rule or self._is_single(self.drift, 1)
        return self.formula() if single else super().__repr__()

    __repr__ = __str__

    def _read(
        self, history: Any, steps: int, times: Any, inputs: Any, bars: bool, labelled: bool = False
    ) -> Series:
        check_count(steps, "steps")
        if (driven := self._input_schema is not None) != (inputs is not None):
            fitted, fix = ("with", "Pass") if driven else ("without", "Leave out")
            raise ValueError(f"The forecaster was fitted {fitted} `inputs`. {fix} `inputs` here.")
        if bars and self._rule and self._rule.spread is None:
            raise ValueError("A forecaster saved by 0.1 has no error bars. Fit it again.")
        gappy, robust = not self._rule or self._rule.embedding.lagged, self._bars is not None
        last = self.delay + SPARE * (gappy or robust)
        fewest = self._rule.embedding.lags if self._rule else 1
        how = Reading(gappy, robust, last=last, fewest=fewest, steps=int(steps), labelled=labelled)
        how = how._replace(schema=self.schema, input_schema=self._input_schema, bars=self._bars)
        return described_series(history, "history", how, times=times, inputs=inputs)

    def _moments(self, series: Series, bars: bool) -> list[Any]:
        """The forecast of each history, and its σ if `bars`."""
        parts = [self._rule.moments(series, self.delay + SPARE, bars)] if self._rule else []
        parts += [self._seasons.moments(series)[: 1 + bars]] if self._seasons else []
        return [_picked(sum(both) / len(both), series) for both in zip(*parts, strict=True)]

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "_rule" in fields:
            return fields
        old: Any = fields.get
        schema = old("schema") or Schema.numeric(len(fields["drift"]))
        form = old("_lags") or old("delay"), old("levels"), old("timed"), old("_lags") is not None
        names = "weights", "drift", "shift", "scale", "_degree", "_polynomial", "_limits", "_noise"
        parts = {name.lstrip("_"): fields[name] for name in (*names, "_spread") if name in fields}
        rule = Rule(old("kernel") or old("_kernel"), old("inputs"), form=form, **parts)
        first = len(form[1]) + (form[0] - 1) * schema.width
        gaps = rule.centres[..., first : first + form[0]]
        even = form[2] and gaps.ndim == 2 and not np.ptp(gaps)  # Standardised they are 0.
        steps = np.full(3, rule.shift[first] + gaps[0, 0]) if even else None
        rule = dataclasses.replace(rule, gaps=steps, rounding=fields["_rounding"])
        clock = schema.clock or ("numbers" if form[2] else None)
        if clock and clock not in TIMED:
            size, unit = float(clock.split()[0]), clock.split()[1]
            named = {"month(s)": f"{size * MONTH} MS", "weekday(s)": f"{size * 1.4} {size:.0f}B"}
            clock = named.get(unit, f"{size} {'elapsed' if size % 1 else 'local'}")
        return {
            "_rule": rule if old("_share", 1) else None,
            "_seasons": Seasons(fields["_seasonals"]) if old("_seasonals") else None,
            "delay": fields["delay"],
            "schema": dataclasses.replace(schema, clock=clock),
            "_input_schema": old("_input_schema"),
        }


def _picked(rows: Any, series: Series) -> Any:
    """Of every step of the calendar, those that were asked for."""
    return rows[..., np.arange(len(series.picks))[:, None], series.picks, :]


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


def _frame(rows: np.ndarray, series: Series) -> Any:
    import pandas as pd

    steps, names = pd.RangeIndex(1, len(rows) + 1, name="step"), series.schema.names
    index = steps if series.labels is None else series.labels[-len(rows) :]
    return pd.DataFrame(rows, index, names and [*names])
