"""A Gram matrix that is never formed unless a solver asks for all of it."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ukpjax._linalg.products import across_rows, matmul
from ukpjax._linalg.tiles import Band, Sums, Tiling
from ukpjax.kernels._base import Kernel
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import for_evaluation


class Gram(eqx.Module):
    """`S = D K D`, for the Gram matrix `K` of the rows `x` and `D = diag(roots)`.

    UKP's roots are those of each row's share of the sample, so that `S = K/n`. A row whose root is
    0 takes no part. Without `roots`, `S = K`. Rows that are `centred` spare each tile that work.
    """

    kernel: Kernel
    x: Float[Array, "n d"]
    roots: Float[Array, " n"] | None = None
    centred: bool = eqx.field(static=True, default=False)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Any) -> "Gram":
        """The principal submatrix on `rows`."""
        roots = None if self.roots is None else self.roots[rows]
        return Gram(self.kernel, self.x[rows], roots, self.centred)

    def against(self, other: "Gram") -> Float[Array, "n m"]:
        """The block with this one's rows and the other's columns."""
        if other.centred:
            pairs = Pairs(self.x, None if other.x is self.x else other.x, centred=True)
            block = for_evaluation(self.kernel, self.x.dtype)._evaluate(pairs)
        else:
            block = self.kernel(self.x, other.x)
        if self.roots is None or other.roots is None:
            return block
        return block * (self.roots[:, None] * other.roots[None, :])

    def matrix(self) -> Float[Array, "n n"]:
        return self.against(self)

    def diagonal(self) -> Float[Array, " n"]:
        diagonal = self.kernel.diag(self.x)
        return diagonal if self.roots is None else diagonal * jnp.square(self.roots)

    def tile(self, i: Band, j: Band, *leading: Array) -> Float[Array, "size size"]:
        """A tile, with zeros in rows that are not fresh. `leading` picks from a stack."""
        roots = jnp.ones(self.x.shape[:-1], self.x.dtype) if self.roots is None else self.roots
        rows, columns = (
            replace(self, x=band.of(self.x, *leading), roots=band.only(band.of(roots, *leading)))
            for band in (i, j)
        )
        # A row's distance to its copy need not round to 0, and a rough kernel magnifies that.
        own = jnp.eye(len(rows), dtype=bool) & (i.start == j.start)
        return jnp.where(own, rows.diagonal()[:, None], rows.against(columns))

    def product(self, y: Float[Array, "n k"], tiling: Tiling) -> Float[Array, "n k"]:
        """`S y`, a tile at a time."""

        def visit(i: Band, j: Band) -> Sums:
            tile = self.tile(i, j)
            return Sums(None, matmul(tile, j.of(y)), across_rows(i.of(y), tile).T)

        return tiling.fold(visit, len(self))[1]

    def weighted(self, columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`D @ columns`."""
        return columns if self.roots is None else self.roots[:, None] * columns
