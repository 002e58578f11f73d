"""Fitting a forecaster: with a given delay by `fit`, or with everything chosen from the data."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax import kernels
from ukpjax._door import Series, check_count, check_key, described_series, is_concrete
from ukpjax._door.dates import calendar_periods
from ukpjax._flows.precision import in_float64
from ukpjax._forecast.bases import Basis, least_squares, spread_out
from ukpjax._forecast.delays import Embedding, Record, drifting, without_wobble
from ukpjax._forecast.forecasting import SPARE, Forecaster
from ukpjax._forecast.rollouts import limits_of
from ukpjax._forecast.seasons import LONGEST, TOO_GAPPY, USUAL_PERIODS, Seasonal, fit_seasonal
from ukpjax._forecast.selection import LAGS, Selection, rule_lead
from ukpjax._forecast.stretches import FOLDS, Rule, Stretches
from ukpjax._regression.fitting import check_standardised, fit
from ukpjax._regression.model import Model
from ukpjax.kernels import Dictionary, Kernel

_FEWEST_ROWS = 8  # For `delay="auto"`.
_MOST_ROWS = 2**14  # The latest, on which a rule is chosen and its error bars are sized.
_CALIBRATION_CENTRES = 512
_EXACT = np.log(1e-3)  # A rule with a smaller loss leaves a kernel on time nothing to add.
_LUCK = 50.0  # Over the rows, the lead that a rule may owe to being the best of many.
_LONG, _LEVELS_GAIN = 600, 0.5  # On this many rows, a drifting level may still prove its worth.
_HINDSIGHT = 0.25  # The gain from a period that was tuned on the stretches it is scored on.
_CLOSE = 0.15  # Losses this near are a tie, and the two forecasts are averaged.

Regression = Callable[[np.ndarray, np.ndarray], Model]


def fit_forecaster(
    series: Float[ArrayLike, "*batch length d"],
    *,
    key: PRNGKeyArray,
    delay: int | Literal["auto"] = 2,
    times: Float[ArrayLike, "*batch length"] | None = None,
    inputs: Float[ArrayLike, "*batch length k"] | None = None,
    trend: bool | None = None,
    kernel: Kernel | None = None,
    batch_size: int = 128,
    **options: Any,
) -> Forecaster:
    """Learn how a series' next change depends on its last `delay` rows.

    The rule sees the latest row, the `delay − 1` changes that led to it and, for those rows and
    the next, any `inputs` and the gaps between their `times`. `fit` chooses the kernel and the
    ridge. It runs in float64, because noise-free dynamics need ridges far below 1e-7: on the CPU in
    JAX's 32-bit mode, and on the default device inside `jax.enable_x64()`.

    `delay="auto"` is the choice for measured series. It picks the lags, a polynomial, a kernel and
    a ridge by forecasts many steps into held-out stretches; fits through measurement noise, and
    filters it from a history; finds trends and seasons; and allows for missing values and dates.

    Args:
        series: (length, d), oldest row first; (length,) for one variable; or a stack
            (m, length, d) of separate runs of one system. A data frame is sorted by its dates.
        key: decides the batches.
        delay: rows in a delay vector, or `"auto"`.
        times: each row's time, if the steps are irregular.
        inputs: what drives the series and is known in advance, such as controls or weather: a row
            for each of its rows. Where both have dates, rows are matched by those.
        trend: whether to leave the levels out of the delay vector, so that the rule holds at levels
            it has never seen. By default this is decided for each variable.
        kernel: as in `fit`, on the columns that `Forecaster.formula` lists. The default holds a
            linear, two Gaussian and a Matérn term. With `"auto"` the number of columns is not known
            beforehand, so give each term one lengthscale.
        batch_size: as in `fit`.
        options: passed to `fit`, such as `l1=0.0` to keep every term or `rank` for a long series.
            With `"auto"` they act only where a kernel is learned.
    """
    automatic = isinstance(delay, str)
    if automatic and delay != "auto":
        raise ValueError(f'`delay` must be a whole number or "auto", not {delay!r}.')
    if not automatic:
        check_count(delay, "delay")
    if not is_concrete(series, times, inputs):
        raise TypeError(
            "`series`, `times` or `inputs` is traced. Call `fit_forecaster` outside `jit`."
        )
    check_key(key)
    inspect.signature(fit).bind(None, None, key=key, **options)  # "auto" may never call it.
    check_standardised(kernel, options.get("standardize", True))
    if automatic and (
        options.get("sample_weight") is not None or not options.get("standardize", True)
    ):
        raise ValueError(
            '`delay="auto"` weighs and standardises the rows itself. To use `sample_weight` or '
            "`standardize=False`, pass a number as `delay`."
        )
    if trend not in (None, True, False):
        raise TypeError(f"`trend` must be True, False or None, not {trend!r}.")
    if trend and delay == 1:
        raise ValueError("`trend=True` leaves delay=1 with no inputs. Pass a `delay` of 2 or more.")
    read = described_series(series, "series", times=times, inputs=inputs, gappy=automatic)
    record = without_wobble(
        Record.of(np.asarray(read.stack), np.asarray(read.known)), read.schema.eps
    )
    lags = min(4, record.length // 4) if automatic else int(delay)
    _check_length(record, None if automatic else lags)
    width, timed = record.rows.shape[1], times is not None
    trending = drifting(record, lags, timed) if trend is None else np.full(width, trend)
    embedding = Embedding(lags, tuple(i for i in range(width) if not trending[i]), timed, automatic)

    defaults: dict[str, Any] = {"robust": False}
    if automatic and "search" not in options:  # A search would take longer than all the rest.
        defaults |= {"l1": 0.0, "steps": 45}

    def regression(x: np.ndarray, y: np.ndarray) -> Model:
        terms = _default_dictionary(x.shape[1]) if kernel is None else kernel
        with in_float64():
            return fit(x, y, terms, key=key, batch_size=batch_size, **defaults | options)

    if automatic:
        forms = [embedding]
        if trend is None and trending.any() and record.length >= _LONG:
            forms.append(dataclasses.replace(embedding, levels=tuple(range(width))))
        fields = _chosen(record, forms, read, regression, insist=kernel is not None)
    else:
        fields = _at_delay(record, embedding, regression)
    return Forecaster(
        **fields,
        _rounding=(),
        timed=timed,
        schema=read.schema,
        _limits=limits_of(record, fields["levels"]),
        _input_schema=read.input_schema,
    )._with_rounding()


def _check_length(record: Record, delay: int | None) -> None:
    if delay is None:
        rows = min(record.length, int(np.isfinite(_latest(record).rows).sum(axis=0).min()))
        if rows < _FEWEST_ROWS:
            raise ValueError(
                f'`series` has {rows} rows of measurements, too few for delay="auto". Pass at '
                f"least {_FEWEST_ROWS} of each variable, with time along the rows."
            )
    elif len(record.targets(min(delay, record.length))) < FOLDS:
        raise ValueError(
            f"`series` has {record.length} rows, too few for delay={delay}. Pass at least "
            f"{delay + FOLDS} rows, with time along the rows, or a smaller `delay`."
        )


def _default_dictionary(width: int) -> Dictionary:
    """Far from the data only the linear term is left, and it carries a trend or season on."""
    scales = np.full(width, width**0.5)
    smooth = [kernels.Gaussian(2 * scales), kernels.Gaussian(scales / 2)]
    return Dictionary([kernels.Linear(), *smooth, kernels.Matern32(scales)])


def _latest(record: Record) -> Record:
    length = min(record.length, _MOST_ROWS)
    rows = slice(-(_MOST_ROWS // length * length), None)
    return Record(record.rows[rows], record.known[rows], length)


def _at_delay(record: Record, embedding: Embedding, regression: Regression) -> dict[str, Any]:
    """The fields of `fit`'s rule. Its kernel and ridge, refitted without each fold, give σ."""
    model = regression(*record.examples(embedding))
    ridge = model.ridge
    centres, weights, nugget = jax.device_get((ridge.x, ridge.weights, ridge.nugget))
    stretches = Stretches(_latest(record), embedding.lags, embedding.levels)
    basis = Basis(
        model.x_shift, model.x_scale, 0, model.kernel, spread_out(centres, _CALIBRATION_CENTRES)
    )
    z, y = stretches.record.examples(embedding)
    features, targets = basis.features(z), stretches.record.targets(embedding.lags)
    kept = [stretches.outside(fold, targets) for fold in range(FOLDS)]
    fits = [least_squares(features[k], y[k], [np.mean(nugget)], [features.shape[1]]) for k in kept]
    rule = Rule(embedding, basis, basis.weights(np.concatenate(fits)), embedding.lags)
    return {
        "_kernel": model.kernel,
        "inputs": centres,
        "weights": weights * model.y_scale,
        "drift": model.y_shift,
        "shift": model.x_shift,
        "scale": model.x_scale,
        "delay": embedding.lags,
        "levels": embedding.levels,
        "_spread": stretches.spread(rule),
    }


