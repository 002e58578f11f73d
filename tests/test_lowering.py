"""What the main programs would run on a GPU or TPU, read from their lowered form on a CPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from ukpjax import kernels, measures
from ukpjax._linalg.devices import assuming

X = jax.ShapeDtypeStruct((260, 6), np.float32)
STACK = jax.ShapeDtypeStruct((3, 260, 6), np.float32)
MIXTURE = kernels.Dictionary(
    [kernels.Matern32(np.ones(6)), kernels.Laplace(), kernels.Periodic(), kernels.Polynomial()]
)


def with_gradient(function, **options):
    return jax.value_and_grad(lambda *data: jnp.sum(function(*data, **options)))


def train(x):
    return ukpjax.learn_kernel(MIXTURE, x, x[:, 0], key=jax.random.key(0), l1=0.1, steps=4)


def predict(x):
    return sum(ukpjax.kernel_ridge(MIXTURE, x, x[:, 0]).predict(x, return_std=True))


PROGRAMS = {
    "cholesky": (with_gradient(ukpjax.squared_distance), X, X),
    "eigh": (with_gradient(ukpjax.distance, method="eigh", norm="operator"), X, X),
    "covariance": (with_gradient(ukpjax.distance, kernel=kernels.Linear()), X, X),
    "low rank": (with_gradient(ukpjax.squared_distance, rank=16), X, X),
    "pairwise": (with_gradient(ukpjax.pairwise), STACK),
    "explain": (partial(ukpjax.explain, k=2), X, X),
    "cka": (with_gradient(measures.cka, kernel=kernels.Gaussian()), X, X),
    "deep kernel": (with_gradient(kernels.Warped(kernels.Gaussian(), jnp.tanh)), X),
    "own kernel": (with_gradient(ukpjax.distance, kernel=lambda x, y: (x @ y.T) ** 2), X, X),
    "learn_kernel": (train, X),
    "kernel_ridge": (with_gradient(predict), X),
}


def lowered(program, *data, platform):
    return program.trace(*data).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", PROGRAMS)
def test_products_are_at_full_precision_and_nothing_calls_the_host(name):
    function, *data = PROGRAMS[name]
    program = jax.jit(function)
    for platform in ("cuda", "tpu"):
        text = lowered(program, *data, platform=platform)
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products
        assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
        assert not re.search(r"callback|lapack|stablehlo\.(send|recv|infeed|outfeed)", text)


def test_pairwise_uses_one_batched_eigen_solve_on_cuda():
    text = lowered(jax.jit(ukpjax.pairwise), STACK, platform="cuda")
    (solve,) = re.findall(r"custom_call @cusolver.*", text)
    assert re.search(r"syev.*\(tensor<3x260x260xf32>\)", solve)


@pytest.mark.parametrize(
    ("platform", "rows", "lam", "by_eigh"),
    [("cuda", 260, 1e-4, False), ("tpu", 260, 1e-2, False), ("tpu", 256, 1e-2, True)],
)
def test_auto_leaves_eigh_only_for_a_known_reason(platform, rows, lam, by_eigh):
    stack = jax.ShapeDtypeStruct((3, rows, 6), np.float32)
    text = lowered(jax.jit(partial(ukpjax.pairwise, lam=lam)), stack, platform=platform)
    assert bool(re.search("syev|@Eigh", text)) == by_eigh


def test_both_sides_and_every_lam_are_one_batched_solve_on_cuda():
    with assuming("gpu"):
        program = jax.jit(partial(ukpjax.distance, lam=[0.01, 0.1, 1.0]))
        text = lowered(program, X, X, platform="cuda")
    (solve,) = re.findall(r"(?:stablehlo.cholesky|custom_call @cusolver_potrf).*", text)
    assert "3x2x260x260xf32" in solve
