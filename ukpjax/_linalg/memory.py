"""How much memory there is, so that work that cannot fit is refused before it starts."""

import os

import jax


def device_memory() -> int:
    """Bytes of memory on the default device; 16 GB where the platform does not say."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 16 * 10**9


def check_memory(needed: int, what: str, remedy: str, limit: int | None = None) -> None:
    """Refuse `what` if it needs more than `limit` bytes, or than the device has."""
    available = device_memory() if limit is None else limit
    if needed > available:
        source = "the device has" if limit is None else "`memory_limit` allows"
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.3g} GB of memory, but {source} "
            f"{available / 1e9:,.3g} GB. {remedy}"
        )
