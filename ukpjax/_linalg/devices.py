"""The device that holds a computation: its platform and its memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh

_platform: ContextVar[str | None] = ContextVar("platform", default=None)


def device_of(arrays: Any, mesh: Mesh | None = None) -> Any:
    """A device of `mesh`, or the one that holds `arrays`, or else JAX's default."""
    if mesh is not None:
        return mesh.local_devices[0]
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return min(leaf.sharding.addressable_devices, key=attrgetter("id"))
    default = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def host_device() -> Any:
    """The CPU, for work in float64; None if JAX was started without it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


@contextlib.contextmanager
def assuming(platform: str | None) -> Iterator[None]:
    """Trace for this platform alone; with None, for whichever the program is lowered to."""
    token = _platform.set(platform)
    try:
        yield
    finally:
        _platform.reset(token)


def assumed_platform() -> str | None:
    return _platform.get()


def by_platform(*operands: Any, default: Callable[..., Any], **branches: Any) -> Any:
    """The `cpu` or `tpu` branch on that platform, and `default` elsewhere."""
    if (platform := _platform.get()) is not None:
        return branches.get(platform, default)(*operands)
    return lax.platform_dependent(*operands, default=default, **branches)


def device_memory(device: Any) -> int:
    """Bytes of memory on `device`; 16 GB where the platform does not say."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 16 * 10**9


def check_memory(needed: int, what: str, remedy: str, device: Any, limit: Any = None) -> None:
    """Refuse `what` if it needs more than `limit` bytes, or than `device` has."""
    available = device_memory(device) if limit is None else limit
    if needed > available:
        source = "the device has" if limit is None else "`memory_limit` allows"
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.3g} GB of memory, but {source} "
            f"{available / 1e9:,.3g} GB. {remedy}"
        )
