"""The host's threads: those of its BLAS, and our own."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import scipy.linalg  # noqa: F401  Only libraries that are loaded can be found.
from threadpoolctl import ThreadpoolController

_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_thread(small: bool = True) -> Iterator[None]:
    """For small solves. BLAS threads spin as they wait, and on a busy machine stall each other."""
    with _pools().limit(limits=1 if small else None, user_api="blas"):
        yield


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
