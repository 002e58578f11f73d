import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, softmax

import ukpjax
from ukpjax import kernels
from ukpjax._regression.classifier import _logistic, fit_classifier
from ukpjax.solvers import Cholesky, Nystrom


def fitted(x, labels, **options):
    with jax.enable_x64():
        kernel, key = kernels.Gaussian(np.ones(2)), jax.random.key(0)
        return fit_classifier(x, labels, kernel=kernel, key=key, steps=20, **options)


def drawn(n, seed, offsets):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    chances = softmax(np.c_[2 * np.sin(2 * x[:, 0]), 2 * x[:, 1], np.zeros(n)] + offsets, axis=1)
    return x, (rng.random((n, 1)) > chances.cumsum(axis=1)).sum(axis=1), chances


@pytest.mark.parametrize("solver", [Cholesky(), Nystrom(40)])
def test_newton_reaches_the_minimum_and_leaves_rows_out(solver):
    x, labels, _ = drawn(40, 0, 0)
    mark, shares = 1.0 * (labels == 0), np.append(np.linspace(0.5, 1.5, 36), np.zeros(4))
    with jax.enable_x64():
        kernel = kernels.Dictionary([kernels.Matern12()])
        found = _logistic(solver, kernel, x, mark[None], shares, np.array(3.0))
        support, (weights,), (intercept,), (left_out,) = jax.device_get(found)
        odds, gram = np.array(kernel(x, support)) @ weights + intercept, np.array(kernel(x))
    root = np.linalg.cholesky(3 * gram + 9)

    def exact(shares):
        def loss(z):
            misfit = shares @ np.logaddexp(0, (1 - 2 * mark) * (root @ z))
            return misfit + z @ z / 2, root.T @ (shares * (expit(root @ z) - mark)) + z

        return root @ minimize(loss, np.zeros(40), jac=True, tol=1e-9).x

    np.testing.assert_allclose(odds, exact(shares), atol=1e-4)
    without = [exact(shares * (np.arange(40) != i))[i] for i in range(12)]
    np.testing.assert_allclose(left_out[:12], without, atol=0.08)
    assert np.abs(odds[:12] - without).max() > 0.5


@pytest.mark.parametrize(
    ("offsets", "options"), [(0, {}), ([-3, -3, 0], {}), (0, {"rank": 40})], ids=str
)
def test_probabilities_are_near_the_true_ones(offsets, options, tmp_path):
    (x, labels, _), (test, _, truth) = drawn(250, 1, offsets), drawn(2000, 2, offsets)
    ukpjax.save(tmp_path / "c.ukp", fitted(x, labels, **options))
    logs = ukpjax.load(tmp_path / "c.ukp").log_probabilities(test)
    assert (truth * (np.log(truth) - logs)).sum(axis=1).mean() < 0.08
    confident = np.exp(logs) > 0.7
    assert truth[confident].mean() == pytest.approx(np.exp(logs)[confident].mean(), abs=0.05)


def test_labels_of_pure_noise_get_no_confidence():
    x, labels = drawn(250, 3, 0)[0], np.random.default_rng(4).integers(3, size=250)
    found = np.exp(fitted(x, labels).log_probabilities(x))
    assert np.abs(found - 1 / 3).mean() < 0.05


def test_weights_move_the_odds():
    x, labels, _ = drawn(250, 1, 0)
    weights = np.where(labels == 0, 4, 1)
    found = np.exp(fitted(x, labels, sample_weight=weights).log_probabilities(x))
    expected = np.average(labels == 0, weights=weights)
    assert np.average(found[:, 0], weights=weights) == pytest.approx(expected, abs=0.02)


def test_one_row_of_each_class_is_told_apart():
    x = np.array([[0.0, 0], [1, 0], [0, 1]])
    assert fitted(x, np.array(["c", "a", "b"])).log_probabilities(x).argmax(1).tolist() == [2, 0, 1]


def test_classes_of_a_few_rows_do_not_decide_the_kernel():
    rng = np.random.default_rng(0)
    labels = np.append([4, 4, 5, 5, 5], rng.integers(4, size=1195))
    x = np.c_[2 * np.eye(6)[labels, :4] + rng.normal(size=(1200, 4)), labels == 4, labels == 5]
    with jax.enable_x64():
        classifier = fit_classifier(x[:200], labels[:200], key=jax.random.key(0))
    logs, truth = classifier.log_probabilities(x[200:]), softmax(2 * x[200:, :4], axis=1)
    assert (truth * (np.log(truth) - logs[:, :4])).sum(axis=1).mean() < 0.07
    assert np.mean(logs.argmax(axis=1) == truth.argmax(axis=1)) > 0.9
    assert classifier.log_probabilities(x[:5]).argmax(axis=1).tolist() == [4, 4, 5, 5, 5]
