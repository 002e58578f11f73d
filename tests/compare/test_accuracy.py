"""Float32 distances against the float64 oracle, and the properties that UKP must have."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg
from scipy.stats import ortho_group

import ukpjax
from tests import oracles
from tests.oracles import layer, nearby
from ukpjax import kernels

pytestmark = pytest.mark.filterwarnings("ignore::ukpjax.ResolutionWarning")

LAMS = 10.0 ** np.arange(-6, 2)
A, B = layer(260, 64, 0), layer(260, 64, 1)  # Enough rows for the tiled factorisation.
PAIRS = {"far": (A, B), "near": (A, nearby(A, 1e-3)), "offset": (A + 100, B - 1000)}
SMALL = [layer(40, 8, seed) for seed in range(5)]


def expected(a, b, lams=LAMS, **options):
    return np.array([oracles.distance(a, b, lam, **options) for lam in lams])


# Under jit nothing is redone in float64, so these measure the float32 arithmetic itself.
on_grid = jax.jit(partial(ukpjax.distance, lam=LAMS))
by_eigh = jax.jit(partial(ukpjax.distance, lam=LAMS[2:], method="eigh"))


def check(plain, jitted, truth, near):
    assert plain.dtype == jitted.dtype == np.float32
    np.testing.assert_allclose(plain, truth, rtol=1e-3)
    # These layers have 16 degrees of freedom, which puts near pairs at float32's limit.
    assert (np.abs(jitted / truth - 1) < np.where(near & (LAMS < 5e-5), 3e-3, 1e-3)).all()


@pytest.mark.parametrize("pair", PAIRS)
def test_float32_is_within_a_thousandth(pair):
    a, b = PAIRS[pair]
    check(ukpjax.distance(a, b, lam=LAMS), on_grid(a, b), expected(a, b), pair == "near")


def test_float32_alone_resolves_near_pairs_of_full_rank():
    a = np.random.default_rng(0).normal(size=A.shape).astype(np.float32)
    np.testing.assert_allclose(on_grid(a, nearby(a, 1e-3)), expected(a, nearby(a, 1e-3)), rtol=1e-3)


@pytest.mark.parametrize("pair", ["far", "offset"])
def test_eigh_is_within_a_thousandth_on_far_pairs(pair):
    np.testing.assert_allclose(by_eigh(*PAIRS[pair]), expected(*PAIRS[pair], LAMS[2:]), rtol=1e-3)


def test_near_pairs_survive_inside_pairwise():
    reps = [A, PAIRS["near"][1], B]
    plain, jitted = (
        ukpjax.pairwise(reps, lam=LAMS),
        jax.jit(partial(ukpjax.pairwise, lam=LAMS))(reps),
    )
    for i, j in itertools.combinations(range(3), 2):
        check(plain[:, i, j], jitted[:, i, j], expected(reps[i], reps[j]), j == 1)


@pytest.mark.parametrize(
    ("kernel", "gram"), [(None, oracles.gaussian), (kernels.Linear(), oracles.linear)]
)
def test_pairs_too_near_for_float32_are_redone_in_float64(kernel, gram):
    a = layer(40, 2, 0)
    b = nearby(a, 1e-4)
    truth = expected(a, b, gram=gram)
    single = ukpjax.distance(a, b, lam=LAMS, kernel=kernel)
    table = ukpjax.pairwise([a, layer(40, 2, 1), b], lam=LAMS, kernel=kernel)
    assert single.dtype == table.dtype == np.float32
    np.testing.assert_allclose(single, truth, rtol=1e-3)
    np.testing.assert_allclose(table[:, 2, 0], truth, rtol=1e-3)


def test_raw_rows_lose_nothing_to_an_offset():
    a, b = SMALL[0] + 100, SMALL[1] + 100
    found = ukpjax.distance(a, b, kernel=kernels.Gaussian(5.0), normalize=False)
    gram = partial(oracles.gaussian, lengthscale=5.0)
    assert found == pytest.approx(oracles.distance(a, b, gram=gram, normalize=False), rel=1e-4)


@pytest.mark.parametrize("method", ["covariance", "cholesky", "eigh"])
def test_the_linear_kernel_gives_the_covariance_form(method):
    a, b, lam = SMALL[0], layer(40, 5, 1), 0.05
    x, y = oracles.normalized(a), oracles.normalized(b)

    def term(u, v):
        left, right = (np.linalg.inv(w.T @ w / 40 + lam * np.eye(w.shape[1])) for w in (u, v))
        cross = u.T @ v / 40
        return np.trace(left @ cross @ right @ cross.T)

    found = ukpjax.squared_distance(a, b, kernel=kernels.Linear(), lam=lam, method=method)
    assert found == pytest.approx(term(x, x) + term(y, y) - 2 * term(x, y), rel=1e-4)


def test_the_covariance_route_needs_no_square_matrix():
    a, b = layer(100_000, 4, 0), layer(100_000, 4, 1)
    x, y = (np.linalg.qr(oracles.normalized(rep))[0] for rep in (a, b))
    found = ukpjax.squared_distance(a, b, kernel=kernels.Linear(), lam=1e-6)
    assert found == pytest.approx(8 - 2 * np.sum((x.T @ y) ** 2), rel=1e-3)


def test_it_is_a_pseudometric():
    table = np.array([[ukpjax.distance(a, b) for b in SMALL] for a in SMALL])
    assert (np.diag(table) == 0).all()
    assert (table + np.eye(5) > 0).all()
    np.testing.assert_allclose(table, table.T, rtol=1e-5)
    assert (table[:, None, :] <= table[:, :, None] + table[None, :, :] + 1e-6).all()


@pytest.mark.parametrize("seed", range(3))
def test_invariances(seed):
    rng, (a, b) = np.random.default_rng(seed), SMALL[seed : seed + 2]
    plain, order = float(ukpjax.distance(a, b)), rng.permutation(40)
    moved = (3.7 * a @ ortho_group.rvs(8, random_state=rng) + rng.normal(size=8)).astype("f4")
    assert ukpjax.distance(moved, b) == pytest.approx(plain, rel=1e-4)
    assert ukpjax.distance(a[order], b[order]) == pytest.approx(plain, rel=1e-4)
    assert ukpjax.distance(a, moved) < 1e-4 * plain
    assert ukpjax.distance(a, a * np.arange(1, 9, dtype="f4")) > 0.1 * plain


@pytest.mark.parametrize(("norm", "order"), [("operator", np.inf), ("nuclear", 1), (3, 3)])
def test_schatten_norms(norm, order):
    a, b = SMALL[:2]
    sizes = np.linalg.svdvals(oracles.smoother(a) - oracles.smoother(b))
    assert ukpjax.distance(a, b, norm=norm) == pytest.approx(np.linalg.norm(sizes, order), rel=1e-4)


def test_showalters_filter():
    a, b = (scipy.linalg.expm(-oracles.gaussian(oracles.normalized(x)) / 0.4) for x in SMALL[:2])
    found = ukpjax.distance(*SMALL[:2], filter="showalter")
    assert found == pytest.approx(np.linalg.norm(a - b), rel=1e-4)


def test_the_integrated_distance_is_a_mean_over_log_lam():
    lams = np.array([1.0, 0.01, 0.02, 0.1])
    ordered = np.sort(lams)
    mean = np.trapezoid(expected(*SMALL[:2], ordered) ** 2, np.log(ordered)) / np.log(100)
    assert ukpjax.distance(*SMALL[:2], lam=lams, integrate=True) == pytest.approx(mean**0.5, 1e-4)


def test_a_low_rank_distance_approaches_the_exact_one():
    a, b = layer(400, 4, 0), layer(400, 6, 1)
    rough, fine = (
        abs(ukpjax.distance(a, b, rank=r) / oracles.distance(a, b) - 1) for r in (8, 128)
    )
    assert fine < 0.02 < rough


def test_a_kernel_of_ones_own():
    def cauchy(x, y):
        return 1 / (1 + kernels.squared_distances(x, y))

    def gram(x):
        return 1 / (1 - 2 * np.log(oracles.gaussian(x)))

    found = ukpjax.distance(*SMALL[:2], kernel=cauchy)
    assert found == pytest.approx(oracles.distance(*SMALL[:2], gram=gram), rel=1e-4)
