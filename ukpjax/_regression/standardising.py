"""A prepared table's targets in the kernel's own scale, and the plan for solving its rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ukpjax._door import fetched, is_concrete
from ukpjax._flows.precision import working_dtype
from ukpjax._flows.ridge import solve_memory
from ukpjax._flows.sample import Sample, padded_size, sample_of
from ukpjax._flows.units import namespace, shift_and_scale
from ukpjax._linalg.batching import rows_at
from ukpjax._linalg.devices import check_memory, device_memory, device_of
from ukpjax._linalg.programs import is_traced
from ukpjax._regression.preparation import Prepared
from ukpjax._regression.solution import LOOSEST_TOL
from ukpjax.kernels import Kernel
from ukpjax.kernels._measured import constant_at, is_measured
from ukpjax.solvers import Cholesky, Iterative, Nystrom, Solver

_SCORED_ROWS = 4096  # Where all the rows are too many to factor.
_MOST_GROUPS = 8


class Layout(NamedTuple):
    """How the rows are solved: the first `size` by `solver`, and then all by `iterative` if any."""

    solver: Solver
    size: int
    groups: int
    iterative: Iterative | None


def layout_of(table: Prepared, rank: int | None, memory_limit: int | None, apart: bool) -> Layout:
    """With `apart`, a few outputs get a noise level each, if memory holds a factor for each."""
    (n, k), dtype, device = table.y.shape, working_dtype(), device_of(table.x)
    groups = k if apart and k <= _MOST_GROUPS else 1
    if rank is not None:
        needed = solve_memory(Nystrom(int(rank)), n, dtype)
        check_memory(needed, f"A fit of rank {rank:,} to {n:,} rows", "Lower `rank`.", device)
        # A missing or wild target would move its group's landmarks, which all groups share.
        return Layout(Nystrom(int(rank)), n, 1, None)
    each, room = solve_memory(Cholesky(), 1, dtype), memory_limit or device_memory(device)
    most = math.isqrt(int(room) // each)
    if n > most:
        if is_traced(table.x, table.y, table.weights):
            raise ValueError(
                f"The {n:,} rows of `x` are too many to factor, and a traced `fit` cannot iterate "
                "until it converges. Pass `rank=2048`, or call it outside `jit` and `vmap`."
            )
        iterative = Iterative.within(memory_limit, n, dtype, device, LOOSEST_TOL)
        return Layout(Cholesky(), min(_SCORED_ROWS, most), 1, iterative)
    # Bootstrap samples of one table hold different numbers of copies, and should still stack.
    size = min(padded_size(len(table.places) if len(table.places) < 1.8 * n else n), most)
    return Layout(Cholesky(), size, groups if groups * size**2 * each <= room else 1, None)


class Rows(NamedTuple):
    """The table's rows that have a target, shuffled, with y standardised."""

    x: Float[Any, "given p"]
    order: Int[np.ndarray, " n"]  # Their places in `x`.
    y: Float[Any, "n k"]
    roots: Float[Any, "n groups"]
    noise: Float[Any, " groups"]
    y_shift: Float[Any, " k"]
    y_scale: Float[Any, " k"]
    unit: Any  # The mean weight.

    def sample(self, size: int, skipped: int = 0) -> Sample:
        """The first rows after the `skipped` ones, or all of those with padding."""
        part = slice(skipped, skipped + size)
        return sample_of(self.x, self.order[part], self.y[part], self.roots[part], self.noise, size)

    def mixed(self) -> "Rows":
        """With the marks of classes rotated, in their own scale, so that each holds every class.

        Apart, a class of two rows would count as much as any other, and fitting it exactly would
        shorten its code without bound.
        """
        k = self.y.shape[1]
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(k, k)))[0]
        sizes = self.y_scale / (np.sqrt(np.mean(self.y_scale**2)) or 1)
        return self._replace(y=self.y * sizes @ rotation)


def standardised_rows(table: Prepared, kernel: Kernel, groups: int, noise: Any) -> Rows:
    """For outputs in `groups`, whose declared standard deviations are `noise`, or NaN."""
    xp = namespace(table.y, table.weights, noise)
    used = ~xp.isnan(table.y)
    used = used if groups > 1 else used & used.all(axis=1, keepdims=True)
    order = np.random.default_rng(0).permutation(len(table.y))
    if is_concrete(used) and len(order := order[np.asarray(used)[order].any(axis=1)]) < 2:
        raise ValueError("Fewer than 2 rows of `y` are whole. Fit its columns one at a time.")
    y, weights, used = xp.where(used, table.y, np.nan)[order], table.weights[order], used[order]
    if is_measured(kernel):
        constant = fetched(constant_at(kernel, rows_at(table.x, table.rows[order])))[:, None]
        y, shift, scale = _through_operators(y, constant, weights[:, None] * used)
    else:
        shift, scale = shift_and_scale(y, table.targets.eps, weights)
        y = y - shift[None]
    xp, unit = namespace(y, noise), weights.mean()
    divisor = xp.where(scale > 0, scale, np.inf)
    roots = xp.sqrt(weights / unit)[:, None] * used[:, :groups]
    noise = (xp.square(noise / divisor) / unit).reshape(groups, -1).mean(axis=1)
    return Rows(table.x, table.rows[order], y / divisor[None], roots, noise, shift, scale, unit)


def _through_operators(y: Any, constant: Any, weights: Any) -> tuple[Any, Any, Any]:
    """y less the constant function that fits it best, that constant, and the spread of the rest."""
    xp = namespace(y, constant, weights)
    seen = (weights * constant**2).sum(axis=0)
    shift = xp.nansum(weights * constant * y, axis=0) / xp.where(seen > 0, seen, 1)
    y = y - constant * shift[None]
    return y, shift, xp.sqrt(xp.nansum(weights * y**2, axis=0) / weights.sum(axis=0))
