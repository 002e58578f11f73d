import jax
import numpy as np
import pytest
from sklearn.svm import LinearSVC

from experiments.learn.spirals import spirals
from ukpjax import flow_points, kernels

X, Y = spirals(400, turns=1.0, noise=0.01, rng=np.random.default_rng(0))


@pytest.fixture(scope="module")
def flow():
    return flow_points(X[:200], Y[:200], key=jax.random.key(0))


def linear_accuracy(x):
    return LinearSVC(C=100).fit(x[:200], Y[:200]).score(x[200:], Y[200:])


def test_held_out_spirals_become_linearly_separable(flow):
    assert linear_accuracy(X) < 0.8
    assert linear_accuracy(np.asarray(flow.transform(X))) == 1
    assert flow.history[-50:].mean() < flow.history[:50].mean()


def test_carried_rows_pass_where_the_training_rows_stood(flow):
    moved = np.asarray(flow.transform(X[:200], steps=20))
    gaps = np.linalg.norm(np.asarray(flow.anchors[20])[:, None] - moved, axis=2)
    assert gaps.min(axis=1).max() < 1e-4


def test_a_flow_is_the_network_of_a_deep_kernel(flow):
    deep = kernels.Warped(flow.kernel, flow)
    np.testing.assert_allclose(deep(X[:5]), flow.kernel(flow.transform(X[:5])), rtol=1e-3)


def test_refusals(flow):
    with pytest.raises(ValueError, match="has only 1500"):
        flow.transform(X, steps=2000)
    with pytest.raises(TypeError, match="Pass a random key"):
        flow_points(X, Y, key=0)
