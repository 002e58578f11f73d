"""Passes over a symmetric matrix that is never formed, one square tile at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool

_CPU_SIZE, _ACCELERATOR_SIZE = 512, 4096  # The first stays in cache; the second fills a device.


class Band(NamedTuple):
    """`size` rows from `start`. The last band overlaps the one before, and has fewer `fresh`."""

    start: Array
    fresh: Bool[Array, " size"]

    def of(self, x: Array, *leading: Array) -> Array:
        """These rows of `x[leading]`, which is not formed."""
        rest = x.shape[len(leading) + 1 :]
        corner = [jnp.asarray(i, np.uint32) for i in (*leading, self.start, *[0] * len(rest))]
        shape = (len(self.fresh), *rest)
        return lax.dynamic_slice(x, corner, (*[1] * len(leading), *shape)).reshape(shape)

    def only(self, rows: Array) -> Array:
        """`rows`, with zeros in place of those that an earlier band holds."""
        return jnp.where(self.fresh.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)


class Sums(NamedTuple):
    """What one tile adds to a pass: to a total, and to its rows' and its columns' own rows."""

    total: Any = None
    rows: Any = None
    columns: Any = None


class Tiling(eqx.Module):
    """Tiles of at most `size` rows. With a `mesh`, passes must run inside `batching.replicated`.

    Without one, a pass takes only the `part` that is its own, of so many `parts`.
    """

    size: int = eqx.field(static=True, default=_CPU_SIZE)
    mesh: Mesh | None = eqx.field(static=True, default=None)
    parts: int = eqx.field(static=True, default=1)
    part: Any = None

    @classmethod
    def within(cls, memory: float, device: Any, mesh: Mesh | None = None) -> "Tiling":
        """The size that suits `device`, or a smaller one if a tile may take only `memory` bytes."""
        size = _CPU_SIZE if device.platform == "cpu" else _ACCELERATOR_SIZE
        while size > 32 and 8 * size**2 > memory:
            size //= 2
        return cls(size, mesh)

    def divided(self, parts: int) -> list["Tiling"]:
        """Tilings whose passes add up to this one's."""
        return [Tiling(self.size, self.mesh, parts, np.uint32(part)) for part in range(parts)]

    def fold(self, visit: Callable[[Band, Band], Sums], n: int) -> tuple[Any, Any]:
        """The total over all tiles and the sums for each row, from the upper triangle alone.

        Derivatives visit each tile again, so that they hold no more than the pass does.
        """
        count = -(-n // self.size)
        size, devices = -(-n // count), self.parts if self.mesh is None else self.mesh.size
        firsts = size * np.transpose(np.triu_indices(count)).astype(np.uint32)
        shares = np.where(firsts[:, 0] == firsts[:, 1], 0.5, 1).astype(np.float32)
        spare = -len(firsts) % devices
        work: Any = np.pad(firsts, ((0, spare), (0, 0))), np.pad(shares, (0, spare))
        if devices > 1:
            mine = self.part if self.mesh is None else lax.axis_index(self.mesh.axis_names)
            work = tuple(jnp.asarray(a.reshape(devices, -1, *a.shape[1:]))[mine] for a in work)

        def band(first: Array) -> Band:
            start = jnp.minimum(first, n - size)
            return Band(start, start + np.arange(size, dtype=np.uint32) >= first)

        @jax.checkpoint
        def at(first: Array) -> Sums:
            return visit(band(first[0]), band(first[1]))

        def step(sums: tuple[Any, Any], tile: Any) -> tuple[Any, None]:
            (first, share), (total, rows) = tile, sums
            new = jax.tree.map(lambda a: share.astype(a.dtype) * a, at(first))
            rows = jax.tree.map(lambda *a: _added(band(first[0]), *a), rows, new.rows)
            rows = jax.tree.map(lambda *a: _added(band(first[1]), *a), rows, new.columns)
            return (jax.tree.map(lambda a, b: a + 2 * b, total, new.total), rows), None

        like = jax.eval_shape(at, firsts[0])
        zeros = (
            jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like.total),
            jax.tree.map(lambda a: jnp.zeros((n, *a.shape[1:]), a.dtype), like.rows),
        )
        sums = lax.scan(step, zeros, work)[0]
        return sums if self.mesh is None else lax.psum(sums, self.mesh.axis_names)


def _added(band: Band, whole: Array, rows: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, band.of(whole) + rows, band.start, 0)
