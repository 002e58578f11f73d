"""`delay="auto"`: the lags, terms and ridge that best forecast held-out stretches."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukpjax._flows.units import shift_and_scale
from ukpjax._forecast.bases import Basis, least_squares, monomial_count, spread_out
from ukpjax._forecast.delays import Embedding, Record
from ukpjax._forecast.denoising import denoised, roughness, smoothed
from ukpjax._forecast.seasons import LONGEST, Seasons
from ukpjax._forecast.stretches import FOLDS, Proposal, Stretches, loss
from ukpjax.kernels import Dictionary

LAGS = (1, 2, 3, 4, 6, 9, 13, 18, 25, 36, 53)

_RIDGES, _KERNEL_RIDGES = 10.0 ** np.arange(-24, 1, 3), 10.0 ** np.arange(-17, 0, 2)  # For a row.
_FEATURES, _HIGHEST_DEGREE, _CENTRES = 500, 8, 256
_LENGTHSCALES = (0.5, 1.5)  # In units of the distance between standardised delay vectors.
_SHORT = 600  # Fewer rows are screened on every fold, and more on the last alone.
_FINALISTS = 3
_TIE = 0.02  # Losses that differ by a smaller share are as good as equal.
_PATIENCE = 2  # Rungs of `LAGS` without a gain, after which only linear rules go on.
_LEARNED_ROWS, _NARROW = 384, 20  # A kernel is learned on these rows, if its columns are few.
_LEARNING_GAIN = 2.0  # About the most by which a learned kernel lowers the loss of a Gaussian.
_NOISY = (1e-4, 0.3)  # The noise, in standard deviations, that is worth a filter.
_NOISY_ROWS, _NOISY_WIDTH, _NOISY_CENTRES, _NOISY_MONOMIALS = 300, 10, 64, 40

_by_loss = operator.attrgetter("loss")

Learner = Callable[[np.ndarray, np.ndarray], Dictionary]


class Scored(NamedTuple):
    loss: float
    rule: Proposal
    ridge: float = 0.0


@dataclasses.dataclass
class Selection:
    """Proposes rules on these stretches. `form` is their embedding but for its lags."""

    stretches: Stretches
    form: Embedding

    def best(self, learn: Learner, insist: bool) -> Scored | None:
        """The rule of least loss; None if the gaps leave too few examples for any.

        `learn` gives a kernel for a regression. It is slow, so unless we `insist` on its kernel it
        is asked only where a Gaussian kernel has come close, on a long, narrow series, unfiltered.
        """
        screened = sorted(self._screened(), key=_by_loss)
        if not screened:
            return None
        leaders = [s for s in screened[:_FINALISTS] if s.loss < screened[0].loss + 1]
        leaders = sorted(map(self._retuned, leaders), key=_by_loss)
        tied = [s for s in leaders if s.loss <= leaders[0].loss + _TIE * abs(leaders[0].loss)]
        best = min(tied, key=lambda s: s.rule.weights.shape[1])
        # A learned lengthscale for each column gains most where the columns are few.
        simple = min(
            (s for s in screened if s.rule.basis.degree == 1 and s.rule.basis.kernel),
            key=lambda s: s.loss + np.log(s.rule.embedding.lags) / 2,
        )
        if insist:
            return self._learned(simple.rule, learn)
        best = min([best, *self._denoised(best.rule)], key=_by_loss)
        close = simple.loss < screened[0].loss + _LEARNING_GAIN
        close &= (
            len(self.stretches.record.rows) >= _SHORT and len(simple.rule.basis.shift) <= _NARROW
        )
        if close and best.rule.noise is None:
            return min(best, self._learned(simple.rule, learn), key=_by_loss)
        return best

    def is_curved(self, best: Scored) -> bool:
        """Whether `best` is so far ahead of a long linear rule that none has a chance."""
        record = self.stretches.record
        lags = min(self.stretches.reach, max(2, _FEATURES // 4 // record.rows.shape[1]))
        if len(record.targets(lags)) < _SHORT:
            return False
        embedding = dataclasses.replace(self.form, lags=lags)
        return (
            best.loss + 0.5
            < self._tuned(embedding, _basis(record, embedding, 1), range(FOLDS)).loss
        )

    def _screened(self) -> Iterator[Scored]:
        """For each number of lags, the best polynomial; then with Gaussian kernels added."""
        record, least, waited, behind = self.stretches.record, np.inf, 0, False
        folds = range(FOLDS) if len(record.rows) < _SHORT else [FOLDS - 1]
        patience = _PATIENCE + (record.rows.shape[1] == 1)

        def tried(embedding: Embedding, *kind: Any) -> Scored:
            return self._tuned(embedding, _basis(record, embedding, *kind), folds)

        for lags in [lags for lags in LAGS if lags <= self.stretches.reach]:
            embedding, count = dataclasses.replace(self.form, lags=lags), len(record.targets(lags))
            if count < FOLDS or (lags == 1 and len(embedding.levels) < record.rows.shape[1]):
                continue
            width = record.examples(embedding)[0].shape[1]
            if width > min(_FEATURES, count / 2) and least < np.inf:
                return
            if waited >= patience:
                yield (linear := tried(embedding, 1))
                if linear.loss > least + 1:  # Too far behind to catch up.
                    return
                continue
            found = [tried(embedding, _highest_degree(width, min(_FEATURES, count // 3)))]
            if not behind:
                found += [tried(embedding, 1, scale) for scale in _LENGTHSCALES]
            if (degree := found[0].rule.basis.degree) > 1 and (lags == 1 or not behind):
                found.append(tried(embedding, degree, 1.0))
            yield from found
            now = min(scored.loss for scored in found)
            least, waited = min(least, now), 0 if now < least - _TIE * abs(now) else waited + 1
            behind = behind or min(s.loss for s in found[1:3]) > now + 2 * _LEARNING_GAIN

    def _retuned(self, screened: Scored) -> Scored:
        """On every fold, at the ridges near the one that was best."""
        rule, ridges = screened.rule, screened.ridge * 10.0 ** np.array([-2, -1, 0, 1, 2, 3])
        return self._tuned(rule.embedding, rule.basis, range(FOLDS + 1), ridges, nested=False)

    def _tuned(
        self,
        embedding: Embedding,
        basis: Basis,
        folds: Sequence[int],
        ridges: np.ndarray | None = None,
        nested: bool = True,
    ) -> Scored:
        """At the best ridge and, if `nested`, a polynomial's best degree up to that of `basis`."""
        stretches, record = self.stretches, self.stretches.record
        z, y = record.examples(embedding)
        features, targets = basis.features(z), record.targets(embedding.lags)
        degrees, counts = [basis.degree], [features.shape[1]]
        if nested and basis.kernel is None:
            degrees = sorted({*range(1, min(basis.degree, 4) + 1), basis.degree})
            counts = [monomial_count(z.shape[1], degree) for degree in degrees]
        if ridges is None:
            ridges = _KERNEL_RIDGES if basis.degree == 1 and basis.kernel else _RIDGES
        kept = [stretches.outside(fold, targets) for fold in folds]
        fits = [least_squares(features[k], y[k], ridges * k.sum(), counts) for k in kept]
        weights = np.stack([basis.weights(fit) for fit in fits])
        rule = Proposal(embedding, basis, weights, embedding.lags)
        losses = stretches.losses(rule, weights[:FOLDS], folds[:FOLDS])
        # Of rules that tie, that with the largest ridge is the safest where no data have been.
        tied = np.flatnonzero(losses <= losses.min() + _TIE * abs(losses.min()))
        best = min(tied, key=lambda i: (-(i // len(degrees)), losses[i]))
        ridge, degree = divmod(best, len(degrees))
        if basis.kernel is None:
            basis = dataclasses.replace(basis, degree=degrees[degree])
            weights = weights[:, :, : basis.monomials]
        rule = dataclasses.replace(rule, basis=basis, weights=weights[:, best])
        return Scored(losses[best], rule, ridges[ridge])

    def _learned(self, rule: Proposal, learn: Learner) -> Scored:
        """With a kernel learned on what the rule's polynomial leaves."""
        z, y = self.stretches.record.examples(rule.embedding)
        basis = dataclasses.replace(rule.basis, kernel=None)
        powers = basis.features(z)
        y = y - powers @ least_squares(powers, y, [1e-16 * len(z)], [basis.monomials])[0]
        z = (z - basis.shift) / basis.scale
        rows = np.linspace(0, len(z) - 1, min(len(z), _LEARNED_ROWS)).astype(int)
        basis = dataclasses.replace(
            basis, kernel=learn(z[rows], y[rows]), centres=spread_out(z, _LEARNED_ROWS)
        )
        return self._tuned(rule.embedding, basis, range(FOLDS + 1))

    def _denoised(self, rule: Proposal) -> Iterator[Scored]:
        """Rules on few lags of the true states, if the errors of `rule` look like noise."""
        stretches, record = self.stretches, self.stretches.record
        width = record.rows.shape[1]
        if len(record.targets(6)) < _NOISY_ROWS or width > _NOISY_WIDTH:
            return
        z, y = record.examples(rule.embedding)
        errors = (y - rule.basis.changes(rule.weights[-1:], z)) / stretches.unit
        noise = np.minimum(roughness(record) / stretches.unit, errors.std(axis=0))
        if not _NOISY[0] < noise.max() < _NOISY[1]:
            return
        noise = np.maximum(noise, noise.max() / 100) * stretches.unit
        smooth = smoothed(record, noise)
        fewest = 1 + (len(self.form.levels) < width)
        for lags in range(fewest, max(fewest, 4 // width) + 1):
            embedding = dataclasses.replace(self.form, lags=lags)
            degree = min(
                3, _highest_degree(record.examples(embedding)[0].shape[1], _NOISY_MONOMIALS)
            )
            for kind in (degree,), (min(degree, 2), 0.7, _NOISY_CENTRES):
                try:
                    with np.errstate(all="raise", under="ignore"):
                        found = denoised(
                            stretches, embedding, _basis(smooth, embedding, *kind), noise
                        )
                except (FloatingPointError, np.linalg.LinAlgError):  # Its steps diverged.
                    continue
                yield Scored(
                    stretches.losses(found, found.weights[:-1, None], range(FOLDS))[0], found
                )


def _highest_degree(width: int, features: int) -> int:
    degrees = range(2, _HIGHEST_DEGREE + 1)
    return max((d for d in degrees if monomial_count(width, d) <= features), default=1)


def _basis(
    record: Record,
    embedding: Embedding,
    degree: int,
    lengthscale: float | None = None,
    centres: int = _CENTRES,
) -> Basis:
    z = record.examples(embedding)[0]
    shift, scale = shift_and_scale(z)
    scale = np.where(scale > 0, scale, np.inf)
    z = (z - shift) / scale
    if lengthscale is None:
        return Basis(shift, scale, degree, None, z[:0])
    return Basis(shift, scale, degree, lengthscale * z.shape[1] ** 0.5, spread_out(z, centres))


def rule_lead(stretches: Stretches, rule: Proposal, seasons: Seasons, known: np.ndarray) -> float:
    """How far the rule's loss is below that of the kernels on time, over the later folds."""
    origins, steps = stretches.origins(6, stretches.horizon)[FOLDS // 2 :], stretches.horizon
    ours = stretches.errors(rule, rule.weights[FOLDS // 2 : FOLDS], origins, steps)
    before = min(LONGEST // 2, stretches.record.length)
    rows, known = stretches.filled._replace(known=known).around(origins.ravel(), before, steps)
    truth = stretches.record.around(origins.ravel(), 0, steps)[0]
    theirs = (seasons.ahead(rows[:, :before], known)[0] - truth) / stretches.unit
    return float(loss(theirs).mean() - loss(ours).mean())
