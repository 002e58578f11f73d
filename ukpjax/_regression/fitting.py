"""Regression with a kernel that is learned, pruned and calibrated without tuning."""

from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax._door import as_floats, check_key, check_not_negative, fetched, is_concrete, warn
from ukpjax._flows.losses import Loss
from ukpjax._flows.precision import in_float64, smallest_nugget, working_dtype
from ukpjax._flows.proximal import Optimizer
from ukpjax._flows.units import namespace
from ukpjax._linalg.threads import one_thread
from ukpjax._progress import progress_bar
from ukpjax._regression.calibration import Calibration
from ukpjax._regression.flow import is_ours
from ukpjax._regression.model import Model
from ukpjax._regression.preparation import Prepared, prepared
from ukpjax._regression.settings import Settings, as_dictionary
from ukpjax._regression.stages import Problem, assembled, error_bars, learned, solution
from ukpjax._regression.standardising import layout_of, standardised_rows
from ukpjax.kernels import Dictionary, Kernel
from ukpjax.kernels._base import within
from ukpjax.kernels._defaults import SMOOTH_ROWS, default_terms
from ukpjax.kernels._levels import with_levels
from ukpjax.kernels._measured import is_measured
from ukpjax.kernels._units import states_units

_SMALL = 2048  # Rows up to which the host's BLAS gains nothing from threads.
_NOISE_SHARE = 0.03  # Of the errors' variance. With less, the gaps between rows limit a fit.
_WORTH = 0.8  # Of the error. A smaller gain from float64 may be luck.
_ROUGH_THETA = 0.03  # Where rough terms start in float64. From 0.001 they do as well.


def fit(
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    kernel: Kernel | None = None,
    *,
    key: PRNGKeyArray,
    sample_weight: Float[ArrayLike, " n"] | None = None,
    noise: ArrayLike | None = None,
    robust: bool = True,
    standardize: bool = True,
    l1: float | None = None,
    search: Literal["path", "exact"] = "path",
    criterion: Literal["mdl", "rho"] = "mdl",
    loss: Loss | None = None,
    refit: Loss | None = None,
    optimizer: Optimizer | None = None,
    steps: int = 120,
    batch_size: int = 256,
    rank: int | None = None,
    memory_limit: int | None = None,
    progress: bool = False,
) -> Model:
    """Learn a sparse kernel for regression, and return it as a calibrated predictor.

    One run of Sparse Kernel Flows trains θ, the terms' parameters and the noise. Of the subsets
    that its proximal step leaves, the one with the shortest code is refitted. Leave-one-out then
    chooses the ridge and scales the error bars. If rounding is all that limits the fit, it is
    repeated in float64. Under `jit` or `vmap` it takes numeric arrays as they are.

    Args:
        x: Inputs, one row each: an array, or a data frame with categories, dates and gaps.
        y: Targets, (n,) or (n, k), with one kernel for all. A missing one is skipped.
        kernel: A `Dictionary` to choose from, or one kernel to tune. It reads standardised x,
            unless it holds a period, a frozen length, a network, operators or code of your own.
        sample_weight: A row's noise variance is divided by this, and 0 drops it. Error bars are
            those of a row of mean weight, or of weight 1 if `noise` is given. A `loss` of your own
            is not told the weights, but the last solve uses them.
        noise: The noise's standard deviation in y's units, or one for each output. 0 interpolates.
        robust: Merge repeated rows, set a lone slip in y aside, and learn how the noise varies.
        standardize: False leaves x in its own units, whatever the `kernel`.
        l1: One penalty, as in `learn_kernel`, in place of the search. 0 keeps every term.
        search: `"path"` drops one term after another. `"exact"` tries every subset of up to 10.
        criterion: `"mdl"` minimises `Candidate.code_length`, and `"rho"` its `rho_length`.
        loss: What the flow descends at first, or under `l1`: `(kernel, x, y, *, nugget)`. The
            default joins ρ with the batch's code length and the error on its half.
        refit: What it descends after that. The default is the same.
        optimizer: In place of Adam. It sees flat vectors, and a falling pace scales its updates.
        steps: Steps before any term is dropped. The later stages take theirs in proportion.
        batch_size: Rows in a batch. On many rows, the last refit takes four times as many.
        rank: Solve with this many Nyström landmarks, in time and memory linear in n.
        memory_limit: Bytes that an exact fit may need; by default, the device's. Past it, the rows
            are fitted by conjugate gradients, and held-out ones take the place of leave-one-out.
    """
    options = loss, refit, optimizer, steps, batch_size, rank, memory_limit, progress
    settings = Settings(robust, standardize, l1, search, criterion, *options)
    settings.check(kernel)
    check_key(key)
    given = None if kernel is None else as_dictionary(kernel)._for_rows(x)
    scaled = standardize and not (given is not None and states_units(given))
    checked = robust and (noise is None or (is_concrete(noise) and bool(np.any(fetched(noise)))))
    table = prepared(x, y, sample_weight, given, scaled=scaled, merged=robust, checked=checked)
    declared, seed = _declared(noise, table), jax.random.key_data(key)
    problem = _posed(table, given, declared, settings)
    if problem.layout.groups < table.y.shape[1] and is_concrete(table.y, noise):
        _warn_of_sharing(table, declared)

    model, bars = _fitted(problem, seed)
    if _is_limited_by_rounding(problem, bars):
        return _in_double(problem, given, declared, jax.device_get(seed), bars) or model
    return model


