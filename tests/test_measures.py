"""The measures beside UKP against independent implementations.

They run on real activations too, if the file that docs/experiments.md describes is there.
"""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from scipy.spatial.distance import pdist, squareform

import ukpjax
from tests import oracles
from ukpjax import kernels, measures

# Without the noise, some rows of so narrow a ReLU layer are zero or parallel.
A, B, C = (oracles.nearby(oracles.layer(60, width, i), 0.1) for i, width in enumerate((5, 8, 8)))
DATA = {"generated": (A, B)}
if oracles.ACTIVATIONS.exists():
    with np.load(oracles.ACTIVATIONS) as file:
        DATA |= {
            name: (file[f"{name}_0"][:1000], file[f"{name}_1"][:1000]) for name in ("svhn", "mnist")
        }
on_data = pytest.mark.parametrize(("a", "b"), DATA.values(), ids=DATA)


def hsic(k, m, unbiased):
    n = len(k)
    if not unbiased:
        centring = np.eye(n) - 1 / n
        return np.trace(k @ centring @ m @ centring)
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    return np.sum(k * m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)


def cka(a, b, gram=oracles.linear, unbiased=False):
    k, m = (gram(oracles.normalized(x)) for x in (a, b))
    return hsic(k, m, unbiased) / np.sqrt(hsic(k, k, unbiased) * hsic(m, m, unbiased))


def cca(a, b):
    return np.mean(np.cos(scipy.linalg.subspace_angles(*map(oracles.normalized, (a, b)))) ** 2)


def procrustes(a, b):
    width = max(a.shape[1], b.shape[1])
    a, b = (np.pad(oracles.normalized(x), [(0, 0), (0, width - x.shape[1])]) for x in (a, b))
    return np.linalg.norm(a - b @ scipy.linalg.orthogonal_procrustes(b, a)[0]) / len(a) ** 0.5


def svcca(a, b, variance=0.99):
    def leading(x):
        u, s, _ = np.linalg.svd(oracles.normalized(x), full_matrices=False)
        return u[:, : np.searchsorted(np.cumsum(s**2), variance * np.sum(s**2)) + 1]

    return np.mean(np.cos(scipy.linalg.subspace_angles(leading(a), leading(b))))


def pwcca(a, b):
    a, b = map(oracles.normalized, (a, b))
    p, q = (scipy.linalg.orth(x, 1e-9) for x in (a, b))
    u, correlations, _ = np.linalg.svd(p.T @ q, full_matrices=False)
    return np.average(correlations, weights=np.abs((p @ u).T @ a).sum(axis=1))


def rsa(a, b, metric="correlation", method="spearman"):
    lists = (pdist(np.float64(x), metric).round(12) for x in (a, b))
    return getattr(scipy.stats, f"{method}r")(*lists)[0]


def mutual_knn(a, b, k=10, metric="cosine"):
    p, q = (np.argsort(squareform(pdist(np.float64(x), metric)))[:, 1 : k + 1] for x in (a, b))
    return np.mean([len(set(u) & set(v)) / k for u, v in zip(p, q, strict=True)])


def distance_correlation(a, b, unbiased=False):
    def centred(x):
        d, n = squareform(pdist(np.float64(x))), len(x)
        if not unbiased:
            return d - d.mean(axis=0) - d.mean(axis=1)[:, None] + d.mean()
        d = d - (d.sum(axis=0) + d.sum(axis=1)[:, None]) / (n - 2) + d.sum() / ((n - 1) * (n - 2))
        return d - np.diag(np.diag(d))

    p, q = centred(a), centred(b)
    square = np.sum(p * q) / np.sqrt(np.sum(p * p) * np.sum(q * q))
    return np.sign(square) * np.sqrt(abs(square))


def named(oracle, **options):
    return oracle.__name__, options, partial(oracle, **options)


