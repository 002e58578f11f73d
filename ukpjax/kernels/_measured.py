"""Optimal recovery from linear measurements: values, derivatives, differential operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._door import as_rows, is_concrete
from ukpjax._linalg.programs import compiled
from ukpjax.kernels._base import Kernel, SharingKernel, as_kernel, factor_text, is_built_in, within
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import for_evaluation

Function = Callable[[Array], Array]
Operator = Callable[[Function, Array], Array]

_ENTRIES = 2**20  # Of the derivatives that are held at once.
_ROUGH = (
    "Use a smoother kernel: `Matern32` bears first derivatives, `Matern52` second ones, and "
    "`Gaussian` any."
)


class Measured(SharingKernel):
    """`Lᵢ Lⱼ′ k(x, x′)`: the kernel between linear measurements of one function.

    A row is a point, then the index of the operator that was measured there.

    Args:
        kernel: That of the function. It must be smooth enough for the operators.
        operators: Functions `(f, x) -> scalar`, linear in `f`, such as
            `lambda f, x: jax.grad(f)(x)[0]`. The arrays of one that is a Module are trained.
    """

    kernel: Kernel
    operators: tuple[Operator, ...]

    def __init__(self, kernel: Kernel, operators: Sequence[Operator]) -> None:
        if callable(operators) or not len(operators) or not all(map(callable, operators)):
            raise TypeError("`operators` must be a list of functions `(f, x) -> scalar`.")
        self.kernel, self.operators = as_kernel(kernel), tuple(operators)

    def _measure(self, f: Function, row: Array) -> Array:
        f = jax.jit(f)  # Traced once for all the operators.
        value = jnp.full((), jnp.nan, row.dtype)
        for i, operator in enumerate(self.operators):
            with jax.default_matmul_precision("highest"):
                own = jnp.asarray(operator(f, row[:-1]), row.dtype)
            if own.size != 1:
                raise ValueError(
                    f"`operators[{i}]` gives shape {own.shape}. Pass one for each entry."
                )
            value = jnp.where(row[-1] == i, own.reshape(()), value)
        return value

    def _plain(self, a: Array, b: Array) -> Array:
        return self.kernel._evaluate(_Pair(a[None], b[None]))[0, 0]

    def _between(self, row: Array, other: Array) -> Array:
        return self._measure(lambda a: self._measure(partial(self._plain, a), other), row)

    def _evaluate(self, pairs: Pairs) -> Array:
        entries = len(pairs.other) * (pairs.x.shape[1] - 1) ** (2 * self._order(pairs.x))
        of_row = jax.vmap(self._between, (None, 0))
        size = max(_ENTRIES // max(entries, 1), 1)
        return jax.lax.map(lambda row: of_row(row, pairs.other), pairs.x, batch_size=size)

    def _evaluate_diagonal(self, x: Array) -> Array:
        self._order(x)
        return jax.vmap(self._between)(x, x)

    def _order(self, x: Any) -> int:
        """The highest derivative that an operator takes, which the kernel must have."""
        if x.shape[1] < 2:
            raise ValueError("`x` has one column. A row is a point, then its operator's index.")
        orders = []

        def derivative(order: int) -> Function:
            orders.append(order)
            f = jax.custom_jvp(lambda a: a.sum())
            f.defjvp(lambda a, da: (f(*a), derivative(order + 1)(*a) * da[0].sum()))
            return f

        jax.eval_shape(lambda row: self._measure(derivative(0), row), jnp.zeros(x.shape[1]))
        roughest = min(within(self.kernel), key=lambda part: part._derivatives)
        if roughest._derivatives < max(orders):
            raise ValueError(
                f"`operators` take derivatives of order {max(orders)}, for which "
                f"{type(roughest).__name__} is not smooth enough. {_ROUGH}"
            )
        return max(orders)

    def _for_rows(self, x: Any) -> Kernel:
        if not is_concrete(x, self):
            return self
        rows, count = np.asarray(as_rows(x, "x", finite=False)), len(self.operators)
        if (bad := ~np.isin(rows[:, -1], range(count))).any():
            raise ValueError(
                f"The last column of `x` must be an operator's index, from 0 to {count - 1}, but "
                f"is {rows[bad, -1][0]:g} in row {bad.argmax()}."
            )
        if len(rows) > 1 and not all(map(is_built_in, within(self.kernel))):
            # Nothing is known of this kernel, but a measurement that exists is continuous.
            here = np.c_[np.tile(rows[0, :-1], (count, 1)), range(count)]
            near = here + np.append(1e-4 * np.ptp(rows[:, :-1], axis=0), 0)[None]
            if is_concrete(fine := _continuous(self, here, near)) and not fine:
                raise ValueError(f"`kernel` is not smooth enough for `operators`. {_ROUGH}")
        return self

    def _states_units(self) -> bool:
        return True

    _in_units = Kernel._in_units

    def formula(self, names: Sequence[str] | None = None) -> str:
        return f"Measured({factor_text(self.kernel, names and names[:-1])})"


@compiled
def _continuous(kernel: Measured, here: Array, near: Array) -> Array:
    between = jax.vmap(for_evaluation(kernel, here.dtype)._between)
    own, across = between(jnp.vstack([here, here]), jnp.vstack([here, near])).reshape(2, -1)
    return jnp.all(jnp.abs(own - across) <= 0.2 * own + 1e-6 * own.max())


class _Pair(Pairs):
    """One row against one, in the plainest form, since it is differentiated many times."""

    def map(self, function: Any) -> "_Pair":
        return _Pair(function(self.x), function(self.other))

    anchored = property(lambda self: self)
    dots = property(lambda self: (self.x * self.other).sum(keepdims=True))
    squared = property(lambda self: jnp.square(self.x - self.other).sum(keepdims=True))


def _measuring(kernel: Kernel, x: Array) -> Measured | None:
    found = (part for part in within(kernel) if isinstance(part, Measured))
    return for_evaluation(next(found, None), x.dtype)


@compiled
def constant_at(kernel: Kernel, x: Float[Array, "n d"]) -> Float[Array, " n"]:
    """What the constant function 1 measures at each row."""
    if (measured := _measuring(kernel, x)) is None:
        return jnp.ones(len(x), x.dtype)
    return jax.vmap(partial(measured._measure, lambda a: jnp.ones((), a.dtype)))(x)


@compiled
def nugget_scale(kernel: Kernel, x: Float[Array, "n d"]) -> Float[Array, " n"]:
    """The factor on each row's nugget: its measurement's prior variance over that of a value."""
    if (measured := _measuring(kernel, x)) is None:
        return jnp.ones(len(x), x.dtype)
    own, plain = measured._evaluate_diagonal(x), measured.kernel._evaluate_diagonal(x[:, :-1])
    known = (own > 0) & (plain > 0)
    return jnp.where(known, own, 1) / jnp.where(known, plain, 1)