def _fitted(problem: Problem, seed: Any) -> tuple[Model, Calibration]:
    """The pure function of arrays."""
    whole = taught = problem.rows.sample(problem.layout.size)
    lesson = problem
    if _has_many_classes(problem):
        lesson = problem._replace(rows=problem.rows.mixed())
        taught = lesson.rows.sample(problem.layout.size)
    shown = problem.settings.progress
    with progress_bar(None, "subsets", shown) as bar, one_thread(len(whole.x) <= _SMALL):
        winner, path = learned(lesson, taught, seed, bar)
        found = solution(problem, whole, winner.kernel, winner.nuggets)
        bars = error_bars(problem, whole, winner.kernel, found, winner.scales)
    return assembled(problem, winner.kernel, path, found, bars), bars


def _has_many_classes(problem: Problem) -> bool:
    """Whether y marks them, and neither a declared noise nor a user's loss needs it as it is."""
    y, noise = problem.table.y, problem.rows.noise
    free = is_concrete(noise) and all(map(is_ours, problem.settings.losses))
    return free and y.shape[1] > 2 and _marks_classes(y) and bool(np.isnan(noise).all())


def _marks_classes(y: Any) -> bool:
    return is_concrete(y) and len(np.unique(fetched(y))) <= 2


def _posed(table: Prepared, given: Any, declared: Any, settings: Settings) -> Problem:
    width, levels = table.x.shape[1], table.levels
    apart = settings.robust and not _marks_classes(table.y)  # The errors of classes are alike.
    apart = apart or not is_concrete(declared) or not np.isnan(declared).all()
    apart = apart and all(map(is_ours, settings.losses))
    layout = layout_of(table, settings.rank, settings.memory_limit, apart)
    terms = default_terms(len(table.y), width, len(levels.columns)) if given is None else given
    dictionary: Dictionary = with_levels(terms, levels, width)
    rows = standardised_rows(table, dictionary, layout.groups, declared)
    return Problem(table, dictionary, given is not None, layout, rows, settings)


def _is_limited_by_rounding(problem: Problem, bars: Calibration) -> bool:
    """Whether the least nugget that float32 allows is what the errors consist of."""
    layout, dtype = problem.layout, working_dtype()
    if dtype == np.float64 or not is_concrete(bars) or layout.solver.thin or layout.iterative:
        return False
    if not problem.given and len(problem.rows.y) <= SMOOTH_ROWS:
        return False
    least = bars.spread.nugget < 20 * smallest_nugget(layout.size, dtype)
    return bool(np.any(least & (bars.noise_share > _NOISE_SHARE) & (bars.error > 0)))


def _in_double(
    problem: Problem, given: Any, declared: Any, seed: Any, single: Calibration
) -> Model | None:
    """The fit in float64, if it is clearly better, inside a model that is valid in float32 too."""
    table = problem.table._replace(x=jax.device_get(problem.table.x))
    with in_float64():
        double = _posed(table, given, declared, problem.settings)
        if double.layout.iterative or double.layout.groups != problem.layout.groups:
            return None
        if given is None:  # Only smooth terms have eigenvalues that float32 loses.
            double = double._replace(dictionary=_smooth_first(double.dictionary))
        precise, bars = _fitted(double, seed)
    gains = bars.error < _WORTH * single.error
    if is_measured(double.dictionary):  # See `solved`.
        gains |= bars.spread.nugget < single.spread.nugget / 100
    if not gains.any() or (~gains & (_WORTH * bars.error > single.error)).any():
        return None
    trained = precise.kernel, precise._path, precise._ridge.nugget
    arrays, rest = eqx.partition(trained, eqx.is_array)
    kernel, path, nuggets = eqx.combine(jax.device_get(jax.device_put(arrays)), rest)  # In float32.
    whole, nuggets = problem.rows.sample(problem.layout.size), np.atleast_1d(nuggets)
    found = solution(problem, whole, kernel, nuggets)
    bars = error_bars(problem, whole, kernel, found, np.zeros_like(nuggets))
    return assembled(problem, kernel, path, found, bars)._with(precise)


def _smooth_first(dictionary: Dictionary) -> Dictionary:
    """With light rough terms, which would else take all the weight early on."""
    smooth = [all(k._derivatives == np.inf for k in within(term)) for term in dictionary.terms]
    return eqx.tree_at(lambda k: k.raw_theta, dictionary, np.where(smooth, 1, _ROUGH_THETA))


def _warn_of_sharing(table: Prepared, declared: np.ndarray) -> None:
    """Say what is lost where several outputs share one factor."""
    lost, partial_rows = [], np.isnan(table.y).any(axis=1)
    if (declared > 0).any():
        lost += ["one noise level, relative to their spreads, so `noise` is averaged over them"]
    if partial_rows.any():
        lost += [f"their rows, so the other targets of {table.named(partial_rows)} are skipped too"]
    for text in lost:
        warn(f"These outputs share {text}. To keep them apart, fit one at a time.", UserWarning)


def _declared(noise: Any, table: Prepared) -> Float[Any, " k"]:
    """Each output's declared standard deviation, or NaN."""
    if noise is None:
        return np.full(table.y.shape[1], np.nan)
    noise = fetched(as_floats(noise, "noise")).astype(float)
    if noise.shape not in ((), table.outputs):
        raise ValueError(
            f"`noise` has shape {noise.shape}. Pass a standard deviation, or one for each output. "
            "For one for each row, pass `noise=1` and `sample_weight=1 / deviations**2`."
        )
    check_not_negative(noise, "noise")
    return namespace(noise).broadcast_to(noise, table.outputs).ravel()
