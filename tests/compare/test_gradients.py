"""Derivatives of UKP against finite differences, and its use inside JAX's transformations."""

import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax import kernels

RNG = np.random.default_rng(0)
A, B, DA, DB = RNG.normal(size=(4, 12, 3))
# One-hot rows, each four times: the Gram matrix has repeated eigenvalues, both zero and not.
REPEATED = np.tile(np.eye(3), (4, 1))

ROUTES = {
    "cholesky": {"method": "cholesky"},
    "eigh": {"method": "eigh"},
    "covariance": {"method": "covariance"},
    "low rank": {"rank": 6},
    "showalter": {"filter": "showalter"},
    "operator": {"norm": "operator"},
    "schatten": {"norm": 3},
    "integrated": {"integrate": True},
}


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_match_finite_differences(route, x64):
    family = kernels.Linear if route == "covariance" else kernels.Gaussian
    grid = np.array([1.0, 5.0]) if route == "integrated" else 1.0

    @jax.jit
    @jax.value_and_grad
    def both(point):
        a, b, scale, lam = point
        return ukpjax.distance(a, b, kernel=family(scale), lam=lam * grid, **ROUTES[route])

    # Nyström features jump in rank where equal landmarks part, so they have no slope there.
    for a in [A] if route == "low rank" else [A, REPEATED]:
        point = [a, B, np.float64(0.8), np.float64(0.05)]
        gradient = both(point)[1]
        for i, direction in enumerate([DA, DB, 1.0, 1.0]):

            def along(value, i=i, point=point):
                return float(both([*point[:i], value, *point[i + 1 :]])[0])

            slope = oracles.slope(along, point[i], direction, 1e-6)
            assert np.sum(gradient[i] * direction) == pytest.approx(slope, rel=1e-4, abs=1e-6)
    for a in (A, REPEATED):
        value, gradient = both([a, a, np.float64(0.8), np.float64(0.05)])
        assert value < 1e-12
        assert all(np.isfinite(part).all() for part in gradient)


@pytest.mark.parametrize("method", ["cholesky", "eigh"])
def test_forward_mode_and_hessians_with_repeated_eigenvalues(method, x64):
    def along(t):
        return ukpjax.squared_distance(REPEATED + t * DA, B, method=method)

    def truth(t):
        return oracles.distance(REPEATED + t * DA, B) ** 2

    slope, curvature = jax.jit(lambda t: (jax.jacfwd(along)(t), jax.hessian(along)(t)))(0.0)
    assert slope == pytest.approx(oracles.slope(truth, 0.0, 1.0), rel=1e-6)
    assert curvature == pytest.approx((truth(1e-4) - 2 * truth(0) + truth(-1e-4)) / 1e-8, rel=1e-4)


value_and_grad = jax.jit(jax.value_and_grad(ukpjax.squared_distance))

