"""Take a fixed number of rows from a padded batch, so that what follows sees one shape.

`xp` is NumPy, `jax.numpy` or PyTorch: all three take the same tokens.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from ukpjax._linalg.hashing import index_hash
from ukpjax._linalg.programs import compiled


@compiled
def draws(key: Any, max_tokens: int) -> Int[Array, " max_tokens+1"]:
    """The random numbers that `chosen` needs. `key` may be a seed."""
    key = jax.random.key(key) if key.ndim == 0 and key.dtype == np.uint32 else key
    return (jax.random.bits(key, (max_tokens + 1,), np.uint32) >> 2).astype(np.int32)


def room(shape: tuple[int, ...], max_tokens: int) -> int:
    """How many rows to take from a layer of this shape: one of a few sizes, whatever its length."""
    total, size = (shape[0], 32) if len(shape) == 2 else (shape[0] * shape[1], 256)
    while size < max_tokens and size < total:
        size *= 2
    return min(size, max_tokens)


def real_tokens(shape: tuple[int, ...], mask: Any, xp: Any) -> Any:
    """A mask for a layer of this shape. A pooled row is real if any of its tokens is."""
    mask = mask.reshape(mask.shape[0], -1)
    return mask.any(1) if len(shape) == 2 else xp.broadcast_to(mask, shape[:2])


def chosen(real: Any, random: Any, size: int, xp: Any) -> tuple[Any, Any]:
    """Where to take `size` rows from, for `taken`, and the mask over those rows.

    If there are more real tokens than that, they are cut into as many runs, from a random start,
    and each run gives one at random. So every token has the same chance, none is taken twice, and
    padding plays no part. Fewer than two become two rows of zeros, on which any layers agree.
    """
    passed, random = xp.cumsum(real.reshape(-1), 0), random[: size + 1]
    count, steps = passed[-1], xp.cumsum(xp.ones_like(random), 0) - 1
    span, start = xp.clip(count, size, None), xp.where(count > size, random[0], 0)
    edges = steps * (span // size) + steps * (span % size) // size
    ranks = (start + edges[:-1] + random[1:] % (edges[1:] - edges[:-1])) % span
    flat = xp.clip(xp.searchsorted(passed, ranks + 1), None, passed.shape[0] - 1)
    index = (flat,) if real.ndim == 1 else (flat // real.shape[1], flat % real.shape[1])
    return (index, (ranks < count) & (count >= 2)), ranks < xp.clip(count, 2, None)


def few_of_each(real: np.ndarray, count: int, start: int) -> np.ndarray:
    """`real`, with at most `count` tokens left in each row. The first row is input `start`.

    The draw depends on the input's number and its real tokens alone, not on batches or padding.
    """
    numbers = (start + np.arange(len(real)))[:, None] << 32 | real.cumsum(axis=1)
    order = np.lexsort([index_hash(numbers, seed=0), ~real])
    return real & (order.argsort(axis=1) < count)


def taken(layer: Any, places: Any, xp: Any) -> Any:
    """The chosen tokens as rows, with zeros where there are too few."""
    index, read = places
    return xp.where(read[:, None], layer[index], 0)
