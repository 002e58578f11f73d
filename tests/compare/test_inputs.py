"""Awkward representations give the right distance, and bad ones a refusal that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import ukpjax
from tests import oracles
from ukpjax import kernels

A, B = oracles.layer(30, 8, 0), oracles.layer(30, 8, 1)
WHOLE = np.round(A)
WITH_NAN = np.where(np.arange(30)[:, None] >= 7, np.nan, A).astype(np.float32)

FORMS = {
    "huge": (A * np.float32(1e20), A),
    "tiny": (A * np.float32(1e-20), A),
    "offset": (WHOLE + 1e4, WHOLE),
    "float64 offset": (A.astype(float) + 1e9, A),
    "float64 beyond float32": (A.astype(float) * 1e200, A),
    "vector": (A[:, 0], A[:, :1]),
    "feature maps": (A.reshape(30, 2, 2, 2), A),
    "tokens": (A.reshape(30, 4, 2), A),
    "bfloat16": (jnp.asarray(WHOLE, jnp.bfloat16), WHOLE),
    "float16": (WHOLE.astype(np.float16), WHOLE),
    "integers": (WHOLE.astype(int), WHOLE),
    "booleans": (A > 0, A > 0),
    "lists": (A.tolist(), A),
    "frame": (pd.DataFrame(WHOLE).astype({0: int, 1: "Float64"}), WHOLE),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_representation(form):
    given, plain = FORMS[form]
    assert ukpjax.distance(given, B) == pytest.approx(oracles.distance(plain, B), rel=1e-4)


def test_a_torch_tensor_in_a_graph():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(WHOLE.T.copy(), dtype=torch.bfloat16, requires_grad=True).T
    assert ukpjax.distance(tensor, B) == pytest.approx(oracles.distance(WHOLE, B), rel=1e-4)


def test_far_more_columns_than_rows():
    a, b = oracles.layer(8, 100_000, 0), oracles.layer(8, 3, 1)
    assert ukpjax.distance(a, b, lam=0.1) == pytest.approx(oracles.distance(a, b, 0.1), rel=1e-4)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, B.T, {}, r"\(30, 8\).*\(8, 30\).*transpose"),
        (A, B[:20, :3], {}, r"\(30, 8\).*\(20, 3\).*same order.$"),
        (A[:1], B[:1], {}, "1 rows"),
        (A[:0], B[:0], {}, "0 rows"),
        (A * 1j, B, {}, "`a` is complex"),
        (A, [["x"]] * 30, {}, "`b` holds text"),
        (A, [[1], [2, 3]], {}, "`b` must be a rectangular array"),
        (WITH_NAN, B, {}, "`a` holds NaN or infinity, first in row 7"),
        (A, B, {"lam": 0}, "`lam` must be positive"),
        (A, B, {"lam": [0.1, -1]}, "`lam` must be positive"),
        (A, B, {"integrate": True}, "needs a range of `lam`"),
        (A, B, {"method": "svd"}, "`method` must be one of"),
        (A, B, {"method": "covariance"}, "needs `kernel=kernels.Linear"),
        (A, B, {"method": "cholesky", "filter": "showalter"}, "needs method='eigh'"),
        (A, B, {"norm": 0.5}, "`norm` must be"),
        (A, B, {"norm": "operator", "rank": 4}, "Frobenius norm only"),
        (A, B, {"mask": np.ones(3)}, "one entry per row"),
        (A, B, {"mask": np.arange(30)}, "True or 1"),
        (A, B, {"mask": np.arange(30) == 0}, "keeps 1 rows"),
        (A, B, {"kernel": lambda x, y: -x @ y.T}, "not positive definite"),
        (np.ones(300_000), np.ones(300_000), {}, r"300,000 rows needs about .* GB.*fingerprint"),
    ],
)
def test_refusals(a, b, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ukpjax.distance(a, b, **options)


def test_failures_are_nan_under_jit():
    traced = jax.jit(lambda a, lam: ukpjax.distance(a, B, lam=lam))
    assert np.isfinite(traced(A, 0.1))
    assert np.isnan([traced(WITH_NAN, 0.1), traced(A, 0.0), traced(A, -50.0)]).all()


DIGITS = load_digits().data[:64]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": 1e-4}, "fits any labels.*larger `lam` or more rows"),
        ({"kernel": kernels.Gaussian(0.05)}, "nearly the identity.*larger lengthscale"),
        ({"kernel": kernels.Gaussian(1e4)}, "nearly constant.*smaller lengthscale"),
        ({"lam": 1e-9}, "below what float32 resolves"),
    ],
)
def test_a_collapsed_estimate_warns_at_the_callers_line(options, message):
    with pytest.warns(ukpjax.ResolutionWarning) as caught:
        ukpjax.distance(DIGITS, DIGITS[:, :32], **options)
    assert any(pytest.RaisesExc(match=message).matches(w.message) for w in caught)
    assert {w.filename for w in caught} == {__file__}
