"""Linear measurements, networks on any rows, and kernels in the data's units."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ukpjax
from ukpjax import kernels as K
from ukpjax.kernels._levels import Levels, with_levels
from ukpjax.kernels._measured import constant_at, nugget_scale
from ukpjax.kernels._units import states_units, step_factors

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
POINTS = RNG.uniform(size=(9, 2))
ROWS = np.c_[POINTS, np.arange(9) % 3]
ROWS[1:3, :2] = ROWS[0, :2]  # All three are measured at one point.
OPERATORS = [
    lambda f, x: f(x),
    lambda f, x: jax.grad(f)(x)[0],
    lambda f, x: jnp.trace(jax.hessian(f)(x)) + 3 * f(x),
]


class Wave(K.Kernel):
    period: jax.Array

    def gram(self, x, y):
        return jnp.exp(-2 * jnp.sin(jnp.pi * (x - y.T) / self.period) ** 2)


def by_differences(profile, rows, h):
    """The operators as stencils, on a kernel in NumPy."""
    offsets = h * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    stencils = [np.eye(5)[0], np.array([0, 1, -1, 0, 0]) / 2 / h]
    stencils.append(np.array([3 * h * h - 4, 1, 1, 1, 1]) / h**2)
    weights, points = np.array(stencils)[rows[:, 2].astype(int)], rows[:, None, :2] + offsets
    r = np.linalg.norm(points[:, :, None, None] - points, axis=-1)
    return np.einsum("ia,iajb,jb->ij", weights, profile(r), weights)


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        (K.Dictionary([K.Gaussian([0.7, 0.7])]), lambda r: np.exp(-((r / 0.7) ** 2) / 2)),
        (K.Matern52(5**0.5), lambda r: (1 + r + r * r / 3) * np.exp(-r)),
    ],
)
def test_measured_applies_an_operator_to_each_argument(kernel, profile, x64):
    measured, expected = K.Measured(kernel, OPERATORS), by_differences(profile, ROWS, 3e-3)
    np.testing.assert_allclose(measured(ROWS), expected, rtol=5e-3, atol=2e-3)
    np.testing.assert_allclose(nugget_scale(2.0 * measured, ROWS), np.diag(expected), rtol=5e-3)
    np.testing.assert_array_equal(constant_at(2.0 * measured, ROWS), [1, 0, 3] * 3)


def test_measured_takes_operators_that_look_elsewhere_and_many_columns():
    def jump(f, x):
        return jax.vmap(f)(x[None] + jnp.array([[0.5], [0.0]])) @ jnp.array([1.0, -1.0])

    plain, x = K.Gaussian(), POINTS[:4]
    gram = K.Measured(plain, [OPERATORS[0], jump])(np.c_[x, np.ones(4)], np.c_[x, np.zeros(4)])
    np.testing.assert_allclose(gram, plain(x + 0.5, x) - plain(x), atol=1e-6)
    x = RNG.normal(size=(3, 5))
    t, laplacian = np.square(x[:, None] - x).sum(axis=2), K.Measured(plain, OPERATORS[2:])
    expected = ((t - 5) ** 2 - 4 * t + 10 + 6 * (t - 5) + 9) * np.exp(-t / 2)
    np.testing.assert_allclose(laplacian(np.c_[x, np.zeros(3)]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "operators"),
    [
        (K.Matern12(), 2),
        (K.Gaussian() + K.Columns(K.Additive(), 0), 2),
        (K.Matern32(), 3),
        (K.matern12, 2),
        (lambda x, y: K.matern32(x, y), 3),
    ],
)
def test_measured_refuses_a_kernel_that_is_too_rough(kernel, operators):
    with pytest.raises(ValueError, match="not smooth enough"):
        K.Measured(kernel, OPERATORS[:operators])(ROWS[ROWS[:, 2] < operators])


def test_measured_takes_a_smooth_function_and_is_stored_with_a_template():
    rows, own = ROWS[ROWS[:, 2] < 2], K.Measured(K.matern32, OPERATORS[:2])
    path = Path(__file__).parents[1] / "storage/format3/measured.ukp"  # Of a `Matern32()`.
    loaded = ukpjax.load(path, template=K.Measured(K.Matern32(3.0), OPERATORS[:2]))
    np.testing.assert_allclose(loaded(rows), own(rows), atol=1e-5)
    with pytest.raises(ValueError, match=r"index, from 0 to 1, but is 2 in row 2"):
        loaded(ROWS)
    with pytest.raises(ValueError, match=r"operators\[0\]` gives shape \(2,\)"):
        K.Measured(K.Gaussian(), [lambda f, x: jax.grad(f)(x)])(ROWS[:1])
    for curved in (lambda f, x: f(x) - 1, lambda f, x: f(x) * jax.grad(f)(x)[0]):
        with pytest.raises(ValueError, match=r"operators\[1\]` is not linear"):
            K.Measured(K.Gaussian(), [OPERATORS[0], curved])(rows)


@pytest.mark.parametrize(
    ("network", "x"),
    [
        (eqx.nn.Conv2d(1, 2, 3, key=KEY), RNG.normal(size=(5, 1, 4, 4))),
        (eqx.nn.Conv2d(1, 2, 3, dtype=jnp.bfloat16, key=KEY), RNG.integers(2, size=(5, 1, 4, 4))),
        (eqx.nn.Embedding(7, 2, key=KEY), RNG.integers(7, size=5)),
    ],
)
def test_a_network_gets_rows_in_their_shape_and_its_own_type(network, x):
    rows = x.astype(network.weight.dtype) if x.ndim > 1 else x
    features = np.asarray(jax.vmap(network)(jnp.asarray(rows)), float).reshape(5, -1)
    expected = np.exp(-np.square(features[:, None] - features).sum(axis=2) / 2)
    with jax.enable_x64():
        gram = (1.0 * K.Warped(K.Gaussian(), network))(x)
    np.testing.assert_allclose(gram, expected, atol=0.02 if rows.itemsize == 2 else 1e-6)


def test_a_network_of_flat_rows_still_takes_images():
    kernel, x = K.Warped(K.Linear(), eqx.nn.Linear(4, 2, key=KEY)), RNG.normal(size=(5, 2, 2))
    np.testing.assert_allclose(kernel(x), kernel(x.reshape(5, 4)), rtol=1e-6)


def test_which_kernels_state_something_in_the_datas_units():
    free = [K.Gaussian(), K.matern32, K.freeze(K.Dictionary([K.Linear(), K.Laplace()]), "theta")]
    tied = [K.Periodic(), K.freeze(K.Gaussian()), Wave(np.ones(())), K.periodic, lambda x, y: x]
    tied += [K.Warped(K.Gaussian(), jnp.tanh), K.Measured(K.Gaussian(), OPERATORS)]
    found = [states_units(K.Linear() + K.Columns(kernel, 0)) for kernel in free + tied]
    assert found == [False] * len(free) + [True] * len(tied)


def test_a_kernel_is_rewritten_in_the_datas_units():
    terms = [K.Linear(), K.Polynomial(), K.Additive(), K.LocallyPeriodic(2.0), K.matern32]
    terms += [K.Columns(K.freeze(K.Periodic()), 1), 2.0 * K.Projected(K.Matern52([1.0, 2.0]), 2)]
    kernel, scale = K.Dictionary(terms), np.array([3.0, 0.2])
    rewritten = kernel._in_units(scale)
    np.testing.assert_allclose(rewritten(POINTS * scale), kernel(POINTS), atol=1e-5)
    assert "Periodic(lengthscale=1, period=0.2)[x1]" in str(rewritten)


def test_a_periods_step_shrinks_with_the_cycles():
    x = np.c_[RNG.uniform(0, 200, 60), RNG.normal(size=60)]
    terms = [K.Linear(1.0), K.Periodic(period=10.0), Wave(np.array(1.0))]
    factors = jax.jit(step_factors)(K.Dictionary([K.Columns(K.Sum(terms), 0)]), x)
    line, periodic, wave = factors.terms[0].kernel.terms
    assert factors.raw_theta == line.log_lengthscale == 1 and periodic.log_lengthscale > 0.4
    assert 0.2 < 20 * periodic.log_period < 1 and 0.2 < 200 * wave.period < 1


@pytest.mark.parametrize("rank", [None, 1])
def test_a_frozen_projection_stays_as_it_is_beside_a_category(rank):
    kernel = K.Projected(K.Gaussian(), 3, rank)
    mixing = RNG.normal(size=kernel.raw_mixing.shape) * [[1], [1], [0]]
    kernel = K.freeze(eqx.tree_at(lambda k: k.raw_mixing, kernel, mixing))
    wide = with_levels(kernel, Levels.of([None, None, [0, 1, 2]]), 3)
    assert not any(jax.tree.leaves(K.trainable(wide)))
    np.testing.assert_allclose(wide.kernel.mixing[:2, :2], kernel.mixing[:2, :2], atol=1e-6)


def test_stacks_and_long_parameters_print():
    stack = jax.vmap(lambda t: K.Dictionary([K.Gaussian(t), K.Linear()], t * jnp.arange(2.0)))
    assert str(stack(jnp.ones(3)).pruned()) == "Dictionary(Linear), stacked in shape (3,)"
    assert str(K.Gaussian(np.arange(1, 129))) == "Gaussian(lengthscale=[128 values from 1 to 128])"


def test_fit_trains_an_embedding_of_integer_ids():
    rng = np.random.default_rng(0)
    ids, values = rng.integers(7, size=60), rng.normal(size=7)
    kernel = K.Warped(K.Gaussian(), eqx.nn.Embedding(7, 2, key=KEY))
    model = ukpjax.fit(ids, values[ids] + 0.05 * rng.normal(size=60), kernel, key=KEY, steps=30)
    np.testing.assert_allclose(model.predict(np.arange(7)), values, atol=0.1)


def test_fit_leaves_a_frozen_projection_beside_a_category():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
    x["kind"], kernel = np.resize(["new", "old", "used"], 30), K.Projected(K.Gaussian(), 3)
    model = ukpjax.fit(x, np.sin(x["a"] + x["b"]), K.freeze(kernel), key=KEY, noise=0.1, steps=10)
    found = model.kernel.terms[0].kernel
    assert not np.any(found.mixing) and found.kernel.lengthscale == 1
