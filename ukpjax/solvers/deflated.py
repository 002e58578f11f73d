"""A smoother from matrix products alone, with no n × n array.

A Gram matrix of learned features has a few large eigenvalues and a long tail far below λ. One
product with S gives a Nyström approximation `G Gᵀ` of the first. The rest, `E = S − G Gᵀ`, is kept
to first order about the eigenvalue μ that leaves the least squared error:

    H ≈ G (GᵀG + λI)⁻¹ Gᵀ + E / (λ + μ)

So any tile of H costs two products, and one decomposition serves every λ.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._linalg.batching import replicated
from ukpjax._linalg.factorisations import eigh, whitening
from ukpjax._linalg.krylov import SPARE, refined_eigenvectors
from ukpjax._linalg.products import across_rows, diagonal, matmul, sampled
from ukpjax._linalg.programs import constant
from ukpjax._linalg.tiles import Band, Sums, Tiling
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.features import Nystrom, Small
from ukpjax.solvers.interface import Columns, Factorisation, Scalar, Solver, Task
from ukpjax.solvers.smoothers import Smoother, Thin

PROBES = 32  # Random sign vectors, which measure E and the error.


class Sketch(NamedTuple):
    """One pass over S: its product with a basis Q of some of its columns, and with the probes."""

    gram: Gram
    basis: Columns
    image: Columns
    probed: Float[Array, "n probes"]


class Split(NamedTuple):
    """`S = G Gᵀ + E`. The columns of G are orthogonal, and the longest comes first."""

    gram: Gram
    leading: Columns
    moments: Small  # GᵀG
    tail: Float[Array, "2"]  # ‖E‖² and μ = tr E³ / ‖E‖², which are constants.

    def truncated(self, rank: int) -> "Split":
        """With fewer columns, which suffice for a larger λ."""
        if rank == len(self.moments):
            return self
        dropped = lax.stop_gradient(diagonal(self.moments)[rank:])
        energy = self.tail[0] + jnp.square(dropped).sum()
        shares = jnp.append(jnp.square(dropped), self.tail[0]) / jnp.where(energy > 0, energy, 1)
        tail = jnp.stack([energy, (shares * jnp.append(dropped, self.tail[1])).sum()])
        return Split(self.gram, self.leading[:, :rank], self.moments[:rank, :rank], tail)


class Deflation(Factorisation, Smoother):
    """Its smoother is the one above. Other answers take `E` for `μI`, as a preconditioner may."""

    split: Split
    tiling: Tiling

    def __len__(self) -> int:
        return len(self.split.leading)

    @property
    def shifted(self) -> Scalar:
        """`λ + μ`."""
        smallest = lax.stop_gradient(self.split.moments[-1, -1])
        # Where E is only rounding, μ means nothing.
        return self.ridge + jnp.clip(self.split.tail[1], 0, 4 * smallest)

    def solve(self, y: Columns) -> Columns:
        leading, moments = self.split.leading, self.split.moments
        seen = matmul(_divided(across_rows(y, leading), moments, self.shifted), leading.T).T
        return (y - seen) / self.shifted

    def whiten(self, y: Columns) -> Float[Array, "n+k k"]:
        solved = self.solve(y)
        return jnp.vstack([jnp.sqrt(self.shifted) * solved, matmul(self.split.leading.T, solved)])

    def smoother(self) -> Self:
        return self

    def weighted(self, rows: Float[Array, "m k"]) -> Float[Array, "m k"]:
        """`rows @ M`, where `H = S / (λ + μ) + G M Gᵀ`."""
        return _divided(rows, self.split.moments, self.ridge) - rows / self.shifted

    def block(self, s: Array, rows: Array, columns: Array) -> Array:
        """A block of H, from that of S and from G's rows on its two sides."""
        return s / self.shifted + matmul(self.weighted(rows), columns.T)

    def given(self, y: Columns, product: Columns) -> Columns:
        """`H y`, given `S y`."""
        leading = self.split.leading
        return product / self.shifted + matmul(leading, self.weighted(across_rows(y, leading)).T)

    def missed(self, smoothed: Columns, product: Columns) -> Columns:
        """What `smoothed = H y` lacks of the true smoother's, given `S (y − smoothed)`."""
        return self.solve(product - self.ridge * smoothed)

    def _rough(self, y: Columns) -> Columns:
        return self.given(y, self.split.gram.product(y, self.tiling))

    def apply(self, y: Columns) -> Columns:
        smoothed = self._rough(y)
        return smoothed + self.missed(smoothed, self.split.gram.product(y - smoothed, self.tiling))

    def diagonal(self) -> Float[Array, " n"]:
        gram, leading = self.split[:2]
        return gram.diagonal() / self.shifted + (self.weighted(leading) * leading).sum(axis=1)

    def _row_gaps(self, other: Self) -> Float[Array, " n"]:
        def visit(i: Band, j: Band) -> Sums:
            def tile(h: Deflation) -> Array:
                gram, leading = h.split[:2]
                return h.block(gram.tile(i, j), i.only(i.of(leading)), j.only(j.of(leading)))

            squares = jnp.square(tile(self) - tile(other))
            return Sums(None, squares.sum(axis=1), squares.sum(axis=0))

        return self.tiling.fold(visit, len(self))[1]

    def squared_gap(self, other: Self) -> Scalar:
        return self._row_gaps(other).sum()

    def differences(self, other: Self, k: int) -> tuple[Columns, Columns, Float[Array, " n"]]:
        a, b = constant((self, other))
        start = a._without_tail().differences(b._without_tail(), k + SPARE)[0]
        tasks = refined_eigenvectors(lambda y: a._rough(y) - b._rough(y), start, k, 3, 1e-3)
        return tasks, self.apart(other, tasks), self._row_gaps(other)

    def _without_tail(self) -> Thin:
        return Thin(self.split.leading * lax.rsqrt(diagonal(self.split.moments) + self.ridge)[None])


