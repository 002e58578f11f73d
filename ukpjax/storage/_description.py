"""Objects to and from a JSON description and named arrays.

Reading imports and calls nothing. Objects are assembled field by field, from our own table of
classes or from the code that the caller's template holds.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ukpjax._door import is_concrete
from ukpjax._pytrees import Stored
from ukpjax.storage._names import CLASSES, FUNCTIONS

_CLASS_NAMES = {cls: name for name, cls in CLASSES.items()}


class TemplateError(ValueError):
    """The file holds code of the user's that the template lacks."""


class Writer:
    """Describes objects. It collects their `tensors`, and the user's `code` by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.code: dict[str, list[Any]] = {}

    def describe(self, node: Any, path: str = "value", *, in_module: bool = False) -> Any:
        def child(name: Any, value: Any, in_module: bool = in_module) -> Any:
            return self.describe(value, f"{path}.{name}", in_module=in_module)

        kind = type(node)
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            return self._array(node, path)
        if kind is float and not math.isfinite(node):
            return {"float": str(node)}
        if node is None or kind in (bool, int, float, str):
            return node
        if kind in (list, tuple):
            return {kind.__name__: [child(i, item) for i, item in enumerate(node)]}
        if kind is dict:
            return {"dict": [child(i, item) for i, item in enumerate(node.items())]}
        if kind not in _CLASS_NAMES and kind.__module__.startswith("ukpjax."):
            raise TypeError(
                f"`obj` holds a {kind.__name__} at {path}, which has no stored form. Save the "
                "arrays that it holds or was made from."
            )
        if kind in _CLASS_NAMES or isinstance(node, eqx.Module):
            written = node._written() if isinstance(node, Stored) else Stored._written(node)
            fields = {name: child(name, value, True) for name, value in written.items()}
            name = _CLASS_NAMES.get(kind) or self._reference(kind.__name__, kind)
            return {"class": name, "fields": fields}
        for name, function in FUNCTIONS.items():
            if node is function:
                return {"function": name}

        children, structure = jax.tree.flatten(node, is_leaf=lambda other: other is not node)
        if not (children and children[0] is node):
            items = [child(i, item) for i, item in enumerate(children)]
            return {"pytree": self._reference(kind.__name__, structure), "children": items}
        if not in_module:  # Nothing of it would reach the file.
            raise TypeError(
                f"`obj` holds a {kind.__name__} at {path}, which cannot be saved. Pass "
                "fingerprints, kernels, fitted models or arrays, alone or in lists and dicts."
            )
        # A setting such as an enum is named by its value, so that a template must agree with it.
        text = kind.__name__ if callable(node) or " at 0x" in repr(node) else repr(node)
        return {"leaf": self._reference(getattr(node, "__name__", text), node)}

    def _reference(self, name: str, code: Any) -> list[Any]:
        """A name, and a number that tells apart namesakes such as two lambdas."""
        namesakes = self.code.setdefault(name, [])
        if code not in namesakes:
            namesakes.append(code)
        return [name, namesakes.index(code)]

    def _array(self, node: Any, path: str) -> dict[str, str]:
        if not is_concrete(node):
            raise TypeError(f"`obj` is traced or spans processes at {path}. Save outside jit.")
        kind = "jax" if isinstance(node, jax.Array) else "numpy"
        entry = {"array": path, "kind": "scalar" if isinstance(node, np.generic) else kind}
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            entry |= {"kind": "key", "impl": str(jax.random.key_impl(node))}
            node = jax.random.key_data(node)
        array = np.asarray(node, order="C")
        if array.dtype == jnp.bfloat16:  # The NumPy reader of safetensors lacks it.
            entry["view"], array = "bfloat16", array.view(np.uint16)
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise TypeError(
                f"`obj` holds an array of {array.dtype} at {path}. Only real numbers can be saved; "
                "put text in a list, or in `metadata`."
            )
        self.tensors[path] = array.astype(array.dtype.newbyteorder("="), copy=False)
        return entry


def rebuild(
    description: Any, tensors: dict[str, np.ndarray], needs: dict[str, int], template: Any
) -> Any:
    """The object that was described. `needs` counts the user's code in it by name."""
    offered = Writer()
    offered.describe(template, "template", in_module=True)
    for name, count in needs.items():
        found = len(offered.code.get(name, ()))
        if found != count:
            lacks = f"has {found} of that name, not {count}" if found else "does not"
            raise TemplateError(
                f"holds code that is not part of ukpjax ({', '.join(needs)}). Pass `template=`, a "
                "kernel built like the saved one; its parameters do not matter."
                + ("" if template is None else f" The file holds `{name}`; this template {lacks}.")
            )

    def read(node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"float": text}:
                return float(text)
            case {"list": items}:
                return list(map(read, items))
            case {"tuple": items}:
                return tuple(map(read, items))
            case {"dict": items}:
                return dict(map(read, items))
            case {"array": name}:
                return _array(tensors[name], node)
            case {"class": str(name), "fields": fields}:
                return _assemble(CLASSES[name], {k: read(v) for k, v in fields.items()})
            case {"class": [name, number], "fields": fields}:
                cls = offered.code[name][number]
                given = cls._completed(fields) if issubclass(cls, Stored) else fields
                if not dataclasses.is_dataclass(cls) or _field_names(cls) != set(given):
                    raise TemplateError(
                        f"holds a `{name}` with the fields {sorted(fields)}, unlike the one in "
                        "`template`. Define the class as it was when the file was saved."
                    )
                return _assemble(cls, {k: read(v) for k, v in fields.items()})
            case {"function": name}:
                return FUNCTIONS[name]
            case {"pytree": [name, number], "children": items}:
                return offered.code[name][number].unflatten(map(read, items))
            case {"leaf": [name, number]}:
                return offered.code[name][number]
        raise KeyError(node)

    return read(description)


def _field_names(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}


def _assemble(cls: Any, fields: dict[str, Any]) -> Any:
    if issubclass(cls, Stored):
        fields = cls._completed(fields)
    if odd := _field_names(cls) ^ (set(fields) - {"_double"}):  # See `Model._precise`.
        raise KeyError(f"{cls.__name__}.{min(odd)}")
    instance = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _array(array: np.ndarray, entry: dict[str, str]) -> Any:
    if entry.get("view") == "bfloat16":
        array = array.view(jnp.bfloat16)
    if entry["kind"] == "key":
        return jax.random.wrap_key_data(jax.device_put(array), impl=entry["impl"])
    if entry["kind"] == "scalar":
        return array[()]
    # In 32-bit mode JAX would round float64, so that stays in NumPy.
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if entry["kind"] == "jax" and fits else array
