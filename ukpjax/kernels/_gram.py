"""A Gram matrix that is never formed unless a solver asks for all of it."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ukpjax.kernels._base import Kernel


class Gram(eqx.Module):
    """`S = D K D`, for the Gram matrix `K` of the rows `x` and `D = diag(roots)`.

    UKP's roots are those of each row's share of the sample, so that `S = K/n`. A row whose root is
    0 takes no part. Without `roots`, `S = K`.
    """

    kernel: Kernel
    x: Float[Array, "n d"]
    roots: Float[Array, " n"] | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Any) -> "Gram":
        """The principal submatrix on `rows`."""
        return Gram(self.kernel, self.x[rows], None if self.roots is None else self.roots[rows])

    def against(self, other: "Gram") -> Float[Array, "n m"]:
        """The block with this one's rows and the other's columns."""
        block = self.kernel(self.x, other.x)
        if self.roots is None or other.roots is None:
            return block
        return block * (self.roots[:, None] * other.roots[None, :])

    def matrix(self) -> Float[Array, "n n"]:
        return self.against(self)

    def diagonal(self) -> Float[Array, " n"]:
        diagonal = self.kernel.diag(self.x)
        return diagonal if self.roots is None else diagonal * jnp.square(self.roots)

    def weighted(self, columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`D @ columns`."""
        return columns if self.roots is None else self.roots[:, None] * columns
