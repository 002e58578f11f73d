"""The device that holds a computation: its platform, what it is fast at, and its memory."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh

from ukpjax._linalg.host_memory import host_limits

# Compute capabilities of the P100, V100, A100, H100 and B200 families, and AMD's MI100 to MI355.
# Other cards run float64 at 1/16 to 1/64 of their float32 rate, and a TPU emulates it.
_FAST_FLOAT64 = {"6.0", "7.0", "8.0", "9.0", "10.0", "gfx908", "gfx90a", "gfx942", "gfx950"}
_UNKNOWN = 16 * 10**9  # Bytes assumed of a device that does not say.
_SURELY_FREE = 2**25  # Work this small is quicker done than asked about.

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
    """The CPU; None if JAX was started without it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def float64_device(device: Any = None) -> Any:
    """Where ukpjax runs float64 of its own choosing, for data on `device` or the default one.

    That is the device itself if it is fast at float64 or JAX has no CPU, and otherwise the CPU.
    """
    device = device or device_of(None)
    if device.platform == "cpu" or _capability(device) in _FAST_FLOAT64:
        return device
    return host_device() or device


def _capability(device: Any) -> str:
    return str(getattr(device, "compute_capability", "")).partition(":")[0]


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
    """Bytes that this process may hold on `device` in all. It does not change between calls."""
    return min(limit for limit, _ in _limits(device))


def free_memory(device: Any) -> int:
    """Bytes that this process could take on `device` now."""
    return max(min(limit - used for limit, used in _limits(device)), 0)


def working_memory(device: Any, limit: float | None = None) -> int:
    """Bytes to plan blocks in: `limit`, or half of `device`'s, halved again until they are free.

    The steps are coarse, so that one call after another makes the same plan and compiles nothing.
    """
    if limit is not None:
        return int(limit)
    budget, free = device_memory(device) // 2, free_memory(device)
    while budget > max(free, _SURELY_FREE):
        budget //= 2
    return budget


def check_memory(needed: int, what: str, remedy: str, device: Any, limit: Any = None) -> None:
    """Refuse `what` if it needs more than `limit` bytes, or than are free on `device`."""
    if limit is None and needed <= _SURELY_FREE:
        return
    available = free_memory(device) if limit is None else limit
    if needed > available:
        source = "the device has {} free" if limit is None else "`memory_limit` allows {}"
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.3g} GB of memory, but "
            f"{source.format(f'{available / 1e9:,.3g} GB')}. {remedy}"
        )


def _limits(device: Any) -> list[tuple[int, int]]:
    """Each bound on the memory of `device`, or of the host for None, and the bytes used of it."""
    if device is None or device.platform == "cpu":
        return host_limits() or [(_UNKNOWN, 0)]
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if (stats := device.memory_stats() or {}).get("bytes_limit"):
            return [(stats["bytes_limit"], stats.get("bytes_in_use", 0))]
    return [(getattr(device, "device_memory_bytes_limit", 0) or _UNKNOWN, 0)]
