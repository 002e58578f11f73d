"""The smoother `H = S (S + λI)⁻¹` in each form that a solver leaves it in."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ukpjax._linalg.batching import each_pair, redone_where
from ukpjax._linalg.factorisations import Square, qr
from ukpjax._linalg.krylov import leading_eigenvectors
from ukpjax._linalg.products import add_diagonal, diagonal, matmul, packed, sampled, squared_overlap
from ukpjax._linalg.separation import NEAR, squared_separation

Scalar = Float[Array, ""]
Columns = Float[Array, "n k"]


class Moments(NamedTuple):
    """What is left of `H` when its rows are shuffled: its two means, and the scatter about them.

    Each mean is multiplied by the root of its number of entries. Masked rows are not counted.
    """

    diagonal: Array
    complement: Array  # The same of `I − H`, which has the digits where H is near I.
    off_diagonal: Array
    scatter: Array

    @classmethod
    def of(cls, keep: Array, main: Array, rest: Array, mean: Scalar, scatter: Scalar) -> "Moments":
        """From the diagonals of `H` and of `I − H`, and the mean and scatter of other entries."""
        n = keep.sum()
        level, complement = (matmul(keep, entries) / n for entries in (main, rest))
        apart = jnp.where(level < complement, main - level, rest - complement)
        scatter += matmul(keep, jnp.square(apart))
        return cls(level * n**0.5, complement * n**0.5, mean * (n * (n - 1)) ** 0.5, scatter)

    @classmethod
    def about(cls, keep: Array, main: Array, c: Scalar, total: Scalar, square: Scalar) -> "Moments":
        """From the diagonal of `H`, and the sum and the sum of squares of all entries less `c`."""
        count, own = keep.sum() * (keep.sum() - 1), keep * (main - c)
        shift = (total - own.sum()) / count
        scatter = square - jnp.square(own).sum() - count * shift**2
        return cls.of(keep, main, 1 - main, c + shift, scatter)

    def shuffled_gap(self, other: "Moments") -> Array:
        """The mean of `‖H − Π H_other Πᵀ‖²` over all permutations Π, as a sum of squares."""
        small = self.diagonal + other.diagonal < self.complement + other.complement
        main = jnp.where(small, self.diagonal - other.diagonal, self.complement - other.complement)
        off = self.off_diagonal - other.off_diagonal
        return main**2 + off**2 + self.scatter + other.scatter


class Smoother(eqx.Module):
    """What UKP asks of `H`. Two smoothers that are compared have the same form."""

    @abc.abstractmethod
    def apply(self, y: Columns) -> Columns:
        """`H y`."""

    @abc.abstractmethod
    def diagonal(self) -> Float[Array, " n"]: ...

    @abc.abstractmethod
    def squared_gap(self, other: Self) -> Scalar:
        """`‖H − H_other‖²` in the Frobenius norm."""

    @abc.abstractmethod
    def differences(self, other: Self, k: int) -> tuple[Columns, Columns, Float[Array, " n"]]:
        """Of `H − H_other`: `k` leading eigenvectors, their images, and each row's squared norm."""

    def apart(self, other: Self, y: Columns) -> Columns:
        """`(H − H_other) y`."""
        return self.apply(y) - other.apply(y)

    def stored(self) -> "Smoother | Packed":
        """The form to keep for `squared_gaps`."""
        return self

    def squared_gaps(self, others: Self | None) -> Float[Array, "m k"]:
        """`squared_gap` between two stacks of smoothers, or within this one."""
        return each_pair(type(self).squared_gap, self, others)


class Dense(Smoother):
    """`H = I − residual − diag(tail)`.

    `H` and `R = I − H` differ only on the diagonal. Where `lam` is large, that of `R` is near 1 and
    rounds away the digits of `H`; `tail` keeps them.
    """

    residual: Square
    tail: Float[Array, " n"]

    @classmethod
    def with_diagonal(cls, residual: Square, entries: Array, known: Array) -> Self:
        """Attach the digits of `H`'s diagonal, where they are `known`."""
        return cls(residual, jnp.where(known, 1 - diagonal(residual) - entries, 0))

    def apply(self, y: Columns) -> Columns:
        return matmul(self.matrix(), y)

    def diagonal(self) -> Float[Array, " n"]:
        return 1 - diagonal(self.residual) - self.tail

    def matrix(self) -> Square:
        return add_diagonal(add_diagonal(-self.residual, 1), -self.tail)

    def minus(self, other: Self) -> Square:
        return add_diagonal(other.residual - self.residual, other.tail - self.tail)

    def apart(self, other: Self, y: Columns) -> Columns:
        return matmul(self.minus(other), y)

    def squared_gap(self, other: Self) -> Scalar:
        return jnp.square(self.minus(other)).sum()

    def differences(self, other: Self, k: int) -> tuple[Columns, Columns, Float[Array, " n"]]:
        rows = self.minus(other)
        tasks = leading_eigenvectors(rows, k)
        return tasks, matmul(rows, tasks), jnp.square(rows).sum(axis=1)

    def stored(self) -> "Packed":
        return Packed(packed(self.residual), diagonal(self.residual), self.tail)

    def moments(self, keep: Float[Array, " n"]) -> Moments:
        counted = add_diagonal(keep[:, None] * keep[None, :], -keep)
        mean = (counted * self.residual).sum() / (keep.sum() * (keep.sum() - 1))
        scatter = (counted * jnp.square(self.residual - mean)).sum()
        rest = diagonal(self.residual) + self.tail
        return Moments.of(keep, self.diagonal(), rest, -mean, scatter)

    def sensitivity(self, main: Float[Array, " n"]) -> Scalar:
        """The share of an error `E` in `S`, whose diagonal is `main`, that `R E R` keeps."""
        some = sampled(len(main))
        sizes = main[some] * jnp.square(self.residual[some]).sum(axis=1)
        return sizes.sum() / jnp.maximum(main[some].sum(), jnp.finfo(sizes.dtype).tiny)


