"""One object in one safetensors file, with a versioned JSON description in its header."""

import contextlib
import itertools
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ukpjax.storage._description import TemplateError, Writer, rebuild
from ukpjax.storage._writing import replacing

FORMAT = 3
_KEY = "ukpjax"
_DEPTH = 256  # of brackets in the description, where a list or an object takes two
_TOO_DEEP = f"is nested past the limit of {_DEPTH} brackets"

PathLike = str | os.PathLike[str]


def save(path: PathLike, obj: Any, *, metadata: dict[str, Any] | None = None) -> None:
    """Write a fingerprint, a kernel or a fitted model, or lists and dicts of them.

    The file is safetensors and holds no code: your own Modules are saved with their arrays, and
    your functions by name. It replaces an earlier one in a single step. A fitted model holds its
    training rows. `metadata` is any dict that JSON can hold, for `read_metadata`.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"`path` is {path}, which is a folder or a device. Name a file.")
    writer = Writer()
    try:
        header = {
            "format": FORMAT,
            "value": writer.describe(obj),
            "template": {name: len(namesakes) for name, namesakes in writer.code.items()},
            "metadata": _plain({} if metadata is None else metadata),
        }
        header["crc32"] = _checksum(header, writer.tensors)
        too_deep = _is_too_deep(text := json.dumps(header))
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"`obj` or `metadata` holds itself, or {_TOO_DEEP}.")
    with replacing(path) as file:
        file.write(safetensors.numpy.save(writer.tensors, {_KEY: text}))


def load(path: PathLike, *, template: Any = None) -> Any:
    """Read what `save` wrote. Nothing that the file names is imported or run.

    Arrays keep their type and every bit. In JAX's 32-bit mode, float64 ones come back in NumPy.
    If a kernel in the file holds a Module or function of your own, pass as `template` a kernel
    built the same way, to supply that code. All parameters come from the file.

    Raises:
        ValueError: if the file is damaged, foreign or too new, or `template` lacks code for it.
    """
    header, tensors = _read(path)
    try:
        return rebuild(header["value"], tensors, header["template"], template)
    except TemplateError as error:
        raise ValueError(f"{path} {error}") from None
    except LookupError as error:
        raise ValueError(
            f"{path} holds {error}, which this version of ukpjax does not know. Upgrade ukpjax."
        ) from None
    except ValueError as error:  # A `Reference` is factored anew, which this device may not hold.
        raise ValueError(f"{path} is damaged, or cannot be rebuilt here: {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its description is not valid ({error}).") from None


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that was passed to `save`. The file is checked, but needs no `template`."""
    return _read(path)[0].get("metadata", {})


def is_saved(path: PathLike) -> bool:
    """Whether the file is one of ours, rather than another safetensors file or none at all."""
    try:
        with _open(path) as file:
            return _KEY in (file.metadata() or {})
    except ValueError:
        return False


def _open(path: PathLike) -> Any:
    Path(path).open("rb").close()  # Python's errors name the file; those of safetensors do not.
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        fault = f"{path} is truncated or damaged, or was not written by `ukpjax.save` ({error})."
        raise ValueError(fault) from None


def _plain(metadata: Any) -> dict[str, Any]:
    if not isinstance(metadata, dict):
        raise TypeError(f"`metadata` must be a dict, but is a {type(metadata).__name__}.")
    try:
        return json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"`metadata` must hold only what JSON can: {error}.") from None


def _is_too_deep(text: str) -> bool:
    """Judged without parsing, which would itself recurse."""
    brackets = re.sub(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', "", text)
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    return any(depth > _DEPTH for depth in depths)


def _read(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description and the arrays. One checksum covers both."""
    with _open(path) as file:
        header = _header(file, path)
        try:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            intact = header.pop("crc32", None) == _checksum(header, tensors)
        except (SafetensorError, TypeError, AttributeError):  # A type that we never write.
            intact = False
    if header["format"] > FORMAT:
        raise ValueError(
            f"{path} {'' if intact else 'is damaged, or '}has format {header['format']}, which is "
            f"newer than this version of ukpjax reads ({FORMAT}). Upgrade ukpjax."
        )
    if not intact:
        raise ValueError(f"{path} is damaged: its checksum does not match. Restore or remake it.")
    return header, tensors


def _header(file: Any, path: PathLike) -> dict[str, Any]:
    text = (file.metadata() or {}).get(_KEY)
    if text is None:
        raise ValueError(
            f"{path} is a safetensors file, but was not written by `ukpjax.save`. Read its arrays "
            "with `safetensors.numpy.load_file`."
        )
    if _is_too_deep(text):
        raise ValueError(f"{path} is damaged, or {_TOO_DEEP}.")
    with contextlib.suppress(ValueError):
        match header := json.loads(text):
            case {"format": int()}:
                return header
    raise ValueError(f"{path} is damaged: its description cannot be read.")


def _checksum(header: dict[str, Any], tensors: dict[str, np.ndarray]) -> int:
    crc = zlib.crc32(json.dumps(header).encode())
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.tobytes(), crc)
    return crc
