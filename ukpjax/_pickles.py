"""Pickles that outlive the package's layout.

A new pickle names each stored class by its name in `storage/_names.py`. Those of earlier releases
name modules. Where such a module is gone, a stand-in finds each name wherever it lives today.
"""

import importlib.abc
import importlib.machinery
import sys
from importlib import import_module
from typing import Any

# The modules that released pickles name and that are gone, each with all that lay under it.
_GONE: tuple[str, ...] = ("ukpjax._learn", "ukpjax.flows", "ukpjax.probe")
_GONE += tuple(f"ukpjax._inference.{name}" for name in ("closeness", "diagnosis", "intervals"))
_HOMES = ("ukpjax", "ukpjax.losses", "ukpjax._flows.proximal")  # Of what has no stable name.
# A pickled reference is factored again from its rows, so its old parts only have to be read.
_RETIRED = ("Health", "Huge", "Route", "Smoother")


class Portable:
    """A class whose pickles hold its stable name, if it has one, and not that of its module."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        names = [name for name, cls in _classes().items() if cls is type(self)]
        return (blank, (names[0],), self.__getstate__()) if names else super().__reduce_ex__(2)


def blank(name: str) -> Any:
    """An object of a stored class, yet to be given its fields. Pickles name this function."""
    return object.__new__(_classes()[name])


def moved(name: str) -> Any:
    """The class or function that a release had under this name."""
    if name in _RETIRED:
        return _Retired
    if not name.startswith("__"):
        for known in (_classes(), *(vars(import_module(home)) for home in _HOMES)):
            if name in known:
                return known[name]
    raise AttributeError(f"ukpjax has nothing named {name!r}.")


def _classes() -> dict[str, type]:
    return import_module("ukpjax.storage._names").CLASSES


class _Retired:
    """It takes the fields of a Module, or those of a named tuple."""

    def __new__(cls, *fields: Any) -> "_Retired":
        return super().__new__(cls)


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Asked last, so only for modules that do not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        gone = any(f"{name}.".startswith(f"{old}.") for old in _GONE)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if gone else None

    def exec_module(self, module: Any) -> None:
        module.__getattr__ = moved


sys.meta_path.append(_StandIns())
