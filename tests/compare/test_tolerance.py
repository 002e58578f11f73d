"""`tol=` is met, against the float64 oracle, whichever route it takes."""

import math
import re
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import ukpjax
from tests import oracles
from ukpjax import kernels
from ukpjax._compare import comparisons
from ukpjax._compare.comparisons import comparison
from ukpjax._compare.precision import Table, refined
from ukpjax._compare.resolution import Health
from ukpjax._compare.tolerance import ranks as ladder
from ukpjax._compare.tolerance import refinement as tolerance
from ukpjax._linalg import tiles
from ukpjax.solvers import Deflated

pytestmark = pytest.mark.filterwarnings("ignore::ukpjax.ResolutionWarning")

N, WIDTH = 401, 40  # Three tiles, of which the last overlaps the second.
LAMS = 10.0 ** np.arange(-4, 2)
KERNELS = {
    "gaussian": (kernels.Gaussian, oracles.gaussian),
    "rough": (kernels.Matern12, lambda x, scale: np.exp(-cdist(x, x) / scale)),
}


@pytest.fixture(autouse=True)
def ranks(monkeypatch):
    """Deflate even these few rows, at few different ranks; and list the ranks that are tried."""
    tried, table = [], tolerance.tiled_table

    def listed(whole, m, ranks, *rest):
        tried.append(int(ranks.max()))
        return table(whole, m, ranks, *rest)

    monkeypatch.setattr(tolerance, "tiled_table", listed)
    monkeypatch.setattr(tolerance, "_OVERHEAD", -1e9)
    monkeypatch.setattr(ladder, "_RANKS", np.array([32, 128, 2**14]))
    monkeypatch.setattr(tiles, "_CPU_SIZE", 150)
    return tried


def spectrum(rng, decay, outliers=0):
    x = rng.normal(size=(N, WIDTH)) * np.arange(1.0, WIDTH + 1) ** -decay
    x[:outliers] *= 8
    return np.float32(x)


def pair(seed):
    rng = np.random.default_rng(seed)
    a = spectrum(rng, 2)
    return a, a + spectrum(rng, 2) / 2


A, B = pair(0)


@pytest.mark.parametrize("name", KERNELS)
def test_no_result_is_outside_tol(name, ranks):
    (family, gram), rng, approximate = KERNELS[name], np.random.default_rng(len(name)), 0
    for _ in range(40):
        decay, noise = rng.choice([0, 1, 2, 3]), rng.choice([1, 1, 0.1, 1e-2, 1e-4])
        a = spectrum(rng, decay, rng.choice([0, 3]))
        b = a + np.float32(noise) * spectrum(rng, decay)
        keep = rng.random(N) < rng.choice([0.8, 1.0])
        lam, tol = 10 ** rng.uniform(-4, 1), float(rng.choice([1e-1, 1e-2, 1e-3, 1e-4]))
        scale = rng.choice([0.5, 1.0, 3.0])
        ranks.clear()
        hidden = np.where(keep[:, None], a, np.nan)
        settings = dict(kernel=family(scale), lam=lam, mask=keep, normalize=True)
        found = ukpjax.distance(hidden, b, tol=tol, **settings)
        truth = oracles.distance(a[keep], b[keep], lam, gram=lambda x, s=scale: gram(x, s))
        assert found == pytest.approx(truth, rel=tol), (decay, noise, lam, tol, scale, ranks)
        approximate += bool(ranks)
    assert approximate >= 20


def test_all_pairs_of_mixed_widths_on_a_grid(ranks):
    reps, lams = [A, B[:, :6], B, A], [1e-4, 0.03, 1.0]
    truth = [[[oracles.distance(a, b, lam) for b in reps] for a in reps] for lam in lams]
    found = ukpjax.pairwise(reps, lam=lams, tol=1e-3)
    np.testing.assert_allclose(found, truth, rtol=1e-3, atol=1e-12)
    assert ranks


