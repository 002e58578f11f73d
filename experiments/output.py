"""The folder that a run writes: JSON, figures, and finished work to reuse."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_ARRAY = "__array__"


class Output:
    """What ``run(config, out)`` writes through. ``out.folder`` is the run's own folder."""

    def __init__(self, folder: Path, config: Any, *, reuse: bool = True) -> None:
        self.folder = folder
        self.reused = 0
        self._settings = to_json(config)
        self._reuse = reuse
        folder.mkdir(parents=True, exist_ok=True)

    def cached(
        self, key: str, compute: Callable[[], Any], *, uses: Sequence[str] | None = None
    ) -> Any:
        """``compute()``, or what it gave in an earlier run with the same key and settings.

        ``uses`` names the config's keys that the value depends on: all of them by default.
        The value is any nest of dicts, lists, numbers, strings and arrays. Computed or reused,
        it comes back as read from disk: with NumPy arrays, lists for tuples, and string keys.
        """
        settings = self._settings if uses is None else {name: self._settings[name] for name in uses}
        digest = hashlib.sha256(json.dumps([key, settings], sort_keys=True).encode()).hexdigest()
        stem = re.sub(r"[^\w.-]+", "_", key)[:80]
        path = self.folder / "cache" / f"{stem}-{digest[:16]}.npz"
        if self._reuse and path.exists():
            self.reused += 1
        else:
            _write_nest(path, compute())
        with np.load(path) as file:
            return json.loads(
                str(file["nest"]), object_hook=lambda d: file[d[_ARRAY]] if _ARRAY in d else d
            )

    def figure(self, name: str, figure: Any, *, dpi: int = 130) -> None:
        """Save a matplotlib figure as ``name.png`` and close it."""
        import matplotlib.pyplot as plt

        with _whole(self.folder / f"{name}.png") as file:
            figure.savefig(file, format="png", dpi=dpi, bbox_inches="tight")
        plt.close(figure)

    def json(self, name: str, value: Any) -> None:
        """Write ``name.json``."""
        text = json.dumps(to_json(value), indent=2, ensure_ascii=False)
        with _whole(self.folder / f"{name}.json") as file:
            file.write(f"{text}\n".encode())


def to_json(value: Any) -> Any:
    """``value`` in JSON's own types. JSON has no NaN or infinity, so they become null."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def _write_nest(path: Path, value: Any) -> None:
    arrays: dict[str, Any] = {}

    def set_aside(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        array = np.asarray(item)
        if array.dtype == object:
            raise TypeError(f"cannot keep a {type(item).__name__}; return numbers and arrays")
        if array.ndim == 0:
            return array.item()
        name = f"array{len(arrays)}"
        arrays[name] = array
        return {_ARRAY: name}

    nest = json.dumps(value, default=set_aside)
    path.parent.mkdir(exist_ok=True)
    with _whole(path) as file:
        np.savez(file, nest=nest, **arrays)


def _whole(path: Path) -> Any:
    """A file that appears only once it is complete, so an interrupted write never looks done."""
    # Importing `experiments` must not load JAX: `cross_compile` has to set its environment first.
    from ukpjax.storage._writing import replacing

    return replacing(path)
