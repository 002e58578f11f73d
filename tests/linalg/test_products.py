"""What a tensor core would compute, with the operands split by hand."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ukpjax
from tests import oracles
from ukpjax import kernels
from ukpjax._linalg import devices
from ukpjax._linalg.products import matmul

SIX = lax.DotAlgorithmPreset.BF16_BF16_F32_X6
A = oracles.layer(256, 128, 0)
B, DIRECTION = oracles.nearby(A, 0.003), oracles.layer(256, 128, 1)


@pytest.mark.parametrize(
    ("cards", "platform", "dtypes", "inner", "split"),
    [
        (["9.0"], "gpu", "ff", 128, True),
        (["8.0", "10.0"], None, "ff", 128, True),
        (["9.0"], "gpu", "ff", 127, False),
        (["9.0"], "gpu", "fd", 128, False),  # The algorithm would round float64 to float32.
        (["9.0"], "cpu", "ff", 128, False),
        ([], "tpu", "ff", 128, False),
        (["9.0", "7.5"], "gpu", "ff", 128, False),
        (["8.9"], "gpu", "ff", 128, False),
        (["gfx942"], "gpu", "ff", 128, False),
    ],
)
def test_the_choice_goes_by_device_type_and_size(
    cards, platform, dtypes, inner, split, monkeypatch, x64
):
    found = [SimpleNamespace(compute_capability=card) for card in cards]
    monkeypatch.setattr(devices, "local_devices", lambda _: found)
    a, b = np.ones((200, inner), dtypes[0]), np.ones((inner, 300), dtypes[1])
    with devices.assuming(platform):
        text = str(jax.make_jaxpr(jax.grad(lambda a: matmul(a, b).sum()))(a))
    assert (text.count(SIX.name), "HIGHEST" in text) == ((2, False) if split else (0, True))


def by_hand(passes, plain, a, b, precision=None):
    """The sum of the largest products of bfloat16 parts. Tangents are split in the same way."""

    def parts(x):
        for _ in range(3):
            yield (part := lax.reduce_precision(x, 8, 7))
            x = x - part

    if precision != SIX:
        return plain(a, b, precision=precision)
    u, v = list(parts(a)), list(parts(b))
    pairs = [(0, 2), (2, 0), (1, 1), (0, 1), (1, 0), (0, 0)][-passes:]
    return sum(plain(u[i], v[j], precision="highest") for i, j in pairs)


def measured(a, b):
    """Through the Gram product, the inverse, the eigen-solver's correction, and a slope."""
    distance = partial(ukpjax.distance, b=b, lam=1e-3)
    ridge = ukpjax.kernel_ridge(kernels.Gaussian(40.0), a, DIRECTION[:, 0], nugget=1e-2)
    slope = jax.jvp(distance, (a,), (B - A,))[1]
    return distance(a), distance(a, method="eigh"), slope, ridge.predict(b)


def test_six_passes_keep_the_accuracy_of_float32_and_three_do_not(monkeypatch):
    exact = partial(oracles.distance, b=B, lam=1e-3)
    slope = oracles.slope(exact, A.astype(float), B - A)
    mean = oracles.ridge(A / 40.0, DIRECTION[:, 0], B / 40.0, 1e-2)[0]
    expected, plain, errors = (exact(A), exact(A), slope, mean), jnp.matmul, {}
    for passes in (6, 3):
        jax.clear_caches()
        monkeypatch.setattr(jnp, "matmul", partial(by_hand, passes, plain))
        found = jax.jit(measured)(A, B)
        pairs = zip(found, expected, strict=True)
        errors[passes] = [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]
    jax.clear_caches()
    assert max(errors[6]) < 5e-5
    assert min(errors[3][:3]) > 4e-4
