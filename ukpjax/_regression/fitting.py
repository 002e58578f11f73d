"""Regression with a kernel that is learned, pruned and calibrated without tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax._door import (
    as_floats,
    check_choice,
    check_count,
    check_key,
    check_loss,
    check_not_negative,
    check_positive,
    host_rng,
    is_concrete,
    warn,
)
from ukpjax._flows.losses import Loss, marginal_likelihood, rho
from ukpjax._flows.sample import padded_size
from ukpjax._flows.step import Optimizer, check_optimizer
from ukpjax._linalg.programs import ahead
from ukpjax._progress import progress_bar
from ukpjax._regression.defaults import default_dictionary
from ukpjax._regression.model import Model, stacked_path
from ukpjax._regression.outliers import could_sway, suspects, wild
from ukpjax._regression.preparation import Prepared, prepared
from ukpjax._regression.rounds import Outcome, Round, check_solved, layout_of, predictions
from ukpjax._regression.search import CRITERIA, Search, most_candidates
from ukpjax._regression.trainer import are_ours
from ukpjax._regression.trial import first_trial
from ukpjax.kernels import Dictionary, Kernel, trainable
from ukpjax.kernels._base import as_kernel
from ukpjax.kernels._levels import with_levels

_MOST_TERMS_FOR_EXACT_SEARCH = 10
_ROUNDS = 4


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
    loss: Loss = rho,
    refit: Loss = marginal_likelihood,
    optimizer: Optimizer | None = None,
    steps: int = 75,
    batch_size: int = 256,
    rank: int | None = None,
    memory_limit: int | None = None,
    progress: bool = False,
) -> Model:
    """Learn a sparse kernel for regression, and return it as a calibrated predictor.

    It standardises each column of x and y, runs Sparse Kernel Flows under a rising L1 penalty,
    refits subsets of terms that appear and those that dropping terms leads to, and keeps the
    one with the shortest description. Leave-one-out residuals then choose the ridge and scale the
    error bars. It computes in float32, or in float64 inside `jax.enable_x64()`, which noise-free
    data need.

    Args:
        x: Inputs, one row each: an array, or a data frame that may hold categories, text and
            dates. Either may have missing values.
        y: Targets, (n,) or (n, k). The outputs share one kernel, and up to 8 get a noise level
            each. A missing target is skipped, with a warning.
        kernel: A `Dictionary` to choose from, or one kernel to tune. Its parameters are starting
            values on standardised x. The default holds linear, radial, projected and additive
            terms.
        key: Decides the batches and the landmarks.
        sample_weight: How much each row counts: its noise variance is divided by this, and 0 drops
            it. Error bars are those of a row of mean weight, or of weight 1 if `noise` is given.
            A `loss` or `refit` of your own is not told the weights, but the last solve uses them.
        noise: The noise's standard deviation in y's units, or one for each output, if you know it.
            0 interpolates. By default it is learned.
        robust: Merge repeated rows, leave out wild targets with a warning, and learn how the noise
            differs between outputs and varies with the input. False takes the rows as they are,
            with one noise level.
        standardize: False leaves x in its own units, for a `kernel` whose periods or
            lengthscales you know in those.
        l1: One penalty, as in `learn_kernel`, in place of the search. 0 keeps every term.
        search: `"path"` follows the L1 path. `"exact"` tries every subset of up to 10 terms.
        criterion: `"mdl"` minimises `Candidate.code_length`. `"rho"` minimises
            `Candidate.rho_length`, and so always picks one term if there are 8 rows or more.
        loss: What the L1 path descends: a function `(kernel, x, y, *, nugget)`.
        refit: What each subset's parameters and nugget then minimise. The default is the data's
            share of the code length; `rho` makes the whole fit Kernel Flows.
        optimizer: An optax optimiser in place of Adam. It sees the parameters as flat vectors, and
            starts afresh for the path and for each refit, where its updates are also scaled by a
            cosine from 2 to 0. Build it once: each new optimiser object is compiled anew.
        steps: Steps in the warm-up and in each refit. Each penalty gets a quarter as many. The
            default dictionary is searched with fewer, in proportion.
        batch_size: Rows in a batch. The winner's last refit draws on up to four times as many.
        rank: Score and solve with this many Nyström landmarks, in time and memory linear in n.
            By default both are exact.
        memory_limit: Bytes that an exact fit may need; by default, the device's memory. Past it,
            subsets are scored on a sample of the rows, all rows are fitted by conjugate gradients,
            and held-out rows take the place of leave-one-out.
        progress: Count the subsets scored so far on a progress bar.
    """
    if not is_concrete(x, y, kernel, key, sample_weight, noise):
        raise TypeError("`fit` prunes on the host, so it cannot be traced. Use `learn_kernel`.")
    given = None if kernel is None else _as_dictionary(kernel)
    check_key(key)
    check_loss(loss)
    check_loss(refit, "refit")
    if optimizer is not None:
        check_optimizer(optimizer)
    check_standardised(kernel, standardize)
    check_count(steps, "steps")
    check_count(batch_size, "batch_size", minimum=2)
    if memory_limit is not None:
        check_positive(memory_limit, "memory_limit")
    if rank is not None:
        check_count(rank, "rank", minimum=2)
    table = prepared(x, y, sample_weight, given, standardize=standardize, merged=robust)
    width, levels, declared = table.x.shape[1], table.levels, _declared(noise, table)
    # Columns of two values are classes, whose errors are alike.
    apart = (robust and len(np.unique(table.y)) > 2) or noise is not None
    layout = layout_of(table, rank, memory_limit, apart and are_ours((loss, refit)))
    if layout.groups < len(declared):
        _warn_of_sharing(table, declared)
    rows = padded_size(len(table.y))  # Tables that share programs share the dictionary too.
    terms = default_dictionary(width, len(levels.columns), rows) if given is None else given
    dictionary = with_levels(terms, levels, width)
    _check_search(dictionary, l1, search, criterion)
    rng = host_rng(key)
    order = rng.permutation(len(table.y))

    def fitted(excluded: np.ndarray, before: Outcome | None, bar: Any) -> Outcome:
        """A fit without the `excluded` targets. It keeps the terms that were chosen `before`."""
        rows = Round(table, layout, order, excluded, declared)
        trainer = rows.trainer(rng, int(batch_size), (loss, refit), optimizer)
        if before is None:
            score, screen = rows.scorers()
            searcher = Search(
                trainer, score, screen, steps, criterion, bar, thorough=given is not None
            )
            start = first_trial(dictionary, screen.sample.x, rows.n, rows.noise)
            with ahead():
                trainer.rehearse(start)
                score.start([start])
                rows.solved(start)
            searcher.run(start, search, l1)
            winner, trial = searcher.best
            check_solved(np.isfinite(winner.code_length))
            size = most_candidates(len(dictionary.terms), search if l1 is None else None)
            path = stacked_path([candidate for candidate, _ in searcher.found], size)
        else:
            trial, path = before.trial, before.model._path
        if rows.n > batch_size or before is not None:
            trial = trainer.polished(trial, steps, blended=robust and noise is None)
        return rows.outcome(trial, path, varying=robust)

    with progress_bar(None, "subsets", progress) as bar:
        outcome, excluded = _without_wild(table, robust & (declared != 0), partial(fitted, bar=bar))
    if excluded.any():
        warn(
            f"`y` is wild in {table.named(excluded.any(axis=1))}: far from what the other rows "
            "predict. The fit leaves those targets out. If they are right, pass `robust=False`.",
            UserWarning,
        )
    return outcome.model


def _without_wild(
    table: Prepared, judged: np.ndarray, fitted: Callable[[np.ndarray, Outcome | None], Outcome]
) -> tuple[Outcome, np.ndarray]:
    """Leave wild targets of the `judged` outputs out, and take tame ones back, in rounds."""
    excluded = suspects(table.y) & judged[None]
    outcome, earlier = fitted(excluded, None), {}
    for left in reversed(range(_ROUNDS if judged.any() else 0)):
        earlier[excluded.tobytes()] = outcome
        mean, std = predictions(outcome, table)
        found = wild(table.y, mean, std, excluded) & judged[None]
        if not left:  # No round is left to confirm a new suspicion.
            found &= excluded
        # A wild row may have swayed the choice of terms. The lack of a tame one has not.
        before, excluded = None if could_sway(table.y, mean, found, excluded) else outcome, found
        if found.tobytes() in earlier:
            return earlier[found.tobytes()], found
        outcome = fitted(found, before)
    return outcome, excluded


def _warn_of_sharing(table: Prepared, declared: np.ndarray) -> None:
    """Say what is lost where several outputs share one factor."""
    remedy = "To keep the outputs apart, fit them one at a time."
    if (declared > 0).any():
        warn(
            "These outputs share one noise level, relative to their spreads, so `noise` is "
            f"averaged over them. {remedy}",
            UserWarning,
        )
    if (partial_rows := np.isnan(table.y).any(axis=1)).any():
        warn(
            "These outputs share their rows, so the other targets of "
            f"{table.named(partial_rows)} are skipped too. {remedy}",
            UserWarning,
        )


def _declared(noise: Any, table: Prepared) -> Float[np.ndarray, " k"]:
    """Each output's declared standard deviation, or NaN."""
    if noise is None:
        return np.full(table.y.shape[1], np.nan)
    noise = np.asarray(jax.device_get(as_floats(noise, "noise")), np.float64)
    if noise.shape not in ((), table.outputs):
        raise ValueError(
            f"`noise` has shape {noise.shape}. Pass a standard deviation, or one for each output. "
            "For one for each row, pass `noise=1` and `sample_weight=1 / deviations**2`."
        )
    check_not_negative(noise, "noise")
    return np.broadcast_to(noise, table.outputs).ravel()


