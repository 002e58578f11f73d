"""What every kernel is: the base class, its sums and products, and plain functions as kernels."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import AnyArray, as_rows, is_concrete
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Pytree
from ukpjax.kernels import _parameters
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import Frozen, for_evaluation, parameter_name, rescaled, unfrozen

PER_COLUMN = ("lengthscale", "period", "decay")  # Parameters that may have an entry for each.
_KNOWN = "_evaluate", "_evaluate_diagonal", "_shiftable", "_in_units", "_derivatives"
_SHOWN = 16  # Entries of a parameter that are printed.


class Kernel(Pytree):
    """A positive definite kernel. Call it for Gram matrices; combine with `+` and `*`.

    For a kernel of your own, subclass this and define `gram`. Its array fields are trained, so
    store a positive parameter as its logarithm.
    """

    _derivatives: ClassVar[float] = math.inf  # The most that it has in each argument, if known.
    _has_units: ClassVar[bool] = False  # Whether it always states something in the data's units.

    @abc.abstractmethod
    def gram(self, x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
        """The kernel between all rows of two float matrices, written with `jax.numpy`."""

    def __call__(self, x: ArrayLike, y: ArrayLike | None = None) -> Float[Array, "n m"]:
        """The Gram matrix of the rows of `x` against those of `y`, or against themselves."""
        return _gram(self._for_rows(x), *checked_pair(x, y, self))

    def diag(self, x: ArrayLike) -> Float[Array, " n"]:
        """`k(xᵢ, xᵢ)` for each row, without the Gram matrix."""
        return _diagonal(self._for_rows(x), as_rows(x, "x"))

    def formula(self, names: Sequence[str] | None = None) -> str:
        """The kernel as text, with `names` for the columns. `str(kernel)` gives the same."""
        settings = []
        for field in dataclasses.fields(self):
            name = parameter_name(field.name)
            name = name if hasattr(self, name) else field.name
            value = unfrozen(getattr(self, name))
            if isinstance(value, numbers.Real) or (eqx.is_array(value) and value.ndim < 2):
                per_column = names if name in PER_COLUMN else None
                settings.append(f"{name}={by_name(value, per_column)}")
        return f"{type(self).__name__}({', '.join(settings)})"

    def __str__(self) -> str:
        return self.formula() if is_concrete(self) else repr(self)

    def __add__(self, other: "Kernel | float") -> "Sum":
        return Sum(_operands(Sum, self, other))

    def __radd__(self, other: float) -> "Kernel":
        return self if other == 0 else Sum(_operands(Sum, other, self))  # `sum` starts from 0.

    def __mul__(self, other: "Kernel | float") -> "Product":
        return Product(_operands(Product, self, other))

    def __rmul__(self, other: float) -> "Product":
        return Product(_operands(Product, other, self))

    def _evaluate(self, pairs: Pairs) -> Float[Array, "n m"]:
        with jax.default_matmul_precision("highest"):
            out = self.gram(pairs.x, pairs.other)
        expected = (len(pairs.x), len(pairs.other))
        if jnp.shape(out) != expected:
            raise ValueError(
                f"`kernel` gave shape {jnp.shape(out)} for {expected[0]} and {expected[1]} rows. "
                "It must take two matrices and return the value for every pair of rows."
            )
        return jnp.asarray(out, pairs.x.dtype)

    def _evaluate_diagonal(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        return jax.vmap(lambda row: self._evaluate(Pairs(row[None], None))[0, 0])(x)

    def _shiftable(self, width: int) -> np.ndarray:
        """The columns in which the kernel is known to see differences alone."""
        return np.zeros(width, bool)

    def _with(self, change: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Itself, with `change` applied to the kernels that it is made of."""
        parts, structure = _opened(self)
        return structure.unflatten(change(a) if isinstance(a, Kernel) else a for a in parts)

    def _for_rows(self, x: Any) -> "Kernel":
        """Itself, ready for the user's `x` once that has become a float matrix."""
        return self

    def _states_units(self) -> bool:
        frozen = any(isinstance(vars(self).get(f"log_{name}"), Frozen) for name in PER_COLUMN)
        return self._has_units or frozen or not is_built_in(self)

    def _in_units(self, scale: Float[AnyArray, " d"]) -> "Kernel":
        """The kernel whose value at `x` is this one's at `x / scale`."""
        return self if is_concrete(scale) and (scale == 1).all() else _Standardised(self, scale)

    def _free_numbers(self, n: Any) -> Any:
        """How many parameters a description of it must give, for `n` rows."""
        own = sum(part.size for part in _opened(self)[0] if eqx.is_inexact_array(part))
        return own + sum(part._free_numbers(n) for part in _inner(self))

    def _prior_nats(self) -> Any:
        """The penalty that keeps its parameters from fitting noise. Most kernels need none."""
        return sum(part._prior_nats() for part in _inner(self))


