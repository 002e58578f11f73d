"""The base of our objects that hold arrays and can be handed to `jax.jit` as functions."""

import dataclasses
from typing import Any

import equinox as eqx

from ukpjax._door import is_concrete
from ukpjax._pickles import Portable


class Pytree(Portable, eqx.Module):
    """A Module that is hashable, as `jax.jit(kernel)` and `jax.jit(model.predict)` need."""

    def __hash__(self) -> int:
        try:
            return super().__hash__()
        except TypeError:  # Arrays have no hash.
            return id(self)

    def _is_single(self, leaf: Any, ndim: int) -> bool:
        """Whether it has values to print: it is no stack, and `leaf` is still an array."""
        return eqx.is_array(leaf) and leaf.ndim == ndim and is_concrete(self)


class Stored(Pytree):
    """A Pytree whose files and pickles outlive changes to its fields.

    A new field with a default needs nothing more. For any other change, extend `_upgraded`.
    """

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Today's fields, from those of any version. It tells versions apart by their names."""
        return fields

    @classmethod
    def _completed(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """`_upgraded`, with the default of each field that is still absent."""
        known = dataclasses.fields(cls)
        defaults = {f.name: f.default for f in known if f.default is not dataclasses.MISSING}
        return defaults | cls._upgraded(fields)

    def _written(self) -> dict[str, Any]:
        """What a file holds of it, which `_upgraded` must understand."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        for name, value in self._completed(fields).items():
            object.__setattr__(self, name, value)