def check_standardised(kernel: Kernel | None, standardize: bool) -> None:
    """Refuse a default dictionary on inputs in their own units, which its lengthscales miss."""
    if kernel is None and not standardize:
        raise ValueError(
            "The default dictionary needs standardised x. With `standardize=False`, pass a "
            "`kernel` whose lengthscales suit the data's own units."
        )


def _as_dictionary(kernel: Kernel) -> Dictionary:
    given: Any = as_kernel(kernel)
    # With θ frozen, or with a `gram` of its own, it is one kernel and there is nothing to select.
    plain = isinstance(given, Dictionary) and type(given).gram is Dictionary.gram
    if not plain or trainable(given).raw_theta is not True:
        return Dictionary([given])
    if not np.any(given.theta):
        raise ValueError("`kernel` has every θ at 0. Give at least one term a weight.")
    return given


def _check_search(dictionary: Dictionary, l1: float | None, search: str, criterion: str) -> None:
    check_choice(search, "search", ["path", "exact"])
    check_choice(criterion, "criterion", CRITERIA)
    if l1 is not None:
        check_not_negative(l1, "l1")
    if search == "exact" and l1 is not None:
        raise ValueError("`l1` has no part in `search='exact'`. Pass one or the other.")
    if search == "exact" and (count := len(dictionary.terms)) > _MOST_TERMS_FOR_EXACT_SEARCH:
        raise ValueError(
            f"`search='exact'` would refit {2**count - 1:,} subsets of {count} terms. "
            f"Give at most {_MOST_TERMS_FOR_EXACT_SEARCH} terms, or use `search='path'`."
        )
