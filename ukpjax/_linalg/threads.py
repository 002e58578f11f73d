"""The threads of the host's BLAS."""

import contextlib
import functools
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  Only libraries that are loaded can be found.
from threadpoolctl import ThreadpoolController

_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For small solves. BLAS threads spin as they wait, and on a busy machine stall each other."""
    with _pools().limit(limits=1, user_api="blas"):
        yield