def _chosen(
    record: Record, forms: list[Embedding], read: Series, regression: Regression, insist: bool
) -> dict[str, Any]:
    """The fields of the best rule, of the kernels on time, or of both.

    A later one of `forms` must beat the first by a wide margin.
    """
    record, width = _latest(record), record.rows.shape[1]
    reach = max(lags for lags in LAGS if lags <= max(2, record.length // 4))
    selections = [Selection(Stretches(record, reach, form.levels), form) for form in forms]
    found = [s.best(lambda z, y: regression(z, y).kernel, insist) for s in selections]
    at = int(np.argmin([f.loss + _LEVELS_GAIN * i if f else np.inf for i, f in enumerate(found)]))
    selection, stretches, best = selections[at], selections[at].stretches, found[at]
    seasonals: tuple[Seasonal, ...] = ()
    share = 1.0
    settled = best is not None and (insist or best.loss < _EXACT or selection.is_curved(best))
    if not forms[0].timed and not settled:
        runs, inputs = (np.stack(np.split(a, len(a) // record.length)) for a in record[:2])
        periods = calendar_periods(read.schema.clock)
        seasonals = tuple(fit_seasonal(runs[..., i], inputs, periods) for i in range(width))
        lead = -np.inf if best is None else rule_lead(stretches, best.rule, seasonals)
        tuned = {p for s in seasonals for p in s.periods} - {*periods, *USUAL_PERIODS}
        lead += _HINDSIGHT * bool(tuned) - _LUCK / len(record.rows)
        share = 1.0 if lead > _CLOSE else 0.5 if lead > -_CLOSE else 0.0
    if best is None and share:
        raise ValueError(TOO_GAPPY)
    fields = _no_rule(width) if best is None or not share else _fields_of(best.rule, stretches)
    fields["levels"] = selection.form.levels
    if share < 1:
        delay = max(fields["delay"], min(record.length, LONGEST - SPARE))
        fields |= {"_seasonals": seasonals, "_share": share, "delay": delay}
    return fields


def _no_rule(width: int) -> dict[str, Any]:
    return {
        "_kernel": Dictionary([kernels.Linear()]),
        "inputs": np.zeros((1, width)),
        "weights": np.zeros((1, width)),
        "drift": np.zeros(width),
        "shift": np.zeros(width),
        "scale": np.ones(width),
        "delay": 1,
        "_lags": 1,
    }


def _fields_of(rule: Rule, stretches: Stretches) -> dict[str, Any]:
    basis = rule.basis
    polynomial, weights = np.split(rule.weights[-1], [basis.monomials])
    if basis.kernel is None:
        weights = np.zeros((len(basis.centres), polynomial.shape[1]))
    kernel = basis.kernel
    if not isinstance(kernel, Dictionary):
        with in_float64():
            kernel = jax.device_get(Dictionary([kernels.Gaussian(kernel or 1.0)]))
    return {
        "_kernel": kernel,
        "inputs": basis.centres,
        "weights": weights,
        "drift": polynomial[0],
        "shift": basis.shift,
        "scale": basis.scale,
        "delay": rule.memory,
        "_polynomial": polynomial * (np.arange(len(polynomial)) > 0)[:, None],
        "_noise": rule.noise,
        "_spread": stretches.spread(rule),
        "_degree": basis.degree,
        "_lags": rule.embedding.lags,
    }
