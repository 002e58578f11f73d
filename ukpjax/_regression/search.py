"""The search for the subset of a dictionary with the shortest description.

Each round proposes subsets, and hands them together to the trainer's program and the scorer's.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ukpjax._regression.model import Candidate
from ukpjax._regression.scores import Scorer
from ukpjax._regression.trainer import STAGES, Trainer
from ukpjax._regression.trial import Trial

CRITERIA = {"mdl": "code_length", "rho": "rho_length"}

_PENALTIES = np.geomspace(0.02, 2.0, STAGES - 1)
_BRIEF = (
    25,
    6,
    70,
    40,
)  # Percent of `steps`: in the warm-up, each penalty, and long and short refits.
_DROPS_TRIED = 4  # Terms of the best subset that are each left out of a refit.


def most_candidates(terms: int, search: str | None) -> int:
    """How many subsets a search can score; None is a single penalty."""
    if search == "path" and terms > 1:
        return min(terms, STAGES) + 1 + (2 + _DROPS_TRIED) * (terms - 1)
    return 2**terms - 1 if search == "exact" else 1


@dataclasses.dataclass
class Search:
    """Proposes subsets, refits each, and keeps their scores.

    `screen` scores on few enough rows that trying every term costs little.
    """

    trainer: Trainer
    score: Scorer
    screen: Scorer
    steps: int
    criterion: str
    bar: Any
    thorough: bool
    found: list[tuple[Candidate, Trial]] = dataclasses.field(default_factory=list)
    _ranked: dict[int, tuple[list[int], float]] = dataclasses.field(default_factory=dict)

    @property
    def best(self) -> tuple[Candidate, Trial]:
        return min(self.found, key=lambda pair: self._length(pair[0]))

    def run(self, start: Trial, search: str, l1: float | None) -> None:
        """Search as `fit`'s arguments of these names ask."""
        if l1 is not None:
            self.at_penalty(start, l1)
        elif search == "path":
            (self.along_path if self.thorough else self.briefly)(start)
        else:
            self.over_subsets(start)

    def at_penalty(self, start: Trial, l1: float) -> None:
        """Score the one subset that survives `l1`."""
        *_, trial = self.trainer.flow(start, [(0.0, self.steps), (l1, 2 * self.steps)])
        self._try([trial.restricted(trial.support)], [l1])

    def along_path(self, start: Trial) -> None:
        """Score each subset on the L1 path, then those that dropping terms leads to."""
        stages = [(0.0, self.steps), *((float(l1), -(-self.steps // 4)) for l1 in _PENALTIES)]
        path: dict[int, tuple[Trial, float]] = {}
        for (l1, _), trial in zip(stages, self.trainer.flow(start, stages), strict=True):
            path.setdefault(trial.support.sum(), (trial.restricted(trial.support), l1))
        trials, penalties = zip(*path.values(), strict=True)
        whole, *_ = self._try(trials, penalties)
        # At a fixed nugget, ρ often trades a smooth term for a rough one, and the path cannot undo
        # that. So dropped terms get two more chances: as the warm-up left them, and as they began.
        self._pare(whole)
        if (lost := start.support & ~self.best[1].support).any():
            self._pare(*self._try([self.best[1].revived(start, lost)]))
        while self.best[0].terms > 1:
            before, trial = self.best
            weakest, *others = (trial.without(place) for place in self._weakest_first(trial)[0])
            self._try([weakest])
            if self.best[0] is before:
                self._try(others[: _DROPS_TRIED - 1])
            if self.best[0] is before:
                return

    def briefly(self, start: Trial) -> None:
        """For a few terms that overlap, where one refit of them all says most of what is needed.

        Each term, from the lightest, then goes if that shortens the code. The rivals to what is
        left are the L1 path's subset of that size, and the terms that have hardly any parameters.
        """
        warm_up, stage, long, short = (-(-self.steps * share // 100) for share in _BRIEF)
        stages = [(0.0, warm_up), *((2 * float(l1), stage) for l1 in _PENALTIES[1::2])]
        path = self.trainer.flow(start, stages)
        (whole,) = self._try([path[0].restricted(start.support)], [0.0], long)
        trial, (length,) = whole, self._screened([whole])
        for place in np.argsort(whole.log_gain):
            if trial.support.sum() == 1:
                break
            if (shorter := self._screened([trial.without(place)])[0]) < length:
                trial, length = trial.without(place), shorter
        count, trials = trial.support.sum(), [trial]
        penalties: list[float | None] = [None]
        place = next((i for i, t in enumerate(path) if t.support.sum() <= count), -1)
        if (path[place].support != trial.support).any():
            trials, penalties = (
                [trial, whole.restricted(path[place].support)],
                [None, stages[place][0]],
            )
        afresh = dataclasses.replace(start, raw_nugget=whole.raw_nugget)
        plain = np.array([k._free_numbers(self.score.rows) <= 1 for k in start.dictionary.terms])
        self._try([*trials, afresh.restricted(plain)], penalties, short)
        if self.best[0].terms == 1:  # A lone term may only have been the last to go. Few are quick.
            alone = np.eye(len(plain), dtype=bool)[~plain & ~self.best[1].support]
            self._try([whole.restricted(support) for support in alone], (), short)

    def over_subsets(self, start: Trial) -> None:
        """Score every non-empty subset."""
        (trial,) = self.trainer.flow(start, [(0.0, self.steps)])
        *supports, _ = itertools.product([True, False], repeat=len(trial.support))
        for first in range(0, len(supports), 8):  # In rounds, for the progress bar.
            self._try([trial.restricted(np.array(kept)) for kept in supports[first : first + 8]])

    def _try(
        self, trials: Sequence[Trial], penalties: Sequence[Any] = (), steps: int | None = None
    ) -> list[Trial]:
        """Refit and score the trials, which appeared on the path at these `penalties`."""
        trials = self.trainer.refit(trials, steps or self.steps)
        for candidate, trial, l1 in itertools.zip_longest(self.score(trials), trials, penalties):
            self.found.append((dataclasses.replace(candidate, l1=l1), trial))
        self.bar.update(len(trials))
        return trials

    def _screened(self, trials: Sequence[Trial]) -> list[float]:
        return [self._length(candidate) for candidate in self.screen(trials)]

    def _weakest_first(self, trial: Trial) -> tuple[list[int], float]:
        """Its terms, by the length without each and without a refit; and the least such length."""
        if id(trial) not in self._ranked:  # `found` keeps it alive.
            places = np.flatnonzero(trial.support).tolist()
            lengths = self._screened([trial.without(place) for place in places])
            order = np.argsort(lengths, kind="stable")
            self._ranked[id(trial)] = [places[i] for i in order], min(lengths)
        return self._ranked[id(trial)]

    def _pare(self, trial: Trial) -> None:
        """Drop each term whose loss pays even before a refit, then refit, until none is left."""
        while trial.support.sum() > 1:
            (weakest, *others, _), length = self._weakest_first(trial)
            if not length < self._screened([trial])[0]:
                return
            trial = trial.without(weakest)
            for place in others:
                if (shorter := self._screened([trial.without(place)])[0]) < length:
                    trial, length = trial.without(place), shorter
            (trial,) = self._try([trial])

    def _length(self, candidate: Candidate) -> float:
        return getattr(candidate, CRITERIA[self.criterion])
