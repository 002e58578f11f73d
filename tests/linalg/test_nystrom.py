import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ukpjax._linalg.factorisations import whitening
from ukpjax._linalg.hashing import _splitmix, index_hash
from ukpjax.solvers.features import landmark_rows


def nystrom_features(k_nm, k_mm):
    return k_nm @ whitening(k_mm)


M = 40
features = jax.jit(nystrom_features)


def gram(x, xp=np):
    return xp.exp(-0.5 * ((x[:, None] - x[None]) ** 2).sum(-1))


def rows(kind):
    x = np.random.default_rng(0).normal(size=(100, 4))
    return {"distinct": x, "duplicates": x[np.arange(100) % 5], "equal": 0 * x}[kind]


@pytest.mark.parametrize("kind", ["distinct", "duplicates", "equal"])
def test_float32_features_match_the_pseudo_inverse_formula(kind):
    k = gram(rows(kind))
    f = np.asarray(features(k[:, :M], k[:M, :M]), np.float64)
    expected = k[:, :M] @ np.linalg.pinv(k[:M, :M], hermitian=True, rtol=1e-10) @ k[:M]
    np.testing.assert_allclose(f @ f.T, expected, atol=2e-4)


def test_leading_columns_are_the_features_of_the_leading_landmarks():
    k = gram(rows("distinct"))
    f = np.asarray(features(k[:, :M], k[:M, :M]))[:, :10]
    expected = k[:, :10] @ np.linalg.solve(k[:10, :10], k[:10])
    np.testing.assert_allclose(f @ f.T, expected, atol=2e-4)


def test_jitter_grows_past_rounding_but_not_past_an_invalid_kernel():
    k = gram(rows("duplicates"))
    f = np.asarray(features(k[:, :M], k[:M, :M] - 1e-4 * np.eye(M)))
    np.testing.assert_allclose(f @ f.T, k, atol=1e-3)
    assert np.isnan(features(k[:, :M], k[:M, :M] - 0.5 * np.eye(M))).any()
    assert not np.asarray(features(0 * k[:, :M], 0 * k[:M, :M])).any()


def test_gradients_are_right_under_vmap_with_duplicate_landmarks():
    def energy(scale, x):
        k = gram(scale * x, jnp)
        return jnp.sum(nystrom_features(k[:, :M], k[:M, :M]).sum(axis=0) ** 2)

    def oracle(scale, x):
        k = gram(scale * x)
        total = k[:, :M].sum(axis=0)
        return total @ np.linalg.pinv(k[:M, :M], hermitian=True, rtol=1e-10) @ total

    x = np.stack([rows("distinct"), rows("duplicates")])
    slopes = jax.jit(jax.vmap(jax.grad(energy), (None, 0)))(1.0, x)
    expected = [(oracle(1 + 1e-5, one) - oracle(1 - 1e-5, one)) / 2e-5 for one in x]
    np.testing.assert_allclose(slopes, expected, rtol=1e-3)


def test_landmarks_are_distinct_nested_and_blind_to_periodic_orders():
    chosen = landmark_rows(10_000, 1000)
    assert len(set(chosen)) == 1000
    np.testing.assert_array_equal(landmark_rows(10_000, 100), chosen[:100])
    assert np.bincount(chosen % 10).min() > 70
    assert np.bincount(chosen // 1000).min() > 70
    assert sorted(landmark_rows(7, 100)) == list(range(7))
    assert set(landmark_rows(10_000, 1000, seed=1)) != set(chosen)


def test_the_hash_is_splitmix64_and_never_changes():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert _splitmix(np.zeros(1, np.uint64), np.arange(3)).tolist() == published

    def plain(origin, position):
        z = (origin + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    seed, index = 2**64 - 1, 5_000_000_000
    assert index_hash(np.array([index]), seed=seed, stream=3)[0] == plain(plain(seed, 3), index)
