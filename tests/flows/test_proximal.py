import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from sklearn.linear_model import Lasso

from ukpjax import flow_init, flow_step, kernels, proximal_l1, rho, sparsify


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


X = np.random.default_rng(0).uniform(-2, 2, (64, 3))
Y = np.sin(2 * X[:, 1]) - np.sin(2 * X[:, 1]).mean()
TERMS = kernels.Dictionary(
    [kernels.Columns(kernels.Gaussian(), j) for j in range(3)], [3**-0.5] * 3
)


def test_sparsify_thresholds_each_theta_as_proximal_l1_does_and_nothing_else(x64):
    pair = kernels.Dictionary([kernels.Linear(), kernels.Gaussian()], [0.6, 0.8])
    params = {"a": TERMS, "b": pair, "w": np.array([0.01, 1.0])}
    grads = jax.tree.map(lambda p: np.linspace(0.5, 5.5, p.size).reshape(p.shape), params)

    def stepped(optimizer):
        updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    ours = stepped(sparsify(optax.sgd(0.1), 0.5))
    plain = stepped(optax.chain(optax.sgd(0.1), proximal_l1(0.5, 0.1)))
    for name in "ab":
        theta = plain[name].raw_theta
        np.testing.assert_allclose(ours[name].raw_theta, theta / np.linalg.norm(theta), rtol=1e-6)
    assert ours["a"].raw_theta[2] == 0
    np.testing.assert_allclose(ours["w"], params["w"] - 0.1 * grads["w"])


def test_sparsify_takes_flow_steps_step():
    adam, optimizer = optax.adam(0.03), sparsify(optax.adam(0.03), 0.2)
    grads = jax.grad(lambda kernel: rho(kernel, X, Y))(TERMS)
    ours = optax.apply_updates(TERMS, optimizer.update(grads, optimizer.init(TERMS), TERMS)[0])
    state, _ = flow_step(flow_init(TERMS, optimizer=adam), X, Y, l1=0.2, optimizer=adam)
    assert eqx.tree_equal(ours, state.kernel, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("l1", [0.3, 1e3])
def test_under_sparsify_one_term_is_left(l1):
    optimizer = sparsify(optax.adam(0.03), lambda step: l1 * (step > 30))

    def step(carry, key):
        kernel, state = carry
        updates, state = optimizer.update(jax.grad(rho)(kernel, X, Y, key=key), state, kernel)
        return (optax.apply_updates(kernel, updates), state), None

    keys = jax.random.split(jax.random.key(0), 150)
    (kernel, _), _ = jax.lax.scan(step, (TERMS, optimizer.init(TERMS)), keys)
    np.testing.assert_allclose(kernel.theta, [0, 1, 0], rtol=1e-6)


def test_sparsify_refuses_what_it_cannot_act_on():
    with pytest.raises(ValueError, match="Dictionary"):
        sparsify(optax.adam(0.1)).init({"w": np.ones(2)})
    with pytest.raises(ValueError, match="l1"):
        sparsify(optax.adam(0.1), -1.0)
    with pytest.raises(TypeError, match="optimizer"):
        sparsify(optax.adam)