def test_threads_share_an_odd_number_of_representations(monkeypatch, ranks):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    reps = [pair(seed)[1] for seed in range(9)]
    smoothers = np.array([oracles.smoother(x, 0.3).ravel() for x in reps])
    found = ukpjax.pairwise(reps, lam=0.3, tol=1e-2)
    np.testing.assert_allclose(found, cdist(smoothers, smoothers), rtol=1e-2)
    assert ranks == [32]


@pytest.mark.parametrize("split", [None, 1, 2])
def test_a_memory_limit_makes_blocks_and_changes_nothing(split, ranks):
    reps = [A, B, pair(1)[0]]
    truth = np.array([[oracles.distance(a, b, 0.3) for b in reps] for a in reps])
    sets = [reps] if split is None else [reps[:split], reps[split:]]
    found = ukpjax.pairwise(*sets, lam=0.3, tol=1e-2, memory_limit=1.5e6)
    np.testing.assert_allclose(found, truth[:split, split:], rtol=1e-2, atol=1e-12)
    assert len(ranks) > 1


def test_a_tolerance_out_of_reach_is_refused():
    noise = spectrum(np.random.default_rng(0), 0)
    with pytest.raises(ValueError, match=r"out of reach: at rank 32.*`memory_limit`"):
        ukpjax.pairwise([A], [noise], lam=1e-3, tol=1e-3, memory_limit=1.5e6)


def truth(a, lam, scale):
    return oracles.distance(a, B, lam, gram=partial(oracles.gaussian, lengthscale=scale))


def ours(a, lam, scale, **options):
    return ukpjax.distance(a, B, lam=lam, kernel=kernels.Gaussian(scale), tol=1e-3, **options)


@pytest.mark.parametrize("jitted", [False, True])
def test_gradients(jitted, ranks):
    point = [np.float64(A), 0.03, 1.0]
    both = jax.value_and_grad(partial(ours, rank=128 if jitted else None), (0, 1, 2))
    value, gradient = (jax.jit(both) if jitted else both)(A, *point[1:])
    assert ranks[-1] == 128
    assert value == pytest.approx(truth(*point), rel=1e-3)
    noise = np.random.default_rng(1).normal(size=A.shape)
    for i, direction in [(0, np.float64(gradient[0])), (0, noise), (1, 1.0), (2, 1.0)]:
        slope = oracles.slope(
            lambda v, i=i: truth(*point[:i], v, *point[i + 1 :]), point[i], direction
        )
        scale = float(np.linalg.norm(gradient[i]))
        assert np.sum(gradient[i] * direction) == pytest.approx(slope, rel=5e-3, abs=5e-3 * scale)


@pytest.mark.parametrize("distinct", [5, N])
def test_slopes_hold_where_the_landmarks_are_nearly_dependent(distinct):
    a = np.resize(A[:distinct], A.shape)
    by_rows, _, by_scale = jax.grad(partial(ours, rank=128), (0, 1, 2))(a, 0.03, 3.0)
    a, by_rows = np.float64(a), np.float64(by_rows)
    along = oracles.slope(lambda v: truth(v, 0.03, 3.0), a, by_rows)
    assert np.sum(by_rows**2) == pytest.approx(along, rel=5e-3)
    assert by_scale == pytest.approx(oracles.slope(partial(truth, a, 0.03), 3.0, 1.0), rel=1e-3)


def test_a_gradient_that_float32_cannot_vouch_for_is_refused():
    near = oracles.nearby(A[:30], 1e-6)
    with pytest.raises(ValueError, match="cannot meet `tol`"):
        jax.grad(ukpjax.distance)(A[:30], near, tol=1e-3)


