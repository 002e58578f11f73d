"""A Cholesky factor for each ridge: the fastest and most accurate method for a few of them."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ukpjax._linalg.factorisations import cholesky, inverse, invert_triangle, solve_triangular
from ukpjax._linalg.products import add_diagonal, diagonal
from ukpjax._linalg.resolvent import resolvent
from ukpjax.solvers.interface import Columns, Factorisation, Scalar, Solver, Task, dense_cost
from ukpjax.solvers.smoothers import Dense, Square, tikhonov_slope


class Triangle(Factorisation):
    """`A = L Lᵀ`. The first rows of `whiten(y)` are those that the first rows alone would give."""

    matrix: Square
    lower: Square

    def __len__(self) -> int:
        return len(self.matrix)

    def whiten(self, y: Columns) -> Columns:
        return solve_triangular(self.lower, y)

    def unwhiten(self, z: Columns) -> Columns:
        """`L⁻ᵀ z`, so that `solve(y) = unwhiten(whiten(y))`."""
        return solve_triangular(self.lower, z, transpose=True)

    def solve(self, y: Columns) -> Columns:
        return self.unwhiten(self.whiten(y))

    def logdet(self) -> Scalar:
        return 2 * jnp.log(diagonal(self.lower)).sum()

    def whitener(self) -> Square:
        return invert_triangle(self.lower)

    def inverse(self) -> Square:
        return inverse(add_diagonal(self.matrix, self.ridge))

    def smoother(self) -> Dense:
        return _smoother(self.matrix, self.ridge)

    def rounding(self, smoother: Dense, trace: Scalar) -> Scalar:
        # The error is entry by entry, in proportion to the diagonal.
        return smoother.sensitivity(diagonal(self.matrix)) * super().rounding(smoother, trace)


class Cholesky(Solver):
    name: ClassVar[str] = "cholesky"

    @classmethod
    def cost(cls, task: Task) -> float:
        return dense_cost(task, task.ridges)

    def factor(self, shared: Float[Array, "n n"], ridge: Scalar) -> Triangle:
        return Triangle(ridge, shared, cholesky(add_diagonal(shared, ridge)))


@jax.custom_jvp
def _smoother(s: Square, lam: Scalar) -> Dense:
    r = resolvent(s, lam)
    # H = S R / λ gives a small diagonal entry to full relative accuracy, but cancels for small λ.
    entries = jnp.einsum("ij,ij->i", s, r, precision="highest") / lam
    return Dense.with_diagonal(r, entries, diagonal(s) < lam / 2)


@_smoother.defjvp
def _smoother_jvp(primals: Any, tangents: Any) -> tuple[Dense, Dense]:
    out = _smoother(*primals)
    return out, tikhonov_slope(out, *primals, *tangents)
