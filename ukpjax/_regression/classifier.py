"""Classification: `fit` learns the kernel from labels of ±1, and logistic regression uses it."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ukpjax._flows.predictor import Predictor
from ukpjax._flows.ridge import unweighted
from ukpjax._flows.units import standardised
from ukpjax._linalg.batching import batch_map
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax._regression.fitting import fit
from ukpjax._regression.model import Model
from ukpjax._regression.preparation import prepared
from ukpjax._regression.standardising import layout_of
from ukpjax.kernels import Dictionary
from ukpjax.kernels._gram import Gram
from ukpjax.solvers import Nystrom, Solver

_GAIN = 12  # The log-odds' prior variance, over that of the standardised least-squares fit.
_LINEAR_VARIANCE, _INTERCEPT_VARIANCE = 30.0, 9
_SMALL = 1024  # Rows. With more, the learned kernel alone can find a sharp straight boundary.
_NEWTON_STEPS, _SETTLED = 25, 0.05
_PSEUDOCOUNT = 0.3  # Rows of doubt in each class, which keep separable ones short of certainty.


class Classifier(Stored):
    """Class probabilities `softmax(kernel(x, support) @ weights + offsets)`, and a linear part."""

    model: Model  # The least-squares fit, which holds the kernel and reads the columns.
    support: Float[np.ndarray, "m p"]
    weights: Float[np.ndarray, "m k"]
    offsets: Float[np.ndarray, " k"]
    classes: tuple[str, ...] = eqx.field(static=True)  # In the order of the probabilities.
    _linear_weights: Float[np.ndarray, "m k"] | None = None

    def log_probabilities(self, x: Any) -> Float[np.ndarray, "n k"]:
        model, rows = self.model, self.model._read(x)[0]
        logits, stages = self.offsets, [(model.kernel, self.weights)]
        if self._linear_weights is not None:
            stages.append((_linear(model), self._linear_weights))
        for kernel, weights in stages:
            predictor = Predictor(kernel, self.support, weights)
            at = partial(predictor.at, shift=model.x_shift, scale=model.x_scale)
            logits = logits + np.asarray(model._ridge._in_precision(at, rows)[0])
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _linear(model: Model) -> Dictionary:
    """The default dictionary's linear term alone, in a form that shares the model's programs."""
    theta = np.eye(len(model.kernel.terms))[0] / np.sqrt(len(model.x_shift))
    return eqx.tree_at(lambda k: k.raw_theta, model.kernel, theta)


def fit_classifier(x: Any, labels: np.ndarray, **options: Any) -> Classifier:
    """A classifier of the sorted `labels`. It takes the options of `fit`, and needs float64."""
    classes, codes = np.unique(labels, return_inverse=True)
    marks = np.eye(len(classes))[codes][:, int(len(classes) == 2) :]
    given, merged = options.get("sample_weight"), options.get("robust", True)
    table = prepared(x, marks, given, None, scaled=True, merged=merged, checked=False)
    if not np.ptp(table.y, axis=0).any():
        raise ValueError("`y` holds only one class. Give examples of at least two.")
    model = fit(x, 2 * marks.squeeze() - 1, **options)

    rank, memory_limit = options.get("rank"), options.get("memory_limit")
    solver, size, _, iterative = layout_of(table, rank, memory_limit, False)
    n = len(table.y)
    if iterative is not None:  # As many landmarks as take the memory of the rows that were scored.
        solver, size = Nystrom(max(2, size**2 // n)), n
    places, first = np.unique(table.places, return_index=True)
    first = np.resize(first[places >= 0], size)
    rows = standardised(np.asarray(model._read(x)[0])[first], model.x_shift, model.x_scale)
    shares = np.pad(table.weights / table.weights.mean(), (0, size - n))
    priors = [(model.kernel, _GAIN * np.mean(np.square(jax.device_get(model._ridge.norm))) / n)]
    # Least squares needs a rough kernel to draw a step, which log-odds make with a straight line.
    if options.get("kernel") is None and n <= _SMALL and not solver.thin:
        priors.append((_linear(model), _LINEAR_VARIANCE))
    fits = [_logistic(solver, k, rows, marks[first].T, shares, np.asarray(v)) for k, v in priors]
    supports, *found = zip(*jax.device_get(fits), strict=True)
    # As (fits, rows, classes). Of two classes, the first has the logit 0.
    padding = (0, 0), (0, 0), (len(classes) - marks.shape[1], 0)
    weights, intercepts, left_out = (np.pad(np.atleast_3d(a).mT, padding) for a in found)

    slopes, offsets = _calibration(left_out[:, :n], codes[first[:n]], shares[:n])
    weights, offsets = slopes[:, None, None] * weights, offsets + slopes @ intercepts[:, 0]
    names = tuple(map(str, classes))
    return Classifier(model, supports[0], weights[0], offsets, names, *weights[1:])


@partial(compiled, hurried=True)
def _logistic(
    solver: Solver, kernel: Dictionary, x: Array, marks: Array, shares: Array, variance: Array
) -> tuple[Array, ...]:
    """The support; and each class's weights, intercept and leave-one-out log-odds against the rest.

    A Newton step is a ridge regression on the working response, with the loss's curvature as each
    row's weight. Leaving a row out of the last of them has a closed form.
    """
    gram = Gram(kernel, x, (shares > 0).astype(x.dtype))
    read, lengths = solver.read(gram), 0.5 ** jnp.arange(8, dtype=x.dtype)[:, None]

    def newton(mark: Array, odds: Array) -> tuple[Array, ...]:
        chance = jax.nn.sigmoid(odds)
        curvature = jnp.maximum(chance * (1 - chance), 1e-6)
        roots = jnp.sqrt(variance * shares * curvature)
        response = odds + (mark - chance) / curvature
        if solver.thin:
            scaled = read._replace(values=read.values * roots[:, None])
        else:
            scaled = read * roots[:, None] * roots[None]
        factor = solver.factor(solver.decompose(scaled), jnp.ones((), x.dtype))
        solved, ones = factor.solve(jnp.stack([roots * response, roots], axis=1)).T
        precision = variance / _INTERCEPT_VARIANCE + (roots * ones).sum()
        intercept = (roots * solved).sum() / precision
        solved -= intercept * ones
        residuals = solved / jnp.where(shares > 0, roots, 1)
        left_out = response - residuals / (factor.inverse_diagonal() - ones**2 / precision)
        posterior = factor.posterior((roots * (response - intercept))[:, None])
        weights = (posterior if solver.thin else unweighted(posterior, roots)).weights[:, 0]
        point = jnp.stack([response - residuals, roots * solved / variance])
        return point, weights, intercept, left_out

    def of_class(mark: Array) -> tuple[Array, ...]:
        def step(state: Any) -> Any:
            """As far towards Newton's point as lowers the loss most. `now` is (Kα, α)."""
            now, _, count = state
            tried = now[:, None] + lengths[None] * (newton(mark, now[0])[0] - now)[:, None]
            misfit = shares[None] * jax.nn.softplus((1 - 2 * mark)[None] * tried[0])
            best = tried[:, (misfit + tried[0] * tried[1] / 2).sum(axis=1).argmin()]
            return best, jnp.abs(jnp.where(shares > 0, best[0] - now[0], 0)).max(), count + 1

        start = jnp.zeros((2, len(x)), x.dtype), jnp.array(jnp.inf, x.dtype), 0
        now = lax.while_loop(lambda s: (s[1] > _SETTLED) & (s[2] < _NEWTON_STEPS), step, start)[0]
        return newton(mark, now[0])[1:]

    found = batch_map(of_class, marks, entries=len(x) * solver.columns(len(x)))
    return solver.support(gram), *found