def test_under_jit_there_is_no_square_array_and_a_miss_is_nan():
    program = jax.jit(lambda a, lam: ours(a, lam, 1.0, rank=32))
    assert program(A, 1.0) == pytest.approx(truth(A, 1.0, 1.0), rel=1e-3)
    assert np.isnan(program(A, 1e-4))
    assert not re.search(f"{N}x{N}|{N**2}", jax.jit(jax.grad(program)).lower(A, 1.0).as_text())
    with pytest.raises(TypeError, match="Pass `rank` as well"):
        jax.jit(ours)(A, 1.0, 1.0)


def test_explain(ranks):
    found = ukpjax.explain(A, B, k=3, lam=0.03, tol=1e-3)
    gap = oracles.smoother(A, 0.03) - oracles.smoother(B, 0.03)
    sizes = np.linalg.svdvals(gap)[:3]
    np.testing.assert_allclose(found.gaps, sizes, rtol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(found.tasks @ gap, axis=1), sizes, rtol=1e-3)
    np.testing.assert_allclose(found.per_input, (gap**2).sum(axis=1), rtol=0.03)
    assert math.sqrt(found.per_input.sum()) == pytest.approx(np.linalg.norm(gap), rel=1e-3)
    assert ranks


def test_relative(ranks):
    keep = np.arange(N) % 9 > 0
    found = ukpjax.distance(A, B, relative=True, mask=keep, tol=1e-3, rank=128)
    assert found == pytest.approx(oracles.relative(A[keep], B[keep]), rel=1e-3)
    assert ranks


