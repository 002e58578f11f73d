"""Conjugate gradients on tiles, preconditioned by deflation. No n × n array is formed.

The preconditioner is that of Frangella, Tropp and Udell (arXiv 2110.02820).
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from ukpjax._linalg.devices import check_memory, device_memory
from ukpjax._linalg.factorisations import whitening
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import constant
from ukpjax._linalg.tiles import Tiling
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.deflated import Deflated, Sketch, Split
from ukpjax.solvers.interface import Factorisation, Posterior, Solver, column_sizes, root_of_dots
from ukpjax.solvers.smoothers import Columns, Scalar

MOST_STEPS = 1000
_LEAST_RANK = 32
_MATRICES = 8  # Of n × rank, at the peak.


class Conjugate(Factorisation):
    """`solve` meets `tol` or is NaN. Other answers are those of the preconditioner's subspace."""

    sketch: Sketch
    split: Split
    solver: "Iterative"

    def __len__(self) -> int:
        return len(self.sketch.gram)

    def solve(self, y: Columns) -> Columns:
        gram, deflated = self.sketch.gram, self.solver.deflated
        split, ridge = constant((self.split, self.ridge))
        # What lies below the last eigenvalue kept, or within rounding of the first, is left alone.
        rounding = 30 * jnp.finfo(y.dtype).eps * split.moments[0, 0]
        floor = jnp.maximum(split.moments[-1, -1], rounding)
        nearly = deflated.factor(split._replace(tail=jnp.zeros_like(split.tail)), ridge + floor)
        return lax.custom_linear_solve(
            lambda x: gram.product(x, deflated.tiling) + self.ridge * x,
            y,
            lambda apply, b: conjugate_gradients(apply, nearly.solve, b, self.solver.tol),
            symmetric=True,
        )

    def whitener(self) -> Float[Array, "k n"]:
        """`W` with `WᵀW = Q (Qᵀ A Q)⁻¹ Qᵀ ⪯ A⁻¹`, so that variances are never too small."""
        basis = self.sketch.basis
        core = matmul(basis.T, self.sketch.image + self.ridge * basis)
        return matmul(basis, whitening((core + core.T) / 2)).T

    def whiten(self, y: Columns) -> Float[Array, "k c"]:
        return matmul(self.whitener(), y)

    def posterior(self, y: Columns) -> Posterior:
        weights = self.solve(y)
        return Posterior(weights, self.whitener(), root_of_dots(y, weights))


class Iterative(Solver):
    """Solves until each column's residual is at most `tol` times its norm."""

    thin: ClassVar[bool] = True
    deflated: Deflated
    tol: float = eqx.field(static=True)

    @classmethod
    def within(cls, limit: float | None, n: int, dtype: Any, device: Any, tol: float) -> Self:
        """The solver for `n` rows, with a lower rank if `limit` bytes would not hold it."""
        column, memory = _MATRICES * n * dtype.itemsize, limit or device_memory(device) / 2
        what = f"An iterative solve on {n:,} rows"
        remedy = "Use fewer rows, or `fit` with a low `rank=`."
        check_memory(_LEAST_RANK * column, what, remedy, device, limit)
        # The pass that makes the preconditioner then costs about as much as the steps after it.
        wanted = max(512, 64 * round(math.sqrt(n) / 12))
        tiling = Tiling.within(memory / 16, device)
        return cls(Deflated(min(n, wanted, max(int(memory / column), _LEAST_RANK)), tiling), tol)

    def columns(self, n: int) -> int:
        return self.deflated.columns(n)

    def read(self, gram: Gram) -> Sketch:
        return self.deflated.read(gram)

    def decompose(self, read: Sketch) -> tuple[Sketch, Split]:
        return read, self.deflated.decompose(constant(read))

    def factor(self, shared: tuple[Sketch, Split], ridge: Scalar) -> Conjugate:
        return Conjugate(ridge, *shared, self)


def conjugate_gradients(
    apply: Callable[[Columns], Columns],
    nearly: Callable[[Columns], Columns],
    b: Columns,
    tol: float,
) -> Columns:
    """`A⁻¹ b`, given `A` and an approximate inverse. A column that misses `tol` is NaN.

    The residual that the steps carry drifts from the true one, so that is measured at the end, and
    the steps start again from it for as long as doing so halves it.
    """
    size = column_sizes(b)
    size *= jnp.maximum(jnp.linalg.norm(b / size, axis=0, keepdims=True), 1)
    b = b / size  # The columns are solved as one system, in which each must count alike.

    def curved(d: Columns) -> Columns:  # NaN where `A` is seen not to be positive definite.
        image = lax.cond(d.any(), apply, jnp.zeros_like, d)  # `cg` starts with a pass on zeros.
        return jnp.where((d * image).sum(axis=0, keepdims=True) >= 0, image, jnp.nan)

    def restart(state: tuple[Columns, Columns, Array]) -> tuple[Columns, Columns, Array]:
        x, before, _ = state
        x += cg(curved, before, tol=0, atol=0.9 * tol, maxiter=MOST_STEPS, M=nearly)[0]
        after = b - apply(x)
        left, start = (jnp.linalg.norm(r, axis=0).max() for r in (after, before))
        return x, after, (left > tol) & (2 * left < start)

    x, residual, _ = lax.while_loop(lambda s: s[2], restart, (0 * b, b, jnp.array(True)))
    return jnp.where(jnp.linalg.norm(residual, axis=0, keepdims=True) <= tol, x * size, jnp.nan)