def _calibration(
    logits: Float[np.ndarray, "m n k"], codes: Int[np.ndarray, " n"], shares: np.ndarray
) -> tuple[Float[np.ndarray, " m"], Float[np.ndarray, " k"]]:
    """The slopes and offsets of least log-loss, drawn towards the fits' mean where rows are few."""
    from scipy.optimize import minimize

    (m, _, k), counts = logits.shape, np.bincount(codes)[codes, None]
    doubt = _PSEUDOCOUNT / (counts + 2 * _PSEUDOCOUNT)
    targets = shares[:, None] * np.where(np.eye(k)[codes], 1 - doubt, doubt / (k - 1))
    start = np.append(np.full(m, 1 / m), np.zeros(k))

    def loss(link: np.ndarray) -> tuple[float, np.ndarray]:
        logs = np.tensordot(link[:m], logits, 1) + link[m:]
        logs -= np.logaddexp.reduce(logs, axis=1, keepdims=True)
        errors, moved = shares[:, None] * np.exp(logs) - targets, link - start
        gradient = np.append(np.tensordot(logits, errors), errors.sum(axis=0))
        return moved @ moved / 2 - (targets * logs).sum(), moved + gradient

    link = minimize(loss, start, jac=True, bounds=[(0.05 / m, None)] * m + [(None, None)] * k).x
    return link[:m], link[m:]
