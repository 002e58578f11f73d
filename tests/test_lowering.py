"""What the main programs would run on a GPU or TPU, read from their lowered form on a CPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ukpjax
from tests import oracles
from ukpjax import kernels, measures
from ukpjax._linalg.devices import assuming
from ukpjax._linalg.separation import squared_separation
from ukpjax._linalg.tiles import Tiling
from ukpjax.kernels._gram import Gram
from ukpjax.solvers import Cholesky, Eigh

X = jax.ShapeDtypeStruct((260, 6), np.float32)
STACK = jax.ShapeDtypeStruct((3, 260, 6), np.float32)
FULL_PRECISION = r"\[HIGHEST, HIGHEST\]|num_primitive_operations = 6"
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
        assert [line for line in products if not re.search(FULL_PRECISION, line)] == []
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


def on_a_gpu(function, *data):
    with assuming("gpu"):
        return jax.jit(function).trace(*data)


@pytest.mark.parametrize("options", [{"kernel": kernels.Linear()}, {"rank": 16}])
def test_a_batch_of_thin_pairs_factors_only_the_near_ones(options):
    both = partial(ukpjax.distance, lam=[0.01, 0.1], **options)
    for function in (partial(ukpjax.pairwise, **options), lambda x: jax.vmap(both)(x, x[::-1])):
        text = on_a_gpu(function, STACK).lower(lowering_platforms=("cuda",)).as_text()
        assert re.findall(r"geqrf.*\(tensor<(\w+)>\)", text) in (["260x12xf32"], ["260x32xf32"])


def test_near_and_far_thin_pairs_are_right_under_nested_vmaps():
    a = oracles.layer(40, 6, 0)
    others = np.stack([oracles.layer(40, 6, 1), oracles.nearby(a, 1e-3), oracles.nearby(a, 1e-2)])
    lams, linear = np.array([0.01, 0.1]), partial(ukpjax.distance, a, kernel=kernels.Linear())
    found = jax.vmap(lambda lam: jax.vmap(partial(linear, lam=lam))(others))(lams)
    exact = [[oracles.distance(a, b, lam, gram=oracles.linear) for b in others] for lam in lams]
    np.testing.assert_allclose(found, exact, rtol=1e-3)


def test_a_gpu_takes_few_large_steps_and_no_branch_for_a_tile():
    smoothers = jax.ShapeDtypeStruct((50, 5000**2 // 2), np.float32)
    rows = jax.ShapeDtypeStruct((2000, 256), np.float32)
    for function, data in [
        (squared_separation, smoothers),
        (jax.grad(lambda x: kernels.Laplace()(x).sum()), rows),
        (lambda x: Gram(kernels.Gaussian(), x).product(x, Tiling(1000)), rows),
    ]:
        text = str(on_a_gpu(function, data).jaxpr)
        assert max(map(int, re.findall(r"length=(\d+)", text))) < 10
        assert "cond[" not in text


def test_a_gpus_larger_steps_give_the_same_numbers():
    rng = np.random.default_rng(0)
    e, f = (rng.normal(size=(m, 140_001)).astype(np.float32) for m in (3, 2))
    x, weights = rng.normal(size=(9, 3)).astype(np.float32), rng.normal(size=(9, 4))

    def found():
        laplace = jax.value_and_grad(lambda x: (weights * kernels.Laplace()(x, x[:4])).sum())
        return squared_separation(e), squared_separation(e, f), *laplace(x)

    jax.clear_caches()
    with assuming("gpu"):
        batched = jax.jit(found)()
    jax.clear_caches()
    for ours, theirs in zip(batched, jax.jit(found)(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("lam", [1e-3, 10.0])
def test_batched_eigen_solves_give_near_pairs_under_jit(lam):
    a = oracles.layer(260, 6, 0)
    reps = np.stack([a, oracles.nearby(a, 3e-3), oracles.nearby(a, 5e-4)])
    found = jax.jit(lambda x, lam: ukpjax.pairwise(x, lam=lam, method="eigh"))(reps, lam)
    np.testing.assert_allclose(found[0, 1:], [oracles.distance(a, b, lam) for b in reps[1:]], 1e-3)


def test_a_gpus_eigen_solve_gives_no_more_cause_for_a_retry_than_cholesky():
    gram = Gram(kernels.Gaussian(), oracles.normalized(oracles.layer(64, 6, 0)), np.full(64, 1 / 8))

    def rounding(solver, gram):
        factored = solver(gram, 1e-3)
        return factored.rounding(factored.smoother(), gram.diagonal().sum())

    by_eigh, by_cholesky = (jax.jit(partial(rounding, s))(gram) for s in (Eigh(), Cholesky()))
    np.testing.assert_allclose(by_eigh, by_cholesky, rtol=0.05)
