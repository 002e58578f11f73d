"""The device that holds a computation: its platform, what it is fast at, and its memory."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, PartitionSpec, auto_axes, get_abstract_mesh, use_abstract_mesh

from ukpjax._linalg.host_memory import host_limits

# Compute capabilities of the P100, V100, A100, H100 and B200 families, and AMD's MI100 to MI355.
# Other cards run float64 at 1/16 to 1/64 of their float32 rate, and a TPU emulates it.
_FAST_FLOAT64 = {"6.0", "7.0", "8.0", "9.0", "10.0", "gfx908", "gfx90a", "gfx942", "gfx950"}
# The A100, H100, B200 and B300: only their bfloat16 rate is over six times their float32 rate.
_FAST_BFLOAT16 = {"8.0", "9.0", "10.0", "10.3"}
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


def local_devices(platform: str) -> list[Any]:
    """This process's devices of one kind; none if JAX was started without it."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def host_device() -> Any:
    """The CPU; None if JAX was started without it."""
    return next(iter(local_devices("cpu")), None)


def float64_device(device: Any = None) -> Any:
    """Where ukpjax runs float64 of its own choosing, for data on `device` or the default one.

    That is the device itself if it is fast at float64 or JAX has no CPU, and otherwise the CPU.
    """
    device = device or device_of(None)
    if device.platform == "cpu" or _capability(device) in _FAST_FLOAT64:
        return device
    return host_device() or device


def splitting_pays() -> bool:
    """Whether the program being traced may meet a GPU, and every GPU here is fast at bfloat16."""
    if assumed_platform() in ("cpu", "tpu"):
        return False
    return all(_capability(card) in _FAST_BFLOAT16 for card in local_devices("gpu"))


def _capability(device: Any) -> str:
    return str(getattr(device, "compute_capability", "")).partition(":")[0]


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def assuming(platform: str | None) -> contextlib.AbstractContextManager[Any]:
    """Trace for this platform alone; with None, for whichever the program is lowered to."""
    return holding(_platform, platform)


def assumed_platform() -> str | None:
    return _platform.get()


def by_platform(*operands: Any, default: Callable[..., Any], **branches: Any) -> Any:
    """The `cpu` or `tpu` branch on that platform, and `default` elsewhere."""
    if (platform := _platform.get()) is not None:
        return branches.get(platform, default)(*operands)
    return lax.platform_dependent(*operands, default=default, **branches)


def on_automatic_axes(function: Callable[[Any], Any], arrays: Any) -> Any:
    """`function(arrays)`, with XLA to choose the layout on any explicit axes of their mesh.

    On those, JAX refuses a product over sharded rows and a factorisation. Results are replicated.
    """
    meshes = [get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(arrays)
    with use_abstract_mesh(mesh):
        return auto_axes(function, axes=mesh.explicit_axes, out_sharding=PartitionSpec())(arrays)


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