def _opened(kernel: Kernel) -> tuple[list[Any], Any]:
    """Its own leaves and the kernels in it, and the structure that holds them."""
    return jax.tree.flatten(kernel, lambda a: a is not kernel and isinstance(a, Kernel | Frozen))


def _inner(kernel: Kernel) -> list[Kernel]:
    return [part for part in _opened(kernel)[0] if isinstance(part, Kernel)]


def within(kernel: Kernel) -> Iterator[Kernel]:
    """It, and every kernel in it at any depth."""
    yield kernel
    for part in _inner(kernel):
        yield from within(part)


def is_built_in(kernel: Kernel) -> bool:
    """Whether its formula is one of ours."""
    return type(kernel).gram is SharingKernel.gram


class _Standardised(Kernel):
    """`kernel` on `x / scale`, where that cannot be written into its parameters."""

    kernel: Kernel
    scale: Float[AnyArray, " d"]

    def gram(self, x: Array, y: Array) -> Array:
        return self.kernel(x / self.scale[None], y / self.scale[None])

    def formula(self, names: Sequence[str] | None = None) -> str:
        return f"{factor_text(self.kernel, names)}[standardised x]"


class SharingKernel(Kernel):
    """A built-in kernel, which reads the distances that it shares with other terms."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.gram is not SharingKernel.gram:  # What is known of the parent no longer holds.
            for name in _KNOWN:
                setattr(cls, name, vars(Kernel)[name])

    def gram(self, x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
        built_in: Any = next(
            cls for cls in type(self).__mro__ if getattr(cls, "gram", None) is SharingKernel.gram
        )
        pairs = common_pairs(*checked_pair(x, y, self))
        return built_in._evaluate(for_evaluation(self, pairs.x.dtype), pairs)

    @abc.abstractmethod
    def _evaluate(self, pairs: Pairs) -> Float[Array, "n m"]: ...

    def _in_units(self, scale: Float[AnyArray, " d"]) -> Kernel:
        if "log_lengthscale" not in vars(self):
            return self._with(lambda part: part._in_units(scale))
        return rescaled(self, "log_lengthscale", scale)


def checked_pair(x: Any, y: Any, kernel: Kernel) -> tuple[AnyArray, AnyArray | None]:
    """Two sets of rows of one width. Float64 host data loses the offset that `kernel` ignores."""
    u = as_rows(x, "x")
    v = u if y is None or y is x else as_rows(y, "y")
    if u.shape[1] != v.shape[1]:
        raise ValueError(f"`x` and `y` need the same columns, not shapes {u.shape}, {v.shape}.")
    on_host = all(isinstance(rows, np.ndarray) and rows.dtype == np.float64 for rows in (u, v))
    centre = v.mean(axis=0) * kernel._shiftable(v.shape[1]) if on_host and len(v) else None
    if v is u:
        return (u if centre is None else u - centre), None
    return (u, v) if centre is None else (u - centre, v - centre)


def common_pairs(x: Any, y: Any) -> Pairs:
    """Checked rows as `Pairs` of one type."""
    pairs = Pairs(x, y)
    dtype = np.promote_types(jnp.result_type(x), jnp.result_type(pairs.other))
    return pairs.map(lambda rows: jnp.asarray(rows, dtype))


@compiled
def _gram(kernel: Kernel, x: Any, y: Any) -> Array:
    pairs = common_pairs(x, y)
    return for_evaluation(kernel, pairs.x.dtype)._evaluate(pairs)


@compiled
def _diagonal(kernel: Kernel, x: Any) -> Array:
    return for_evaluation(kernel, x.dtype)._evaluate_diagonal(x)


def number_text(value: Any) -> str:
    """A scalar or vector to three digits."""
    if np.ndim(value) == 0:
        return f"{float(value):.3g}"
    if len(value) > _SHOWN:
        return f"[{len(value)} values from {np.min(value):.3g} to {np.max(value):.3g}]"
    return f"[{', '.join(map(number_text, np.asarray(value)))}]"


def by_name(value: Any, names: Sequence[str] | None) -> str:
    """`number_text`, with each entry named if there is one for each of several columns."""
    if names is None or not 2 <= len(names) <= _SHOWN or np.shape(value) != (len(names),):
        return number_text(value)
    # A column whose length is as good as infinite is not read.
    entries = [pair for pair in zip(names, np.asarray(value), strict=True) if pair[1] < 1e14]
    return f"[{', '.join(f'{name}: {number_text(entry)}' for name, entry in entries)}]"


class Constant(SharingKernel):
    """`k(x, y) = value`. `2.0 * k` is `Constant(2.0) * k`."""

    log_value: Any
    value = _parameters.positive("value")

    def __init__(self, value: ArrayLike = 1.0) -> None:
        self.log_value = _parameters.to_log(value, "value", per_column=False)

    def _evaluate(self, pairs: Pairs) -> Array:
        return jnp.broadcast_to(self.value, (len(pairs.x), len(pairs.other)))

    def _shiftable(self, width: int) -> np.ndarray:
        return np.ones(width, bool)


class Combination(SharingKernel):
    """Several kernels on the same rows."""

    terms: tuple[Kernel, ...]

    def __init__(self, terms: Sequence[Kernel]) -> None:
        if callable(terms):
            raise TypeError("`terms` is a single kernel. Pass a list of kernels.")
        self.terms = tuple(map(as_kernel, terms))
        if not self.terms:
            raise ValueError("`terms` is empty. Pass at least one kernel.")

    @abc.abstractmethod
    def _combine(self, values: list[Array]) -> Array: ...

    def _evaluate(self, pairs: Pairs) -> Array:
        return self._combine([term._evaluate(pairs) for term in self.terms])

    def _evaluate_diagonal(self, x: Array) -> Array:
        return self._combine([term._evaluate_diagonal(x) for term in self.terms])

    def _shiftable(self, width: int) -> np.ndarray:
        return reduce(np.logical_and, [term._shiftable(width) for term in self.terms])

    def _for_rows(self, x: Any) -> Kernel:
        return self._with(lambda term: term._for_rows(x))


class Sum(Combination):
    """The sum of `terms`, as made by `k1 + k2`."""

    def _combine(self, values: list[Array]) -> Array:
        return reduce(jnp.add, values)

    def formula(self, names: Sequence[str] | None = None) -> str:
        return " + ".join(term.formula(names) for term in self.terms)


class Product(Combination):
    """The product of `terms`, as made by `k1 * k2`."""

    def _combine(self, values: list[Array]) -> Array:
        return reduce(jnp.multiply, values)

    def formula(self, names: Sequence[str] | None = None) -> str:
        return " * ".join(factor_text(term, names) for term in self.terms)


def factor_text(kernel: Kernel, names: Sequence[str] | None) -> str:
    """A kernel's formula, in brackets if it is a sum."""
    additive = isinstance(kernel, Combination) and not isinstance(kernel, Product)
    return f"({kernel.formula(names)})" if additive else kernel.formula(names)


