"""What bounds this process's memory: the machine, its containers, and `ulimit`."""

import contextlib
import functools
import os
import re
from pathlib import Path

_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of control groups: the file with the limit, and the counts in `memory.stat` of
# what cannot be reclaimed. The total in use would count cached files too.
_GROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def host_limits() -> list[tuple[int, int]]:
    """Each limit in bytes, and the bytes used of it. Only Linux tells of use."""
    machine = _counts(_PROC / "meminfo")
    if "MemAvailable" not in machine:
        known = hasattr(os, "sysconf")
        return [(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), 0)] if known else []
    total = machine["MemTotal"]
    limits = [(total, total - machine["MemAvailable"])]
    for folder, limit, names in _groups(total):
        held = _counts(folder / "memory.stat")
        limits.append((limit, sum(held.get(name, 0) for name in names)))
    for kind, limit in re.findall(r"Max (address|data) \w+ +(\d+)", _text(_PROC / "self/limits")):
        held = _counts(_PROC / "self/status")
        limits.append((int(limit), held.get("VmSize" if kind == "address" else "VmData", 0)))
    return limits


@functools.cache
def _groups(total: int) -> list[tuple[Path, int, tuple[str, str]]]:
    """The control groups of this process, and those above them, that allow less than `total`."""
    found = []
    for version, path in re.findall(r"(?m)^\d+:(|memory):/(.*)$", _text(_PROC / "self/cgroup")):
        file, names = _GROUP_FILES[version]
        for folder in (_GROUPS / version / part for part in (path, *Path(path).parents)):
            if (limit := _text(folder / file).strip()).isdigit() and int(limit) < total:
                found.append((folder, int(limit), names))
    return found


def _counts(file: Path) -> dict[str, int]:
    lines = re.findall(r"(?m)^(\w+):?\s+(\d+)( kB)?$", _text(file))
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in lines}


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(encoding="latin-1")
    return ""
