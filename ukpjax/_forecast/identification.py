"""Fitting a forecaster: with a given delay by `fit`, or with everything chosen from the data."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax import kernels
from ukpjax._door import check_count, check_key, check_not_negative, is_concrete
from ukpjax._door.calendars import usual_gap, zone_of
from ukpjax._door.series import Reading, Series, described_series
from ukpjax._flows.precision import in_float64
from ukpjax._forecast.bases import Basis, spread_out
from ukpjax._forecast.delays import Embedding, Record, drifting, without_wobble
from ukpjax._forecast.forecasting import SPARE, Forecaster
from ukpjax._forecast.periods import USUAL_PERIODS, fit_seasons
from ukpjax._forecast.rollouts import limits_of
from ukpjax._forecast.rules import Rule
from ukpjax._forecast.seasons import LONGEST, Seasons
from ukpjax._forecast.selection import LAGS, best_rule, is_curved, rule_lead, tuned
from ukpjax._forecast.stretches import FOLDS, Proposal, Stretches
from ukpjax._linalg.threads import one_thread
from ukpjax._regression.fitting import fit
from ukpjax._regression.model import Model
from ukpjax._regression.settings import Settings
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
    delay: int | Literal["auto"] = "auto",
    times: Float[ArrayLike, "*batch length"] | None = None,
    inputs: Float[ArrayLike, "*batch length k"] | None = None,
    trend: bool | None = None,
    kernel: Kernel | None = None,
    robust: bool = True,
    batch_size: int = 128,
    **options: Any,
) -> Forecaster:
    """Learn to forecast a series, by a rule on its last rows or by its trend and seasons.

    By default it chooses among rules and kernels on time by their forecasts of held-out stretches,
    and allows for noise and missing values. Kernel Flows then runs only where a fixed Gaussian
    kernel has come close. With a number as `delay` it always runs: `fit` learns the next change
    from the latest row, the `delay − 1` changes before it, any `inputs` and the gaps of `times`.

    Args:
        series: (length, d), oldest row first; (length,) for one variable; or separate runs of one
            system, as a stack (m, length, d) or a list. A data frame is sorted by its times.
        key: decides the batches.
        delay: rows in a delay vector, or `"auto"`.
        times: each row's time, if the steps are irregular. Irregular dates are taken as these.
        inputs: what drives the series and is known in advance, such as controls or weather: a row
            for each of its rows. Where both have dates, rows are matched by those.
        trend: whether to leave the levels out of the delay vector, so that the rule holds at levels
            it has never seen. By default this is decided for each variable.
        kernel: as in `fit`, on the columns that `Forecaster.formula` lists. The default holds a
            linear, two Gaussian and a Matérn term. With `"auto"` the number of columns is not known
            beforehand, so give each term one lengthscale.
        robust: take a lone slip as missing, here and in a history, with a warning that names it.
        batch_size: as in `fit`.
        options: passed to `fit`, such as `l1=0.0` to keep every term or `rank` for a long series.
            With `"auto"` they act only where a kernel is learned.
    """
    if not (automatic := isinstance(delay, str)):
        check_count(delay, "delay")
    elif delay != "auto":
        raise ValueError(f'`delay` must be a whole number or "auto", not {delay!r}.')
    if not is_concrete(series, times, inputs):
        raise TypeError("`fit_forecaster` cannot take traced data. Call it outside `jit`.")
    check_key(key)
    options["batch_size"] = batch_size
    call = inspect.signature(fit).bind(None, None, key=key, **options)  # "auto" may never call it.
    call.apply_defaults()
    Settings._make(call.arguments[name] for name in Settings._fields).check(kernel)
    check_not_negative(0 if options.get("noise") is None else options["noise"], "noise")
    weighted = options.get("sample_weight") is not None
    if automatic and (weighted or not options.get("standardize", True)):
        raise ValueError(
            '`delay="auto"` weighs and standardises the rows itself. To use `sample_weight` or '
            "`standardize=False`, pass a number as `delay`."
        )
    if trend not in (None, True, False):
        raise TypeError(f"`trend` must be True, False or None, not {trend!r}.")
    if trend and delay == 1:
        raise ValueError("`trend=True` leaves delay=1 with no inputs. Pass a `delay` of 2 or more.")
    # Weights go with the examples by position, so none of those may be dropped.
    how = Reading(automatic, robust and not weighted, local=automatic)
    reading = partial(described_series, series, "series", times=times, inputs=inputs)
    read = reading(how)
    if automatic and _ignores_the_clocks(read):
        read = reading(how._replace(local=False))
    record = Record.of(np.asarray(read.stack), np.asarray(read.known))
    record = without_wobble(record, read.schema.eps)
    lags = min(4, record.length // 4) if automatic else int(delay)
    _check_length(record, None if automatic else lags)
    width, timed = record.rows.shape[1], read.gaps is not None
    trending = drifting(record, lags, timed) if trend is None else np.full(width, trend)
    embedding = Embedding(lags, tuple(i for i in range(width) if not trending[i]), timed, automatic)

    defaults: dict[str, Any] = {"robust": False}
    if automatic and "search" not in options:  # A search would take longer than all the rest.
        defaults |= {"l1": 0.0, "steps": 45}

    def regression(x: np.ndarray, y: np.ndarray) -> Model:
        terms = _default_dictionary(x.shape[1]) if kernel is None else kernel
        with in_float64():
            return fit(x, y, terms, key=key, **defaults | options)

    if automatic:
        forms = [embedding]
        if trend is None and trending.any() and record.length >= _LONG:
            forms.append(embedding._replace(levels=tuple(range(width))))
        with one_thread():
            rule, seasons, rows = _chosen(record, forms, read, regression, kernel is not None)
    else:
        rule, seasons, rows = _at_delay(record, embedding, regression), None, lags
    if rule:
        gaps = np.array([f(read.gaps) for f in (np.min, usual_gap, np.max)]) if timed else None
        limits = limits_of(record, rule.embedding.levels)
        rule = dataclasses.replace(rule, limits=limits, gaps=gaps).with_rounding()
    return Forecaster(rule, seasons, rows, read.schema, read.input_schema, read.bars)


def _ignores_the_clocks(read: Series) -> bool:
    """Whether a series in a time zone, with several rows a day, has no daily or weekly season."""
    on_calendar = read.days is not None and read.gaps is None
    if not (on_calendar and zone_of(read.labels) and read.cycles[0] > 1):
        return False
    with one_thread():
        return {*read.cycles[:2]}.isdisjoint(fit_seasons(read).periods)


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


def _at_delay(record: Record, embedding: Embedding, regression: Regression) -> Rule:
    """The rule that `fit` learns. Its kernel and ridge, refitted without each fold, give σ."""
    model = regression(*record.examples(embedding))
    ridge = model.ridge
    centres, weights, nugget = jax.device_get((ridge.x, ridge.weights, ridge.nugget))
    stretches = Stretches(_latest(record), embedding)
    nodes = spread_out(centres, _CALIBRATION_CENTRES)
    basis = Basis(model.x_shift, model.x_scale, 0, model.kernel, nodes)
    ridges = np.array([np.mean(nugget) / len(stretches.record.targets(embedding.lags))])
    with one_thread():
        spread = stretches.spread(tuned(stretches, embedding, basis, ridges, range(FOLDS)))
    arrays = centres, weights * model.y_scale, model.y_shift, model.x_shift, model.x_scale
    return Rule(model.kernel, *arrays, tuple(embedding), spread=spread)


def _chosen(
    record: Record, forms: list[Embedding], read: Series, regression: Regression, insist: bool
) -> tuple[Rule | None, Seasons | None, int]:
    """The best rule, the kernels on time, or both; and the rows that they read.

    A later one of `forms` must beat the first by a wide margin.
    """
    whole, record = record, _latest(record)
    reach = max(lags for lags in LAGS if lags <= max(2, record.length // 4))
    tests = [Stretches(record, form._replace(lags=reach)) for form in forms]
    found = [best_rule(test, lambda z, y: regression(z, y).kernel, insist) for test in tests]
    at = int(np.argmin([f.loss + _LEVELS_GAIN * i if f else np.inf for i, f in enumerate(found)]))
    stretches, best, dated = tests[at], found[at], read.days is not None
    if best and (insist or best.loss < _EXACT or (not dated and is_curved(stretches, best))):
        return _rule_of(best, stretches), None, best.memory
    seasons = fit_seasons(read._replace(stack=whole.rows.reshape(read.stack.shape)))
    rows = min(record.length, LONGEST - SPARE)
    if best is None:
        return None, seasons, rows
    known = np.concatenate(seasons.known(read))[-len(record.rows) :]
    unusual = {*seasons.periods} - {*read.cycles, *USUAL_PERIODS}
    lead = rule_lead(stretches, best, seasons, known)
    lead += _HINDSIGHT * bool(unusual) - _LUCK / len(record.rows)
    if lead <= -_CLOSE:
        return None, seasons, rows
    rule, memory = _rule_of(best, stretches), best.memory
    return (rule, None, memory) if lead > _CLOSE else (rule, seasons, max(memory, rows))


def _rule_of(proposal: Proposal, stretches: Stretches) -> Rule:
    basis, kernel = proposal.basis, proposal.basis.kernel
    powers, weights = np.split(proposal.weights[-1], [basis.monomials])
    if isinstance(kernel, float):
        with in_float64():
            kernel = jax.device_get(Dictionary([kernels.Gaussian(kernel)]))
    arrays = basis.centres, weights, powers[0], basis.shift, basis.scale
    powers = powers * (np.arange(len(powers)) > 0)[:, None]  # The constant is the drift.
    form, spread = tuple(proposal.embedding), stretches.spread(proposal)
    return Rule(kernel, *arrays, form, basis.degree, powers, noise=proposal.noise, spread=spread)
