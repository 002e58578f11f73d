"""Kernels built from others: on some columns, on a network's output, or as a weighted sum."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import as_floats, is_concrete
from ukpjax._linalg.devices import by_platform
from ukpjax._pytrees import Stored
from ukpjax.kernels._base import Combination, Kernel, SharingKernel, as_kernel, factor_text
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import Frozen, stored, unfrozen

_TYPES = np.dtype(np.float32), np.dtype(np.int32)
_WIDE = 32  # Past this width distances cost more than the rest of a term, so terms share them.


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

    def _in_units(self, scale: Any) -> Kernel:
        return self._with(lambda kernel: kernel._in_units(scale[np.array(self.columns)]))

    def formula(self, names: Sequence[str] | None = None) -> str:
        chosen = [f"x{i}" if names is None else names[i] for i in self.columns]
        return f"{factor_text(self.kernel, chosen)}[{', '.join(chosen)}]"


class Warped(SharingKernel, Stored):
    """`kernel` on `network(x)`: a deep kernel.

    `network` maps one row to its features, as equinox layers do. If it is a Module, its weights
    are trained with the kernel's. It gets rows in their own shape, such as images, and in its own
    precision; or as integers, if it takes only those.
    """

    kernel: Kernel
    network: Callable[[Array], Array]
    _shape: tuple[int, ...] | None = eqx.field(static=True, default=None)  # That of a row.
    _has_units, _in_units = True, Kernel._in_units

    def __init__(self, kernel: Kernel, network: Callable[[Array], Array]) -> None:
        if not callable(network):
            raise TypeError(f"`network` must be a function or Module of one row, not {network!r}.")
        self.kernel = as_kernel(kernel)
        self.network = network
        self._shape = None

    def _written(self) -> dict[str, Any]:
        """Without an unset shape, so that a checkpoint of release 0.2 still knows its kernel."""
        return {k: v for k, v in super()._written().items() if k != "_shape" or v is not None}

    def _for_rows(self, x: Any) -> Kernel:
        shape = tuple((x if hasattr(x, "shape") else as_floats(x, "x")).shape[1:])
        if len(shape) < 2:
            return self
        shaped = jax.tree.map(lambda leaf: leaf, self)
        object.__setattr__(shaped, "_shape", shape)
        return shaped

    def _features_of(self, x: Float[Array, "n d"]) -> Float[Array, "n p"]:
        """Rows reach a kernel flat and as floats. The network gets the first form that it takes."""
        width, weights = x.shape[1], jax.tree.leaves(eqx.filter(self.network, eqx.is_inexact_array))
        own = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in weights[:1]]
        shapes = [s for s in (self._shape, (width,), ()) if s is not None and math.prod(s) == width]
        errors = []
        for dtype, shape in product(dict.fromkeys([*own, x.dtype, *_TYPES]), shapes):
            rows = x.reshape(len(x), *shape).astype(dtype)
            try:
                out = jax.vmap(lambda row: jnp.ravel(self.network(row)))(rows).astype(x.dtype)
            except (TypeError, ValueError, IndexError) as error:
                errors.append(error)
                continue
            if dtype != np.int32:
                return out
            exact = (x == jnp.round(x)) & (jnp.abs(x) * jnp.finfo(x.dtype).eps < 2)
            return jnp.where(exact.all(axis=1, keepdims=True), out, jnp.nan)
        raise errors[0]

    def _evaluate(self, pairs: Pairs) -> Array:
        return self.kernel._evaluate(pairs.map(self._features_of))

    def _evaluate_diagonal(self, x: Array) -> Array:
        return self.kernel._evaluate_diagonal(self._features_of(x))

    def formula(self, names: Sequence[str] | None = None) -> str:
        name = getattr(self.network, "__name__", type(self.network).__name__)
        return f"{factor_text(self.kernel, None)}[{name}(x)]"


@jax.custom_jvp
def _weighted(weight: Float[Array, ""], values: Array) -> Array:
    return jnp.where(weight != 0, weight * values, 0)


@_weighted.defjvp
def _weighted_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    # If both passes share the weight, XLA stores it as a whole matrix and breaks up their fused
    # loops. The barrier makes it look like another number.
    weight, values = lax.optimization_barrier(primals[0]), primals[1]
    return _weighted(*primals), tangents[0] * values + weight * tangents[1]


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
        used = theta.reshape(-1, len(self.terms)).any(axis=0)  # By any member of a stack.
        kept = np.flatnonzero(used) if used.any() else np.array([0])
        weights: Any = theta[..., kept].astype(np.float64)
        weights = Frozen(weights) if isinstance(self.raw_theta, Frozen) else weights
        terms = tuple(self.terms[i] for i in kept)
        # A subclass keeps its type, and so its `gram`.
        return eqx.tree_at(lambda k: (k.terms, k.raw_theta), self, (terms, weights))

    def _combine(self, values: list[Array]) -> Array:
        return reduce(jnp.add, map(_weighted, self.theta**2, values))

    def _evaluate(self, pairs: Pairs) -> Array:
        # Terms with no lengthscale for each column gain more by sharing their distances.
        if len(pairs.x) == 1 or not any(map(np.ndim, jax.tree.leaves(self.terms))):
            return super()._evaluate(pairs)
        # A branch costs an accelerator more than a term does, since it waits for the host.
        return by_platform(
            cpu=lambda: self._without_dropped(pairs),
            default=lambda: Combination._evaluate(self, pairs.fork()),
        )

    def _without_dropped(self, pairs: Pairs) -> Array:
        """A dropped term is skipped as the program runs, so one program serves every subset."""
        shared = pairs.fork()
        if pairs.x.shape[1] > _WIDE:
            _ = shared.squared, shared.dots, shared.manhattan  # XLA drops those that none reads.

        def add(theta: Array, term: Kernel, total: Array) -> Array:
            return total + theta**2 * term._evaluate(shared.fork())

        total = jnp.zeros((len(pairs.x), len(pairs.other)), pairs.x.dtype)
        for theta, term in zip(self.theta, self.terms, strict=True):
            total = lax.cond(theta != 0, partial(add, theta, term), lambda total: total, total)
        return total

    def formula(self, names: Sequence[str] | None = None) -> str:
        if self.theta.ndim > 1:
            kinds = ", ".join(type(term).__name__ for term in self.terms)
            return f"Dictionary({kinds}), stacked in shape {self.theta.shape[:-1]}"
        kept = self.pruned()
        pairs = zip(kept.theta, kept.terms, strict=True)
        return " + ".join(f"{theta**2:.3g} * {factor_text(term, names)}" for theta, term in pairs)
