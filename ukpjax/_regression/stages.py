"""The stages of `fit` after its door, as functions of arrays that can all be traced."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ukpjax._door import fetched, is_concrete
from ukpjax._flows.precision import smallest_nugget, working_dtype
from ukpjax._flows.sample import Sample
from ukpjax._linalg.programs import ahead, effort_for, is_traced
from ukpjax._regression.calibration import Calibration, calibrated
from ukpjax._regression.flow import ADAM, POOL, RATE, Flow
from ukpjax._regression.model import Candidate, Model
from ukpjax._regression.path import Path, Position, origin
from ukpjax._regression.preparation import Prepared
from ukpjax._regression.settings import Settings
from ukpjax._regression.solution import Solution, solved, solved_iteratively
from ukpjax._regression.standardising import Layout, Rows
from ukpjax.kernels import Dictionary, trainable
from ukpjax.kernels._units import states_units

_SCORED_ROWS = 2048  # The most on which subsets are scored.
_TRIED_ROWS = 512  # The same for starts.
_PADDED_ROWS = 1024  # Tables of up to this many share their training program.
_MOST_HELD = 2000
_NOISE_FREE = 1e-5  # A nugget below which batches of neighbours fall short.


class Problem(NamedTuple):
    """All that the stages read. `given` says whether the dictionary is the user's."""

    table: Prepared
    dictionary: Dictionary
    given: bool
    layout: Layout
    rows: Rows
    settings: Settings

    @property
    def held(self) -> int:
        """The first rows, kept from the flow if its parameters could fit their own residuals."""
        n, leaves = len(self.rows.y), eqx.filter(self.dictionary, trainable(self.dictionary))
        many = sum(leaf.size for leaf in jax.tree.leaves(leaves)) > n / 2
        return min(n // 4, _MOST_HELD) if self.given and many and n >= 40 else 0


def learned(problem: Problem, whole: Sample, seed: Any, bar: Any) -> tuple[Position, Candidate]:
    """Start, flow, choose by code length, and refit. It also gives the candidates."""
    _, dictionary, given, layout, rows, settings = problem
    n, held = len(rows.y) - problem.held, problem.held
    size = min(layout.size, _SCORED_ROWS)
    scored = whole if size == layout.size and not held else rows.sample(size, held)
    tried = scored if size <= _TRIED_ROWS else rows.sample(_TRIED_ROWS, held)
    training = (ADAM, RATE) if settings.optimizer is None else (settings.optimizer, None)
    floor = np.array(smallest_nugget(n, working_dtype()), working_dtype())

    frame, start, untrained = origin(dictionary, tried, floor, seed, given, *training)
    sample = rows.sample(max(_PADDED_ROWS, 2 ** (n - 1).bit_length()), held)
    flow = Flow(frame, sample, n, int(settings.batch_size), not states_units(dictionary), *training)
    if flow.is_one_batch and not given and working_dtype() == np.float32:
        settings = settings._replace(steps=-(-settings.steps // 2))  # Its gradients are steady.
    # The default terms overlap, so the others soon stand in for one.
    path = Path(flow, scored, settings, bar, settings.steps // (3 if given else 12))
    if not is_traced(start):
        with ahead():
            flow.rehearse(start.state, settings.loss, start.seed)
            path.judged(start, start.state, 0)
            found = _solved(problem, whole, start.kernel, start.nuggets)
            error_bars(problem, whole, start.kernel, found, start.scales)
    winner, candidates = path.followed(start)
    refitted = path.refitted(winner, _needs_larger_batches(n, winner, settings))
    if given and settings.l1 is None:
        refitted = path.no_worse_than(untrained, refitted, winner)
    return refitted, candidates


def _needs_larger_batches(n: int, winner: Position, settings: Settings) -> bool:
    """They need a program of their own, which would take much of a small table's time."""
    if n > settings.batch_size and working_dtype() == np.float64:
        nuggets = fetched(winner.nuggets)
        if not settings.robust or (is_concrete(nuggets) and nuggets.min() < _NOISE_FREE):
            return True
    return n > POOL * settings.batch_size


def _solved(problem: Problem, whole: Sample, kernel: Dictionary, nuggets: Any) -> Solution:
    judged = np.array(problem.held or len(problem.rows.y), np.int32)
    with effort_for(len(whole.x) ** 2):
        return solved(problem.layout.solver, kernel, whole, nuggets, judged)


def solution(problem: Problem, whole: Sample, kernel: Dictionary, nuggets: Any) -> Solution:
    """The last solve, at the ridge that predicts left-out rows best."""
    layout, rows = problem.layout, problem.rows
    found = _solved(problem, whole, kernel, nuggets)
    if layout.iterative is not None:
        nugget, sample = jax.device_get(nuggets)[0], rows.sample(len(rows.y))
        found = solved_iteratively(layout.iterative, kernel, sample, nugget, found.left_out)
    if is_concrete(found.sound) and not jax.device_get(found.sound):
        raise ValueError(
            "No subset of `kernel` gave a positive definite Gram matrix. Check that its terms "
            "are valid kernels, and finite on the rows of x."
        )
    return found


def error_bars(
    problem: Problem, whole: Sample, kernel: Dictionary, found: Solution, scales: Any
) -> Calibration:
    size = found.left_out.variances.shape[1]
    sample = whole if size <= len(whole.x) else problem.rows.sample(size)
    noise = found.ridge.nugget, scales, problem.rows.unit.astype(working_dtype())
    rest = np.array(problem.held, np.int32), np.array(problem.settings.robust, bool)
    with effort_for(sample.x.shape[1] * sample.y.size):
        bars = calibrated(kernel, sample, found.left_out, problem.table.levels, noise, *rest)
    return fetched(bars)


def assembled(
    problem: Problem, kernel: Dictionary, path: Candidate, found: Solution, bars: Calibration
) -> Model:
    table, rows, ridge, kernel = problem.table, problem.rows, found.ridge, fetched(kernel)
    if ridge._float64:
        ridge = fetched(ridge)  # In NumPy they keep their digits through 32-bit mode.
    y_shift = rows.y_shift + rows.y_scale * fetched(found.left_out.intercept).ravel()
    factors = y_shift, rows.y_scale, bars.factor
    by_output = (a.astype(float).reshape(table.outputs) for a in factors)
    count = np.array(len(ridge.x) if problem.layout.solver.thin else len(rows.y), np.int32)
    ridge = dataclasses.replace(ridge, kernel=kernel)
    names = table.targets.names if len(rows.y_scale) > 1 else None
    rest: Any = *by_output, table.schema, table.encoding, bars.spread, count, names
    return Model(kernel, path, ridge, table.x_shift, table.x_scale, *rest)
