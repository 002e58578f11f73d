"""Training rows as `fit`'s programs take them: padded to a few sizes, with a weight for each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._door import AnyArray
from ukpjax._flows.precision import working_dtype
from ukpjax._flows.units import namespace
from ukpjax._linalg.batching import rows_at
from ukpjax.kernels import Kernel
from ukpjax.kernels._measured import nugget_scale


class Sample(NamedTuple):
    """Outputs come in groups that share a noise level: all in one, or each in its own.

    A row's noise variance is the group's nugget over the square of its root, so that a solver sees
    `D K D + nugget·I` with `D = diag(roots)`. A root of 0 marks padding, or an unused target.
    """

    x: Float[Array, "n d"]
    y: Float[Array, "groups n outputs"]  # Times the roots.
    roots: Float[Array, "groups n"]
    noise: Float[Array, " groups"]  # The variance that was declared; NaN if it is to be learned.


def padded_size(n: int) -> int:
    """The size that serves `n` rows. Past 512, where time goes as its cube, it adds at most 1/8."""
    step = 32 if n <= 128 else 64 if n <= 512 else min(2 ** (n - 1).bit_length() // 16, 256)
    return -(-n // step) * step


def grouped(columns: Float[AnyArray, "n k"], groups: int) -> Float[AnyArray, "groups n outputs"]:
    return columns.reshape(len(columns), groups, -1).swapaxes(0, 1)


def ungrouped(parts: Float[AnyArray, "groups n outputs"]) -> Float[AnyArray, "n k"]:
    return parts.swapaxes(0, 1).reshape(parts.shape[1], -1)


def sample_of(x: Any, rows: np.ndarray, y: Any, roots: Any, noise: Any, size: int) -> Sample:
    """The `rows` of `x`, with their (n, k) targets and (n, groups) roots, padded to `size`."""
    xp, padding = namespace(y, roots), ((0, size - len(rows)), (0, 0))
    weighted = grouped(xp.pad(xp.where(roots > 0, y, 0) * roots, padding), roots.shape[1])
    rest = [a.astype(working_dtype()) for a in (weighted, xp.pad(roots, padding).T, noise)]
    x = rows_at(x, np.resize(rows, size))
    return Sample(*jax.device_put([x.astype(working_dtype()), *rest]))


def measured(kernel: Kernel, sample: Sample) -> Sample:
    """With each row weighted by the size of its measurement, which sets its share of the nugget."""
    own = jax.lax.rsqrt(nugget_scale(kernel, sample.x))[None]
    return sample._replace(y=sample.y * own[..., None], roots=sample.roots * own)


def count_of(roots: Float[Array, " n"]) -> Float[Array, ""]:
    """How many rows take part."""
    return jnp.sum(roots > 0, dtype=roots.dtype)
