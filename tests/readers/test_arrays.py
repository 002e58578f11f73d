import io
import itertools
import tracemalloc
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from ukpjax._readers import arrays

X = np.arange(60.0).reshape(10, 2, 3)
FORMATS = {
    "npy": np.save,
    "npz": lambda path, x: np.savez_compressed(path, x=x),
    "safetensors": lambda path, x: save_file({"x": x}, path),
}


def stored(folder, suffix, x):
    FORMATS[suffix](folder / f"rep.{suffix}", x)
    return folder / f"rep.{suffix}"


def read(path):
    return arrays.read(path, None if path.suffix == ".npy" else arrays.keys(path)[0])


@pytest.mark.parametrize(
    ("suffix", "x"),
    [(suffix, x) for suffix in FORMATS for x in (X, X > 9, X.astype(np.float16), X.ravel())]
    + [(suffix, x) for suffix in ("npy", "npz") for x in (np.asfortranarray(X), X.astype(">f4"))]
    + [("safetensors", X.astype(jnp.bfloat16))],
)
def test_batches_add_up_to_the_array(tmp_path, monkeypatch, suffix, x):
    monkeypatch.setattr(arrays, "_BATCH_VALUES", 12)
    shape, *batches = read(stored(tmp_path, suffix, x))
    assert shape == x.shape
    assert len(batches) > 3
    assert {batch.dtype for batch in batches} == {x.dtype.newbyteorder("=")}
    np.testing.assert_array_equal(np.concatenate(batches).astype(float), x.astype(float))


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_pass_holds_a_fraction_of_the_array(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(arrays, "_BATCH_VALUES", 2**12)
    x = np.ones((2**13, 2**7))
    path = stored(tmp_path, suffix, x)
    tracemalloc.start()
    total = sum(batch.sum() for batch in itertools.islice(read(path), 1, None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == x.size
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, suffix):
    path = stored(tmp_path, suffix, X)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=rf"cannot read .*rep\.{suffix}"):
            list(read(path))


@pytest.mark.parametrize("suffix", ["npy", "npz"])
@pytest.mark.parametrize(
    ("x", "message"),
    [(np.array([{}, {}]), "pickled"), (X * 1j, "complex"), (X[:0], "no rows"), (1.0, "no rows")],
)
def test_only_rows_of_real_numbers_are_read(tmp_path, suffix, x, message):
    with pytest.raises(ValueError, match=message):
        list(read(stored(tmp_path, suffix, x)))


def test_layers_come_in_order(tmp_path):
    save_file({f"layer{i}": X for i in (10, 2, 1)}, tmp_path / "x.safetensors")
    assert arrays.keys(tmp_path / "x.safetensors") == ["layer1", "layer2", "layer10"]


@pytest.mark.parametrize("suffix", ["npy", "npz"])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("shape", [(10**9, 10**9), (2, 10**18), (10**18,), (10**30, 2)])
def test_a_header_that_claims_too_much_is_damage(tmp_path, suffix, by_columns, shape):
    header, path = io.BytesIO(), tmp_path / f"rep.{suffix}"
    claim = {"descr": "<f8", "fortran_order": by_columns, "shape": shape}
    np.lib.format.write_array_header_1_0(header, claim)
    path.write_bytes(header.getvalue())
    if suffix == "npz":
        with zipfile.ZipFile(path, "w") as npz:
            npz.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match=rf"rep\.{suffix}.*damaged"):
        next(read(path))


def test_an_archive_past_the_limit_gives_its_shape_and_no_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("ukpjax._readers._EXPANDED_BYTES", 2**20)
    pieces = read(stored(tmp_path, "npz", np.zeros((2**10, 2**9))))
    assert next(pieces) == (2**10, 2**9)
    with pytest.raises(ValueError, match=r"rep\.npz:x: it expands past the limit"):
        next(pieces)
    assert len(list(read(stored(tmp_path, "npy", np.zeros((2**10, 2**9)))))) == 2
