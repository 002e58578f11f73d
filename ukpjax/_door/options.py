"""Checks on the settings that users pass. A traced value passes, since it cannot be read."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ukpjax._door.arrays import as_floats, is_concrete


def check_positive(value: Any, name: str) -> None:
    if is_concrete(value):
        array = np.asarray(as_floats(value, name))
        if not (np.isfinite(array) & (array > 0)).all():
            raise ValueError(f"`{name}` must be positive and finite, but is {array}.")


def check_not_negative(value: Any, name: str) -> None:
    if is_concrete(value) and not np.all((np.asarray(value) >= 0) & np.isfinite(value)):
        raise ValueError(f"`{name}` must be zero or positive, and finite; got {value}.")


def check_count(value: Any, name: str, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a whole number (static under jit), but is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")


def check_fraction(value: Any, name: str) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a plain number (static under jit), but is {value!r}.")
    if not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must lie between 0 and 1, but is {value}.")


def check_choice(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", object)
    if not (dtype == np.uint32 or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)):
        raise TypeError(f"`key` is {key!r}. Pass a random key, such as `jax.random.key(0)`.")


def host_rng(key: Any) -> np.random.Generator:
    """The generator that a random key stands for on the host."""
    return np.random.default_rng(jax.device_get(jax.random.key_data(key)))


def check_one_lam(lam: Any) -> None:
    if np.ndim(lam):
        raise ValueError("`lam` must be one number in a loss. Add up one call for each value.")


def check_loss(loss: Any, name: str = "loss") -> None:
    if not callable(loss):
        raise TypeError(f"`{name}` is {loss!r}. Pass a function, such as `ukpjax.losses.rho`.")


def check_mesh(mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            f"`mesh` is a {type(mesh).__name__}. Pass a `jax.sharding.Mesh`, such as "
            "`jax.make_mesh((jax.device_count(),), ('devices',))`."
        )


def check_running(memory_limit: Any, mesh: Any) -> None:
    check_mesh(mesh)
    if memory_limit is not None:
        check_positive(memory_limit, "memory_limit")