def _operands(kind: type[Combination], *operands: Any) -> tuple[Kernel, ...]:
    # A subclass of `kind` stays whole, since it may have a `gram` of its own.
    terms = [k for own in operands for k in (own.terms if type(own) is kind else [own])]
    return tuple(as_kernel(term) if callable(term) else Constant(term) for term in terms)


class FunctionKernel(Kernel):
    """A function `(x, y) -> Gram matrix`."""

    function: Callable[[Array, Array], Array]

    def gram(self, x: Array, y: Array) -> Array:
        return self.function(x, y)

    def _states_units(self) -> bool:
        ours = str(getattr(self.function, "__module__", "")).startswith("ukpjax.")
        return not ours or "periodic" in self.formula()

    def formula(self, names: Sequence[str] | None = None) -> str:
        return f"{getattr(self.function, '__name__', type(self.function).__name__)}()"


def as_kernel(kernel: Any) -> Kernel:
    """`kernel` itself, or a plain function `(x, y) -> Gram matrix` as a kernel."""
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type):
        raise TypeError(f"`kernel` is a class. Make one of it: `{kernel.__name__}()`.")
    if not callable(kernel):
        raise TypeError(
            f"`kernel` is {kernel!r}. Pass a kernel, such as `kernels.Gaussian(1.0)`, or a "
            "function of two matrices that returns their Gram matrix."
        )
    return FunctionKernel(kernel)
