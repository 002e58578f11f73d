"""Kernels built from others: on some columns, on a network's output, or as a weighted sum."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import is_concrete
from ukpjax.kernels._base import (
    Combination,
    Kernel,
    SharingKernel,
    as_kernel,
    factor_text,
    number_text,
)
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import Frozen, stored, unfrozen


class Columns(SharingKernel):
    """`kernel` on the given columns only: an index, or a sequence of them."""

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, kernel: Kernel, columns: int | Sequence[int]) -> None:
        indices = np.atleast_1d(np.asarray(columns))
        if indices.ndim != 1 or indices.size == 0 or indices.dtype.kind not in "iu":
            raise ValueError(f"`columns` must be one or more whole numbers, not {columns!r}.")
        self.kernel = as_kernel(kernel)
        self.columns = tuple(map(operator.index, indices))

    def _chosen(self, pairs: Pairs) -> Pairs:
        width = pairs.x.shape[1]
        if not all(-width <= column < width for column in self.columns):
            raise ValueError(
                f"`columns` is {list(self.columns)}, but the data has only {width} columns, "
                "counted from 0."
            )
        return pairs.subset(self.columns)

    def _evaluate(self, pairs: Pairs) -> Array:
        return self.kernel._evaluate(self._chosen(pairs))

    def _evaluate_diagonal(self, x: Array) -> Array:
        return self.kernel._evaluate_diagonal(self._chosen(Pairs(x, None)).x)

    def _shiftable(self, width: int) -> np.ndarray:
        held = np.array(self.columns)[~self.kernel._shiftable(len(self.columns))]
        return ~np.isin(np.arange(width), held % width)

    def formula(self, names: Sequence[str] | None = None) -> str:
        chosen = [f"x{i}" if names is None else names[i] for i in self.columns]
        return f"{factor_text(self.kernel, chosen)}[{', '.join(chosen)}]"


class Warped(SharingKernel):
    """`kernel` on `network(x)`: a deep kernel.

    `network` maps one row to its features, as equinox layers do. If it is a Module, its weights
    are trained with the kernel's.
    """

    kernel: Kernel
    network: Callable[[Array], Array]

    def __init__(self, kernel: Kernel, network: Callable[[Array], Array]) -> None:
        if not callable(network):
            raise TypeError(f"`network` must be a function or Module of one row, not {network!r}.")
        self.kernel = as_kernel(kernel)
        self.network = network

    def _features(self, x: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return jax.vmap(lambda row: jnp.ravel(self.network(row)))(x).astype(x.dtype)

    def _evaluate(self, pairs: Pairs) -> Array:
        return self.kernel._evaluate(pairs.map(self._features))

    def _evaluate_diagonal(self, x: Array) -> Array:
        return self.kernel._evaluate_diagonal(self._features(x))

    def formula(self, names: Sequence[str] | None = None) -> str:
        name = getattr(self.network, "__name__", type(self.network).__name__)
        return f"{factor_text(self.kernel, None)}[{name}(x)]"


@jax.custom_jvp
def _weighted(weight: Float[Array, ""], values: Array) -> Array:
    return weight * values


@_weighted.defjvp
def _weighted_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    # If both passes share the weight, XLA stores it as a whole matrix and breaks up their fused
    # loops. The barrier makes it look like another number.
    weight, values = primals
    slope = tangents[0] * values + jax.lax.optimization_barrier(weight) * tangents[1]
    return _weighted(weight, values), slope


class Dictionary(Combination):
    """`Σ θᵢ² kᵢ`, the kernel that Sparse Kernel Flows prunes.

    Args:
        terms: the kernels `kᵢ`. Give them comparable scale, since L1 weighs them alike.
        theta: one weight per term; by default equal, with unit length. A dropped term keeps its
            place, with a weight of exactly 0.
    """

    raw_theta: Any

    def __init__(self, terms: Sequence[Kernel], theta: ArrayLike | None = None) -> None:
        super().__init__(terms)
        count = len(self.terms)
        weights = np.full(count, count**-0.5) if theta is None else stored(theta, "theta")
        if weights.shape != (count,):
            raise ValueError(
                f"`theta` has shape {weights.shape}. Pass one entry per term: {count}."
            )
        if is_concrete(weights) and not np.isfinite(weights).all():
            raise ValueError(f"`theta` must be finite, but is {weights}.")
        self.raw_theta = weights

    @property
    def theta(self) -> Float[Array, " terms"]:
        return unfrozen(self.raw_theta)

    def pruned(self) -> "Dictionary":
        """The same kernel without its dropped terms, which then cost nothing. Not for jit."""
        theta = np.asarray(self.theta)
        kept = np.flatnonzero(theta) if theta.any() else np.array([0])
        weights = stored(theta[kept], "theta")
        return eqx.tree_at(  # A subclass keeps its type, and so its `gram`.
            lambda k: (k.terms, k.raw_theta),
            self,
            (
                tuple(self.terms[i] for i in kept),
                Frozen(weights) if isinstance(self.raw_theta, Frozen) else weights,
            ),
        )

    def _combine(self, values: list[Array]) -> Array:
        return reduce(jnp.add, map(_weighted, self.theta**2, values))

    def formula(self, names: Sequence[str] | None = None) -> str:
        kept = self.pruned()
        return " + ".join(
            f"{number_text(weight**2)} * {factor_text(term, names)}"
            for weight, term in zip(kept.theta, kept.terms, strict=True)
        )