AWKWARD = {
    "duplicate rows": np.repeat(A[:6], 2, axis=0),
    "one-hot rows": REPEATED,
    "rank one": np.outer(A[:, 0], [1.0, -2.0, 0.5]),
    "dead columns": A * [1, 0, 0],
    "all rows but one equal": np.vstack([np.ones((11, 3)), A[:1]]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_rows_in_float32(name):
    a = AWKWARD[name]
    value, gradient = value_and_grad(a, B)
    slope = oracles.slope(lambda x: oracles.distance(x, B) ** 2, a, DA)
    assert value == pytest.approx(oracles.distance(a, B) ** 2, rel=1e-4)
    assert np.sum(gradient * DA) == pytest.approx(slope, rel=1e-2, abs=1e-4)


def test_equal_rows_have_a_value_and_a_finite_gradient():
    value, gradient = value_and_grad(np.full((12, 3), 0.1), B)
    assert value == pytest.approx(oracles.distance(np.zeros((12, 3)), B) ** 2, rel=1e-4)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    "options", [{}, {"method": "eigh"}, {"rank": 5}, {"kernel": kernels.Linear()}]
)
def test_a_mask_equals_dropping_rows_and_compiles_once(options):
    chex.clear_trace_counter()
    penalty = jax.value_and_grad(partial(ukpjax.squared_distance, **options))
    masked = jax.jit(chex.assert_max_traces(lambda a, b, keep: penalty(a, b, mask=keep), n=1))
    plain = jax.jit(penalty)
    for keep in (np.arange(12) % 3 > 0, np.arange(12) < 8):
        value, gradient = masked(*(np.where(keep[:, None], x, np.nan) for x in (A, B)), keep)
        dropped = plain(A[keep], B[keep])
        assert value == pytest.approx(float(dropped[0]), rel=1e-3)
        np.testing.assert_allclose(gradient[keep], dropped[1], atol=1e-3)
        assert (gradient[~keep] == 0).all()
    assert np.isnan(masked(A, B, np.arange(12) < 1)[0])


def test_a_reference_gives_the_same_penalty_without_a_second_factorisation():
    frozen = ukpjax.reference(B)
    chex.assert_trees_all_close(value_and_grad(A, frozen), value_and_grad(A, B), atol=1e-5)
    assert ukpjax.distance(frozen, A) == pytest.approx(oracles.distance(A, B), rel=1e-4)
    once, twice = (value_and_grad.lower(A, b).compile().as_text() for b in (frozen, B))
    assert 2 * once.count('target="lapack_spotrf') == twice.count('target="lapack_spotrf') > 0
    with pytest.raises(ValueError, match="`lam` was fixed when the reference was made"):
        ukpjax.distance(A, frozen, lam=0.5)


def test_bfloat16_activations_get_bfloat16_gradients():
    a = jnp.asarray(A, jnp.bfloat16)
    value, gradient = value_and_grad(a, B)
    exact = value_and_grad(np.asarray(a, np.float64), B)
    assert (value.dtype, gradient.dtype) == (np.float32, jnp.bfloat16)
    assert value == pytest.approx(float(exact[0]), rel=1e-5)
    np.testing.assert_allclose(np.float32(gradient), exact[1], rtol=1e-2, atol=1e-5)


# In a process of its own, because a deadlock cannot be interrupted.
MAPPED = """
import jax, numpy as np, ukpjax
a, b = np.random.default_rng(0).normal(size=(2, 4, 128, 8))
for method in ("cholesky", "eigh"):
    one = jax.value_and_grad(lambda a, b: ukpjax.squared_distance(a, b, method=method), (0, 1))
    mapped = jax.jit(jax.vmap(one))
    for _ in range(20):
        values, (gradients, _) = jax.block_until_ready(mapped(a, b))
value, (gradient, _) = jax.jit(one)(a[2], b[2])
np.testing.assert_allclose(values[2], value, rtol=1e-4)
np.testing.assert_allclose(gradients[2], gradient, atol=1e-4)
"""


def test_a_users_vmap_does_not_hang(pytestconfig):
    child = subprocess.run([sys.executable, "-c", MAPPED], cwd=pytestconfig.rootpath, timeout=300)
    assert child.returncode == 0


@pytest.mark.parametrize("options", [{}, {"kernel": kernels.Linear()}, {"rank": 20}])
def test_the_slope_at_distance_zero_is_zero(options):
    a = oracles.layer(60, 40, 0)
    slope = jax.value_and_grad(partial(ukpjax.distance, **options))
    for value, gradient in (slope(a, a), jax.jit(slope)(a, a)):
        assert value == 0
        assert not gradient.any()


def test_a_distance_within_rounding_of_zero_has_no_slope():
    a = oracles.layer(60, 40, 0)
    assert not jax.jit(jax.grad(ukpjax.distance))(a, 3 * a[:, ::-1])[1].any()


def test_a_reference_keeps_rows_of_its_own():
    buffer = np.float32(B)
    frozen = ukpjax.reference(buffer)
    before = ukpjax.diagnose(A, frozen).distance
    buffer[:] = 0
    assert ukpjax.diagnose(A, frozen).distance == pytest.approx(before, rel=1e-5)
    assert repr(frozen).startswith("Reference(shape=(12, 3), kernel=Gaussian(lengthscale=1)")
