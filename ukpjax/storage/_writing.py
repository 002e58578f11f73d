"""Files that are written whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], mode: str = "b", **options: Any) -> Iterator[IO[Any]]:
    """A new file that takes the place of `path` in one step, once the block ends without error.

    `mode` is "b" or "t", and `options` are those of `open`. A pipe or a device has nothing to
    keep, so it is written directly.
    """
    target = Path(os.path.realpath(path))  # Write through a link rather than replace it.
    partial = target.with_name(f".ukpjax-{uuid.uuid4().hex}.partial")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, f"w{mode}", **options) as file:
                yield file
            return
        with partial.open(f"x{mode}", **options) as file:
            if target.is_file():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the new name on unwritten data.
        partial.replace(target)
    except OSError as error:  # Name the user's file, not the temporary one.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