def test_diagnose(ranks):
    found, exact = (ukpjax.diagnose(A, B, lam=0.03, tol=tol) for tol in (1e-3, None))
    assert found.distance == pytest.approx(oracles.distance(A, B, 0.03), rel=1e-3)
    assert found.standard_error == pytest.approx(exact.standard_error, rel=0.02)
    np.testing.assert_allclose(found.interval, exact.interval, rtol=3e-3)
    np.testing.assert_allclose(found.effective_dimension, exact.effective_dimension, rtol=1e-2)
    assert ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 0}, "`tol` must lie between 0 and 1"),
        ({"tol": "small"}, "`tol` must be a plain number"),
        ({"tol": 1e-8}, "below what a float32 result holds"),
        ({"tol": 1e-3, "method": "eigh"}, "`tol` chooses its own route"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ukpjax.distance(A, B, **options)


def test_past_its_most_rows_the_default_refuses_and_names_the_other_routes(ranks):
    with pytest.raises(ValueError, match=r"fingerprint.*tol=.*200,000 rows"):
        ukpjax.distance(np.ones(300_000), np.ones(300_000))
    assert not ranks


@pytest.fixture
def large(monkeypatch):
    """The default takes these rows for enough to repay compiling."""
    monkeypatch.setattr(tolerance, "COMPILATION", 0)


def test_the_default_takes_a_route_for_each_lam(large, ranks):
    lams = [0.03, 1e-4, 1.0]
    found = ukpjax.distance(A, B, lam=lams)
    np.testing.assert_allclose(found, [oracles.distance(A, B, lam) for lam in lams], rtol=1e-3)
    np.testing.assert_allclose(found[1], ukpjax.distance(A, B, lam=1e-4, method="cholesky"), 1e-5)
    assert ranks == [32]


@pytest.mark.parametrize(
    ("rows", "tol", "count"), [(1500, None, 0), (1500, 1e-3, 3), (4000, None, 3)]
)
def test_a_grid_is_split_only_where_two_routes_repay_compiling(rows, tol, count, monkeypatch):
    monkeypatch.undo()
    x = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    whole = comparison(dict.fromkeys("abcdefghijklmnop", x), lam=[1e-4, 0.03, 0.1, 1.0])
    search = tolerance.Tolerance(tol, None, lambda _: 0)
    chosen = search._chosen(whole, None, np.tile([2**14, 160, 64, 32], (16, 1)), 640)
    assert not chosen[0] and chosen.sum() == count


def test_the_default_stays_exact_where_it_promises_to(large, ranks):
    call = partial(ukpjax.distance, A, lam=0.03)
    found = [jax.jit(call)(B), jax.jit(lambda: call(B))(), jax.value_and_grad(call)(B)[0]]
    with jax.enable_x64():
        found += [call(np.float64(B))]
    found += [call(B, method="cholesky")]
    np.testing.assert_allclose(found, oracles.distance(A, B, 0.03), rtol=2e-5)
    assert not ranks


@pytest.mark.parametrize("all_pairs", [False, True])
def test_the_default_goes_on_where_the_exact_route_does_not_fit(all_pairs, ranks):
    call = (lambda a, b, **k: ukpjax.pairwise([a], [b], **k)) if all_pairs else ukpjax.distance
    found = call(A, B, lam=1.0, memory_limit=1.5e6)
    assert float(found.sum()) == pytest.approx(oracles.distance(A, B, 1.0), rel=1e-3)
    with pytest.raises(ValueError, match="`memory_limit` allows"):
        call(A, B, lam=1.0, memory_limit=1.5e6, method="cholesky")
    assert ranks == [32]


def test_the_memory_check_counts_an_accelerators_batch_over_lam(monkeypatch):
    one, grid = (comparison({"a": A, "b": B}, lam=lam) for lam in (0.1, LAMS))
    assert grid.memory() == one.memory()
    monkeypatch.setattr(comparisons, "device_of", lambda _: SimpleNamespace(platform="gpu"))
    assert grid.memory() == len(LAMS) * one.memory()


@pytest.mark.parametrize(
    "call",
    [
        partial(ukpjax.distance, A, B, norm="nuclear"),
        partial(ukpjax.distance, A, B, filter="showalter"),
        partial(ukpjax.explain, A, B, filter="showalter"),
        partial(ukpjax.pairwise, [A, B], filter="showalter"),
    ],
)
def test_a_refusal_does_not_ask_for_the_tol_that_was_given(call):
    with pytest.raises(ValueError, match="`tol` avoids that only for"):
        call(tol=1e-3, memory_limit=1.5e6)


def test_the_search_ends_at_the_top_of_the_ladder(monkeypatch, ranks):
    monkeypatch.setattr(ladder, "_RANKS", np.array([32]))
    found = ukpjax.distance(A, B, lam=3e-3, tol=1e-4)
    assert found == pytest.approx(oracles.distance(A, B, 3e-3), rel=1e-4)
    assert ranks == [32]


def test_a_rotated_copy_is_neither_nan_nor_out_of_reach(ranks):
    turned = np.float64(A) @ np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]
    program = jax.jit(lambda b: ukpjax.distance(A, b, lam=0.1, tol=1e-3, rank=32))
    assert program(turned) < 1e-5
    with jax.enable_x64():
        assert ukpjax.distance(np.float64(A), turned, lam=0.1, tol=1e-3, memory_limit=3e6) < 1e-12
    assert ranks == [32, 32]


def test_an_invalid_kernel_is_named_even_without_an_exact_route():
    def negative(x, y):
        return -x @ y.T

    with jax.enable_x64(), pytest.raises(ValueError, match="cannot be factored"):
        ukpjax.distance(np.float64(A), B, kernel=negative, tol=1e-3, memory_limit=3e6)


def test_explain_gives_as_many_tasks_as_asked_for():
    assert ukpjax.explain(A, B, k=70, lam=1.0, tol=1e-2).tasks.shape == (70, N)


def test_the_float64_retry_leaves_the_mesh():
    tiling = tiles.Tiling(150, jax.make_mesh((1,), ("devices",)))
    both, meshes = comparison({"a": A, "b": B}), []
    both = both.routed(solver=Deflated(32, tiling))

    def doubtful(part, *_):
        meshes.append(part.route.solver.tiling.mesh)
        return Table(np.ones((1, 1, 1), part.dtype), Health(*np.ones((5, 2, 1), part.dtype)))

    refined(doubtful(both), both, doubtful, both.memory(), tol=1e-3)
    assert meshes == [tiling.mesh, None]
