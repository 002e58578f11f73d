import itertools
from functools import cache

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.oracles import ACTIVATIONS, normalized, relative
from ukpjax import distance, kernels, pairwise
from ukpjax._compare.fingerprints.fingerprint import (
    fingerprint,
    fingerprint_error,
    squared_distances,
)
from ukpjax._door import ResolutionWarning

N, SMALL = 600, {"rank": 192, "size": 256}


def layer(seed, n=N):
    """A random ReLU layer on shared low-dimensional inputs."""
    inputs = np.random.default_rng(100).normal(size=(n, 4))
    rng = np.random.default_rng(seed)
    return np.maximum(inputs @ rng.normal(size=(4, 12)) + rng.normal(size=12), 0)


A, B = layer(0), layer(1)
NOISE = np.random.default_rng(2).normal(size=A.shape)


def exact(reps, lam=1e-2, lengthscale=1.0, prepare=normalized):
    def smoother(x):
        k = np.exp(-cdist(x, x, "sqeuclidean") / (2 * lengthscale**2))
        return np.linalg.solve(k + len(x) * lam * np.eye(len(x)), k).ravel()

    smoothers = np.stack([smoother(prepare(x)) for x in reps])
    return cdist(smoothers, smoothers)


def small(rep, **options):
    return fingerprint(rep, **SMALL | options)


def distances(fps, others=None):
    return np.sqrt(np.asarray(squared_distances(fps, others)))


@cache
def of_a():
    return small(A)


def test_distances_are_near_exact_and_within_the_stated_error():
    outliers = A.copy()
    outliers[:3] += 4 * NOISE[:3]
    reps = [A, B, layer(3), A + 1e-3 * NOISE, A + 0.1 * NOISE, 0 * A, A[np.arange(N) % 3], outliers]
    fps = [small(x) for x in reps]
    truth, estimate, error = exact(reps), distances(fps), np.asarray(fingerprint_error(fps))
    np.testing.assert_allclose(estimate[:3, :7], truth[:3, :7], rtol=0.03)
    assert (np.abs(estimate - truth) <= error).all()
    assert (error[:3, :3] <= 0.05 * truth[:3, :3]).all()
    np.testing.assert_array_equal(estimate, estimate.T)
    np.testing.assert_allclose(distances(fps[:2], fps[1:]), estimate[:2, 1:], rtol=1e-5)
    assert fingerprint_error(fps[0], fps[1]) == pytest.approx(error[0, 1], rel=1e-5)


@pytest.mark.skipif(not ACTIVATIONS.exists(), reason="needs the SVCCA activations")
@pytest.mark.parametrize("name", ["svhn", "mnist"])
def test_real_activations_at_the_defaults(name):
    with np.load(ACTIVATIONS) as file:
        reps = [file[f"{name}_{i}"][:1000] for i in range(2)]
    fps, truth = [fingerprint(x) for x in reps], exact(reps)[0, 1]
    assert abs(distances(fps)[0, 1] - truth) <= fingerprint_error(*fps) <= 0.03 * truth


def test_the_error_covers_a_rank_that_is_too_low():
    options = {"kernel": kernels.Gaussian(0.4), "lam": 3e-3}
    fps, truth = [small(x, **options) for x in (A, B)], exact([A, B], 3e-3, 0.4)[0, 1]
    assert 0.01 * truth < abs(distances(fps)[0, 1] - truth) <= fingerprint_error(*fps)


def test_many_chunks_give_an_unbiased_estimate_with_an_honest_spread():
    n, lam = 9000, 1e-2
    a, b = normalized(layer(0, n)), normalized(layer(1, n))

    def overlap(x, y):  # tr(H_x H_y) for the linear kernel
        left, right = (np.linalg.inv(z.T @ z + n * lam * np.eye(12)) for z in (x, y))
        return np.trace(left @ x.T @ y @ right @ y.T @ x)

    truth = np.sqrt(overlap(a, a) + overlap(b, b) - 2 * overlap(a, b))
    options = {"kernel": kernels.Linear(), "rank": 32, "size": 64}
    pairs = [[fingerprint(x, key=seed, **options) for x in (a, b)] for seed in range(24)]
    misses = np.array([distances(pair)[0, 1] - truth for pair in pairs])
    stated = np.array([fingerprint_error(*pair) for pair in pairs])
    assert abs(misses.mean()) < 3 * misses.std() / np.sqrt(len(misses))
    assert (np.abs(misses) <= stated).all()
    assert 2 < stated.mean() / misses.std() < 5


