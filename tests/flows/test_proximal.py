import jax
import numpy as np
import optax
import pytest
from sklearn.linear_model import Lasso

from ukpjax._flows.proximal import proximal_l1


def test_after_plain_sgd_it_solves_the_lasso(x64):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 12))
    y = x[:, :3] @ [2.0, -1.0, 0.5] + 0.3 * rng.normal(size=60)
    optimizer = optax.chain(optax.sgd(0.2), proximal_l1(0.1, 0.2))

    def step(_, carry):
        weights, state = carry
        updates, state = optimizer.update(x.T @ (x @ weights - y) / 60, state, weights)
        return optax.apply_updates(weights, updates), state

    start = np.ones(12)
    weights, _ = jax.lax.fori_loop(0, 1000, step, (start, optimizer.init(start)))
    expected = Lasso(0.1, fit_intercept=False, tol=1e-14).fit(x, y).coef_
    np.testing.assert_allclose(weights, expected, atol=1e-9)
    np.testing.assert_array_equal(weights == 0, expected == 0)


def test_it_follows_a_schedule_and_a_mask():
    params = {"sparse": np.float32([1.0, -1.0, 0.1]), "dense": np.float32([0.1])}
    still = jax.tree.map(np.zeros_like, params)
    prox = proximal_l1(0.2, lambda step: 1.0 + step, mask={"sparse": True, "dense": False})
    state = prox.init(params)
    for size in (0.2, 0.4):
        updates, state = jax.jit(prox.update)(still, state, params)
        np.testing.assert_allclose(updates["sparse"], [-size, size, -0.1], rtol=1e-6)
        assert updates["dense"] == 0


def test_bad_use_is_refused():
    with pytest.raises(ValueError, match="`l1`"):
        proximal_l1(-1.0, 0.1)
    prox = proximal_l1(1.0, 0.1)
    with pytest.raises(ValueError, match="needs the parameters"):
        prox.update(np.ones(2), prox.init(np.ones(2)))
