"""Compute again in float64 what float32 cannot vouch for, and report what means nothing."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from ukpjax._compare import resolution
from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.resolution import Health
from ukpjax._door import is_concrete, warn
from ukpjax._linalg.batching import member
from ukpjax._linalg.devices import device_of, float64_device, free_memory, host_device
from ukpjax._linalg.programs import constant, is_readable
from ukpjax._linalg.tiles import Tiling
from ukpjax.solvers import Deflated

_NOISY = 10  # Rounding adds mostly in quadrature: up to 1% of a distance, it moves it by a tenth.


class Table(NamedTuple):
    """Squared distances from the first m representations of a comparison to the last k.

    Within one set, m and k are both its size.
    """

    squares: Float[Array, "m k L"]
    health: Health  # (representations, L)
    extra: Any = None  # Whatever else was found of a single pair.

    def rounding(self) -> Float[Array, "m k L"]:
        """The likely error of each distance."""
        (m, k, _), each = self.squares.shape, self.health.rounding
        return each[:m, None] + each[None, -k:]

    def unrelated(self) -> Float[Array, "m k L"]:
        """The mean of each square over all orders of one representation's rows."""
        (m, k, _), each = self.squares.shape, self.health.moments
        return member(each, np.s_[:m, None]).shuffled_gap(member(each, np.s_[None, -k:]))


Compute = Callable[[Comparison, int | None, Any], Table]
"""From a comparison and its m, or None for all pairs within it, to their table.

The last argument indexes its representations and its λ in the comparison that it is a part of.
"""


def patched(table: Table, redo: np.ndarray, whole: Comparison, compute: Compute) -> Table:
    """`table`, with the rows, columns and λ in which `redo` holds taken from `compute`."""
    (m, k, _), count = redo.shape, len(whole.rows)
    same = m == count
    rows, columns = (np.flatnonzero(redo.any(axis=(axis, 2))) for axis in (1, 0))
    members = rows if same else np.concatenate([rows, columns + count - k])
    lams = np.flatnonzero(redo.any(axis=(0, 1)) | (table.extra is not None))
    part = whole.routed(lam=whole.route.lam[lams])._replace(known=[None] * count).among(members)
    better = compute(part, None if same else len(rows), np.ix_(members, lams))

    def put(old: Any, new: Any, *index: np.ndarray) -> Any:
        if not is_concrete(old, new):
            return jax.numpy.asarray(old).at[np.ix_(*index)].set(new.astype(old.dtype))
        out = np.array(jax.device_get(old))
        out[np.ix_(*index)] = jax.device_get(new)
        return out

    return Table(
        put(table.squares, better.squares, rows, columns, lams),
        jax.tree.map(lambda old, new: put(old, new, members, lams), table.health, better.health),
        jax.tree.map(lambda old, new: new.astype(old.dtype), table.extra, better.extra),
    )


def doubtful(table: Table, tol: float | None) -> np.ndarray:
    """Where float32 rounding may have moved a distance by 1e-3 or `tol` of itself, or left NaN."""
    squares: Any = table.squares
    sure = table.rounding() <= _NOISY * min(tol or 1, 1e-3) * np.sqrt(np.abs(squares))
    if len(squares) == len(table.health.rounding):  # Each representation against itself.
        sure |= np.eye(len(squares), dtype=bool)[..., None] & ~np.isnan(squares)
    return ~sure & (squares != 0) & (squares.dtype == np.float32)  # Equal inputs give exactly 0.


def refined(
    table: Table,
    whole: Comparison,
    compute: Compute,
    needed: int,
    limit: float | None = None,
    tol: float | None = None,
) -> Table:
    """`table`, right to 1e-3 and to `tol` if it can be read. Float32 `needed` these bytes."""
    if not (is_concrete(table) or (tol and is_readable(table))):
        return table
    doubt = doubtful(Table(*jax.device_get(constant(table[:2]))), tol)
    if not doubt.any():
        return table
    if not is_concrete(table):  # Under `grad`, whose backward pass would not be in float64.
        raise ValueError("Float32 cannot meet `tol` here. Put `jax.enable_x64()` around `grad`.")
    places = filter(None, [float64_device(device_of(whole.rows)), host_device()])
    place = next((p for p in places if 2 * needed <= (limit or free_memory(p))), None)
    if place is None and np.isnan(jax.device_get(table.squares)).any():
        return table  # `report` names the cause.
    if place is None:
        raise ValueError(
            f"Float32 rounding may be over {tol or 1e-3:g} of this distance, and there is too "
            "little memory to check it in float64. Raise `lam` or `memory_limit`, or drop rows."
        )

    def in_float64(part: Comparison, m: int | None, at: Any) -> Table:
        part = jax.device_get(part)
        if isinstance(solver := part.route.solver, Deflated):  # Off its mesh.
            solver = dataclasses.replace(solver, tiling=Tiling(solver.tiling.size))
        part = part.routed(solver=solver)
        with jax.enable_x64(), jax.default_device(place):
            wide = part._replace(rows=[np.asarray(x, np.float64) for x in part.rows])
            return jax.device_get(compute(wide, m, at))

    table, device = patched(table, doubt, whole, in_float64), device_of(table.squares)
    return jax.device_put(table, None if device == device_of(None) else device)


def report(table: Table, whole: Comparison, names: list[str]) -> None:
    """Refuse a failed factorisation, and warn of an estimate that cannot be trusted."""
    if not is_concrete(table):
        return
    squares, health, lam = jax.device_get((table.squares, table.health, whole.route.lam))
    resolution.check_factored(squares, health, names)
    for message in resolution.collapses(health, names, whole.kept, lam):
        warn(message)
    if (health.stiffness * np.finfo(squares.dtype).eps > 1).any():
        warn(
            f"lam={lam.min():.3g} is below what {squares.dtype.name} resolves for this kernel, "
            "so results under `jit` or `grad` will be noise or NaN. Raise `lam`"
            + (", or enable float64." if squares.dtype == np.float32 else ".")
        )
