import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pytest

from ukpjax._compare.fingerprints.streams import Stream
from ukpjax.solvers.features import landmark_rows

X = np.random.default_rng(0).normal(size=(9000, 6))


def batched(x, size):
    return lambda: (x[i : i + size] for i in range(0, len(x), size))


def both_passes(rep):
    stream = Stream(rep, devices=1, progress=False)
    surveys = stream.survey(rank=50, seed=3)
    return surveys[...], [plain(chunk, surveys[...]) for _, chunk in stream.replay(surveys)]


def plain(chunk, survey):
    return (survey.origin + chunk.unit * np.asarray(chunk.values, float))[: chunk.length]


def in_turn(*passes):
    remaining = list(passes)
    return lambda: iter([remaining.pop(0)])


def on_device(size):
    return lambda: map(jnp.asarray, batched(X, size)())


@pytest.mark.parametrize(
    "rep",
    [
        X,
        batched(X, 7),
        batched(X, 5000),
        X.tolist(),
        pd.DataFrame(X),
        on_device(700),
        on_device(5000),
    ],
)
def test_chunks_and_statistics_do_not_depend_on_the_batches(rep, x64):
    survey, chunks = both_passes(rep)
    assert [len(chunk) for chunk in chunks] == [2048] * 4 + [808]
    np.testing.assert_allclose(np.concatenate(chunks), X, atol=1e-14)
    np.testing.assert_allclose(
        plain(survey.landmarks, survey), X[landmark_rows(len(X), 50, seed=3)], atol=1e-14
    )
    np.testing.assert_allclose(survey.origin + survey.offset, X.mean(axis=0), atol=1e-12)
    assert survey.spread == pytest.approx(np.sqrt(X.var(axis=0).sum()), rel=1e-12)


@pytest.mark.parametrize(("scale", "offset"), [(1e200, 0), (1e-200, 0), (1, 1e9), (0, 0.1)])
def test_spread_survives_extreme_scales_and_offsets(scale, offset):
    survey, _ = both_passes(scale * X + offset)
    assert survey.spread == pytest.approx(scale * np.sqrt(X.var(axis=0).sum()), rel=1e-6, abs=0)


def test_batches_may_be_empty_of_any_type_and_share_a_buffer():
    x = np.arange(48.0).reshape(8, 2, 3)

    def batches():
        yield x[:0]
        yield x[:1].tolist()
        yield jnp.asarray(x[1:3], jnp.bfloat16)
        buffer = np.empty((1, 2, 3), np.int16)
        for row in x[3:]:
            buffer[0] = row
            yield buffer

    np.testing.assert_allclose(both_passes(batches)[1], [x.reshape(8, 6)], rtol=1e-6)


def test_torch_batches():
    torch = pytest.importorskip("torch")
    x = torch.arange(24.0, requires_grad=True).reshape(3, 8).bfloat16().T
    for rep in (x, batched(x, 3)):
        np.testing.assert_allclose(both_passes(rep)[1], [np.arange(24).reshape(3, 8).T], rtol=1e-6)


def edited(row, value):
    x = X.copy()
    x[row] = value
    return x


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (X[::-1], "changed between passes, first within rows 0 to 2047"),
        (X[:, ::-1], "changed between passes"),
        (X[:, :5], "changed between passes"),
        (X + 0.01, "changed between passes"),
        (edited(8500, 0), "within rows 8192 to 8999"),
        (X[:5000], "9000 rows on the first pass and 5000 on the second"),
        (X[:8192], "9000 rows on the first pass and 8192 on the second"),
        (X[:0], "9000 rows on the first pass and 0 on the second"),
        (np.vstack([X, X]), "9000 rows on the first pass and more on the second"),
    ],
)
def test_a_stream_that_changes_is_refused(second, message):
    with pytest.raises(ValueError, match=message):
        both_passes(in_turn(X, second))


def test_rounding_is_not_a_change():
    assert both_passes(in_turn(X, X.astype(np.float32)))[0].rows == len(X)


@pytest.mark.parametrize(
    ("rep", "error", "message"),
    [
        (batched(edited(5003, np.nan), 100), ValueError, "first in row 5003"),
        (edited(17, np.inf), ValueError, "first in row 17"),
        (X[:1], ValueError, "has 1 rows"),
        (lambda: iter([]), ValueError, "has 0 rows"),
        (lambda: iter([X[:10], X[:10, :5]]), ValueError, "6 columns at first, but 5 from row 10"),
        (iter([X]), TypeError, "a function that returns a fresh iterator"),
        (lambda: X, TypeError, "must return an iterator of batches"),
        (lambda: iter([(X, X[:, 0])]), TypeError, "rectangular array"),
        (X + 1j, TypeError, "complex"),
        ("activations.npy", TypeError, "text"),
        (3.0, ValueError, "scalar"),
    ],
)
def test_bad_representations_are_refused(rep, error, message):
    with pytest.raises(error, match=message):
        both_passes(rep)


def test_tracers_are_pointed_to_the_low_rank_route():
    with pytest.raises(TypeError, match="rank="):
        jax.eval_shape(both_passes, X)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of mapped pages")
def test_a_memory_map_does_not_stay_resident(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((100_000, 256), np.float32))
    mapped, process = np.load(tmp_path / "x.npy", mmap_mode="r"), psutil.Process()
    before = process.memory_info().shared
    Stream(mapped[5:], devices=1, progress=False).survey(rank=4, seed=0)
    assert process.memory_info().shared - before < mapped.nbytes / 10


def test_edits_to_a_copy_on_write_map_are_kept(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped[100] = 7
    np.testing.assert_allclose(np.concatenate(both_passes(mapped)[1]), edited(100, 7), atol=1e-6)
