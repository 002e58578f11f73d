"""A lone slip in a series: one value that leaps away and back, as no other comes near to doing."""

import numpy as np
from jaxtyping import Float, Int

_MARGIN, _FEW = 3.0, 40  # A slip is this many times any other change; more, among fewer rows.
_EITHER = 1.5  # And this many times, both as a difference and as a ratio: skew passes for neither.


def slips(
    stack: Float[np.ndarray, "runs length d"],
    times: Float[np.ndarray, "runs length"],
    bars: Float[np.ndarray, "2 d"] | None = None,
) -> tuple[Int[np.ndarray, "slips 3"], Float[np.ndarray, "2 d"]]:
    """The run, row and variable of each slip; and the leaps, in value and log, that make one.

    A training series may have one slip in each variable. Given its `bars`, each history may have
    two: that one, and a new one.
    """
    times = times / (np.median(np.diff(times)) if times.shape[1] > 1 else 1)
    with np.errstate(all="ignore"):
        forms = np.stack([stack, np.log(stack)])
        spans = np.fmax.reduce(forms, axis=2) - np.fmin.reduce(forms, axis=2)
    found, own = [], np.full((2, stack.shape[2]), np.inf)
    groups = [(np.arange(len(stack)), i) for i in range(stack.shape[2])]
    if bars is not None:
        groups = [(np.array([run]), i) for run, i in np.argwhere((spans > bars[:, None]).any(0))]
    for runs, i in groups:
        values = forms[: 1 if (stack[runs, :, i] <= 0).any() else 2, ..., i][:, runs]
        leaps = np.stack([_leaps(form, times[runs]).ravel() for form in values])
        ranks = (leaps / np.maximum(leaps.max(axis=1, keepdims=True), 1e-300)).prod(axis=0)
        for count in range(1 + (bars is not None), -1, -1):
            suspects, rest = np.argsort(-ranks)[:count], values.copy()
            rest.reshape(len(rest), -1)[:, suspects] = np.nan
            largest, bar = np.array([_ordinary(form, times[runs]) for form in rest]).T
            if bars is not None:  # A short history may hide what the training series showed.
                bar = np.maximum(np.where(np.isinf(bar), 0, bar), bars[: len(bar), i])
            sizes, own[: len(bar), i] = leaps[:, suspects].T, bar
            if ((sizes > bar).any(axis=1) & (sizes > _EITHER * largest).all(axis=1)).all():
                break
        found += [(runs[at // stack.shape[1]], at % stack.shape[1], i) for at in suspects]
    return np.array(found, int).reshape(-1, 3), own


def _measured(values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that were measured, their values, and the usual gaps that lie between them."""
    seen = np.flatnonzero(np.isfinite(values))
    return seen, values[seen], np.maximum(np.diff(times[seen]), 1)


def _leaps(runs: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How far each value lies outside the two nearest to it in order. A step or a ramp has none."""
    leaps = np.zeros(runs.shape)
    for run, (seen, values, gaps) in zip(leaps, map(_measured, runs, times), strict=True):
        if len(seen) > 2:
            sides = np.r_[values[2], values[:-1]], np.r_[values[1:], values[-3]]
            outside = np.maximum(values - np.maximum(*sides), np.minimum(*sides) - values)
            run[seen] = outside.clip(0) / np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]])
    return leaps


def _ordinary(runs: np.ndarray, times: np.ndarray) -> tuple[float, float]:
    """The largest change, and the bar. That rises with their tail, so a heavy tail stays whole."""
    parts = map(_measured, runs, times)
    changes = np.concatenate([np.abs(np.diff(values)) / gaps for _, values, gaps in parts])
    largest = changes.max(initial=0)
    if len(changes) < 6 or not (usual := np.quantile(changes, 0.75)):
        return largest, np.inf
    with np.errstate(over="ignore"):
        return largest, largest * max(_MARGIN, _FEW / len(changes), (largest / usual) ** 2)
