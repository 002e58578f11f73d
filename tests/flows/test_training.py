import pickle

import chex
import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from ukpjax import kernels, sparsify
from ukpjax._flows.losses import rho
from ukpjax._flows.step import flow_init, flow_step
from ukpjax._flows.training import learn_kernel

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (300, 6))
Y = np.sin(2 * X[:, 1]) + np.cos(2 * X[:, 4]) + 0.05 * RNG.normal(size=300)
Y -= Y.mean()
DICTIONARY = kernels.Dictionary([kernels.Columns(kernels.Gaussian(), j) for j in range(6)])
PAIR = kernels.Dictionary([kernels.Gaussian(2.0), kernels.freeze(kernels.Matern32(3.0))], [3, 4])


def train(key=KEY, **options):
    return learn_kernel(DICTIONARY, X, Y, key=key, batch_size=99, **options)


@pytest.mark.parametrize("seed", range(3))
def test_true_terms_stay_and_the_others_are_exactly_zero(seed):
    learned = train(jax.random.key(seed), l1=0.2)
    theta = np.asarray(learned.kernel.theta)
    assert np.flatnonzero(theta).tolist() == [1, 4]
    np.testing.assert_allclose(np.linalg.norm(theta), 1, rtol=1e-5)
    assert learned.kernel.terms[1].kernel.lengthscale != 1
    history = np.asarray(learned.history)
    assert history.shape == (300,)
    assert history[-30:].mean() < history[:3].mean()


def test_noisy_data_leave_no_useless_term_to_stand_in_for_a_larger_nugget():
    y = Y + 0.3 * np.random.default_rng(1).normal(size=300)
    learned = learn_kernel(DICTIONARY, X, y, key=KEY, l1=0.1, batch_size=99)
    assert np.flatnonzero(learned.kernel.theta).tolist() == [1, 4]
    assert 0.01 < learned.nugget <= 1


def test_no_penalty_drops_nothing_and_a_huge_one_leaves_one_term():
    assert np.all(np.asarray(train(steps=20).kernel.theta))
    assert sorted(np.abs(train(l1=1e30, steps=20).kernel.theta)) == [0, 0, 0, 0, 0, 1]


def test_the_key_alone_decides_the_run(capsys):
    whole = train(l1=0.2, steps=60)
    paused = train(l1=0.2, steps=60, pause=10)
    assert len(paused.history) == 10
    resumed = train(l1=0.2, steps=60, resume=pickle.loads(pickle.dumps(paused)))
    chex.assert_trees_all_equal(whole, resumed, train(l1=0.2, steps=60, progress=True))
    assert "60/60" in capsys.readouterr().err
    assert not np.array_equal(whole.history, train(jax.random.key(1), l1=0.2, steps=60).history)


def test_more_steps_than_one_compiled_run():
    history = learn_kernel(kernels.Gaussian(), X[:7], Y[:7], key=KEY, steps=1030).history
    assert history.shape == (1030,)
    assert np.all(np.asarray(history) > 0)


def test_a_step_with_sgd_is_proximal_gradient_descent_on_the_sphere(x64):
    x, y, sgd = X[:30], Y[:30], optax.sgd(0.1)
    state = flow_init(PAIR, optimizer=sgd)
    np.testing.assert_allclose(state.kernel.theta, [0.6, 0.8])
    expected, gradient = eqx.filter_jit(eqx.filter_value_and_grad(rho))(state.kernel, x, y)
    after, value = flow_step(state, x, y, l1=2.0, optimizer=sgd)

    theta = np.array([0.6, 0.8]) - 0.1 * np.asarray(gradient.raw_theta) - 0.1 * 2.0
    np.testing.assert_allclose(value, expected)
    np.testing.assert_allclose(after.kernel.theta, theta / np.linalg.norm(theta))
    moved = np.log(2) - 0.1 * gradient.terms[0].log_lengthscale
    np.testing.assert_allclose(after.kernel.terms[0].log_lengthscale, moved)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)


