"""Keep compiled programs between runs of the command, in a private folder of bounded size."""

import contextlib
import os
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

MOST_BYTES = 256 * 10**6
_SETTINGS = {
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_persistent_cache_enable_xla_caches": "none",  # They would grow without bound.
}


@contextlib.contextmanager
def keeping_programs(wanted: bool) -> Iterator[None]:
    """Compile with the user's cache in here, or with none. A folder given to JAX stays in use."""
    config = jax.config.values
    free = config["jax_enable_compilation_cache"] and not config["jax_compilation_cache_dir"]
    with contextlib.ExitStack() as stack:
        if not wanted:
            stack.enter_context(_configured(jax_enable_compilation_cache=False))
        elif free and (folder := _private_folder()):
            stack.enter_context(_configured(jax_compilation_cache_dir=str(folder), **_SETTINGS))
            stack.enter_context(_maintained(folder))
        yield


@contextlib.contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads these settings once.

    before = {name: jax.config.values[name] for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)


def _private_folder() -> Path | None:
    """None if it cannot be made, or if others could put programs there, which would then be run."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    usual = {"darwin": "Library/Caches", "win32": "AppData/Local"}.get(sys.platform, ".cache")
    try:
        own = ((base if base.is_absolute() else Path.home() / usual) / "ukpjax").resolve()
        folder = own / "programs"
        for path in (own.parent, own, folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
        exposed = sys.platform != "win32" and _exposed(folder.resolve())
    except (OSError, RuntimeError):  # A home that is read-only, or unknown.
        return None
    if exposed:
        warnings.warn(
            f"Other users have access to {exposed}, so compiled programs are not kept. Make it "
            "private, set XDG_CACHE_HOME to a folder that is, or pass --no-cache.",
            stacklevel=1,
        )
    return None if exposed else folder


def _exposed(folder: Path) -> Path | None:
    """The folder if it is not the user's alone, or a parent in which others could replace it."""
    if (own := folder.stat()).st_uid != os.getuid() or own.st_mode & 0o077:
        return folder
    for parent in folder.parents:
        found = parent.stat()
        others = stat.S_IWOTH | (stat.S_IWGRP if found.st_gid != os.getgid() else 0)
        writable = found.st_mode & others and not found.st_mode & stat.S_ISVTX
        if writable or found.st_uid not in (0, os.getuid()):
            return parent
    return None


@contextlib.contextmanager
def _maintained(folder: Path) -> Iterator[None]:
    """Afterwards, drop the programs that have lain unused the longest, or all if one is damaged.

    JAX never replaces an entry that a full disk or a killed run has cut short.
    """
    show, room = warnings.showwarning, MOST_BYTES

    def noted(message: Warning | str, *details: Any) -> None:
        nonlocal room
        if "persistent compilation cache" in str(message):
            room = 0
        else:
            show(message, *details)

    warnings.filterwarnings("always", ".*persistent compilation cache")
    warnings.showwarning = noted  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
        with contextlib.suppress(OSError):  # Another run may be doing the same.
            files = {path: path.stat() for path in folder.glob("*-cache")}
            for path in sorted(files, key=lambda path: -files[path].st_atime):
                if (room := room - files[path].st_size - 1) < 0:
                    path.unlink(missing_ok=True)