GAUSSIAN = {"kernel": kernels.Gaussian()}
CASES = {
    "linear cka": ("cka", {}, cka),
    "unbiased cka": ("cka", {"unbiased": True}, partial(cka, unbiased=True)),
    "kernel cka": ("cka", GAUSSIAN, partial(cka, gram=oracles.gaussian)),
    "unbiased kernel cka": (
        "cka",
        GAUSSIAN | {"unbiased": True},
        partial(cka, gram=oracles.gaussian, unbiased=True),
    ),
    "cca": named(cca),
    "ridge_cca": ("ridge_cca", {}, lambda a, b: np.sum(oracles.smoother(a) * oracles.smoother(b))),
    "gulp": ("gulp", {}, partial(oracles.distance, gram=oracles.linear)),
    "procrustes": named(procrustes),
    "svcca": named(svcca, variance=0.8),
    "pwcca": named(pwcca),
    "rsa": named(rsa),
    "pearson rsa": named(rsa, metric="euclidean", method="pearson"),
    "mutual_knn": named(mutual_knn),
    "distance_correlation": named(distance_correlation),
}


@on_data
@pytest.mark.parametrize("case", CASES)
def test_all_pairs_match_the_definition(case, a, b):
    name, options, oracle = CASES[case]
    found = measures.pairwise([a, b], measure=name, **options)
    expected = [[oracle(x, y) for y in (a, b)] for x in (a, b)]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_masked_value_and_gradient(case):
    name, options, oracle = CASES[case]
    keep, direction = np.arange(60) % 6 > 0, np.random.default_rng(0).normal(size=A.shape)
    function = partial(getattr(measures, name), b=B, mask=keep, **options)
    value, gradient = jax.jit(jax.value_and_grad(function))(np.where(keep[:, None], A, np.nan))
    slope = oracles.slope(lambda x: oracle(x[keep], B[keep]), A.astype(float), direction)
    slope = 0 if case in ("rsa", "mutual_knn") else slope
    assert value == pytest.approx(oracle(A[keep], B[keep]), rel=1e-3)
    assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-2)