@pytest.mark.parametrize("plain", [optax.sgd(0.1, momentum=0.5), optax.adam(0.03)])
def test_a_clip_that_never_acts_changes_nothing(plain):
    def theta(optimizer):
        state = flow_init(PAIR, optimizer=optimizer)
        for _ in range(3):
            state, _ = flow_step(state, X[:30], Y[:30], l1=0.5, optimizer=optimizer)
        return state.kernel.theta

    clipped = optax.chain(optax.clip_by_global_norm(0.5), plain)
    np.testing.assert_allclose(theta(clipped), theta(plain), rtol=1e-5)


def test_weight_decay_leaves_frozen_parameters_and_settings_do_not_recompile():
    traces = []

    def loss(kernel, x, y, *, nugget):
        traces.append(None)
        return rho(kernel, x, y, nugget=nugget)

    options = {"key": KEY, "optimizer": optax.adamw(0.05, weight_decay=1.0), "loss": loss}
    learn_kernel(PAIR, X[:9], Y[:9], steps=3, batches=3, **options)
    count = len(traces)
    learned = learn_kernel(PAIR, X[:9], Y[:9], steps=9, batches=3, l1=0.1, nugget=0.1, **options)
    assert len(traces) == count
    np.testing.assert_allclose(learned.kernel.terms[1].lengthscale, 3, rtol=1e-6)


def test_a_line_search_optimiser_works_inside_jit():
    def run(key):
        return learn_kernel(
            kernels.Gaussian(0.3), X[:40, 1], np.sin(X[:40, 1]), key=key, optimizer=lbfgs, steps=5
        )

    lbfgs = optax.lbfgs()
    assert eqx.filter_jit(run)(KEY).kernel.lengthscale > 0.5


def test_divergence_warns_and_returns_the_last_good_kernel():
    with pytest.warns(RuntimeWarning, match="Lower the learning rate"):
        learned = learn_kernel(
            kernels.Gaussian(), X[:7], Y[:7], key=KEY, optimizer=optax.adam(1e6), steps=5
        )
    assert learned.kernel.lengthscale == 1
    assert learned.state.failures == 5


def test_a_loss_that_is_never_finite_is_an_error():
    with pytest.raises(ValueError, match="Raise `nugget`"):
        learn_kernel(kernels.Gaussian(), np.ones((7, 6)), Y[:7], key=KEY, nugget=0.0, steps=5)


@pytest.mark.parametrize(
    "options", [{"l1": -1.0}, {"nugget": np.nan}, {"steps": 0}, {"batches": 0}, {"pause": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        train(**options)


def test_a_penalty_needs_a_dictionary_and_a_seed_is_not_a_key():
    with pytest.raises(ValueError, match="Dictionary"):
        learn_kernel(kernels.Gaussian(), X, Y, key=KEY, l1=0.1)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        train(key=0)


def test_grad_passes_through_a_run(x64):
    @jax.jit
    def learned_length(gain):
        y = Y[:40] + gain * X[:40, 0]
        kernel = learn_kernel(PAIR, X[:40], y, key=KEY, steps=12, l1=0.05).kernel
        return kernel.terms[0].lengthscale + kernel.theta[0]

    expected = (learned_length(0.3 + 1e-5) - learned_length(0.3 - 1e-5)) / 2e-5
    assert abs(expected) > 1e-4
    np.testing.assert_allclose(jax.grad(learned_length)(0.3), expected, rtol=1e-4)


def test_a_deep_kernels_state_is_little_larger_than_adams():
    def size(tree):
        return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_array)))

    deep = kernels.Warped(kernels.Gaussian(), eqx.nn.MLP(6, 4, 64, 2, key=KEY))
    kernel = kernels.Dictionary([deep, kernels.Linear()])
    params, adam = eqx.filter(kernel, eqx.is_array), optax.adam(0.03)
    plain = size((params, adam.init(params)))
    assert size((params, sparsify(adam).init(params))) < 1.02 * plain
    assert size(flow_init(kernel, optimizer=adam)) < 1.35 * plain


def test_lookahead_is_refused_by_name():
    with pytest.raises(TypeError, match="lookahead"):
        train(optimizer=optax.lookahead(optax.adam(0.03), 5, 0.5))