def test_batching_changes_no_bit():
    def batches():
        yield from np.split(A, [4, 8, 10, 10, 11, 500])

    np.testing.assert_array_equal(small(batches)._blocks, of_a()._blocks)
    assert distances([small(batches)], [of_a()]) == 0


def test_fingerprints_stand_in_for_their_representations():
    fps = [of_a(), small(B)]
    np.testing.assert_allclose(pairwise(fps), distances(fps), rtol=1e-6)
    assert distance(*fps, lam=1e-2) == pytest.approx(distances(fps)[0, 1], rel=1e-6)
    with pytest.raises(ValueError, match="`lam`"):
        distance(*fps, lam=0.1)


def test_a_stream_is_read_twice_with_progress_on_request(capsys):
    calls = []
    small(lambda: calls.append(1) or iter([A]), progress=True)
    assert len(calls) == 2
    assert "second pass" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rep",
    [
        (A * 1e20).astype(np.float32),
        (A * 1e-20).astype(np.float32),
        A + 1e9,
        A.reshape(N, 3, 2, 2),
        A @ np.linalg.qr(NOISE[:12])[0],
    ],
)
def test_scale_offset_shape_and_rotation_do_not_matter(rep):
    assert distances([small(rep), of_a()])[0, 1] < 1e-4


def test_raw_rows_keep_their_scale_and_lose_no_digits_to_an_offset():
    fps = [small(x + 1e8, normalize=False, kernel=kernels.Gaussian(5.0)) for x in (A, 2 * A)]
    truth = exact([A, 2 * A], lengthscale=5.0, prepare=np.asarray)
    np.testing.assert_allclose(distances(fps), truth, rtol=0.03)


def test_a_grid_of_lam_equals_each_value_alone():
    grid = [small(x, lam=[1.0, 1e-2]) for x in (A, B)]
    alone = [of_a(), small(B)]
    np.testing.assert_allclose(distances(grid)[0], exact([A, B], lam=1.0), rtol=0.05)
    np.testing.assert_allclose(distances(grid)[1], distances(alone), rtol=1e-6)
    np.testing.assert_allclose(fingerprint_error(grid)[1], fingerprint_error(alone), rtol=1e-5)


def test_precision_and_random_settings_of_jax_do_not_matter():
    with jax.enable_x64(), jax.threefry_partitionable(False):
        elsewhere = small(A)
    assert distances([elsewhere, of_a()])[0, 1] < 3e-4


def test_few_rows_of_great_width():
    reps = np.random.default_rng(0).normal(size=(2, 8, 3)) @ np.resize(NOISE, (3, 100_000))
    fps = [small(x, lam=0.3) for x in reps]
    np.testing.assert_allclose(distances(fps), exact(reps, lam=0.3), rtol=0.03)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kernel": kernels.Gaussian(2.0)}, r"`kernel` differs \(Gaussian\(lengthscale=1\)"),
        ({"kernel": kernels.Matern52()}, "`kernel` differs"),
        ({"lam": 0.1}, r"`lam` differs \(0.01 against 0.1\)"),
        ({"lam": [1e-2]}, "`lam` differs"),
        ({"key": 1}, "`seed` differs"),
        ({"label": "val"}, r"`label` differs \(None against val\)"),
    ],
)
def test_other_settings_are_refused_with_the_reason(options, reason):
    with pytest.raises(ValueError, match=reason):
        squared_distances([of_a()], [small(A, **options)])


