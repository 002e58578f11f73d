"""The host's threads: those of its BLAS, and our own."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import scipy.linalg  # noqa: F401  Only libraries that are loaded can be found.
from threadpoolctl import ThreadpoolController

from ukpjax._linalg.devices import device_of
from ukpjax._linalg.programs import compiled, is_traced

_MOST_THREADS, _LEAST_SHARE = 4, 4  # Each thread needs a workspace of its own.
_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_thread(small: bool = True) -> Iterator[None]:
    """For small solves. BLAS threads spin as they wait, and on a busy machine stall each other."""
    with _pools().limit(limits=1 if small else None, user_api="blas"):
        yield


def own_threads(arrays: Any, mesh: Any) -> int:
    """How many may share the work on `arrays`: several only on a CPU, under no transformation."""
    free = mesh is None and device_of(arrays).platform == "cpu" and not is_traced(arrays)
    return min(os.cpu_count() or 1, _MOST_THREADS) if free else 1


def in_shares(function: Callable[[list[Any]], Any], items: list[Any], threads: int) -> Any:
    """`function(items)`, which stacks a result for each, from shares of one size."""
    if (threads := min(threads, len(items) // _LEAST_SHARE)) < 2:
        return function(items)
    size = -(-len(items) // threads)
    shares = [(2 * items)[i * size : (i + 1) * size] for i in range(threads)]
    return _joined(on_threads(function, shares), len(items))


@compiled
def _joined(parts: list[Any], count: int) -> Any:
    return jax.tree.map(lambda *x: jnp.concatenate(x)[:count], *parts)


def on_threads(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """`function` on each item at once. XLA runs a loop of small steps on one core of a CPU."""
    x64, device = (jax.config.values[name] for name in ("jax_enable_x64", "jax_default_device"))

    def one(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):  # Each thread has its own settings.
            return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        first = function(items[0])  # This compiles, and returns before its program has run.
        rest = [pool.submit(contextvars.copy_context().run, one, item) for item in items[1:]]
        return [first, *(future.result() for future in rest)]
