import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys
import zlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from ukpjax import Explanation, kernels
from ukpjax.storage import is_saved, load, read_metadata, save

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.ukp"


def round_trip(path, obj, **options):
    save(path, obj)
    return load(path, **options)


def test_every_public_kernel_comes_back_equal(path):
    composite = (kernels.Columns, kernels.Warped, kernels.Dictionary, kernels.Sum, kernels.Product)
    others = kernels.Kernel, kernels.Projected, kernels.Measured
    public = [getattr(kernels, name) for name in kernels.__all__]
    plain = [k() for k in public if isinstance(k, type) and k not in (*composite, *others)]
    kernel = kernels.Dictionary(
        [
            *plain,
            kernels.freeze(kernels.Columns(kernels.Gaussian([1 / 3, 2.0]), [0, 2])),
            kernels.Polynomial(3) * kernels.Laplace(0.1) + 2.0,
            kernels.Projected(kernels.Gaussian(), 3, rank=2),
            kernels.matern32,
        ]
    )
    assert len(plain) >= 12
    assert eqx.tree_equal(round_trip(path, kernel), kernel, typematch=True)


def test_values_keep_their_type_and_every_bit(path):
    values = {
        "plain": [None, True, 2**70, 0.1, -np.inf, "λ\n", (1, [2], ())],
        3: [np.float32(0.1), np.array(0.1), X.T, X[:0], X > 0, np.arange(3, dtype=np.uint8)],
        ("a.b", 1): [jnp.asarray(X), jnp.asarray(X.astype(jnp.bfloat16))],
    }
    loaded = round_trip(path, values)
    assert list(loaded) == list(values)
    assert eqx.tree_equal(list(loaded.values()), list(values.values()), typematch=True)
    assert round_trip(path, jax.random.key(7)) == jax.random.key(7)
    np.testing.assert_array_equal(round_trip(path, X.astype(">f8")), X)


def test_float64_survives_loading_in_32_bit_mode(path):
    with jax.enable_x64():
        save(path, jnp.asarray(np.array([1 + 1e-12])))
        assert isinstance(load(path), jax.Array)
    assert load(path).dtype == np.float64
    assert load(path)[0] == 1 + 1e-12


def test_metadata_is_carried(path):
    save(path, kernels.Linear(), metadata={"columns": ["é", "=1+1"], "rows": 3})
    assert read_metadata(path) == {"columns": ["é", "=1+1"], "rows": 3}
    assert is_saved(path)


class Scaled(kernels.Kernel):
    weights: jax.Array
    power: int = eqx.field(static=True)

    def gram(self, x, y):
        return ((x * self.weights) @ y.T) ** self.power


def deep(seed, activation=jax.nn.tanh):
    network = eqx.nn.MLP(3, 2, 4, 1, activation, key=jax.random.key(seed))
    shifted = jax.tree_util.Partial(np.add, np.float32(seed))
    own = Scaled(np.full(3, seed, np.float32), power=seed)
    return kernels.Warped(kernels.Gaussian(seed), network) + kernels.Warped(own, shifted)


def test_a_template_supplies_code_and_the_file_supplies_everything_else(path):
    assert eqx.tree_equal(round_trip(path, deep(2), template=deep(1)), deep(2))


def test_a_missing_or_wrong_template_is_refused(path):
    save(path, deep(2))
    with pytest.raises(ValueError, match=r"saved.ukp holds code .*MLP.* Pass `template=`"):
        load(path)
    with pytest.raises(ValueError, match="holds `tanh`; this template does not"):
        load(path, template=deep(2, jax.nn.relu))
    save(path, Scaled(np.ones(3), 2))
    renamed = type("Scaled", (eqx.Module,), {"__annotations__": {"scales": float}})
    with pytest.raises(ValueError, match="`Scaled` with the fields"):
        load(path, template=renamed(1.0))


def test_lambdas_are_told_apart_by_order(path):
    def build():
        return kernels.Sum([lambda x, y: x @ y.T, lambda x, y: 2 * x @ y.T])

    loaded = round_trip(path, build(), template=build())
    assert [term.function(X, X)[0, 0] / (X @ X.T)[0, 0] for term in loaded.terms] == [1, 2]
    with pytest.raises(ValueError, match="has 1 of that name, not 2"):
        load(path, template=build().terms[1])


