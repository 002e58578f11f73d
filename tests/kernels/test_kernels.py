import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

from ukpjax import kernels as K

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(9, 5)), RNG.normal(size=(7, 5))
SCALES = np.array([3.0, 2.0, 4.0, 2.5, 5.0])


def delta(x, y, scale):
    return (x[:, None] - y[None]) / scale


def radial(profile):
    return lambda x, y, s: profile(np.linalg.norm(delta(x, y, s), axis=-1))


def periodic(x, y, s):
    return np.exp(-2 * ((np.sin(np.pi * delta(x, y, 1.7)) / s) ** 2).sum(-1))


gaussian = radial(lambda r: np.exp(-(r**2) / 2))
CASES = {
    "gaussian": ({}, gaussian),
    "laplace": ({}, lambda x, y, s: np.exp(-np.abs(delta(x, y, s)).sum(-1))),
    "matern12": ({}, radial(lambda r: np.exp(-r))),
    "matern32": ({}, radial(lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r))),
    "matern52": ({}, radial(lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r))),
    "rational_quadratic": ({"alpha": 0.7}, radial(lambda r: (1 + r**2 / 1.4) ** -0.7)),
    "triangular": ({}, radial(lambda r: np.maximum(0, 1 - r) ** 3)),
    "periodic": ({"period": 1.7}, periodic),
    "locally_periodic": (
        {"period": 1.7, "decay": 2.0},
        lambda x, y, s: periodic(x, y, s) * gaussian(x, y, 2.0),
    ),
    "linear": ({}, lambda x, y, s: (x / s) @ (y / s).T),
    "polynomial": ({"degree": 3, "offset": 0.5}, lambda x, y, s: (0.5 + (x / s) @ (y / s).T) ** 3),
}


def module(name, scale):
    return getattr(K, name.title().replace("_", ""))(lengthscale=scale, **CASES[name][0])


@pytest.mark.parametrize("name", CASES)
def test_values_match_the_formula(name):
    options, oracle = CASES[name]
    cross = getattr(K, name)(X, Y, lengthscale=3.0, **options)
    assert cross.dtype == np.float32
    np.testing.assert_allclose(cross, oracle(X, Y, 3.0), atol=1e-5)
    kernel = module(name, SCALES)
    np.testing.assert_allclose(kernel(X), oracle(X, X, SCALES), atol=1e-5)
    np.testing.assert_allclose(kernel.diag(X), np.diag(oracle(X, X, SCALES)), atol=1e-5)
    assert np.linalg.eigvalsh(np.float64(kernel(X))).min() > -1e-5


def test_derivatives_of_every_kernel(x64):
    def grams(x, scale):
        return K.Dictionary([module(name, scale) for name in CASES])(x)

    check_grads(jax.jit(grams), (X, SCALES), order=1, eps=1e-6)


@pytest.mark.parametrize("width", [2, 6])
@pytest.mark.parametrize(("kernel", "curvature"), [(K.Matern32(), 3), (K.Matern52(), 5 / 3)])
def test_matern_hessian_at_a_training_point(kernel, curvature, width):
    y = RNG.normal(size=(3, width)).astype(np.float32)
    hessian = jax.jit(jax.hessian(lambda x: kernel(x[None], y)[0, 1]))(y[1])
    np.testing.assert_allclose(hessian, -curvature * np.eye(width), atol=1e-5)


def test_equal_rows_are_at_distance_exactly_zero():
    x = np.repeat(RNG.normal(size=(10, 70)), 3, axis=0).astype(np.float32) + 100
    same = np.kron(np.eye(10), np.ones((3, 3))) == 1
    assert (np.asarray(K.squared_distances(x))[same] == 0).all()
    assert (np.asarray(K.squared_distances(x, x.copy()))[same] == 0).all()


@pytest.mark.parametrize("family", [K.Matern12, K.Laplace])
def test_cusps_at_equal_rows_leave_float32_gradients_right(family):
    x, scale = np.tile(RNG.normal(size=(100, 3)), (2, 1)).astype(np.float32), SCALES[:3] / 2.3
    gaps = np.abs(delta(x, x, scale))
    if family is K.Laplace:
        expected = np.exp(-gaps.sum(-1, keepdims=True)) * gaps
    else:
        r = np.linalg.norm(gaps, axis=-1, keepdims=True)
        expected = np.exp(-r) * gaps**2 / np.where(r > 0, r, 1)
    found = jax.jit(jax.grad(lambda s: family(s)(x).sum()))(scale)
    np.testing.assert_allclose(found, expected.sum((0, 1)) / scale, rtol=1e-4)