@pytest.mark.parametrize("name", ["rows", "size", "rank", "normalize"])
def test_other_shapes_are_refused_with_the_reason(name):
    other = type(of_a())(**vars(of_a()) | {name: 0})
    with pytest.raises(ValueError, match=f"0 and 2 cannot be compared: their `{name}` differs"):
        fingerprint_error([of_a(), of_a(), other])


def test_equal_settings_may_be_spelled_differently():
    kernel = kernels.freeze(kernels.Gaussian(np.float32(1)))
    other = small(A, kernel=kernel, lam=np.float32(1e-2), key=jax.random.key(0))
    assert distances([other, of_a()])[0, 1] < 1e-5
    assert small(A, key=jax.random.PRNGKey(5)).seed == 5
    with pytest.raises(TypeError, match=r"`fps\[1\]` is not a fingerprint"):
        fingerprint_error([of_a(), A])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": kernels.Gaussian(0.003)}, "nearly the identity"),
        ({"kernel": kernels.Gaussian(1e4)}, "nearly constant"),
        ({"kernel": kernels.Gaussian(0.1)}, "`rank` = 192 leaves out over half"),
        ({"kernel": kernels.Gaussian(0.1), "lam": 5e-5}, "fits any labels"),
        ({"lam": 2e-6}, "resolves in float32"),
    ],
)
def test_collapse_is_not_silent(options, message):
    with pytest.warns(ResolutionWarning) as caught:
        small(A, **options)
    assert any(message in str(warning.message) for warning in caught)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": 0.0}, "`lam` must be positive"),
        ({"lam": [[0.1]]}, "`lam` must be a scalar or a vector"),
        ({"size": 0}, "`size` must be at least 1"),
        ({"rank": 2.5}, "`rank` must be a whole number"),
        ({"key": -1}, "`key` must be"),
        ({"label": 3}, "`label` must be"),
        ({"mesh": jax.devices}, "`mesh` is a function"),
        ({"kernel": lambda x, y: -x @ y.T}, "not positive definite"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(A, **options)


def test_fingerprints_are_pytrees():
    a, b = of_a(), small(np.square(A))
    expected = float(distance(a, b))
    assert jax.jit(distance)(a, b) == pytest.approx(expected, rel=1e-4)
    stack = jax.tree.map(lambda *x: np.stack(x), a, b)
    found = jax.vmap(distance, (0, None))(stack, b)
    np.testing.assert_allclose(found, [expected, 0], rtol=1e-4)
    assert np.isnan(jax.jit(distance)(a, small(A, lam=0.5)))


def test_every_layer_comes_from_two_passes():
    layers, passes = {"b": B, "a": A, "wide": np.hstack([A, B])}, []

    def batches():
        passes.append(1)
        return ({key: x[i : i + 70] for key, x in layers.items()} for i in range(0, N, 70))

    for made in (small(batches), small(layers)):
        assert list(made) == list(layers) and len(passes) == 2
        for key, x in layers.items():
            np.testing.assert_array_equal(made[key]._blocks, small(x)._blocks)
    with pytest.raises(ValueError, match=r"`rep\['b'\]` holds NaN"):
        small({"a": A, "b": np.nan * B})
    with pytest.raises(ValueError, match="same keys"):
        small(lambda: iter([{"a": A}, {"b": A}]))


def test_relative_distances_are_within_their_error_of_the_exact_ones():
    reps, lam = [A, B, NOISE + 3 * B, 0 * A], np.array([0.01, 1.0])
    fps = [small(x, lam=lam) for x in reps]
    found, error = pairwise(fps, relative=True), fingerprint_error(fps, relative=True)
    for i, j, k in itertools.product(range(2), range(3), range(4)):
        assert abs(found[i, j, k] - relative(reps[j], reps[k], lam[i])) <= error[i, j, k] + 1e-6
    assert np.median(error) < 0.1 and not found[:, 3, 3].any()
    traced = jax.jit(lambda a, b: distance(a, b, relative=True))(*fps[:2])
    np.testing.assert_allclose(traced, found[:, 0, 1], rtol=1e-3)