@pytest.mark.parametrize(
    ("obj", "metadata", "message"),
    [
        ([object()], None, "holds a object at value.0"),
        (dataclasses.make_dataclass("Own", ["x"])(X), None, "holds a Own"),
        (Explanation(X, X, X), None, "Explanation at value, which has no stored form"),
        (np.array(["text"]), None, "Only real numbers"),
        (X, {"x": X}, "`metadata` must hold only what JSON can"),
        (X, "text", "`metadata` must be a dict"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_leaves_no_file(path, obj, metadata, message):
    with pytest.raises(TypeError, match=message):
        save(path, obj, metadata=metadata)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("read", [load, read_metadata])
def test_every_truncation_and_flipped_bit_is_caught(path, read):
    save(path, kernels.Columns(kernels.Gaussian([1.0, 2.0]), [0, 2]), metadata={"target": "y"})
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"saved\.ukp"):
                read(path)


def test_metadata_of_the_first_format_is_checked(path, pytestconfig):
    whole = (pytestconfig.rootpath / "tests/storage/format1/model.ukp").read_bytes()
    path.write_bytes(whole)
    assert isinstance(read_metadata(path), dict)
    path.write_bytes(whole.replace(b"metadata\\", b"metadatc\\"))
    with pytest.raises(ValueError, match="damaged"):
        read_metadata(path)


def write_description(path, text):
    """With a checksum that matches."""
    text = f'{text[:-1]}, "crc32": {zlib.crc32(text.encode())}}}'
    path.write_bytes(safetensors.numpy.save({}, {"ukpjax": text}))


@pytest.mark.parametrize("read", [load, read_metadata])
@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize("key", ["value", "metadata"])
def test_deep_nesting_is_refused_on_reading(path, read, depth, key):
    nest = '{"list": [' * depth + "]}" * depth
    write_description(path, f'{{"format": 1, "template": {{}}, "{key}": {nest}}}')
    with pytest.raises(ValueError, match=r"saved\.ukp.*nested past the limit"):
        read(path)


def test_what_is_saved_is_within_the_nesting_limit(path):
    def nest(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), '"[{' * 300)

    assert round_trip(path, nest(127)) == nest(127)
    (loop := []).append(loop)
    for obj, metadata in [(nest(128), None), (nest(600), None), (loop, None), (1, {1: nest(300)})]:
        with pytest.raises(ValueError, match="nested past the limit"):
            save(path, obj, metadata=metadata)


@pytest.mark.parametrize("value", [{"list": 1}, {"float": "x"}, {"class": "Sum", "fields": []}])
def test_a_description_of_the_wrong_form_is_refused_by_name(path, value):
    write_description(path, json.dumps({"format": 1, "template": {}, "value": value}))
    with pytest.raises(ValueError, match=r"saved\.ukp is damaged"):
        load(path)


def test_foreign_and_missing_files_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"saved\.ukp"):
        load(path)
    with pytest.raises(FileNotFoundError, match=r"nowhere.saved\.ukp"):
        save(path.parent / "nowhere" / path.name, X)
    with pytest.raises(ValueError, match="folder"):
        save(path.parent, X)
    safetensors.numpy.save_file({"x": X}, path)
    with pytest.raises(ValueError, match="is a safetensors file, but was not written by"):
        load(path)
    assert not is_saved(path)
    path.write_bytes(b"\x80\x04K\x01.")  # A pickle.
    with pytest.raises(ValueError, match="not written by"):
        load(path)
    assert not is_saved(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "has format 4, which is newer"),
        ({"value": {"class": "Spectral", "fields": {}}}, "'Spectral', which this version"),
        ({"value": {"class": "Linear", "fields": {"bias": 1}}}, "'Linear.bias', which"),
        ({"value": {"function": "os.getcwd"}}, "'os.getcwd', which this version"),
    ],
)
def test_files_from_a_later_version_are_refused(path, change, message):
    save(path, kernels.Linear())
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["ukpjax"]) | change
    del header["crc32"]
    header["crc32"] = zlib.crc32(json.dumps(header).encode())
    path.write_bytes(safetensors.numpy.save({}, {"ukpjax": json.dumps(header)}))
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_again_keeps_links_and_permissions(path):
    save(path, 1)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    save(link, 2)
    assert (load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o600)


def test_a_failed_save_leaves_the_previous_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    save(path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*saved\.ukp"):
        save(path, 2)
    assert (load(path), list(path.parent.iterdir())) == (1, [path])


# The operating system kills the process when its output reaches half of the new file's size.
KILLED_MIDWAY = """
import resource, signal, sys, numpy
from ukpjax.storage import save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, 4_000_000))
save(sys.argv[1], numpy.ones(1_000_000))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_save_killed_midway_leaves_the_previous_file_whole(path, pytestconfig):
    save(path, X)
    child = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, path], cwd=pytestconfig.rootpath)
    assert child.returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in path.parent.glob(".*.partial")] == [4_000_000]
    np.testing.assert_array_equal(load(path), X)
