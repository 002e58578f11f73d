"""The search for the subset of a dictionary with the shortest description."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ukpjax._learn.model import Candidate
from ukpjax._learn.solvers import Exact, LowRank
from ukpjax._learn.trial import Trainer, Trial
from ukpjax.kernels import Dictionary, trainable

CRITERIA = {"mdl": "code_length", "rho": "rho_length"}

_PENALTIES = np.geomspace(0.02, 2.0, 12)
_DROPS_TRIED = 4  # Terms of the best subset that are each left out of a refit.
_SCREENED_ROWS = 1024


def parameter_count(kernel: Dictionary) -> int:
    """One weight for each surviving term, plus the term's trainable numbers."""
    terms = kernel.pruned().terms
    return len(terms) + sum(a.size for a in jax.tree.leaves(eqx.filter(terms, trainable(terms))))


def _candidate(solver: Exact | LowRank, trial: Trial, l1: float | None) -> Candidate:
    kernel, nugget = trial.settled()
    nats, rho, nugget = solver.score(kernel, float(nugget))
    price, terms = float(np.log(len(solver.x))) / 2, int(trial.support.sum())
    code_length = nats + price * parameter_count(kernel)
    return Candidate(kernel, nugget, l1, terms, code_length, rho + price * terms)


@dataclasses.dataclass
class Search:
    """Proposes subsets, refits each, and keeps their scores."""

    trainer: Trainer
    solver: Exact | LowRank
    steps: int
    criterion: str
    bar: Any
    found: list[tuple[Candidate, Trial]] = dataclasses.field(default_factory=list)

    @property
    def best(self) -> tuple[Candidate, Trial]:
        return min(self.found, key=lambda pair: self._length(pair[0]))

    def at_penalty(self, start: Trial, l1: float) -> None:
        """Score the one subset that survives `l1`."""
        *_, trial = self.trainer.flow(start, [(0.0, self.steps), (l1, 2 * self.steps)])
        self._score(trial.restricted(trial.support), l1)

    def along_path(self, start: Trial) -> None:
        """Score each subset on the L1 path, then those that dropping terms leads to."""
        stages = [(0.0, self.steps), *((float(l1), -(-self.steps // 4)) for l1 in _PENALTIES)]
        for (l1, _), trial in zip(stages, self.trainer.flow(start, stages), strict=False):
            if not self.found or trial.support.sum() < self.found[-1][0].terms:
                self._score(trial.restricted(trial.support), l1)
        # At a fixed nugget, ρ often trades a smooth term for a rough one, and the path cannot undo
        # that. So dropped terms get two more chances: as the warm-up left them, and as they began.
        self._pare(self.found[0][1])
        if (lost := start.support & ~self.best[1].support).any():
            self._pare(self._score(self.best[1].revived(start, lost), None))
        while self.best[0].terms > 1:
            before, trial = self.best
            for place in self._weakest_first(trial)[:_DROPS_TRIED]:
                self._score(trial.without(place), None)
                if self.best[0] is not before:
                    break
            else:
                return

    def over_subsets(self, start: Trial) -> None:
        """Score every non-empty subset."""
        (trial,) = self.trainer.flow(start, [(0.0, self.steps)])
        for support in itertools.product([True, False], repeat=len(trial.support)):
            if any(support):
                self._score(trial.restricted(np.array(support)), None)

    def _score(self, trial: Trial, l1: float | None) -> Trial:
        trial = self.trainer.refit(trial, self.steps)
        self.found.append((_candidate(self.solver, trial, l1), trial))
        self.bar.update(1)
        return trial

    def _rough_length(self, trial: Trial) -> float:
        """Without a refit, and on few enough rows that trying every term costs little."""
        sample = Exact(self.solver.x[:_SCREENED_ROWS], self.solver.y[:_SCREENED_ROWS])
        return self._length(_candidate(sample, trial, None))

    def _weakest_first(self, trial: Trial) -> list[int]:
        places = np.flatnonzero(trial.support).tolist()
        return sorted(places, key=lambda place: self._rough_length(trial.without(place)))

    def _pare(self, trial: Trial) -> None:
        """Drop each term whose loss pays even before a refit, then refit, until none is left."""
        while trial.support.sum() > 1:
            pared, length = trial, self._rough_length(trial)
            for place in self._weakest_first(trial)[:-1]:
                if (shorter := self._rough_length(pared.without(place))) < length:
                    pared, length = pared.without(place), shorter
            if pared is trial:
                return
            trial = self._score(pared, None)

    def _length(self, candidate: Candidate) -> float:
        length = getattr(candidate, CRITERIA[self.criterion])
        return length if np.isfinite(length) else np.inf