@on_data
@pytest.mark.parametrize("unbiased", [False, True])
def test_cka_agrees_with_ckatorch(a, b, unbiased):
    ckatorch, torch = pytest.importorskip("ckatorch"), pytest.importorskip("torch")
    theirs = partial(ckatorch.cka_base, torch.tensor(a), torch.tensor(b), unbiased=unbiased)
    assert measures.cka(a, b, unbiased=unbiased) == pytest.approx(theirs().item(), rel=1e-4)

    # ckatorch's lengthscale is each representation's median distance, the diagonal included.
    def rescaled(x):
        squares = np.sort(scipy.spatial.distance.cdist(x, x, "sqeuclidean"), axis=None)
        return x / np.sqrt(squares[(squares.size - 1) // 2])

    found = measures.cka(rescaled(a), rescaled(b), unbiased=unbiased, normalize=False, **GAUSSIAN)
    assert found == pytest.approx(theirs(kernel="rbf").item(), rel=1e-4)


@on_data
def test_ridge_cca_tends_to_cka_as_lam_grows(a, b):
    limit = cka(a, b, oracles.gaussian)
    near, far = (measures.ridge_cca(a, b, lam=lam, center=True, cosine=True) for lam in (1e5, 1e-2))
    assert near == pytest.approx(limit, rel=1e-4)
    assert far != pytest.approx(limit, rel=1e-3)


def test_cca_ignores_dependent_columns_and_is_refused_when_it_means_nothing():
    assert measures.cca(np.hstack([A, A, 0 * A]), B) == pytest.approx(cca(A, B), rel=1e-4)
    with pytest.raises(ValueError, match="`b` spans all 6 rows"):
        measures.cca(A[:6, :2], B[:6])


ON_ORDER_OR_SPAN = ["svcca", "pwcca", "rsa", "pearson rsa", "mutual_knn", "distance_correlation"]
AWKWARD = {  # What is passed, and what it should count as. One shape serves all.
    "huge": (1e20 * C, C),
    "beyond float32": (1e-200 * np.float64(C), C),
    "dead and repeated columns": (np.hstack([C[:, :6], 0 * C[:, :1], C[:, :1]]),) * 2,
}


@pytest.mark.parametrize("case", ON_ORDER_OR_SPAN)
def test_awkward_features(case):
    name, options, oracle = CASES[case]
    measure = partial(getattr(measures, name), **options)
    for given, meant in AWKWARD.values():
        assert measure(given, B) == pytest.approx(oracle(meant, B), rel=1e-3)
    assert measure(np.ones_like(B), B) == 0
    assert measure(B, B) == pytest.approx(1, rel=1e-5)
    if name != "mutual_knn":  # A cosine does depend on the origin.
        assert measure(C + np.float64(1e9), B) == pytest.approx(oracle(C, B), rel=1e-3)
    broken = np.where(np.arange(60)[:, None] == 7, np.nan, C)
    assert np.isnan(jax.jit(measure)(broken, B))


@pytest.mark.parametrize("metric", ["correlation", "cosine", "euclidean"])
def test_rsa_gives_tied_distances_one_rank(metric):
    categories = np.eye(8, dtype=np.float32)[np.sort(B.argmax(axis=1))]
    counts = np.round(B[np.argsort(B.argmax(axis=1))] / 4) + np.eye(8, dtype=np.float32)[0] / 2
    found = measures.rsa(categories, counts, metric=metric)
    assert found == pytest.approx(rsa(categories, counts, metric), abs=2e-4)


def test_tied_neighbours_do_not_follow_the_order_of_rows():
    rng = np.random.default_rng(0)
    a, b = (np.eye(8, dtype=np.float32)[rng.integers(3, size=60)] for _ in range(2))
    order = rng.permutation(60)
    shuffled = float(measures.mutual_knn(a[order], b[order]))
    assert measures.mutual_knn(a, b) == pytest.approx(shuffled, rel=1e-5)
    assert float(measures.mutual_knn(a, a)) == pytest.approx(1, rel=1e-5)


def test_rows_with_no_direction_are_at_right_angles_to_the_rest():
    a = np.where(np.arange(60)[:, None] < 2, 0, C)
    distances = np.nan_to_num(pdist(np.float64(a), "correlation"), nan=1)
    distances[0] = 0
    expected = scipy.stats.spearmanr(distances, pdist(np.float64(B), "correlation"))[0]
    assert measures.rsa(a, B) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match=r"`a` has so few columns.*metric='euclidean'"):
        measures.rsa(A[:, :2], B)


def test_svcca_keeps_every_component_that_ties_with_the_last():
    white = np.float32(np.linalg.svd(oracles.normalized(C), full_matrices=False)[0])
    u, s, _ = np.linalg.svd(oracles.normalized(B), full_matrices=False)
    leading = u[:, : np.searchsorted(np.cumsum(s**2), 0.8 * np.sum(s**2)) + 1]
    expected = np.mean(np.cos(scipy.linalg.subspace_angles(white, leading)))
    assert measures.svcca(white, B, variance=0.8) == pytest.approx(expected, rel=1e-4)


def test_svcca_has_the_right_gradient_with_more_columns_than_rows():
    a = oracles.layer(60, 90, 0)
    direction = np.random.default_rng(0).normal(size=a.shape)
    gradient = jax.jit(jax.grad(partial(measures.svcca, variance=0.8)))(a, B)
    slope = oracles.slope(lambda x: svcca(x, B, 0.8), a.astype(float), direction)
    assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-2)


