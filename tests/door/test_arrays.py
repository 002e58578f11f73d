"""Masks are not lost, rows are paired by their labels, and device arrays are checked in place."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ukpjax._door import aligned, arrays, as_floats, as_rows, check_finite, described

X = np.arange(12.0).reshape(4, 3)
HIDDEN = np.ma.masked_equal(X, 7)


@pytest.mark.parametrize(
    "masked",
    [HIDDEN, HIDDEN.astype(int), HIDDEN.astype(object), list(HIDDEN), [list(r) for r in HIDDEN]],
)
def test_masked_entries_are_missing(masked):
    np.testing.assert_array_equal(described(masked, "x", missing=True)[0], HIDDEN.filled(np.nan))
    with pytest.raises(ValueError, match=r"first in row 2, column 1 \(1 of 4 rows\)"):
        as_rows(masked, "x")


def test_a_masked_array_that_hides_nothing_is_plain():
    assert type(as_rows(np.ma.array(X), "x")) is np.ndarray


def test_tensors_alone_and_in_lists():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True)
    np.testing.assert_array_equal([as_rows(tensor, "x"), as_rows(list(tensor), "x")], [X, X])
    assert described(tensor, "x")[1].precisions == ("bfloat16",) * 3


@pytest.mark.parametrize(
    "vector", [pd.Series, pd.Index, pd.array, pl.Series, pa.array, lambda v: pa.chunked_array([v])]
)
def test_a_series_is_a_vector(vector):
    np.testing.assert_array_equal(as_floats(vector([1, None, 3]), "y"), [1, np.nan, 3], strict=True)


def test_a_polars_column_of_vectors_is_a_matrix():
    np.testing.assert_array_equal(as_rows(pl.Series(X), "x"), X)


def test_rows_with_the_same_labels_are_paired_by_them():
    x = pd.DataFrame(X, index=list("dbca"))
    y = x[0].sort_index()
    _, _, paired = aligned({"mask": X, "x": x, "y": y})
    np.testing.assert_array_equal(paired, X[:, 0])
    lagged = x[0][1:]
    assert aligned({"x": x[:-1], "y": lagged})[1] is lagged


IDS, DAYS = np.arange(100, 120), pd.date_range("2024-01-01", periods=20)
SHUFFLE = np.random.default_rng(0).permutation(20)


@pytest.mark.parametrize(
    ("ours", "theirs", "outcome"),
    [
        (IDS, IDS[SHUFFLE].astype(str), "label"),
        (DAYS, DAYS[SHUFFLE].astype(str), "label"),
        (DAYS, DAYS[np.roll(range(20), -1)], "label"),
        ([f"a{i}" for i in IDS], [f"A{i} " for i in IDS[SHUFFLE]], "label"),
        (DAYS, range(20), "position"),
        (DAYS, DAYS + pd.Timedelta(days=2), "position"),
        (2 * SHUFFLE, range(20), "position"),
        (range(20), SHUFFLE, "only counts its rows"),
        (IDS // 2, IDS[SHUFFLE] // 2, "some repeat"),
        (IDS, [7, *IDS[SHUFFLE][1:]], "only one has the label 104"),
        (range(20), np.delete(range(21), 5), "only one has the label 5"),
        (IDS, IDS + 100, "only one has the label 100"),
    ],
)
def test_rows_go_by_label_or_are_refused_unless_one_side_has_none(ours, theirs, outcome):
    x, y = pd.Series(range(20), ours), pd.Series(range(20), theirs)
    if outcome == "position":
        assert aligned({"x": x, "y": y})[1] is y
    elif outcome == "label":
        labels = [
            own.index.astype(str).str.strip().str.lower() for own in aligned({"x": x, "y": y})
        ]
        assert labels[0].equals(labels[1])
    else:
        with pytest.raises(ValueError, match=f"`x` and `y` cannot be paired: .*{outcome}"):
            aligned({"x": x, "y": y})


def test_labels_pair_later_frames_when_the_first_has_none():
    b = pd.Series(range(20), DAYS)
    assert aligned({"a": pd.Series(IDS), "b": b, "c": b[::-1]})[2].equals(b)


def test_three_numbers_leave_an_accelerator_and_few_programs_are_kept(monkeypatch):
    monkeypatch.setattr(arrays, "_in_host_memory", lambda x: False)
    fetched, asarray = [], np.asarray
    x, get = jnp.asarray(HIDDEN.filled(np.inf)), jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda a: fetched.append(a) or get(a))
    monkeypatch.setattr(np, "asarray", lambda a, *r, **k: fetched.append(a) or asarray(a, *r, **k))
    with pytest.raises(ValueError, match=r"first in row 2, column 1 \(1 of 4 rows\)"):
        check_finite(x, "x")
    with pytest.raises(ValueError, match="first in row 2"):
        jax.jit(lambda: check_finite(x, "x"))()
    check_finite(x, "x", np.arange(4) != 2)
    assert max(a.size for a in fetched if isinstance(a, jax.Array)) == 3
    for rows in range(1, 35):
        check_finite(jax.device_put(np.ones((rows, 1), np.float32)), "x")
    assert arrays._on_device.cache_info().currsize == 32


SHARDED = """
import jax, numpy as np, pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from ukpjax._door import check_finite

jax.config.update("jax_num_cpu_devices", 2)
x = np.ones((6, 4), np.float32)
x[[1, 4], [0, 3]] = np.nan
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    for axes in (("d",), (None, "d"), ()):
        sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec(*axes)))
        with jax.transfer_guard("disallow"), pytest.raises(ValueError, match="row 1, column 0"):
            check_finite(sharded, "x")
        with jax.set_mesh(mesh), pytest.raises(ValueError, match="row 4, column 3"):
            check_finite(sharded, "x", np.arange(6) > 1)
"""


def test_an_array_spread_over_devices_is_checked_there():
    assert subprocess.run([sys.executable, "-c", SHARDED]).returncode == 0
