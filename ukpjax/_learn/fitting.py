"""Regression with a kernel that is learned, pruned and calibrated without tuning."""

import dataclasses
import math
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax import kernels
from ukpjax._door import (
    as_floats,
    check_choice,
    check_count,
    check_key,
    check_loss,
    check_not_negative,
    check_positive,
    described_examples,
    is_concrete,
)
from ukpjax._learn.held_out import LOOSEST_TOL, solved_iteratively
from ukpjax._learn.losses import Loss, marginal_likelihood, rho
from ukpjax._learn.model import Model, stacked_path
from ukpjax._learn.precision import working_dtype
from ukpjax._learn.ridge import solve_memory
from ukpjax._learn.scores import Scorer
from ukpjax._learn.search import CRITERIA, Search, most_candidates
from ukpjax._learn.solution import LeftOut, solved
from ukpjax._learn.step import Optimizer, check_optimizer
from ukpjax._learn.trainer import Trainer
from ukpjax._learn.trial import first_trial
from ukpjax._learn.units import shift_and_scale, standardised
from ukpjax._linalg.devices import check_memory, device_memory, device_of
from ukpjax._linalg.programs import compiled
from ukpjax._progress import progress_bar
from ukpjax.kernels import Dictionary, Kernel, trainable
from ukpjax.kernels._base import as_kernel
from ukpjax.solvers import Cholesky, Iterative, Nystrom

_MOST_TERMS_FOR_EXACT_SEARCH = 10
_SCREENED_ROWS = 1024
_SCORED_ROWS = 4096  # Where all the rows are too many to factor.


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
    optimizer: Optimizer | None = None,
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
        optimizer: An optax optimiser in place of Adam. It sees the parameters as flat vectors, and
            starts afresh for the path and for each refit, where its updates are also scaled by a
            cosine from 2 to 0. Build it once: each new optimiser object is compiled anew.
        steps: Steps in the warm-up and in each refit. Each penalty gets a quarter as many.
        batch_size: Rows in a batch. The winner's last refit draws on four times as many.
        rank: Score and solve with this many Nyström landmarks, in time and memory linear in n.
            By default both are exact.
        memory_limit: Bytes that an exact fit may need; by default, the device's memory. Past it,
            subsets are scored on a sample of the rows, all rows are fitted by conjugate gradients,
            and held-out rows take the place of leave-one-out.
        progress: Count the subsets scored so far on a progress bar.
    """
    if not is_concrete(x, y, kernel, key):
        raise TypeError("`fit` prunes on the host, so it cannot be traced. Use `learn_kernel`.")
    outputs = as_floats(y, "y").shape[1:]
    x, y, schema, targets = described_examples(x, y)
    dictionary, n = _as_dictionary(kernel, x.shape[1]), len(x)
    _check_search(dictionary, l1, search, criterion)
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
    solver = Cholesky() if rank is None else Nystrom(int(rank))
    dtype, device, scored, iterative = working_dtype(), device_of(x), n, None
    needed, room = solve_memory(solver, n, dtype), memory_limit or device_memory(device)
    if rank is not None:
        check_memory(needed, f"A fit of rank {rank:,} to {n:,} rows", "Lower `rank`.", device)
    elif needed > room:
        iterative = Iterative.within(memory_limit, n, dtype, device, LOOSEST_TOL)
        scored = min(_SCORED_ROWS, math.isqrt(int(room) // solve_memory(solver, 1, dtype)))

    x_shift, x_scale = shift_and_scale(x, schema.eps)
    y_shift, y_scale = shift_and_scale(y, targets.eps)
    if standardize:  # The data say nothing of a constant column, so predictions ignore it.
        x_scale = np.where(x_scale > 0, x_scale, np.inf)
    else:
        x_shift, x_scale = x_shift * dictionary._shiftable(x.shape[1]), np.ones_like(x_scale)
    x = standardised(x, x_shift, x_scale)
    y = standardised(y, y_shift, np.where(y_scale > 0, y_scale, np.inf))
    rng = np.random.default_rng(jax.device_get(jax.random.key_data(key)))
    order = rng.permutation(n)

    def shuffled(count: int) -> tuple[Array, Array]:
        rows = np.resize(order, count)
        return _taken(x, rows), _taken(y, rows)

    start = first_trial(dictionary, shuffled(_SCREENED_ROWS)[0], n)
    padded = shuffled(max(_SCREENED_ROWS, 2 ** (n - 1).bit_length()))
    trainer = Trainer(*padded, n, rng, int(batch_size), (loss, refit), optimizer)
    score = Scorer(solver, *shuffled(scored))
    screen = Scorer(Cholesky(), *shuffled(min(scored, _SCREENED_ROWS)))
    with progress_bar(None, "subsets", progress) as bar:
        searcher = Search(trainer, score, screen, steps, criterion, bar)
        if l1 is not None:
            searcher.at_penalty(start, l1)
        elif search == "path":
            searcher.along_path(start)
        else:
            searcher.over_subsets(start)
    winner, trial = searcher.best
    _check_solved(np.isfinite(winner.code_length))

    if n > batch_size:
        trial = trainer.polished(trial, steps)
    chosen, nugget = trial.settled()
    ridge, left_out, sound = solved(solver, chosen, score.x, score.y, np.asarray(nugget))
    if iterative is not None:
        ridge, left_out, sound = solved_iteratively(
            iterative, chosen, *shuffled(n), nugget, left_out
        )
    left_out, sound = jax.device_get((left_out, sound))
    _check_solved(sound)
    if ridge._float64 and device_of(ridge).platform == "cpu":
        ridge = jax.device_get(ridge)  # In NumPy they keep their digits through 32-bit mode.
    size = most_candidates(len(chosen.terms), search if l1 is None else None)
    return Model(
        chosen,
        stacked_path([candidate for candidate, _ in searcher.found], size),
        dataclasses.replace(ridge, kernel=chosen),
        x_shift,
        x_scale,
        (y_shift + y_scale * left_out.intercept).reshape(outputs),
        y_scale.reshape(outputs),
        _calibration(left_out).reshape(outputs),
        schema,
    )


def check_standardised(kernel: Kernel | None, standardize: bool) -> None:
    """Refuse a default dictionary on inputs in their own units, which its lengthscales miss."""
    if kernel is None and not standardize:
        raise ValueError(
            "The default dictionary needs standardised x. With `standardize=False`, pass a "
            "`kernel` whose lengthscales suit the data's own units."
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


def _check_solved(sound: Any) -> None:
    if not sound:
        raise ValueError(
            "No subset of `kernel` gave a positive definite Gram matrix. Check that its terms "
            "are valid kernels, and finite on standardised x."
        )


def _taken(values: Any, rows: np.ndarray) -> Array:
    """These rows on the device, in the working precision."""
    if isinstance(values, np.ndarray):
        return jax.device_put(values[rows].astype(working_dtype()))
    return _gathered(values, rows)


@compiled
def _gathered(values: Array, rows: Any) -> Array:
    return values[rows].astype(working_dtype())


def _calibration(left_out: LeftOut) -> Float[np.ndarray, " k"]:
    """The least scale at which leave-one-out z-scores have variance ≤ 1 and 95% lie in ±1.96."""
    z = np.abs(left_out.residuals.astype(float)) / np.sqrt(left_out.variances)[:, None]
    tail = np.quantile(z, 0.95, axis=0, method="higher") / 1.96
    return np.maximum(np.sqrt(np.mean(z**2, axis=0)), tail)
