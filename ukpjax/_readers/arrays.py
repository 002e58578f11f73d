"""The arrays in .npy, .npz and .safetensors files."""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from ukpjax._readers import check_expansion, named

_BATCH_VALUES = 2**22


def keys(path: Path) -> list[str]:
    """The names of a file's arrays. Safetensors keeps no order, so layer2 is put before layer10."""
    if path.suffix.lower() == ".npz":
        with named(path), zipfile.ZipFile(path) as zipped:
            return [name[:-4] for name in zipped.namelist() if name.endswith(".npy")]
    with named(path), safe_open(path, "np") as file:
        return sorted(file.keys(), key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(30), key))


def read(path: Path, key: str | None = None) -> Iterator[Any]:
    """First the array's shape, from its header alone, and then its rows in batches."""
    if key is None:
        with named(path), path.open("rb") as file:
            yield from _npy(file, path.stat().st_size, path)
    elif path.suffix.lower() == ".npz":
        with named(f"{path}:{key}"), zipfile.ZipFile(path) as npz, npz.open(f"{key}.npy") as member:
            yield from _npy(member, npz.getinfo(member.name).file_size, path)
    else:
        with named(f"{path}:{key}"), safe_open(path, "np") as header:
            if re.match("F[468](_|$)", dtype := header.get_slice(key).get_dtype()):
                raise ValueError(f"NumPy has no type {dtype}; save it as float32")
            yield (shape := tuple(header.get_slice(key).get_shape()))
            for start, stop in _spans(shape):
                with safe_open(path, "np") as tensors:  # closing frees the mapped pages
                    yield tensors.get_slice(key)[start:stop]


def _npy(file: IO[bytes], size: int, path: Path) -> Iterator[Any]:
    """Plain reads keep one batch resident, where a memory map would end up holding the file."""
    first_version = npy.read_magic(top := io.BytesIO(file.read(2**14))) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(top)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {'pickled objects' if dtype.hasobject else dtype}; save floats")
    if file.seek(top.tell()) + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is damaged: its {size} bytes cannot hold the shape {shape}")
    yield shape
    check_expansion(path, size)
    if by_columns:  # Rows are scattered through the file, and a zip member cannot be mapped.
        file.seek(0)
        whole = npy.read_array(file) if file.name != str(path) else np.load(path, mmap_mode="r")
    for start, stop in _spans(shape):
        count = (stop - start) * math.prod(shape[1:]) * dtype.itemsize
        rows = whole[start:stop] if by_columns else np.frombuffer(file.read(count), dtype)
        yield np.array(rows, dtype.newbyteorder("=")).reshape(stop - start, *shape[1:])


def _spans(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    if not shape or min(shape) < 1:
        raise ValueError(f"its shape is {shape}, so it has no rows of features")
    step = 1 + _BATCH_VALUES // math.prod(shape[1:])
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))
