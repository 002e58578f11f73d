"""Where work in float64 runs, and what rounding allows in either precision."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._linalg.devices import device_of, float64_device


def working_dtype() -> np.dtype:
    """Float64 inside `jax.enable_x64()`, and otherwise float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Compute in float64: on `float64_device`, unless the user has turned it on for their own."""
    device = device_of(None) if working_dtype() == np.float64 else float64_device()
    moved = device != device_of(None)  # Naming the default device would trace everything again.
    with jax.enable_x64(), jax.default_device(device) if moved else contextlib.nullcontext():
        yield


def widened(function: Callable[[Array], Any], rows: Float[Array, "n d"]) -> Any:
    """A function that acts row by row, computed in float64 inside a 32-bit program.

    JAX would transpose its derivative outside the scope, and truncate it. So the Jacobian is
    computed whole, in the same way, and only its product with the tangent is left to JAX.
    """

    @jax.custom_jvp
    def single(rows: Array) -> Any:
        with jax.enable_x64():
            return jax.tree.map(lambda a: a.astype(rows.dtype), function(rows.astype(np.float64)))

    def jacobian(rows: Array) -> Any:
        return jax.jacfwd(lambda step: function(rows + step[None]))(jnp.zeros_like(rows[0]))

    @single.defjvp
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
        def along(slopes: Array) -> Array:
            return (slopes * jnp.expand_dims(tangents[0], range(1, slopes.ndim - 1))).sum(axis=-1)

        return single(*primals), jax.tree.map(along, widened(jacobian, *primals))

    return single(rows)


def smallest_nugget(n: int, dtype: np.dtype) -> float:
    """About what rounding takes from the eigenvalues of n rows' Gram matrix with unit diagonal."""
    return float(np.finfo(dtype).eps) * max(32, n / 16)