def test_one_column_with_an_offset_gives_a_symmetric_gram():
    gram = np.asarray(K.Matern12(900.0)(np.float32(1.7e9 + np.linspace(0, 3600, 60))))
    assert (gram == gram.T).all()
    assert (np.diag(gram) == 1).all()


def test_float64_offset_survives_32_bit_mode():
    np.testing.assert_allclose(K.gaussian(X + 1e9, Y + 1e9), gaussian(X, Y, 1.0), atol=1e-5)


def test_periodic_is_positive_definite_and_the_parabola_is_not():
    corner = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    assert np.linalg.eigvalsh(K.periodic(corner)).min() > -1e-6
    assert np.linalg.eigvalsh(K.parabola(np.linspace(0, 3, 30))).min() < -0.1


class Cauchy(K.Kernel):
    log_width: jax.Array

    def gram(self, x, y):
        return 1 / (1 + K.squared_distances(x, y) / jnp.exp(self.log_width))


def test_composition():
    kernel = K.Dictionary(
        [
            K.Columns(K.Gaussian(2.0), [0, 3]) * K.Linear() + 0.5,
            2 * K.Warped(K.Gaussian(), jnp.tanh),
            Cauchy(jnp.array(0.0)),
            K.laplace,
        ],
        theta=[1.0, -2.0, 3.0, 0.0],
    )
    expected = (
        gaussian(X[:, [0, 3]], X[:, [0, 3]], 2.0) * (X @ X.T)
        + 0.5
        + 8 * gaussian(np.tanh(X), np.tanh(X), 1.0)
        + 9 / (1 + (delta(X, X, 1) ** 2).sum(-1))
    )
    np.testing.assert_allclose(kernel(X), expected, atol=1e-4)
    np.testing.assert_allclose(kernel.pruned().diag(X), np.diag(expected), atol=1e-4)
    assert len(kernel.pruned().terms) == 3
    assert kernel.formula(list("abcde")) == (
        "1 * (Gaussian(lengthscale=2)[a, d] * Linear() + Constant(value=0.5))"
        " + 4 * Constant(value=2) * Gaussian(lengthscale=1)[tanh(x)] + 9 * Cauchy(log_width=0)"
    )


def test_a_dictionary_shares_one_product():
    kernel = K.Dictionary([K.Gaussian(), K.Matern32(2.0), K.RationalQuadratic(3.0)])
    assert jax.jit(kernel).lower(np.tile(X, 8)).as_text().count("dot_general") == 1
    narrow = jax.make_jaxpr(K.Sum(kernel.terms))(X)
    assert str(narrow).count("scan[") == 1  # Narrow rows are subtracted.


def test_clustered_rows_keep_a_valid_gram_matrix_in_float32():
    rng = np.random.default_rng(0)
    x = np.float32(100 * rng.normal(size=(4, 1, 20)) + 0.01 * rng.normal(size=(4, 25, 20)))
    x = x.reshape(100, 20)
    expected = np.exp(-np.linalg.norm(np.float64(x)[:, None] - x, axis=-1))
    np.testing.assert_allclose(K.Matern12()(x), expected, atol=1e-4)


def test_jit_takes_a_kernel_itself():
    for scale in (1.0, 2.0):
        kernel = K.Gaussian(scale) + K.Linear()
        np.testing.assert_allclose(jax.jit(kernel)(X), kernel(X), atol=1e-5)


def test_a_subclass_is_evaluated_by_its_own_gram():
    class Tilted(K.Gaussian):
        def gram(self, x, y):
            return 2 * super().gram(x, y) + x @ y.T

    x = X + 3
    expected = 2 * np.asarray(K.Gaussian(0.7)(x)) + x @ x.T
    np.testing.assert_allclose(Tilted(0.7)(x), expected, rtol=1e-5)
    np.testing.assert_allclose((1.0 * Tilted(0.7))(x, x[:2]), expected[:, :2], rtol=1e-5)
    np.testing.assert_allclose(Tilted(0.7).diag(x), np.diag(expected), rtol=1e-5)


