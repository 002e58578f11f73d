"""One round of `fit`: from prepared rows, less those that are excluded, to a model."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from ukpjax._flows.precision import working_dtype
from ukpjax._flows.ridge import solve_memory
from ukpjax._flows.sample import Sample, padded_size, sample_of, ungrouped
from ukpjax._flows.units import shift_and_scale
from ukpjax._linalg.batching import rows_at
from ukpjax._linalg.devices import check_memory, device_memory, device_of
from ukpjax._regression.calibration import Errors, calibrated
from ukpjax._regression.held_out import LOOSEST_TOL, solved_iteratively
from ukpjax._regression.model import Candidate, Model
from ukpjax._regression.preparation import Prepared
from ukpjax._regression.scores import Scorer, parameter_count
from ukpjax._regression.solution import Solution, solved
from ukpjax._regression.trainer import Trainer
from ukpjax._regression.trial import Trial
from ukpjax.solvers import Cholesky, Iterative, Nystrom, Solver

_SCREENED_ROWS = 1024
_SCORED_ROWS = 4096  # Where all the rows are too many to factor.
_MOST_GROUPS = 8


class Layout(NamedTuple):
    """How the rows are solved: the first `size` by `solver`, and then all by `iterative` if any."""

    solver: Solver
    size: int
    groups: int
    iterative: Iterative | None


def layout_of(table: Prepared, rank: int | None, memory_limit: int | None, apart: bool) -> Layout:
    """With `apart`, a few outputs get a noise level each, if memory holds a factor for each."""
    (n, k), dtype, device = table.y.shape, working_dtype(), device_of(table.x)
    groups = k if apart and k <= _MOST_GROUPS else 1
    if rank is not None:
        needed = solve_memory(Nystrom(int(rank)), n, dtype)
        check_memory(needed, f"A fit of rank {rank:,} to {n:,} rows", "Lower `rank`.", device)
        # A missing or wild target would move its group's landmarks, which all groups share.
        return Layout(Nystrom(int(rank)), n, 1, None)
    each, room = solve_memory(Cholesky(), 1, dtype), memory_limit or device_memory(device)
    most = math.isqrt(int(room) // each)
    if n > most:
        iterative = Iterative.within(memory_limit, n, dtype, device, LOOSEST_TOL)
        return Layout(Cholesky(), min(_SCORED_ROWS, most), 1, iterative)
    # Bootstrap samples of one table hold different numbers of copies, and should still stack.
    size = min(padded_size(len(table.places) if len(table.places) < 1.8 * n else n), most)
    return Layout(Cholesky(), size, groups if groups * size**2 * each <= room else 1, None)


class Outcome(NamedTuple):
    """A model, the trial that it came from, and its predictions of the rows that it left out."""

    model: Model
    trial: Trial
    mean: Float[np.ndarray, "m k"]
    std: Float[np.ndarray, "m k"]
    used: Bool[np.ndarray, "m k"]


class Round:
    """The table's rows in `order`, standardised and weighted without the `excluded` targets."""

    def __init__(
        self,
        table: Prepared,
        layout: Layout,
        order: np.ndarray,
        excluded: Bool[np.ndarray, "m k"],
        noise: Float[np.ndarray, " k"],
    ) -> None:
        self.table, self.layout = table, layout
        used = ~(excluded | np.isnan(table.y))
        used = used if layout.groups > 1 else used & used.all(axis=1, keepdims=True)
        self.order = order[np.argsort(~used[order].any(axis=1), kind="stable")]
        self.used, self.n = used[self.order], int(used.any(axis=1).sum())
        if self.n < 2:
            raise ValueError("Fewer than 2 rows of `y` are whole. Fit its columns one at a time.")
        y, weights = np.where(used, table.y, np.nan)[self.order], table.weights[self.order]
        self.y_shift, self.y_scale = shift_and_scale(y, table.y_eps, weights)
        scale = np.where(self.y_scale > 0, self.y_scale, np.inf)
        self.y, self.unit = (y - self.y_shift) / scale, weights[: self.n].mean()
        self.roots = np.sqrt(weights / self.unit)[:, None] * self.used[:, : layout.groups]
        self.noise = (np.square(noise / scale) / self.unit).reshape(layout.groups, -1).mean(axis=1)
        self.scored = self.sample(layout.size)

    def sample(self, size: int) -> Sample:
        """The first rows, or all of them with padding."""
        first = slice(min(size, self.n))
        rows = self.table.rows[self.order[first]]
        return sample_of(self.table.x, rows, self.y[first], self.roots[first], self.noise, size)

    def trainer(self, *settings: Any) -> Trainer:
        size = max(_SCREENED_ROWS, 2 ** (self.n - 1).bit_length())
        return Trainer(self.sample(size), self.n, *settings)

    def scorers(self) -> tuple[Scorer, Scorer]:
        """That of the code length, and one on so few rows that trying every term costs little."""
        size = self.layout.size
        few = self.scored if size <= _SCREENED_ROWS else self.sample(_SCREENED_ROWS)
        score = Scorer(self.layout.solver, self.scored, min(self.n, size))
        return score, Scorer(Cholesky(), few, min(self.n, len(few.x)))

    def solved(self, trial: Trial) -> Solution:
        kernel, nuggets = trial.settled()
        return solved(self.layout.solver, kernel, self.scored, nuggets)

    def outcome(self, trial: Trial, path: Candidate, *, varying: bool) -> Outcome:
        """The last solve and its error bars; with `varying`, they follow the noise."""
        table, (solver, _, _, iterative), k = self.table, self.layout, self.y.shape[1]
        kernel, nuggets = trial.settled()
        ridge, left_out, sound = self.solved(trial)
        if iterative is not None:
            whole = self.sample(self.n)
            ridge, left_out, sound = solved_iteratively(
                iterative, kernel, whole, nuggets[0], left_out
            )
        left_out, sound, nuggets = jax.device_get((left_out, sound, ridge.nugget))
        check_solved(sound)
        if ridge._float64 and device_of(ridge).platform == "cpu":
            ridge = jax.device_get(ridge)  # In NumPy they keep their digits through 32-bit mode.

        nugget, scales = (np.resize(a, k) for a in (nuggets, trial.scales(self.noise)))
        errors, own = self._errors(left_out, nugget)
        # Declared noise is that of a row of weight 1, and learned noise that of the mean row.
        nugget = np.where(scales > 0, nugget * self.unit, nugget)
        judged = self.scored.x if len(own) == len(self.scored.x) else self.sample(len(own)).x
        count, intercept = parameter_count(kernel, self.n), left_out.intercept.ravel()
        centred = errors._replace(mean=errors.mean - intercept)
        calibration, spread = calibrated(
            centred, judged, table.levels, nugget, scales, count, varying=varying
        )
        mean = self._placed(self.y_shift + self.y_scale * errors.mean, errors.used)
        by_output = self.y_shift + self.y_scale * intercept, self.y_scale, calibration
        y_shift, y_scale, calibration = (a.reshape(table.outputs) for a in by_output)
        model = Model(
            kernel,
            path,
            dataclasses.replace(ridge, kernel=kernel),
            table.x_shift,
            table.x_scale,
            y_shift,
            y_scale,
            calibration,
            table.schema,
            table.encoding,
            spread,
            np.array(len(ridge.x) if solver.thin else self.n, np.int32),
        )
        return Outcome(
            model, trial, mean, self._placed(own, errors.used), self.used[np.argsort(self.order)]
        )

    def _errors(self, left_out: Any, nugget: np.ndarray) -> tuple[Errors, np.ndarray]:
        """Without the roots; and each row's deviation at its own noise."""
        residuals, variances = np.asarray(ungrouped(left_out.residuals)), left_out.variances.T
        size = len(residuals)

        def first(rows: np.ndarray) -> np.ndarray:
            return np.pad(rows[:size], ((0, max(size - len(rows), 0)), (0, 0)))

        used, roots = first(self.used), first(self.roots)
        roots = np.where(roots > 0, roots, 1)
        residuals, variances = residuals / roots, np.broadcast_to(variances / roots**2, used.shape)
        latent = np.maximum(variances - nugget / roots**2, 0)
        mean = np.where(used, first(self.y), 0) - residuals
        return Errors(mean, residuals, latent, used), np.sqrt(variances)

    def _placed(self, values: np.ndarray, used: np.ndarray) -> np.ndarray:
        """Values for the sample's first rows, in the table's order, with NaN for the rest."""
        out, count = np.full(self.table.y.shape, np.nan), min(len(values), len(self.order))
        out[self.order[:count]] = np.where(used, values, np.nan)[:count]
        return out


def predictions(outcome: Outcome, table: Prepared) -> tuple[np.ndarray, np.ndarray]:
    """Each target's mean and uncalibrated deviation, from a fit that has not seen it."""
    model, mean, std = outcome.model, outcome.mean, outcome.std
    unseen = np.isnan(mean) & ~np.isnan(table.y)
    if (rows := np.flatnonzero((unseen & ~outcome.used).any(axis=1))).size:
        x = np.asarray(jax.device_get(rows_at(table.x, table.rows[rows])))
        (level, latent), nugget = model._standard(x, True), jax.device_get(model._ridge.nugget)
        level = model.y_shift.ravel() + model.y_scale.ravel() * level
        own = nugget * table.weights.mean() / table.weights[rows, None]
        mean, std = mean.copy(), std.copy()
        mean[rows] = np.where(unseen[rows], level, mean[rows])
        std[rows] = np.where(unseen[rows], np.sqrt(latent + own), std[rows])
    return mean, std


def check_solved(sound: Any) -> None:
    if not sound:
        raise ValueError(
            "No subset of `kernel` gave a positive definite Gram matrix. Check that its terms "
            "are valid kernels, and finite on standardised x."
        )