class Packed(eqx.Module):
    """A `Dense` smoother at half the size, in which all pairs are one matrix product."""

    below: Float[Array, " p"]
    main: Float[Array, " n"]
    tail: Float[Array, " n"]

    def squared_gaps(self, others: Self | None) -> Float[Array, "m k"]:
        other = self if others is None else others
        main, tail = self.main[:, None] - other.main[None], self.tail[:, None] - other.tail[None]
        below = squared_separation(self.below, None if others is None else others.below)
        return 2 * below + jnp.square(main + tail).sum(axis=-1)


def tikhonov_slope(out: Dense, s: Square, lam: Scalar, ds: Square, dlam: Scalar) -> Dense:
    """`dR = −R d(S/λ) R`, which has no eigenvalue gap in it and serves at every order."""
    change = s * (dlam / lam / lam) - ds / lam
    return Dense(matmul(matmul(out.residual, change), out.residual), jnp.zeros_like(out.tail))


class Thin(Smoother):
    """`H = F Fᵀ`, with few columns in `F`."""

    factor: Columns

    def apply(self, y: Columns) -> Columns:
        return matmul(self.factor, matmul(self.factor.T, y))

    def diagonal(self) -> Float[Array, " n"]:
        return jnp.square(self.factor).sum(axis=1)

    def squared_gap(self, other: Self) -> Scalar:
        return _thin_gap(self._sized(), other._sized())

    def differences(self, other: Self, k: int) -> tuple[Columns, Columns, Float[Array, " n"]]:
        basis, small = _compressed_difference(self.factor, other.factor)
        tasks = matmul(basis, leading_eigenvectors(small, k))
        # Rows of the difference lie in the span of the basis, so their norms survive projection.
        shares = jnp.square(self.apart(other, basis)).sum(axis=1)
        return tasks, self.apart(other, tasks), shares

    def squared_gaps(self, others: Self | None) -> Float[Array, "m k"]:
        sized = jax.vmap(Thin._sized)
        return each_pair(_thin_gap, sized(self), None if others is None else sized(others))

    def moments(self, keep: Float[Array, " n"]) -> Moments:
        mean = matmul(keep, self.factor) / keep.sum()
        centred = self.factor - keep[:, None] * mean[None]
        cross = 2 * keep.sum() * jnp.square(matmul(centred, mean)).sum()
        square = cross + squared_overlap(centred, centred)
        return Moments.about(keep, self.diagonal(), matmul(mean, mean), 0 * square, square)

    def _sized(self) -> tuple[Columns, Scalar]:
        return self.factor, squared_overlap(self.factor, self.factor)


def _thin_gap(a: tuple[Columns, Scalar], b: tuple[Columns, Scalar]) -> Scalar:
    norms = a[1] + b[1]
    return _subtracted_if_near(norms - 2 * squared_overlap(a[0], b[0]), norms, a[0], b[0])


def _compressed_difference(f: Columns, g: Columns) -> tuple[Array, Array]:
    """Orthonormal `Q` and a small `M` with `F Fᵀ − G Gᵀ = Q M Qᵀ`. `Q` is a constant."""
    basis, _ = qr(jnp.hstack([f, g]))
    u, v = matmul(basis.T, f), matmul(basis.T, g)
    return basis, matmul(u, u.T) - matmul(v, v.T)


@jax.custom_jvp
def _subtracted_if_near(expanded: Scalar, norms: Scalar, f: Columns, g: Columns) -> Scalar:
    def subtracted(f: Columns, g: Columns) -> Scalar:
        return jnp.square(_compressed_difference(f, g)[1]).sum()

    return redone_where(expanded < NEAR * norms, expanded, subtracted, f, g)


@_subtracted_if_near.defjvp
def _subtracted_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The expanded form is the same polynomial, and its slope cancels only half as many digits.
    return _subtracted_if_near(*primals), tangents[0]