def test_a_subclass_of_a_sum_keeps_its_gram_in_a_longer_sum():
    class Doubled(K.Sum):
        def gram(self, x, y):
            return 2 * super().gram(x, y)

    np.testing.assert_allclose((Doubled([K.Gaussian()]) + 1.0)(X), 2 * K.Gaussian()(X) + 1, 1e-6)


@pytest.mark.parametrize("hold", [K.freeze, lambda kernel: kernel])
def test_a_subclass_of_a_dictionary_keeps_its_gram_when_pruned(hold):
    class Doubled(K.Dictionary):
        def gram(self, x, y):
            return 2 * super().gram(x, y)

    pruned = hold(Doubled([K.Linear(), K.Gaussian()], [0.0, 3.0])).pruned()
    assert len(pruned.terms) == 1
    np.testing.assert_allclose(pruned(X), 18 * gaussian(X, X, 1.0), atol=1e-4)


def test_a_function_without_a_hash_is_refused_with_a_remedy():
    class Unhashable(list):
        def __call__(self, x, y):
            return x @ y.T

    with pytest.raises(ValueError, match="frozen dataclass"):
        (K.Gaussian() + Unhashable())(X)


def test_each_column_loses_its_offset_if_every_term_allows():
    x = np.column_stack([1.7e9 + X[:, 0], 5 + X[:, 1]])
    found = (K.Columns(K.Gaussian(), 0) + K.Columns(K.Linear(), -1))(x)
    expected = np.exp(-((X[:, :1] - X[:, 0]) ** 2) / 2) + np.outer(x[:, 1], x[:, 1])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("kernel", [K.Laplace(), K.Gaussian(np.ones(4096)), K.Periodic()])
def test_no_array_has_a_third_axis_of_the_width(kernel):
    x = jax.ShapeDtypeStruct((2000, 4096), np.float32)
    program = jax.jit(jax.value_and_grad(lambda x: kernel(x).sum())).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9  # n × n × width is 65 GB.


def test_frozen_parameters_stay_and_free_ones_stay_valid():
    kernel = K.freeze(K.Periodic(1.0, 2.0), "period") + K.freeze(K.Gaussian(3.0))
    grads = eqx.filter_grad(lambda k: k(X).sum())(kernel)
    assert [float(g) != 0 for g in jax.tree.leaves(grads)] == [True, False, False]
    free, fixed = eqx.partition(kernel, K.trainable(kernel))
    optimizer = optax.adamw(1e4, weight_decay=0.1)
    updates, _ = optimizer.update(
        eqx.filter(grads, K.trainable(kernel)), optimizer.init(free), free
    )
    trained = eqx.combine(optax.apply_updates(free, updates), fixed)
    assert trained.terms[0].period == pytest.approx(2.0)
    assert trained.terms[1].lengthscale == pytest.approx(3.0)
    assert 0 < trained.terms[0].lengthscale < 1
    assert np.isfinite(trained(X)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: K.Gaussian(0.0), "lengthscale.*positive"),
        (lambda: K.gaussian(X, lengthscale=-1.0), "lengthscale.*positive"),
        (lambda: K.Gaussian([1.0, 2.0])(X), "2 entries.*5 columns"),
        (lambda: K.Gaussian()(X, Y[:, :2]), "same columns"),
        (lambda: K.Columns(K.Gaussian(), [5])(X), "only 5 columns"),
        (lambda: K.Dictionary([]), "empty"),
        (lambda: K.Dictionary([K.Gaussian]), "is a class"),
        (lambda: K.Dictionary([K.Linear()], [1.0, 2.0]), "one entry per term"),
        (lambda: K.Polynomial(2.5), "degree.*whole"),
        (lambda: K.freeze(K.Gaussian(), "period"), "no parameter 'period'"),
        (lambda: K.Sum([lambda x, y: x.sum()])(X), "every pair"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_bad_lengthscale_is_nan_under_jit():
    gram = jax.jit(lambda s: K.gaussian(X, Y, lengthscale=s))
    assert np.isnan(gram(0.0)).all() and np.isnan(gram(-1.0)).all()