def test_unbiased_distance_correlation_of_wide_noise_is_near_zero():
    a, b = np.random.default_rng(1).normal(size=(2, 60, 500)).astype(np.float32)
    found = measures.distance_correlation(a, b, unbiased=True)
    assert found == pytest.approx(distance_correlation(a, b, unbiased=True), abs=1e-3)
    assert abs(found) < 0.3 < 0.9 < distance_correlation(a, b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: measures.pairwise([A], measure="ukp"), "`measure` must be one of"),
        (lambda: measures.pairwise([A], lam=1.0), "`cka` has no option `lam`"),
        (lambda: measures.cka(A[:3], B[:3], unbiased=True), "at least 4 rows"),
        (lambda: measures.rsa(A, B, metric="l1"), "`metric` must be one of"),
        (lambda: measures.rsa(A, B, method="kendall"), "`method` must be one of"),
        (lambda: measures.rsa(A[:2], B[:2]), "at least 3 rows"),
        (lambda: measures.mutual_knn(A, B, mask=np.arange(60) < 10), "`k=10` needs at least 11"),
        (lambda: measures.svcca(A, B, variance=99), "`variance` must lie between"),
        (lambda: jax.eval_shape(jax.hessian(measures.procrustes), A, B), "first derivatives"),
        (lambda: jax.eval_shape(jax.hessian(measures.svcca), A, B), "first derivatives"),
        (lambda: jax.eval_shape(jax.hessian(measures.pwcca), A, B), "first derivatives"),
        (lambda: measures.procrustes(A, B.T), "transpose"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("name", ["cka", "procrustes", "rsa"])
def test_huge_rows_leave_the_textbook_value_and_draw_a_warning(name, count):
    huge, measure = np.arange(60) % (60 // count) == 0, getattr(measures, name)
    if name == "rsa":
        measure = partial(measure, metric="euclidean", method="pearson")
    a, b = (x + 1000 * huge[:, None] for x in (B, C[::-1]))
    with pytest.warns(ukpjax.ResolutionWarning, match=f"`a` has .* in {count} of 60 rows.*`mask`"):
        assert measure(a, b) == pytest.approx(float(name != "procrustes"), abs=0.05)
    assert measure(a, b, mask=~huge) == pytest.approx(float(measure(a[~huge], b[~huge])), 1e-4)


def test_a_new_number_of_rows_compiles_nothing(compilations):
    measures.cka(A, B)
    compilations.clear()
    for n in range(50, 55):
        expected = [oracles.linear(oracles.normalized(x[:n])).ravel() for x in (A, B)]
        cosine = np.dot(*expected) / np.prod(np.linalg.norm(expected, axis=1))
        assert float(measures.cka(A[:n], B[:n])) == pytest.approx(cosine, rel=1e-4)
    assert compilations == []


@pytest.mark.parametrize(("first", "placed"), [(50, jax.device_put), (3000, np.asarray)])
def test_nor_does_one_of_jax_arrays_or_of_thousands_of_rows(compilations, first, placed):
    a, b = (np.resize(x, (first + 4, x.shape[1])) for x in (A, B))
    for n in range(first, first + 4):
        expected = [oracles.normalized(x[:n]) for x in (a, b)]
        own = np.prod([np.linalg.norm(x.T @ x) for x in expected])
        found = measures.cka(placed(a[:n]), placed(b[:n]))
        assert float(found) == pytest.approx(np.sum((expected[0].T @ expected[1]) ** 2) / own, 1e-4)
        if n == first:
            compilations.clear()
    assert compilations == []


@pytest.mark.parametrize("width", [8, 64])
@pytest.mark.parametrize("method", ["spearman", "pearson"])
def test_gains_and_offsets_of_one_pattern_have_no_order(width, method):
    rng = np.random.default_rng(0)
    pattern, gains = rng.normal(size=width), rng.uniform(0.5, 2, (60, 1))
    for offset in (1, 100):
        rows = np.float32(gains * pattern + offset * rng.normal(size=(60, 1)))
        assert measures.rsa(rows, B, method=method) == 0
    signs = rng.choice([-1, 1], (60, 1))
    expected = getattr(scipy.stats, f"{method}r")(pdist(signs), pdist(B, "correlation"))[0]
    found = measures.rsa(np.float32(signs * gains * pattern + gains), B, method=method)
    assert found == pytest.approx(expected, abs=1e-4)
