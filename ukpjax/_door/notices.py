"""Warnings that point at the caller's own line, and lists that fit in a message."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import equinox


class ResolutionWarning(UserWarning):
    """The number of rows, `lam` or the lengthscale cannot resolve a difference."""


def warn(message: str, category: type[Warning] = ResolutionWarning) -> None:
    """Warn from the first frame outside this package, and outside equinox's bound methods."""
    roots = os.path.dirname(__file__), equinox.__file__
    packages = tuple(os.path.dirname(root) + os.sep for root in roots)
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(packages):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def listed(items: Any, most: int, text: Callable[[Any], str] = str, between: str = ", ") -> str:
    more = f" and {len(items) - most:,} more" * (len(items) > most)
    return between.join(map(text, items[:most])) + more
