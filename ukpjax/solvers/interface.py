"""What a solver is, and what can be asked of its factorisation of `S + ridge·I`.

A solver works in three steps, so that callers can share and batch each:

    read(gram)              the only step that sees the rows, and so their width
    decompose(read)         the work that every ridge shares
    factor(shared, ridge)   a `Factorisation`

A failure is NaN in every answer. A subclass with a `name` can be asked for as `method=name`.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import check_choice
from ukpjax._linalg.products import matmul
from ukpjax.kernels import Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._profiles import safe_sqrt
from ukpjax.solvers.smoothers import Columns, Dense, Scalar, Smoother

_NAMED: dict[str, type["Solver"]] = {}


class Task(NamedTuple):
    """The sizes that a solver is chosen by."""

    kernel: Kernel
    rows: int
    width: int
    ridges: int = 1
    matrices: int = 1
    pairs: int = 0  # Of smoothers, to compare.


class Posterior(NamedTuple):
    """With `c = k(support, q)`, the mean is `cᵀ weights` and σ² is `k(q, q) − ‖whitener c‖²`."""

    weights: Float[Array, "m k"]
    whitener: Float[Array, "r m"]
    norm: Float[Array, " k"]  # √(yᵀ A⁻¹ y)


class Factorisation(eqx.Module):
    """`A = S + ridge·I`, factored. Under `jit`, only what is asked for is computed."""

    ridge: Scalar

    @abc.abstractmethod
    def solve(self, y: Columns) -> Columns:
        """`A⁻¹ y`."""

    @abc.abstractmethod
    def whiten(self, y: Columns) -> Float[Array, "r k"]:
        """`W y`, for a `W` with `WᵀW = A⁻¹`."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def whitener(self) -> Float[Array, "r n"]:
        """The `W` of `whiten`."""
        return self.whiten(jnp.eye(len(self), dtype=self.ridge.dtype))

    def inverse(self) -> Float[Array, "n n"]:
        whitener = self.whitener()
        return matmul(whitener.T, whitener)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        """The diagonal of `A⁻¹`: each row's precision when it is left out."""
        return jnp.square(self.whitener()).sum(axis=0)

    def posterior(self, y: Columns) -> Posterior:
        """What predicts `y` at new rows, from their kernel with `Solver.support`."""
        return Posterior(self.solve(y), self.whitener(), root_of_dots(z := self.whiten(y), z))

    def smoother(self) -> Smoother:
        """`H = S A⁻¹`."""
        return Dense(self.ridge * self.inverse(), jnp.zeros(len(self), self.ridge.dtype))

    def rounding(self, smoother: Any, trace: Scalar) -> Scalar:
        """The likely Frobenius norm of the rounding error in `smoother`, given `tr S`."""
        return jnp.finfo(trace.dtype).eps * trace / self.ridge


class Solver(eqx.Module):
    """One method of factoring. It holds settings only."""

    name: ClassVar[str]
    thin: ClassVar[bool] = False  # Whether it holds n × rank matrices, and none of n × n.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            _NAMED[cls.name] = cls

    @classmethod
    def made_for(cls, task: Task) -> Self:
        """The solver for `task`, or a `ValueError` that says why it cannot serve."""
        return cls()

    @classmethod
    def cost(cls, task: Task) -> float:
        """Time, in operations of a matrix product on a CPU. Infinity keeps it out of "auto"."""
        return math.inf

    def columns(self, n: int) -> int:
        """The width of the matrices that it holds."""
        return n

    def running(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, on the devices that this solver shares its work among."""
        return function(*arguments)

    def support(self, gram: Gram) -> Float[Array, "m d"]:
        """The rows that predictions are made from."""
        return gram.x

    def read(self, gram: Gram) -> Any:
        return gram.matrix()

    def decompose(self, read: Any) -> Any:
        return read

    def missed(self, gram: Gram, shared: Any) -> Float[Array, " n"]:
        """What an approximation leaves out of the Gram matrix's diagonal."""
        return jnp.zeros(len(gram), gram.x.dtype)

    @abc.abstractmethod
    def factor(self, shared: Any, ridge: Scalar) -> Factorisation: ...

    def __call__(self, gram: Gram, ridge: ArrayLike) -> Factorisation:
        return self.factor(self.decompose(self.read(gram)), jnp.asarray(ridge, gram.x.dtype))


def root_of_dots(u: Columns, v: Columns) -> Float[Array, " k"]:
    """`√(uᵀv)` for each column, even where the product would overflow."""
    size = column_sizes(u)
    return size[0] * safe_sqrt(((u / size) * (v / size)).sum(axis=0))


def column_sizes(y: Columns) -> Float[Array, "1 k"]:
    """Each column's largest entry, or 1, as a constant."""
    largest = lax.stop_gradient(jnp.abs(y).max(axis=0, keepdims=True))
    return jnp.where(largest > 0, largest, 1)


def named(method: str, task: Task, *, thin: bool = True) -> Solver:
    """The solver that users call `method`; for "auto", the `cheapest`."""
    check_choice(method, "method", ["auto", *_NAMED])
    return cheapest(task, thin=thin) if method == "auto" else _NAMED[method].made_for(task)


def cheapest(task: Task, *, thin: bool = True) -> Solver:
    """The exact solver of least cost; without `thin`, among those that form the whole matrix."""
    able = [solver for solver in _NAMED.values() if thin or not solver.thin]
    return min(able, key=lambda solver: solver.cost(task)).made_for(task)


def dense_cost(task: Task, cubes: float) -> float:
    """The cost of a method that forms each matrix and spends `cubes · n³` on it."""
    n = task.rows
    each = 2 * n**2 * (task.width + cubes * n)
    return task.matrices * each + task.ridges * task.pairs * 4 * n**2
