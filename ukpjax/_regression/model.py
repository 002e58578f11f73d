"""What `fit` returns."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ukpjax._door import (
    AnyArray,
    Schema,
    aligned,
    check_count,
    check_key,
    check_not_negative,
    check_paired,
    described,
    fetched,
    is_concrete,
)
from ukpjax._flows.predictor import Predictor
from ukpjax._flows.ridge import KernelRidge, root
from ukpjax._flows.sparse import Sparse
from ukpjax._flows.spread import Spread
from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.factorisations import eigh
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax._regression.effects import column_variances, effect_of, slopes
from ukpjax._regression.encoding import Encoding
from ukpjax._regression.preparation import warn_of_gaps
from ukpjax._regression.trial import padded_stack
from ukpjax._regression.updating import updated
from ukpjax.kernels import Dictionary, trainable
from ukpjax.kernels._base import number_text
from ukpjax.kernels._profiles import safe_sqrt


class Candidate(Stored):
    """A subset of the dictionary that `fit` refitted and scored.

    Attributes:
        kernel: The refitted dictionary, with θ exactly 0 for the terms left out.
        nugget: Its noise variance, relative to the kernel.
        l1: The penalty at which the subset appeared on the L1 path; None if it is not on it.
        terms: How many terms it has.
        code_length: −log p(y | K, noise) + (p/2)·log n in nats, for standardised y, where p
            counts the terms' weights and trainable parameters. Those of a column that hardly
            matters count for less.
        rho_length: ρ + (terms/2)·log n, the criterion printed as equation 13 of the MDL paper.
    """

    kernel: Dictionary
    nugget: float
    l1: float | None
    terms: int
    code_length: float
    rho_length: float


def stacked_path(path: Sequence[Candidate], size: int) -> Candidate:
    """The candidates' trained numbers as arrays of `size` rows, however many there were.

    A penalty of −1 stands for None, and 0 terms for a row that is padding.
    """
    mask = trainable(path[0].kernel)
    rows = [
        dataclasses.replace(c, kernel=eqx.filter(c.kernel, mask), l1=-1.0 if c.l1 is None else c.l1)
        for c in path
    ]
    stack = padded_stack(rows, max(size, len(path)))
    terms = np.where(np.arange(len(stack.terms)) < len(path), stack.terms, 0).astype(np.int32)
    return dataclasses.replace(stack, terms=terms, l1=stack.l1.astype(float))


class Model(Stored):
    """A learned kernel with its kernel ridge predictor. Printing it gives the formula.

    Models from one dictionary, search and shape of data are pytrees of one structure, whichever
    terms survived. So they share compiled programs, and a stack of them can be passed to `vmap`.

    Attributes:
        kernel: The chosen dictionary, on standardised x. A dropped term keeps its place, with
            θ exactly 0.
        path: Every `Candidate` that was scored, in the order of the search.
        ridge: The predictor on standardised x and y, without the dropped terms. If outputs have
            their own noise, its nugget and σ are the noisiest one's.
        x_shift: Standardised x is (x − x_shift) / x_scale.
        x_scale: See `x_shift`. It is infinite for a column that was constant, and is ignored.
            Both also cover the columns that the default dictionary adds for gaps and dates.
        y_shift: y is y_shift + y_scale · standardised y. It is the fitted intercept.
        y_scale: See `y_shift`.
        calibration: The factor from the kernel's own standard deviation to standardised y's.
    """

    kernel: Dictionary
    _path: Candidate  # From `stacked_path`.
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

    @property
    def path(self) -> tuple[Candidate, ...]:
        stack = jax.device_get(self._path)
        fixed = eqx.filter(self.kernel, trainable(self.kernel), inverse=True)
        return tuple(
            Candidate(
                eqx.combine(c.kernel, fixed),
                float(c.nugget),
                None if c.l1 < 0 else float(c.l1),
                int(c.terms),
                float(c.code_length),
                float(c.rho_length),
            )
            for c in (member(stack, (i, ...)) for i in np.flatnonzero(stack.terms))
        )

    @property
    def ridge(self) -> KernelRidge:
        ridge: Any = self._ridge
        if ridge.whitener.ndim > ridge.x.ndim:
            noisiest = ridge.nugget.argmax()
            ridge = dataclasses.replace(
                ridge, whitener=ridge.whitener[noisiest], nugget=ridge.nugget[noisiest]
            )
        if not is_concrete(ridge):
            return ridge
        count, rows = self._count, len(ridge.whitener) - len(ridge.x) + self._count
        whole = ridge.x[:count], ridge.weights[:count], ridge.whitener[:rows, :count]
        return KernelRidge(
            ridge.kernel.pruned(),
            *whole,
            *[getattr(ridge, f.name) for f in dataclasses.fields(ridge)[4:]],
        )

    @overload
    def predict(
        self,
        x: ArrayLike,
        *,
        return_std: Literal[False] = False,
        return_cov: Literal[False] = False,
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
            return self._joint(rows, self.x_shift, self.x_scale)
        mean, variance = self._moments(rows, return_std, self._spread)
        mean = self.y_shift + self.y_scale * mean
        if not return_std:
            return mean
        if self._spread is None:
            variance = variance + fetched(self._ridge.nugget)
        variance = self.calibration**2 * variance
        if guessed is not None:
            columns = np.flatnonzero(guessed.any(axis=0))
            unknown = guessed[:, columns] @ column_variances(self, columns)
            variance = variance + unknown.reshape(variance.shape)
        return mean, self.y_scale * root(variance)

    def sample(self, x: ArrayLike, *, key: PRNGKeyArray, count: int = 1) -> AnyArray:
        """Joint draws of the noise-free function at the rows of `x`: (count, m, ...)."""
        check_key(key)
        check_count(count, "count")
        mean, covariance = self.predict(x, return_cov=True)
        unit = self.y_scale + (self.y_scale == 0)
        with self._ridge._precision(mean):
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
        targets = np.asarray(jax.device_get(described(y, "y", missing=True)[0]), np.float64)
        check_paired(rows, targets, 0)
        if targets.shape[1] != k:
            raise ValueError(f"`y` has {targets.shape[1]} output(s), but the model has {k}.")
        if (
            changed := (self.y_scale.ravel() == 0) & (abs(targets - self.y_shift.ravel()) > 0)
        ).any():
            raise ValueError(
                f"`y` was constant in the fit, which learned no kernel for it, and differs in row "
                f"{changed.any(axis=1).argmax()}. Call `fit` on all the rows."
            )
        warn_of_gaps(targets, np.arange(len(targets)))
        targets = (targets - self.y_shift.ravel()) / np.where(
            self.y_scale > 0, self.y_scale, 1
        ).ravel()
        nugget = fetched(self._ridge.nugget if self._spread is None else self._spread.nugget)
        rows, ridge = (rows - self.x_shift) / self.x_scale, self._ridge
        with ridge._precision(rows):
            ridge = updated(ridge, self._count, rows, targets, np.resize(nugget, k))
            weights = jax.device_get(ridge.weights)
            ridge = jax.device_get(ridge) if isinstance(self._ridge.x, np.ndarray) else ridge
        if not np.isfinite(weights).all():
            raise ValueError(
                f"`x` or `y` lies too far from the training rows for {weights.dtype}. Check units."
            )
        ridge, used = (
            dataclasses.replace(ridge, kernel=self.kernel),
            np.array(self._count + len(rows), np.int32),
        )
        return dataclasses.replace(self, _ridge=ridge, _used=used)

    def error_bound(self, x: ArrayLike, *, norm: ArrayLike | None = None) -> AnyArray:
        """σ(x)·‖u‖ in y's units, which bounds the error if y holds noise-free values of u.

        This is equation 8 of the MDL paper. `norm` is the RKHS norm of the standardised u. The
        default, the fit's own norm, approaches it from below, so it gives no guarantee.
        """
        if norm is not None:
            check_not_negative(norm, "norm")
        norm = fetched(self._ridge.norm).reshape(self.y_scale.shape) if norm is None else norm
        return self.y_scale * norm * root(self._moments(self._read(x)[0], True)[1])

    @property
    def importances(self) -> dict[str | int, float]:
        """Each column's share, by name or index. They sum to 1.

        A share is in proportion to how much the predictions at training rows change, in mean
        square, when the column is shuffled. Several outputs count alike.
        """
        variances = column_variances(self, np.arange(self.schema.width)).sum(axis=1)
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

        A linear term's coefficients follow, in y's units for each unit of a column, or each day.
        """
        width, names = self.schema.width, self.schema.names if names is None else names
        if names is not None and len(names) != width:
            raise ValueError(f"`names` has {len(names)} entries. Pass one per column: {width}.")
        unnamed = names is None and len(self.x_shift) == width
        labels = self._encoder.names(
            [str(name) for name in names or (f"x{j}" for j in range(width))]
        )
        kept = self.kernel.pruned()
        pairs = list(zip(kept.terms, kept.theta, strict=True))
        terms = [
            Dictionary([k], np.array([theta])).formula(None if unnamed else labels)
            for k, theta in pairs
        ]
        columns = "x" if unnamed else ", ".join(labels)
        columns = columns if (self.x_scale == 1).all() else f"standardised {columns}"
        nugget = number_text(fetched(self._ridge.nugget))
        lines = ["k = " + "\n  + ".join(terms), f"on {columns}, with nugget {nugget}"]
        if linear := [found for pair in pairs if (found := slopes(self, *pair)) is not None]:
            for i, own in enumerate(np.sum(linear, axis=0).T):
                text = " ".join(f"{own[j]:+.3g} * {labels[j]}" for j in np.flatnonzero(own))
                lines += [f"linear part{f' of y{i}' * (self.y_shift.size > 1)}: {text}"] * bool(
                    own.any()
                )
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.formula() if self._is_single(self.x_shift, 1) else super().__repr__()

    __repr__ = __str__

    @property
    def _count(self) -> int:
        """How many of the predictor's rows are in use."""
        return len(self._ridge.x) if self._used is None else int(self._used)

    @property
    def _encoder(self) -> Encoding:
        return self._encoding or Encoding.plain(self.x_shift)

    def _read(self, x: Any) -> tuple[Any, np.ndarray | None]:
        """`x` as `Encoding.read` gives it."""
        rows = self._ridge._joining(self.schema.rows(x, missing=True))
        return self._encoder.read(rows, self.schema)

    def _predictor(self, with_variance: bool, spread: Spread | None = None) -> Predictor:
        ridge: Any = self._ridge
        variance = (ridge.whitener, spread) if with_variance else ()
        return Predictor(Sparse(ridge.kernel), ridge.x, ridge.weights, *variance)

    def _moments(self, rows: Any, with_variance: bool, spread: Spread | None = None) -> Any:
        with self._ridge._precision(rows):
            moments = self._predictor(with_variance, spread).at(rows, self.x_shift, self.x_scale)
        return jax.tree.map(lambda a: fetched(a).reshape(len(rows), *self.y_shift.shape), moments)

    def _standard(self, rows: np.ndarray, with_variance: bool = False) -> tuple[Any, Any]:
        """The predictor's own mean and σ² at standardised rows, (m, k)."""
        with self._ridge._precision(rows):
            return self._predictor(with_variance).at(rows, *_unchanged(rows))

    def _joint(self, rows: Any, *units: Any) -> tuple[Any, Any]:
        """The mean and covariance in y's units. Without `units`, `rows` are standardised."""
        with self._ridge._precision(rows):
            predictor = self._predictor(True, self._spread)
            mean, covariance = map(fetched, predictor.jointly_at(rows, *units or _unchanged(rows)))
        shape = len(rows), *self.y_shift.shape
        covariance = (self.y_scale * self.calibration) ** 2 * covariance.reshape(len(rows), *shape)
        return self.y_shift + self.y_scale * mean.reshape(shape), covariance

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "path" in fields:
            fields["_path"] = stacked_path(fields.pop("path"), 1)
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
