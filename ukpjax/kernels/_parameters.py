"""Parameters that stay valid under any optimiser, and freezing them."""

import re
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ukpjax._door import as_floats, check_positive, is_concrete
from ukpjax._pickles import Portable

Tree = TypeVar("Tree")

LOG_LIMIT = 35.0  # About 1e±15: the square of a parameter stays within float32.


class Frozen(Portable, eqx.Module):
    """An array that training leaves alone."""

    value: Any


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def stored(value: Any, name: str, *, per_column: bool = True) -> Any:
    """`value` as a leaf: NumPy float64 if concrete, so that building a kernel starts no device."""
    array = as_floats(value, name)
    if array.ndim > per_column or array.size == 0:
        expected = "a scalar or a vector" if per_column else "a scalar"
        raise ValueError(f"`{name}` must be {expected}, but has shape {array.shape}.")
    return np.array(array, np.float64) if is_concrete(array) else array


def to_log(value: Any, name: str, *, per_column: bool = True) -> Any:
    """The unconstrained leaf that holds a positive parameter."""
    array = stored(value, name, per_column=per_column)
    if not is_concrete(array):
        return jnp.log(jnp.where(array > 0, array, jnp.nan))
    check_positive(array, name)
    if np.abs(np.log(array)).max() > LOG_LIMIT:
        raise ValueError(f"`{name}` must lie between 1e-15 and 1e15, not {array}. Change units.")
    return np.asarray(np.log(array))


def from_log(leaf: Any) -> Any:
    leaf = unfrozen(leaf)
    xp = jnp if isinstance(leaf, jax.Array) else np
    return None if leaf is None else xp.exp(xp.clip(leaf, -LOG_LIMIT, LOG_LIMIT))


def positive(name: str) -> Any:
    """The property that reads the field `log_<name>`, which may be None."""
    return property(lambda kernel: from_log(getattr(kernel, f"log_{name}")))


def rescaled(kernel: Tree, field: str, scale: Any) -> Tree:
    """`kernel` with the length whose logarithm is in `field`, or else 1, multiplied by `scale`."""
    leaf = getattr(kernel, field)
    logs = (np if isinstance(scale, np.ndarray) else jnp).log(scale.squeeze())
    logs = logs if leaf is None else logs + unfrozen(leaf)
    new = Frozen(logs) if leaf is None or _is_frozen(leaf) else logs
    return eqx.tree_at(lambda k: getattr(k, field), kernel, new, is_leaf=lambda a: a is None)


def unfrozen(leaf: Any) -> Any:
    """The array in a leaf that may be frozen; no gradient reaches a frozen one."""
    if not _is_frozen(leaf):
        return leaf
    return leaf.value if is_concrete(leaf) else jax.lax.stop_gradient(leaf.value)


def thawed(kernel: Tree) -> Tree:
    """`kernel` with plain arrays in place of frozen ones."""
    return jax.tree.map(unfrozen, kernel, is_leaf=_is_frozen)


def for_evaluation(kernel: Tree, dtype: Any) -> Tree:
    """`kernel` with plain leaves of the data's type, but for those of a `Warped` network."""

    def cast(leaf: Any) -> Any:
        if hasattr(leaf, "_features_of"):
            return eqx.tree_at(lambda k: k.kernel, leaf, for_evaluation(leaf.kernel, dtype))
        real = eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(leaf, dtype) if real else leaf

    return jax.tree.map(cast, thawed(kernel), is_leaf=lambda a: hasattr(a, "_features_of"))


def parameter_name(field: str) -> str:
    """The name that users know a stored field by: `log_lengthscale` is `lengthscale`."""
    return re.sub("^(log|raw)_", "", field)


def freeze(kernel: Tree, *names: str) -> Tree:
    """Hold parameters fixed: they get no gradient, and `learn_kernel` leaves them alone.

    Args:
        kernel: any kernel. Freeze a term before combining it to leave the others free.
        names: parameters to freeze wherever they occur, such as `"lengthscale"`, `"period"`,
            `"theta"` or `"network"`. With none, every parameter is frozen.
    """
    seen: set[str] = set()

    def visit(path: tuple[Any, ...], leaf: Any) -> Any:
        if not (eqx.is_inexact_array(leaf) or _is_frozen(leaf)):
            return leaf
        fields = {parameter_name(key.name) for key in path if hasattr(key, "name")}
        seen.update(fields)
        chosen = not names or not fields.isdisjoint(names)
        return Frozen(leaf) if chosen and not _is_frozen(leaf) else leaf

    result = jax.tree.map_with_path(visit, kernel, is_leaf=_is_frozen)
    if unknown := [name for name in names if name not in seen]:
        raise ValueError(f"The kernel has no parameter {unknown[0]!r}. It has {sorted(seen)}.")
    return result


def trainable(tree: Any) -> Any:
    """A mask for `eqx.partition`: True at each float array that is not frozen.

    Use it in your own loop when the optimiser moves parameters that have no gradient, as weight
    decay does.
    """
    shut = jax.tree.map(lambda a: Frozen(False) if _is_frozen(a) else a, tree, is_leaf=_is_frozen)
    return jax.tree.map(eqx.is_inexact_array, shut)
