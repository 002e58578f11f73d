"""Optimal recovery from linear measurements: values, derivatives, differential operators."""

import math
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
from ukpjax.kernels._pairs import Pairs, subtracted
from ukpjax.kernels._parameters import for_evaluation

Function = Callable[[Array], Array]
Operator = Callable[[Function, Array], Array]

_UNROLLED = 9  # Up to so many coefficients, a loop runs 4 times as fast, and compiles in seconds.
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
    _has_units, _in_units = True, Kernel._in_units

    def __init__(self, kernel: Kernel, operators: Sequence[Operator]) -> None:
        if callable(operators) or not len(operators) or not all(map(callable, operators)):
            raise TypeError("`operators` must be a list of functions `(f, x) -> scalar`.")
        self.kernel, self.operators = as_kernel(kernel), tuple(operators)

    def _measure(self, f: Function, row: Array, point: Array | None = None) -> Array:
        point, value = row[:-1] if point is None else point, jnp.full((), jnp.nan, row.dtype)
        for i, operator in enumerate(self.operators):
            with jax.default_matmul_precision("highest"):
                own = jnp.asarray(operator(f, point), row.dtype)
            if own.size != 1:
                raise ValueError(f"`operators[{i}]` gives shape {own.shape}. Split it in scalars.")
            value = jnp.where(row[-1] == i, own.reshape(()), value)
        return value

    def _evaluate(self, pairs: Pairs) -> Array:
        order, local = self._reach(pairs.x)
        if not local:
            return jax.vmap(jax.vmap(self._between, (None, 0)), (0, None))(pairs.x, pairs.other)
        left = jax.vmap(partial(self._coefficients, order))(pairs.x)
        right = left if pairs.y is None else jax.vmap(partial(self._coefficients, order))(pairs.y)
        points = pairs.other[:, :-1]

        def half(a: Array) -> Array:
            return _applied(lambda b: self.kernel._evaluate(_Pairs(b, a)), points, right)[1].T

        return _applied(half, pairs.x[:, :-1], left)[1]

    def _between(self, row: Array, other: Array) -> Array:
        """One entry, for any operators. It costs as much as every pair of them."""
        plain = jax.jit(lambda a, b: self.kernel._evaluate(_Pairs(a[None], b[None]))[0, 0])
        return self._measure(jax.jit(lambda a: self._measure(partial(plain, a), other)), row)

    def _coefficients(self, order: int, row: Array) -> list[Array]:
        """The `cₖ` of the row's operator `Σ cₖ·∇ᵏ`, read off a Taylor polynomial."""

        def polynomial(tensors: list[Array], a: Array) -> Array:
            total = tensors[-1]
            for k in reversed(range(order)):
                total = tensors[k] + jnp.inner(total, a - row[:-1]) / (k + 1)
            return total

        zeros = [jnp.zeros((len(row) - 1,) * k, row.dtype) for k in range(order + 1)]
        slopes = jax.value_and_grad(lambda t: self._measure(partial(polynomial, t), row))
        zero, found = slopes(zeros)
        return [found[0] + zero, *found[1:]]  # That is NaN where the index is no operator's.

    def _reach(self, x: Any) -> tuple[int, bool]:
        """The highest derivative that an operator takes; and whether all stay at their point."""
        if x.shape[1] < 2:
            raise ValueError("`x` has one column. A row is a point, then its operator's index.")
        orders, elsewhere = [0], []

        def derivative(order: int, point: Array, a: Array) -> Array:
            orders.append(order)
            f, higher = (partial(derivative, k, point) for k in (order, order + 1))
            peeled = jax.custom_jvp(lambda a: elsewhere.append(a.shape) or a.sum())  # type: ignore[func-returns-value]
            peeled.defjvp(lambda a, da: (f(*a), higher(*a) * da[0].sum()))
            return a.sum() if a is point else peeled(a)

        row, point = jnp.zeros(x.shape[1]), jnp.zeros(x.shape[1] - 1)
        jax.eval_shape(lambda r, p: self._measure(partial(derivative, 0, p), r, p), row, point)
        roughest = min(within(self.kernel), key=lambda part: part._derivatives)
        if roughest._derivatives < max(orders):
            raise ValueError(
                f"`operators` take derivatives of order {max(orders)}, for which "
                f"{type(roughest).__name__} is not smooth enough. {_ROUGH}"
            )
        return max(orders), not elsewhere

    def _for_rows(self, x: Any) -> Kernel:
        if not is_concrete(x, self):
            return self
        rows, count = np.asarray(as_rows(x, "x", finite=False)), len(self.operators)
        if (bad := ~np.isin(rows[:, -1], range(count))).any():
            raise ValueError(
                f"The last column of `x` must be an operator's index, from 0 to {count - 1}, but "
                f"is {rows[bad, -1][0]:g} in row {bad.argmax()}."
            )
        if len(rows) < 2 or rows.shape[1] < 2:
            return self
        here = np.c_[np.tile(rows[len(rows) // 2, :-1], (count, 1)), range(count)]
        near = here + np.append(1e-4 * np.ptp(rows[:, :-1], axis=0), 0)[None]
        curved, rough = _faults(self, here, near)
        if is_concrete(curved) and curved.any():
            raise ValueError(
                f"`operators[{curved.argmax()}]` is not linear in f. Move a constant into `y`, and "
                "linearise an equation about a guess at its solution."
            )
        if is_concrete(rough) and rough.any():
            raise ValueError(f"`kernel` is not smooth enough for `operators`. {_ROUGH}")
        return self

    def formula(self, names: Sequence[str] | None = None) -> str:
        return f"Measured({factor_text(self.kernel, names and names[:-1])})"


def _applied(f: Function, x: Float[Array, "n d"], c: Sequence[Array]) -> tuple[Array, Array]:
    """`f(x)` and `Σ cₖ·∇ᵏf(x)`, where row i of the matrix `f(x)` depends on `x[i]` alone.

    Each row moves in its own direction, so the cost does not grow with the number of operators.
    """
    rest: Any
    if len(c) == 1:
        value, rest = f(x), 0
    elif len(c) == 2:
        value, rest = jax.jvp(f, (x,), (c[1],))
    else:

        def along(axis: Array, higher: Sequence[Array]) -> tuple[Array, Array]:
            direction = jnp.broadcast_to(axis, x.shape)
            values, slopes = jax.jvp(lambda x: _applied(f, x, higher), (x,), (direction,))
            return values[0], slopes[1]

        axes = jnp.eye(x.shape[1], dtype=x.dtype)
        if math.prod(c[-1].shape[1:]) <= _UNROLLED:
            parts = [along(axis, [a[:, i] for a in c[1:]]) for i, axis in enumerate(axes)]
            value, rest = parts[0][0], sum(part[1] for part in parts)
        else:
            value, slopes = jax.vmap(along, (0, 1), (None, 0))(axes, c[1:])
            rest = slopes.sum(axis=0)
    return value, c[0][:, None] * value + rest


@compiled
def _faults(kernel: Measured, here: Array, near: Array) -> tuple[Array, Array]:
    """For one row of each operator: whether it is not linear, and whether it does not exist."""
    kernel = for_evaluation(kernel, here.dtype)

    def of_multiple(factor: float, row: Array) -> Array:
        return kernel._measure(lambda a: factor * jnp.exp(jnp.sin(a - row[:-1]).mean()), row)

    once, twice = (jax.vmap(partial(of_multiple, factor))(here) for factor in (1.0, -2.0))
    curved = jnp.abs(2 * once + twice) > 1e-4 * jnp.abs(once)
    if all(map(is_built_in, within(kernel.kernel))):
        return curved, jnp.zeros_like(curved)
    # Nothing is known of this kernel, but a measurement that exists is continuous.
    both = kernel._evaluate(Pairs(jnp.vstack([here, near]), here))
    own, across = map(jnp.diag, jnp.split(both, 2))
    return curved, ~(jnp.abs(own - across) <= 0.2 * own + 1e-6 * own.max())


class _Pairs(Pairs):
    """Distances in the plainest form, whose many derivatives XLA can fuse."""

    def map(self, function: Any) -> "_Pairs":
        return _Pairs(function(self.x), function(self.other))

    @property
    def squared(self) -> Any:
        wide = self.x.shape[1] > 4
        return super().squared if wide else subtracted(jnp.subtract, self.x.T, self.other.T)


def is_measured(kernel: Kernel) -> bool:
    return any(isinstance(part, Measured) for part in within(kernel))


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
