"""Markdown that can be pasted into a report."""

import importlib.metadata
import platform
from collections.abc import Iterable

SKIPPED = "not run: no PyTorch"
_PACKAGES = ("ukpjax", "jax", "jaxlib", "libtpu", "torch", "equinox", "optax", "numpy", "scipy")


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        found += [f"{name} {d.version}" for d in importlib.metadata.distributions(name=name)][:1]
    return ", ".join(found)


def row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def header(*names: str) -> str:
    return row(names) + "\n" + row(["---"] * len(names))


def failure(error: Exception) -> str:
    """An error as one short cell. PyTorch is optional."""
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return SKIPPED
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
