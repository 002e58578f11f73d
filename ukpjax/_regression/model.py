"""What `fit` returns."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, overload

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ukpjax._door import AnyArray, Schema, aligned, check_paired, described, fetched, is_concrete
from ukpjax._door.arrays import opened
from ukpjax._door.options import check_count, check_key, check_not_negative
from ukpjax._door.tables import Table
from ukpjax._flows.precision import in_float64
from ukpjax._flows.predictor import Predictor
from ukpjax._flows.ridge import KernelRidge, root
from ukpjax._flows.spread import Spread
from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.factorisations import eigh
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled, is_traced
from ukpjax._pytrees import Stored
from ukpjax._regression.effects import effect_of, formula_of, shuffled
from ukpjax._regression.encoding import Encoding
from ukpjax._regression.preparation import warn_of_gaps
from ukpjax._regression.updating import updated
from ukpjax.kernels import Dictionary, Kernel, trainable
from ukpjax.kernels._measured import constant_at, is_measured
from ukpjax.kernels._profiles import safe_sqrt


class Candidate(Stored):
    """A subset of the dictionary that `fit` refitted and scored.

    Attributes:
        kernel: The refitted dictionary, with θ exactly 0 for the terms left out.
        nugget: Its noise variance, relative to the kernel.
        l1: The penalty on all of θ that gave it; None where one term had a heavier one.
        code_length: Its `losses.code_length`, for standardised y.
        rho_length: ρ + (terms/2)·log n, the criterion printed as equation 13 of the MDL paper.
    """

    kernel: Dictionary
    nugget: float
    l1: float | None
    terms: int
    code_length: float
    rho_length: float


def _stacked(path: Sequence[Candidate]) -> Candidate:
    mask = trainable(path[0].kernel)
    rows = [
        dataclasses.replace(c, kernel=eqx.filter(c.kernel, mask), l1=-1.0 if c.l1 is None else c.l1)
        for c in path
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


class _Doubled:
    """A place outside the pytree, so that models stack whether or not they hold anything there."""

    __slots__ = ("_double",)


class Model(Stored, _Doubled):
    """A learned kernel with its kernel ridge predictor. Printing it gives the formula.

    Models from one dictionary, search and shape of data are pytrees of one structure, whichever
    terms survived. One that `fit` took to float64 predicts in that; but passed through a JAX
    transformation or a tree map, it is the float32 fit that its attributes describe.

    Attributes:
        kernel: The chosen dictionary, on standardised x. A dropped term's θ is exactly 0.
        kernel_in_units: The same on x − x_shift, with its lengths in the data's units.
        path: Every `Candidate` that was scored, in order.
        ridge: The predictor on standardised x and y, without the dropped terms. If outputs have
            their own noise, its nugget and σ are the noisiest one's.
        x_shift: Standardised x, with the columns for gaps and dates, is (x − x_shift) / x_scale.
        x_scale: 1 if the kernel reads x in its own units, and infinite for a constant column.
        y_shift: y is y_shift + y_scale · standardised y. It is the fitted intercept.
        calibration: The factor from the kernel's own standard deviation to standardised y's.
    """

    kernel: Dictionary
    # A stack of the trained numbers. A penalty of −1 stands for None, and 0 terms for no candidate.
    _path: Candidate
    _ridge: KernelRidge  # With the dropped terms in their places.
    x_shift: Float[np.ndarray, " d"]
    x_scale: Float[np.ndarray, " d"]
    y_shift: Float[np.ndarray, "..."]
    y_scale: Float[np.ndarray, "..."]
    calibration: Float[np.ndarray, "..."]
    schema: Schema = eqx.field(static=True)
    _encoding: Encoding | None = None
    _spread: Spread | None = None
    _used: Int[np.ndarray, ""] | None = None  # The rest of the predictor's rows are spare places.
    _outputs: tuple[str, ...] | None = eqx.field(static=True, default=None)  # If y named several.

    @property
    def kernel_in_units(self) -> Kernel:
        return self.kernel._in_units(self.x_scale)

    @property
    def path(self) -> tuple[Candidate, ...]:
        stack = jax.device_get(self._path)
        fixed = eqx.filter(self.kernel, trainable(self.kernel), inverse=True)

        def candidate(i: int) -> Candidate:
            c = member(stack, (i, ...))
            l1, lengths = None if c.l1 < 0 else float(c.l1), (c.code_length, c.rho_length)
            kernel = eqx.combine(c.kernel, fixed)
            return Candidate(kernel, float(c.nugget), l1, int(c.terms), *map(float, lengths))

        return tuple(map(candidate, np.flatnonzero(stack.terms).tolist()))

    @property
    def ridge(self) -> KernelRidge:
        ridge: Any = self._ridge
        if ridge.whitener.ndim > ridge.x.ndim:
            whitener, nugget = member((ridge.whitener, ridge.nugget), ridge.nugget.argmax())
            ridge = dataclasses.replace(ridge, whitener=whitener, nugget=nugget)
        if not is_concrete(ridge):
            return ridge
        count, rows = self._count, len(ridge.whitener) - len(ridge.x) + self._count
        whole = ridge.x[:count], ridge.weights[:count], ridge.whitener[:rows, :count]
        parts = dict(zip(("x", "weights", "whitener"), whole, strict=True))
        return dataclasses.replace(ridge, kernel=ridge.kernel.pruned(), **parts)

    @overload
    def predict(
        self, x: ArrayLike, *, return_std: Literal[False] = ..., return_cov: Literal[False] = ...
    ) -> AnyArray: ...
    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[True]) -> tuple[AnyArray, AnyArray]: ...
    @overload
    def predict(self, x: ArrayLike, *, return_cov: Literal[True]) -> tuple[AnyArray, AnyArray]: ...
    def predict(self, x: ArrayLike, *, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean at the rows of `x`, shaped like y and in its units.

        Results are NumPy float64 arrays, or JAX arrays under `jit`, `grad` and `vmap`. A data
        frame's columns are matched by name.

        Args:
            x: Rows like those of the fit. They may hold gaps, and levels that it never saw.
            return_std: Also give a new observation's standard deviation, which includes the noise.
            return_cov: Also give the joint covariance of the noise-free function: (m, m), or
                (m, m, k) for k outputs, which are independent of each other. A gap in `x` counts
                as the value that fills it, here and in `sample`; only `return_std` allows for it.
        """
        if return_std and return_cov:
            raise ValueError("Pass `return_std` or `return_cov`, not both.")
        rows, guessed = self._read(x)
        if return_cov:
            return self._precise._joint(rows, self._precise.x_shift, self._precise.x_scale)
        return self._precise._marginal(rows, guessed, return_std)

    def _marginal(self, rows: Any, guessed: np.ndarray | None, return_std: bool) -> Any:
        mean, variance = self._moments(rows, return_std, self._spread)
        mean = self._intercept(rows) + self.y_scale * mean
        if not return_std:
            return mean
        if self._spread is None:
            variance = variance + fetched(self._ridge.nugget)
        variance = self.calibration**2 * variance
        if guessed is not None:
            columns = np.flatnonzero(guessed.any(axis=0))
            unknown = guessed[:, columns] @ shuffled(self, columns)[0]
            variance = variance + unknown.reshape(variance.shape)
        return mean, self.y_scale * root(variance)

    def sample(self, x: ArrayLike, *, key: PRNGKeyArray, count: int = 1) -> AnyArray:
        """Joint draws of the noise-free function at the rows of `x`: (count, m, ...)."""
        check_key(key)
        check_count(count, "count")
        mean, covariance = self.predict(x, return_cov=True)
        unit = self.y_scale + (self.y_scale == 0)
        double = self._precise._ridge._float64 and not is_traced(mean, key)
        with in_float64() if double else nullcontext():
            draws = fetched(_draws(key, covariance / unit**2, int(count)))
        return mean[None] + unit * draws

    def update(self, x: ArrayLike, y: ArrayLike) -> "Model":
        """A model that has also seen these rows, with the same kernel, noise and calibration.

        Each row takes time O(n²), and the model keeps spare places, so that most calls compile
        nothing. Call `fit` again now and then, to learn the kernel from all the rows. A row that
        lacks a target is skipped, for all outputs if they share one noise level.
        """
        if not is_concrete(self, x, y):
            raise TypeError("`update` may have to enlarge the model, so it cannot be traced.")
        x, y = aligned({"x": x, "y": y})
        rows, k = jax.device_get(self._read(x)[0]), self.y_shift.size
        targets = self._targets(y)
        check_paired(rows, targets, 0)
        if targets.shape[1] != k:
            raise ValueError(f"`y` has {targets.shape[1]} output(s), but the model has {k}.")
        changed = (self.y_scale.ravel() == 0) & (abs(targets - self.y_shift.ravel()) > 0)
        if changed.any():
            raise ValueError(
                f"`y` was constant in the fit, which learned no kernel for it, and differs in row "
                f"{changed.any(axis=1).argmax()}. Call `fit` on all the rows."
            )
        warn_of_gaps(targets, np.arange(len(targets)))
        model, precise = self._updated(rows, targets), self._precise
        return model if precise is self else model._with(precise._updated(rows, targets))

    def _targets(self, y: Any) -> Float[np.ndarray, "n k"]:
        """Several outputs are matched by name, where both sides have names."""
        if self._outputs and isinstance(named := opened(y, "y"), Table):
            y = Schema.numeric(len(self._outputs), self._outputs).matched(named, "y")
        return np.asarray(jax.device_get(described(y, "y", missing=True)[0]), np.float64)

    def _updated(self, rows: np.ndarray, targets: np.ndarray) -> "Model":
        k, intercept = self.y_shift.size, self._intercept(rows)
        targets = targets - np.reshape(intercept, (-1, k))
        targets /= np.where(self.y_scale > 0, self.y_scale, 1).ravel()
        nugget = fetched(self._ridge.nugget if self._spread is None else self._spread.nugget)
        rows = (rows - self.x_shift) / self.x_scale
        absorb = partial(updated, self._ridge, self._count, y=targets, nugget=np.resize(nugget, k))
        ridge = self._ridge._in_precision(absorb, rows)
        weights = jax.device_get(ridge.weights)
        ridge = jax.device_get(ridge) if isinstance(self._ridge.x, np.ndarray) else ridge
        if not np.isfinite(weights).all():
            raise ValueError(
                f"`x` or `y` lies too far from the training rows for {weights.dtype}. Check units."
            )
        ridge, used = dataclasses.replace(ridge, kernel=self.kernel), self._count + len(rows)
        return dataclasses.replace(self, _ridge=ridge, _used=np.array(used, np.int32))

    def error_bound(self, x: ArrayLike, *, norm: ArrayLike | None = None) -> AnyArray:
        """σ(x)·‖u‖ in y's units, which bounds the error if y holds noise-free values of u.

        This is equation 8 of the MDL paper. `norm` is the RKHS norm of the standardised u. The
        default, the fit's own norm, approaches it from below, so it gives no guarantee.
        """
        if norm is not None:
            check_not_negative(norm, "norm")
        model = self._precise
        norm = fetched(model._ridge.norm).reshape(self.y_scale.shape) if norm is None else norm
        return self.y_scale * norm * root(model._moments(self._read(x)[0], True)[1])

    @property
    def importances(self) -> dict[str | int, float]:
        """Each column's share, by name or index. They sum to 1.

        A share is in proportion to how much the predictions at training rows change, in mean
        square, when the column is shuffled. Several outputs count alike.
        """
        variances = shuffled(self, np.arange(self.schema.width))[0].sum(axis=1)
        variances = variances if variances.any() else np.ones_like(variances)
        shares: dict[str | int, float] = {}
        names: Any = self.schema.names or range(len(variances))
        for name, share in zip(names, variances, strict=True):
            shares[name] = shares.get(name, 0.0) + float(share / variances.sum())
        return shares

    def effect(self, column: str | int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The partial dependence on a column, by name or index: `(values, mean, std)`.

        `mean` is the prediction with the column set to each of `values`, averaged over 64 training
        rows, and `std` is that average's. `values` are the levels of a category, or else 50 points
        between the column's 1st and 99th percentiles.
        """
        return effect_of(self, self.schema.place(column))

    def formula(self, names: Sequence[str] | None = None) -> str:
        """The kernel as text, one term a line, with `names` for the columns or the frame's own.

        Lengths are in the data's units. The columns that play no part follow; then those in which
        the prediction is a straight line, with its slope for each unit of a column, or each day.
        """
        width, names = self.schema.width, self.schema.names if names is None else names
        if names is not None and len(names) != width:
            raise ValueError(f"`names` has {len(names)} entries. Pass one per column: {width}.")
        return formula_of(self, [str(name) for name in names or (f"x{j}" for j in range(width))])

    def __str__(self) -> str:
        return self.formula() if self._is_single(self.x_shift, 1) else super().__repr__()

    __repr__ = __str__

    @property
    def _precise(self) -> "Model":
        """Its float64 fit, if it has one, or else itself."""
        return getattr(self, "_double", self)

    def _with(self, double: "Model") -> "Model":
        object.__setattr__(self, "_double", double)
        return self

    def _written(self) -> dict[str, Any]:
        return super()._written() | ({} if self._precise is self else {"_double": self._precise})

    __getstate__ = _written

    @property
    def _count(self) -> int:
        """How many of the predictor's rows are in use."""
        return len(self._ridge.x) if self._used is None else int(self._used)

    @property
    def _encoder(self) -> Encoding:
        return self._encoding or Encoding.plain(self.x_shift)

    def _read(self, x: Any) -> tuple[Any, np.ndarray | None]:
        """`x` as `Encoding.read` gives it."""
        if is_measured(self.kernel):
            self.kernel._for_rows(x)  # It checks the operators' indices.
        rows = self._precise._ridge._joining(self.schema.rows(x, missing=True))
        rows, guessed = self._encoder.read(rows, self.schema)
        return self._ridge._resolved(rows, self.schema, self.x_shift, self.x_scale), guessed

    def _intercept(self, rows: Any) -> Any:
        """`y_shift`, as each row measures it."""
        if not is_measured(self.kernel):
            return self.y_shift
        constant = fetched(constant_at(self.kernel, rows))
        return constant.reshape(-1, *[1] * self.y_shift.ndim) * self.y_shift

    def _predictor(self, with_variance: bool, spread: Spread | None = None) -> Predictor:
        ridge: Any = self._ridge
        variance = (ridge.whitener, spread) if with_variance else ()
        return Predictor(ridge.kernel, ridge.x, ridge.weights, *variance)

    def _moments(self, rows: Any, with_variance: bool, spread: Spread | None = None) -> Any:
        at = self._predictor(with_variance, spread).at
        moments = self._ridge._in_precision(lambda x: at(x, self.x_shift, self.x_scale), rows)
        return jax.tree.map(lambda a: fetched(a).reshape(len(rows), *self.y_shift.shape), moments)

    def _standard(self, rows: np.ndarray) -> Float[np.ndarray, "m k"]:
        """The predictor's own mean at standardised rows."""
        at = self._predictor(False).at
        return self._ridge._in_precision(lambda rows: at(rows, *_unchanged(rows))[0], rows)

    def _joint(self, rows: Any, *units: Any) -> tuple[Any, Any]:
        """The mean and covariance in y's units. Without `units`, `rows` are standardised."""

        def of_all(row: Any) -> Any:  # All the rows as one, since each bears on the others.
            at = self._predictor(True, self._spread).jointly_at
            return member(fetched(at(row.reshape(rows.shape), *units or _unchanged(rows))), None)

        mean, covariance = member(self._ridge._in_precision(of_all, rows.reshape(1, -1)), 0)
        shape = len(rows), *self.y_shift.shape
        covariance = (self.y_scale * self.calibration) ** 2 * covariance.reshape(len(rows), *shape)
        return self._intercept(rows) + self.y_scale * mean.reshape(shape), covariance

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "path" in fields:
            fields["_path"] = _stacked(fields.pop("path"))
            fields["_ridge"] = fields.pop("ridge")
            fields["schema"] = fields["_ridge"].schema
        return fields


def _unchanged(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(rows.shape[1]), np.ones(rows.shape[1])


@compiled
def _draws(key: PRNGKeyArray, covariance: Array, count: int) -> Array:
    """By eigenvectors, since rounding leaves a covariance too indefinite for Cholesky's method."""
    m = len(covariance)
    stack = covariance.reshape(m, m, math.prod(covariance.shape[2:])).transpose(2, 0, 1)

    def of_output(covariance: Array, normals: Array) -> Array:
        values, vectors = eigh(covariance)
        return matmul(matmul(normals, vectors) * safe_sqrt(values)[None], vectors.T)

    normals = jax.random.normal(key, (len(stack), count, m), covariance.dtype)
    draws = batch_map(of_output, stack, normals, entries=max(m * m, 1))
    return draws.transpose(1, 2, 0).reshape(count, *covariance.shape[1:])
