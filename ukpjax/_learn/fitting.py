"""Regression with a kernel that is learned, pruned and calibrated without tuning."""

from typing import Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax import kernels
from ukpjax._door import (
    as_examples,
    as_floats,
    check_choice,
    check_count,
    check_key,
    check_loss,
    check_not_negative,
    check_positive,
    is_concrete,
)
from ukpjax._learn.losses import Loss, marginal_likelihood, rho
from ukpjax._learn.model import Model
from ukpjax._learn.ridge import check_exact_fits
from ukpjax._learn.search import CRITERIA, Search
from ukpjax._learn.solvers import Exact, LowRank, Solution
from ukpjax._learn.trial import Trainer, first_trial, with_terms
from ukpjax._learn.units import shift_and_scale
from ukpjax._progress import progress_bar
from ukpjax.kernels import Dictionary, Kernel, trainable
from ukpjax.kernels._base import as_kernel

_MOST_TERMS_FOR_EXACT_SEARCH = 10
_LAST_BATCH = 4  # The winner's last refit takes batches this many times larger.


def fit(
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    kernel: Kernel | None = None,
    *,
    key: PRNGKeyArray,
    standardize: bool = True,
    l1: float | None = None,
    search: Literal["path", "exact"] = "path",
    criterion: Literal["mdl", "rho"] = "mdl",
    loss: Loss = rho,
    refit: Loss = marginal_likelihood,
    steps: int = 75,
    batch_size: int = 256,
    rank: int | None = None,
    memory_limit: int | None = None,
    progress: bool = False,
) -> Model:
    """Learn a sparse kernel for regression, and return it as a calibrated predictor.

    It standardises each column of x and y, runs Sparse Kernel Flows under a rising L1 penalty,
    refits each subset of terms that appears and those that dropping terms leads to, and keeps the
    one with the shortest description. Leave-one-out residuals then choose the ridge and scale the
    error bars. It computes in float32, or in float64 inside `jax.enable_x64()`, which noise-free
    data need.

    Args:
        x: Inputs, one row each.
        y: Targets, (n,) or (n, k). The outputs share one kernel.
        kernel: A `Dictionary` to choose from, or one kernel to tune. Its parameters are starting
            values on standardised x. The default holds linear, Gaussian, Matérn and rational
            quadratic terms with a lengthscale for each column.
        key: Decides the batches and the landmarks.
        standardize: False leaves x in its own units, for a `kernel` whose periods or
            lengthscales you know in those.
        l1: One penalty, as in `learn_kernel`, in place of the search. 0 keeps every term.
        search: `"path"` follows the L1 path. `"exact"` tries every subset of up to 10 terms.
        criterion: `"mdl"` minimises `Candidate.code_length`. `"rho"` minimises
            `Candidate.rho_length`, and so always picks one term if there are 8 rows or more.
        loss: What the L1 path descends: a function `(kernel, x, y, *, nugget)`.
        refit: What each subset's parameters and nugget then minimise. The default is the data's
            share of the code length; `rho` makes the whole fit Kernel Flows.
        steps: Steps in the warm-up and in each refit. Each penalty gets a quarter as many.
        batch_size: Rows in a batch. The winner's last refit takes four times as many.
        rank: Score and solve with this many Nyström landmarks, in time and memory linear in n.
            By default both are exact.
        memory_limit: Bytes that an exact fit may need; by default, the device's memory.
        progress: Count the subsets scored so far on a progress bar.
    """
    if not is_concrete(x, y, kernel, key):
        raise TypeError("`fit` prunes on the host, so it cannot be traced. Use `learn_kernel`.")
    y = as_floats(y, "y")
    outputs = y.shape[1:]
    x, y = (np.asarray(rows, np.float64) for rows in as_examples(x, y))
    dictionary = _as_dictionary(kernel, x.shape[1])
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    _check_search(dictionary, l1, search, criterion)
    check_key(key)
    check_loss(loss)
    check_loss(refit, "refit")
    if kernel is None and not standardize:
        raise ValueError("The default dictionary needs standardised x. Pass a `kernel`.")
    check_count(steps, "steps")
    check_count(batch_size, "batch_size", minimum=2)
    if memory_limit is not None:
        check_positive(memory_limit, "memory_limit")
    if rank is None:
        check_exact_fits(len(x), dtype, memory_limit)
    else:
        check_count(rank, "rank", minimum=2)

    (x_shift, x_scale), (y_shift, y_scale) = shift_and_scale(x), shift_and_scale(y)
    if standardize:  # The data say nothing of a constant column, so predictions ignore it.
        x_scale = np.where(x_scale > 0, x_scale, np.inf)
    else:
        x_shift, x_scale = x_shift * dictionary._shiftable(x.shape[1]), np.ones_like(x_scale)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    order = rng.permutation(len(x))
    x = ((x[order] - x_shift) / x_scale).astype(dtype)
    y = ((y[order] - y_shift) / np.where(y_scale > 0, y_scale, 1)).astype(dtype)

    trainer = Trainer(x, y, rng, batch_size, (loss, refit))
    solver = Exact(x, y) if rank is None else LowRank(x, y, rank)
    with progress_bar(None, "subsets", progress) as bar:
        searcher = Search(trainer, solver, steps, criterion, bar)
        if l1 is not None:
            searcher.at_penalty(first_trial(dictionary, x), l1)
        elif search == "path":
            searcher.along_path(first_trial(dictionary, x))
        else:
            searcher.over_subsets(first_trial(dictionary, x))
    winner, trial = searcher.best
    if not np.isfinite(winner.code_length):
        raise ValueError(
            "No subset of `kernel` gave a positive definite Gram matrix. Check that its terms "
            "are valid kernels, and finite on standardised x."
        )

    # Small batches hold few near neighbours, and so mistake fine structure for noise.
    survivors = trial.pruned()
    if len(x) > batch_size:
        trainer = Trainer(x, y, rng, _LAST_BATCH * batch_size, (refit, refit))
        survivors = trainer.refit(survivors, -(-2 * steps // 3))
    pruned, nugget = survivors.settled()
    solution = solver.solve(pruned, float(nugget))
    return Model(
        _in_place(pruned, winner.kernel),
        tuple(candidate for candidate, _ in searcher.found),
        solution.ridge,
        x_shift,
        x_scale,
        y_shift.reshape(outputs),
        y_scale.reshape(outputs),
        _calibration(solution).reshape(outputs),
    )


def default_dictionary(width: int) -> Dictionary:
    """Terms from linear to rough. Standardised rows lie about √width apart."""
    scales = np.full(width, width**0.5)
    return Dictionary(
        [
            kernels.Linear(),
            kernels.Gaussian(2 * scales),
            kernels.Gaussian(scales / 2),
            kernels.RationalQuadratic(scales),
            kernels.Matern52(width**0.5),
            kernels.Matern32(scales),
            kernels.Matern12(2 * scales),
        ]
    )


def _as_dictionary(kernel: Kernel | None, width: int) -> Dictionary:
    if kernel is None:
        return default_dictionary(width)
    kernel = as_kernel(kernel)
    # With θ frozen, the sum is one fixed mixture and there is nothing to select.
    if not isinstance(kernel, Dictionary) or trainable(kernel).raw_theta is not True:
        return Dictionary([kernel])
    if not np.any(kernel.theta):
        raise ValueError("`kernel` has every θ at 0. Give at least one term a weight.")
    return kernel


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


def _in_place(pruned: Dictionary, whole: Dictionary) -> Dictionary:
    """`whole` with its surviving terms and weights replaced by those of `pruned`."""
    theta, terms = np.zeros_like(whole.theta), list(whole.terms)
    for place, weight, term in zip(
        np.flatnonzero(whole.theta), pruned.theta, pruned.terms, strict=True
    ):
        theta[place], terms[place] = weight, term
    return with_terms(whole, terms, theta)


def _calibration(solution: Solution) -> Float[np.ndarray, " k"]:
    """The least scale at which leave-one-out z-scores have variance ≤ 1 and 95% lie in ±1.96."""
    z = np.abs(solution.residuals.astype(float)) / np.sqrt(solution.variances)[:, None]
    tail = np.quantile(z, 0.95, axis=0, method="higher") / 1.96
    return np.maximum(np.sqrt(np.mean(z**2, axis=0)), tail)
