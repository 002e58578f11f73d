"""`delay="auto"`: the lags, terms and ridge that best forecast held-out stretches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from ukpjax._forecast.bases import Basis, least_squares, monomial_count, spread_out
from ukpjax._forecast.delays import Embedding
from ukpjax._forecast.denoising import denoised, roughness, smoothed
from ukpjax._forecast.seasons import LONGEST, Seasons
from ukpjax._forecast.stretches import FOLDS, Proposal, Stretches, loss
from ukpjax.kernels import Dictionary

LAGS = (1, 2, 3, 4, 6, 9, 13, 18, 25, 36, 53)

_RIDGES, _KERNEL_RIDGES = 10.0 ** np.arange(-24, 1, 3), 10.0 ** np.arange(-17, 0, 2)  # For a row.
_FEATURES, _HIGHEST_DEGREE, _LENGTHSCALES = 500, 8, (0.5, 1.5)
_SHORT = 600  # Fewer rows are screened on every fold, and more on the last alone.
_FINALISTS = 3
_TIE = 0.02  # Losses that differ by a smaller share are as good as equal.
_PATIENCE = 2  # Rungs of `LAGS` without a gain, after which only linear rules go on.
_LEARNED_ROWS, _NARROW = 384, 20  # A kernel is learned on these rows, if its columns are few.
_LEARNING_GAIN = 2.0  # About the most by which a learned kernel lowers the loss of a Gaussian.
_NOISY = (1e-4, 0.3)  # The noise, in standard deviations, that is worth a filter.
_NOISY_ROWS, _NOISY_WIDTH, _NOISY_CENTRES, _NOISY_MONOMIALS = 300, 10, 64, 40

_by_loss = attrgetter("loss")

Learner = Callable[[np.ndarray, np.ndarray], Dictionary]


def best_rule(stretches: Stretches, learn: Learner, insist: bool) -> Proposal | None:
    """The rule of least loss; None if the gaps leave too few examples for any.

    `learn` gives a kernel for a regression. It is slow, so unless we `insist` on its kernel it is
    asked only where a Gaussian kernel has come close, on a long, narrow series, unfiltered.
    """
    if not (screened := sorted(_screened(stretches), key=_by_loss)):
        return None
    gaussian = [rule for rule in screened if rule.basis.degree == 1 and rule.basis.kernel]
    # A learned lengthscale for each column gains most where the columns are few.
    simple = min(gaussian, key=lambda rule: rule.loss + np.log(rule.embedding.lags) / 2)
    if insist:
        return _learned(stretches, simple, learn)
    near = [rule for rule in screened[:_FINALISTS] if rule.loss < screened[0].loss + 1]
    factors = 10.0 ** np.arange(-2, 4)
    leaders = [tuned(stretches, rule.embedding, rule.basis, rule.ridge * factors) for rule in near]
    tied = [leaders[i] for i in _tied(np.array([rule.loss for rule in leaders]))]
    best = min(tied, key=lambda rule: (rule.weights.shape[1], rule.loss))
    best = min([best, *_denoised(stretches, best)], key=_by_loss)
    suited = len(stretches.record.rows) >= _SHORT and len(simple.basis.shift) <= _NARROW
    if suited and simple.loss < screened[0].loss + _LEARNING_GAIN and best.noise is None:
        return min(best, _learned(stretches, simple, learn), key=_by_loss)
    return best


def is_curved(stretches: Stretches, best: Proposal) -> bool:
    """Whether `best` is so far ahead of a long linear rule that none has a chance."""
    record = stretches.record
    lags = min(stretches.form.lags, max(2, _FEATURES // 4 // record.rows.shape[1]))
    if len(record.targets(lags)) < _SHORT:
        return False
    embedding = stretches.form._replace(lags=lags)
    basis = Basis.around(record.examples(embedding)[0], 1)
    return best.loss + 0.5 < tuned(stretches, embedding, basis, folds=range(FOLDS)).loss


def tuned(
    stretches: Stretches,
    embedding: Embedding,
    basis: Basis,
    ridges: np.ndarray | None = None,
    folds: Sequence[int] = range(FOLDS + 1),
) -> Proposal:
    """At the best of `ridges`. By default all are tried, and a polynomial's lower degrees too."""
    z, y = stretches.record.examples(embedding)
    features, targets = basis.features(z), stretches.record.targets(embedding.lags)
    degrees, counts = [basis.degree], [features.shape[1]]
    if ridges is None and basis.kernel is None:
        degrees = sorted({*range(1, min(basis.degree, 4) + 1), basis.degree})
        counts = [monomial_count(z.shape[1], degree) for degree in degrees]
    if ridges is None:
        ridges = _KERNEL_RIDGES if basis.degree == 1 and basis.kernel else _RIDGES
    kept = [stretches.outside(fold, targets) for fold in folds]
    fits = [least_squares(features[k], y[k], ridges * k.sum(), counts) for k in kept]
    rule = Proposal(embedding, basis, np.stack([*map(basis.weights, fits)]), embedding.lags)
    losses = stretches.losses(rule, rule.weights, folds[:FOLDS])
    # Of rules that tie, that with the largest ridge is the safest where no data have been.
    best = min(_tied(losses), key=lambda i: (-(i // len(degrees)), losses[i]))
    ridge, degree = divmod(best, len(degrees))
    basis = dataclasses.replace(basis, degree=degrees[degree])
    weights = rule.weights[:, best, : basis.monomials + len(basis.centres)]
    return rule._replace(basis=basis, weights=weights, loss=losses[best], ridge=ridges[ridge])


def _tied(losses: np.ndarray) -> np.ndarray:
    return np.flatnonzero(losses <= losses.min() + _TIE * abs(losses.min()))


def _screened(stretches: Stretches) -> Iterator[Proposal]:
    """For each number of lags, the best polynomial; then with Gaussian kernels added."""
    record, least, waited, behind = stretches.record, np.inf, 0, False
    folds = range(FOLDS) if len(record.rows) < _SHORT else [FOLDS - 1]

    def tried(degree: int, lengthscale: float | None = None) -> Proposal:
        return tuned(stretches, embedding, Basis.around(z, degree, lengthscale), folds=folds)

    for lags in [lags for lags in LAGS if lags <= stretches.form.lags]:
        embedding, count = stretches.form._replace(lags=lags), len(record.targets(lags))
        if count < FOLDS or (lags == 1 and len(embedding.levels) < record.rows.shape[1]):
            continue
        z = record.examples(embedding)[0]
        if z.shape[1] > min(_FEATURES, count / 2) and least < np.inf:
            return
        if waited >= _PATIENCE + (record.rows.shape[1] == 1):
            yield (linear := tried(1))
            if linear.loss > least + 1:  # Too far behind to catch up.
                return
            continue
        found = [tried(_highest_degree(z.shape[1], min(_FEATURES, count // 3)))]
        if not behind:
            found += [tried(1, lengthscale) for lengthscale in _LENGTHSCALES]
        if (degree := found[0].basis.degree) > 1 and (lags == 1 or not behind):
            found.append(tried(degree, 1.0))
        yield from found
        now = min(rule.loss for rule in found)
        least, waited = min(least, now), 0 if now < least - _TIE * abs(now) else waited + 1
        behind = behind or min(rule.loss for rule in found[1:3]) > now + 2 * _LEARNING_GAIN


def _learned(stretches: Stretches, rule: Proposal, learn: Learner) -> Proposal:
    """With a kernel that Kernel Flows learns on what the rule's polynomial leaves."""
    z, y = stretches.record.examples(rule.embedding)
    powers = dataclasses.replace(rule.basis, kernel=None).features(z)
    y = y - powers @ least_squares(powers, y, [1e-16 * len(z)], [powers.shape[1]])[0]
    z = (z - rule.basis.shift) / rule.basis.scale
    rows = np.linspace(0, len(z) - 1, min(len(z), _LEARNED_ROWS)).astype(int)
    kernel, centres = learn(z[rows], y[rows]), spread_out(z, _LEARNED_ROWS)
    basis = dataclasses.replace(rule.basis, kernel=kernel, centres=centres)
    return tuned(stretches, rule.embedding, basis)


def _denoised(stretches: Stretches, rule: Proposal) -> Iterator[Proposal]:
    """Rules on few lags of the true states, if the errors of `rule` look like noise."""
    record, unit = stretches.record, stretches.unit
    if len(record.targets(6)) < _NOISY_ROWS or len(unit) > _NOISY_WIDTH:
        return
    z, y = record.examples(rule.embedding)
    errors = (y - rule.basis.changes(rule.weights[-1:], z)) / unit
    noise = np.minimum(roughness(record) / unit, errors.std(axis=0))
    if not _NOISY[0] < noise.max() < _NOISY[1]:
        return
    noise = np.maximum(noise, noise.max() / 100) * unit
    smooth, fewest = smoothed(record, noise), 1 + (len(stretches.form.levels) < len(unit))
    for lags in range(fewest, max(fewest, 4 // len(unit)) + 1):
        z = smooth.examples(embedding := stretches.form._replace(lags=lags))[0]
        degree = min(3, _highest_degree(z.shape[1], _NOISY_MONOMIALS))
        for basis in Basis.around(z, degree), Basis.around(z, min(degree, 2), 0.7, _NOISY_CENTRES):
            try:
                with np.errstate(all="raise", under="ignore"):
                    found = denoised(stretches, embedding, basis, noise)
            except (FloatingPointError, np.linalg.LinAlgError):  # Its steps diverged.
                continue
            yield found._replace(loss=stretches.losses(found, found.weights[:, None])[0])


def _highest_degree(width: int, features: int) -> int:
    degrees = range(2, _HIGHEST_DEGREE + 1)
    return max((d for d in degrees if monomial_count(width, d) <= features), default=1)


def rule_lead(stretches: Stretches, rule: Proposal, seasons: Seasons, known: np.ndarray) -> float:
    """How far the rule's loss is below that of the kernels on time, over the later folds."""
    origins, steps = stretches.origins(6, stretches.horizon)[FOLDS // 2 :], stretches.horizon
    ours = stretches.errors(rule, rule.weights[FOLDS // 2 : FOLDS], origins, steps)
    before = min(LONGEST // 2, stretches.record.length)
    rows, known = stretches.filled._replace(known=known).around(origins.ravel(), before, steps)
    truth = stretches.record.around(origins.ravel(), 0, steps)[0]
    theirs = (seasons.ahead(rows[:, :before], known)[0] - truth) / stretches.unit
    return float(loss(theirs).mean() - loss(ours).mean())