class Deflated(Solver):
    thin: ClassVar[bool] = True
    rank: int = eqx.field(static=True)
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    masked: bool = eqx.field(static=True, default=True)  # Whether some rows may have no weight.

    def work(self, task: Task) -> float:
        """Its `cost`, which depends on the rank."""
        n, k = task.rows, self.rank
        passes = n**2 * (3 * task.width + 2 * k + task.ridges * (k + 2 * PROBES + 100))
        each = passes + 10 * n * k**2 + 30 * k**3
        return task.matrices * each + task.ridges * task.pairs * n**2

    def columns(self, n: int) -> int:
        return min(self.rank, n)

    def running(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return replicated(function, self.tiling.mesh, *arguments)

    def read(self, gram: Gram) -> Sketch:
        # Any basis near the leading eigenvectors will do, so it is a constant: its own slope would
        # be mostly rounding. Columns that interpolate between landmarks are well conditioned.
        fixed = constant(gram)
        landmarks = Nystrom(self.rank).support(fixed if self.masked else Gram(gram.kernel, fixed.x))
        sample = dataclasses.replace(fixed, x=landmarks, roots=None)
        root = whitening(sample.matrix())
        basis = fixed.weighted(matmul(fixed.against(sample), matmul(root, root.T)))
        both = gram.product(jnp.hstack([basis, probes(gram)]), self.tiling)
        return Sketch(gram, basis, both[:, :-PROBES], both[:, -PROBES:])

    def decompose(self, read: Sketch) -> Split:
        core = across_rows(read.basis, read.image)
        features = matmul(read.image, whitening((core + core.T) / 2))
        fixed = lax.stop_gradient(features)
        values, vectors = eigh(across_rows(fixed, fixed))
        values, leading = jnp.maximum(values[::-1], 0), matmul(features, vectors[:, ::-1])
        gram, kept, probed = constant((read.gram, leading, read.probed))
        rest = probed - matmul(kept, across_rows(probes(gram), kept).T)
        # μ is the Rayleigh quotient of E on its own images, which a few rows tell well enough.
        some, energy = sampled(len(rest)), jnp.square(rest).sum() / PROBES
        again = matmul(gram.take(some).against(gram), rest)
        again -= matmul(kept[some], across_rows(rest, kept).T)
        size = jnp.square(rest[some]).sum()
        tail = jnp.stack([energy, (rest[some] / jnp.where(size > 0, size, 1) * again).sum()])
        return Split(read.gram, leading, _moments(leading, values), tail)

    def factor(self, shared: Split, ridge: Scalar) -> Deflation:
        return Deflation(ridge, shared, self.tiling)


def probes(gram: Gram) -> Float[Array, "n probes"]:
    """Random signs that depend on the number of rows alone. A program holds them as bits."""
    bits = np.random.default_rng(0).integers(2**PROBES, size=(len(gram), 1), dtype=np.uint32)
    ones = jnp.right_shift(bits, np.arange(PROBES, dtype=np.uint32)[None]) & 1
    return (2 * ones).astype(gram.x.dtype) - 1


# GᵀG is diagonal, but its slope is not. These two rules carry that slope without the eigenvectors',
# which would divide by the gaps between eigenvalues.


@jax.custom_jvp
def _moments(leading: Columns, values: Array) -> Small:
    return jnp.diag(values)


@_moments.defjvp
def _moments_jvp(primals: Any, tangents: Any) -> tuple[Small, Small]:
    half = matmul(primals[0].T, tangents[0])
    return _moments(*primals), half + half.T


@jax.custom_jvp
def _divided(rows: Array, moments: Small, ridge: Scalar) -> Array:
    """`rows @ (moments + ridge·I)⁻¹`."""
    return rows / (diagonal(moments) + ridge)[None]


@_divided.defjvp
def _divided_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, moments, ridge), (drows, dmoments, dridge) = primals, tangents
    out = _divided(*primals)
    change = drows - matmul(out, dmoments) - out * dridge
    return out, change / (diagonal(moments) + ridge)[None]
