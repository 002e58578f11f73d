"""Arrays and tables from files. What could mean two things is refused, and nothing is unpickled."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_EXPANDED_BYTES = 2**29


def check_expansion(path: Path, size: int) -> None:
    if size > max(_EXPANDED_BYTES, 200 * path.stat().st_size):
        raise ValueError("it expands past the limit of 512 MiB and 200-fold. Save it uncompressed.")


@contextlib.contextmanager
def named(source: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library has its own errors for a damaged file.
        hint = ". Save it as UTF-8, or pass --encoding." if isinstance(error, UnicodeError) else ""
        raise ValueError(f"cannot read {source}: {str(error) or repr(error)}{hint}") from error
