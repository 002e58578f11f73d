"""Kernel ridge regression, with its variance and its pointwise error bound."""

from collections.abc import Callable
from typing import Any, Literal, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ukpjax._door import AnyArray, Schema, described_examples, fetched, is_concrete
from ukpjax._door.options import check_fraction, check_not_negative
from ukpjax._flows.losses import NUGGET
from ukpjax._flows.precision import in_float64, widened, working_dtype
from ukpjax._flows.predictor import Predictor
from ukpjax._flows.units import as_scalar, offset_of, without_offset
from ukpjax._linalg.devices import check_memory, device_of
from ukpjax._linalg.programs import compiled, is_traced
from ukpjax._pytrees import Stored
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.kernels._gram import Gram
from ukpjax.kernels._measured import is_measured, nugget_scale
from ukpjax.kernels._profiles import compiled_sqrt
from ukpjax.solvers import Iterative, Posterior, Solver, Task, named

_MATRICES_AT_ONCE = 6
_EPS = float(np.finfo(np.float32).eps)


class KernelRidge(Stored):
    """The predictor `kernel(· − shift, x) @ weights`. Build one with `kernel_ridge`.

    Attributes:
        x: The training rows, or the landmarks of a low-rank fit, less `shift`.
        weights: (K + nugget·I)⁻¹ y, (m,) or (m, k).
        whitener: A matrix A with σ²(q) = k(q, q) − ‖A k(x, q)‖²; for an exact fit by Cholesky's
            method, the inverse of the factor.
        norm: √(yᵀ (K + nugget·I)⁻¹ y) for each output, which estimates the target's RKHS norm.
        shift: An offset that the kernel ignores, and that float32 would lose digits to.
    """

    kernel: Kernel
    x: Float[AnyArray, "m d"]
    weights: Float[AnyArray, "m ..."]
    whitener: Float[AnyArray, "m m"]
    nugget: Float[AnyArray, ""]
    norm: Float[AnyArray, "..."]
    shift: Float[AnyArray, " d"]
    _float64: bool = eqx.field(static=True)  # Outlives a cast of the arrays by a 32-bit `jit`.
    schema: Schema = eqx.field(static=True)

    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[False] = False) -> Array: ...
    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[True]) -> tuple[Array, Array]: ...
    def predict(self, x: ArrayLike, *, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean at the rows of `x`; with `return_std`, also σ. Both are (m,) or (m, k).

            σ²(q) = k(q, q) − k(q, X) (K + nugget·I)⁻¹ k(X, q)

        σ is in the kernel's own scale and leaves out the noise; `fit` calibrates it. A data
        frame's columns are matched by name.
        """
        rows = self._resolved(self.schema.rows(x), self.schema, self.shift, 1.0)
        whitener = self.whitener if return_std else None
        predictor = Predictor(self.kernel, self.x, self.weights, whitener)

        def at(rows: Any) -> Any:
            mean, variance = predictor.at(self._joining(rows), self.shift, np.ones(rows.shape[1]))
            return jax.device_put((mean, root(variance)) if return_std else mean)

        return self._in_precision(at, rows)

    def error_bound(self, x: ArrayLike, *, norm: ArrayLike | None = None) -> Array:
        """σ(q)·‖u‖, which bounds |u(q) − prediction| if y holds noise-free values of u.

        `norm` is the RKHS norm ‖u‖. The default, `self.norm`, approaches it from below as the
        data grow, so the default bound is an estimate and not a guarantee.
        """
        if norm is not None:
            check_not_negative(norm, "norm")
        norm = self.norm if norm is None else norm
        return self.predict(x, return_std=True)[1] * jnp.asarray(norm)

    def __repr__(self) -> str:
        if not self._is_single(self.x, 2):
            return super().__repr__()
        rows, width = self.x.shape
        return f"KernelRidge({self.kernel}, on {rows:,} × {width}, nugget={float(self.nugget):.3g})"

    def _resolved(self, rows: Any, schema: Schema, shift: Any, scale: Any) -> Any:
        """Refuse float32 rows whose rounding the kernel would feel, or make them NaN."""
        finer = schema.eps < _EPS
        if rows.dtype == np.float64 or not finer.any():
            return rows
        shift, scale = fetched((shift, scale))
        steps = _EPS / 2 * abs(shift) / scale * np.pad(finer, (0, len(shift) - len(finer)))
        if is_concrete(steps) and (steps <= 1e-5 * (scale != 1)).all():  # Of a known spread.
            return rows
        with jax.ensure_compile_time_eval():
            felt = fetched(_is_felt(self.kernel, self.x, steps, self.nugget))
        if is_concrete(felt) and felt:
            raise ValueError(
                f"`x` is in float32, which cannot resolve column {steps.argmax()} at its offset of "
                f"{shift[steps.argmax()]:.3g}. Pass NumPy float64 outside `jit`, or subtract the "
                "offset before fitting."
            )
        return rows if is_concrete(felt) else jnp.where(felt, jnp.nan, rows)

    def _joining(self, rows: Any) -> Any:
        """`rows`, on the host if that is where a float64 fit is kept."""
        on_host = isinstance(self.x, np.ndarray) and self._float64 and is_concrete(rows)
        return jax.device_get(rows) if on_host else rows

    def _in_precision(self, function: Callable[[Any], Any], rows: Any) -> Any:
        """A function that acts row by row; for a float64 fit in float64, as its weights need."""
        kept = self.weights.dtype == np.float64
        if not self._float64 or (kept and working_dtype() == np.float64):
            return function(rows)
        if not kept:
            raise ValueError(
                "This model was fitted in float64, but has been traced or put on a device in "
                "32-bit mode. Close over it, or put `with jax.enable_x64():` around the whole call."
            )
        if is_traced(rows):
            return widened(function, jnp.asarray(rows))
        with in_float64():
            return function(rows)

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "schema" in fields:
            return fields
        large = [] if fields["_float64"] else ["x", "weights", "whitener"]
        placed = {name: jax.device_put(fields[name]) for name in large}
        return fields | placed | {"schema": Schema.numeric(fields["x"].shape[1])}


def kernel_ridge(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    nugget: ArrayLike = NUGGET,
    method: str = "auto",
    tol: float | None = None,
) -> KernelRidge:
    """Solve (K + nugget·I) weights = y, on the data as they come. It is differentiable.

    Args:
        kernel: A kernel, or a function `(x, y) -> Gram matrix`.
        method: `"cholesky"`, which `"auto"` takes, or `"eigh"`. For `kernels.Linear()`,
            `"covariance"` is linear in n; the result then has one row of `x` for each column.
        tol: Solve by conjugate gradients, with no n × n array, until the residual is at most this
            share of each column of y. The σ of predictions is then an upper bound on the exact one.

    Raises:
        ValueError: If the matrix is not positive definite, or `tol` is not reached. Under `jit`
            the result is then NaN.
    """
    check_not_negative(nugget, "nugget")
    flat, kernel = np.ndim(y) == 1, as_kernel(kernel)._for_rows(x)
    x, y, schema, _ = described_examples(x, y, minimum=1)
    task, dtype = Task(kernel, *x.shape), jax.dtypes.canonicalize_dtype(x.dtype)
    solver: Solver
    if tol is not None:
        check_fraction(tol, "tol")
        if method != "auto":
            raise ValueError(f"`tol` has a solver of its own. Drop it, or drop method={method!r}.")
        solver = Iterative.within(None, len(x), dtype, device_of(x), float(tol))
    else:
        solver = named(method, task, thin=False)
        what = f"An exact solve on the {len(x):,} rows of `x`"
        remedy = "Pass `tol=1e-3`, or call `fit` with `rank=2048`."
        check_memory(solve_memory(solver, len(x), dtype), what, remedy, device_of(x))
    gram, shift = Gram(kernel, without_offset(x, kernel)), offset_of(x, kernel)
    ridge, finite = _solved(solver, gram, y, as_scalar(nugget), shift, schema, flat)
    if is_concrete(finite) and not jax.device_get(finite):
        failure = f"Conjugate gradients did not converge to tol={tol} in {dtype}. Raise `tol` or"
        if tol is None:
            failure = f"The Gram matrix plus {nugget=} is not positive definite in {dtype}. Raise"
        raise ValueError(
            f"{failure} `nugget`, compute in float64, or check that `kernel` is valid."
        )
    return ridge


def solve_memory(solver: Solver, n: int, dtype: np.dtype) -> int:
    """Bytes that factoring `n` rows holds at its peak."""
    rank = solver.columns(n)
    return (_MATRICES_AT_ONCE * rank**2 + solver.thin * n * rank) * dtype.itemsize


@compiled
def _solved(
    solver: Solver, gram: Gram, y: Array, nugget: Array, shift: Any, schema: Schema, flat: bool
) -> tuple[KernelRidge, Array]:
    if is_measured(gram.kernel):
        gram = Gram(gram.kernel, gram.x, jax.lax.rsqrt(nugget_scale(gram.kernel, gram.x)))
    factor = solver(gram, nugget)
    posterior = factor.posterior(y := gram.weighted(y.astype(gram.x.dtype)))
    weights, whitener, norm = posterior if gram.roots is None else unweighted(posterior, gram.roots)
    weights, norm = (weights[:, 0], norm[0]) if flat else (weights, norm)
    settings = shift, bool(y.dtype == np.float64), schema
    x = solver.support(gram)
    ridge = KernelRidge(gram.kernel, x, weights, whitener, factor.ridge, norm, *settings)
    return ridge, jnp.isfinite(weights).all() & jnp.isfinite(norm).all()


@compiled
def _is_felt(kernel: Kernel, x: Array, steps: Array, nugget: Array) -> Array:
    """Whether a move by `steps` changes the function by more than the noise, and than rounding."""
    gram = kernel(jnp.stack([x[0], x[0] + steps.astype(x.dtype)]))
    return gram[0, 0] + gram[1, 1] - 2 * gram[0, 1] > jnp.maximum(nugget.min(), 1e-5 * gram[0, 0])


def unweighted(posterior: Posterior, roots: Array) -> Posterior:
    """That of `D K D`, made to act on the kernel's own values."""
    weights, whitener, norm = posterior
    return Posterior(roots[:, None] * weights, whitener * roots[None], norm)


def root(squares: Any) -> Any:
    """The square root, with derivative 0 at 0. NumPy input stays in NumPy."""
    return np.sqrt(squares) if isinstance(squares, np.ndarray) else compiled_sqrt(squares)
