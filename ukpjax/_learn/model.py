"""What `fit` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, overload

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from ukpjax._door import AnyArray, Schema, check_not_negative, is_concrete
from ukpjax._learn.ridge import KernelRidge, root
from ukpjax._learn.trial import padded_stack
from ukpjax._linalg.batching import member
from ukpjax._pytrees import Stored
from ukpjax.kernels import Dictionary, trainable


class Candidate(Stored):
    """A subset of the dictionary that `fit` refitted and scored.

    Attributes:
        kernel: The refitted dictionary, with θ exactly 0 for the terms left out.
        nugget: Its noise variance, relative to the kernel.
        l1: The penalty at which the subset appeared on the L1 path; None if it is not on it.
        terms: How many terms it has.
        code_length: −log p(y | K, noise) + (p/2)·log n in nats, for standardised y, where p
            counts the terms' weights and trainable parameters.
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
        ridge: The predictor on standardised x and y, without the dropped terms.
        x_shift: Standardised x is (x − x_shift) / x_scale.
        x_scale: See `x_shift`. It is infinite for a column that was constant, and is ignored.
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
        kernel: Any = self._ridge.kernel
        pruned = kernel.pruned() if is_concrete(kernel) else kernel
        return dataclasses.replace(self._ridge, kernel=pruned)

    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[False] = False) -> AnyArray: ...
    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[True]) -> tuple[AnyArray, AnyArray]: ...
    def predict(self, x: ArrayLike, *, return_std: bool = False) -> Any:
        """The mean at the rows of `x`; with `return_std`, also a new observation's deviation.

        Both are shaped like y and in its units, and the deviation includes the noise. They are
        NumPy float64 arrays, or JAX arrays under `jit`, `grad` and `vmap`. A data frame's columns
        are matched by name.
        """
        mean, variance = self._moments(x, return_std)
        mean = self.y_shift + self.y_scale * mean
        if not return_std:
            return mean
        return mean, self.y_scale * self.calibration * root(variance + _fetched(self._ridge.nugget))

    def error_bound(self, x: ArrayLike, *, norm: ArrayLike | None = None) -> AnyArray:
        """σ(x)·‖u‖ in y's units, which bounds the error if y holds noise-free values of u.

        This is equation 8 of the MDL paper. `norm` is the RKHS norm of the standardised u. The
        default, the fit's own norm, approaches it from below, so it gives no guarantee.
        """
        if norm is not None:
            check_not_negative(norm, "norm")
        norm = _fetched(self._ridge.norm).reshape(self.y_scale.shape) if norm is None else norm
        return self.y_scale * norm * root(self._moments(x, True)[1])

    def formula(self, names: Sequence[str] | None = None) -> str:
        """The kernel as text, one term a line, with `names` for the columns or the frame's own."""
        width, names = len(self.x_shift), self.schema.names if names is None else names
        if names is not None and len(names) != width:
            raise ValueError(f"`names` has {len(names)} entries. Pass one per column: {width}.")
        names = None if names is None else [str(name) for name in names]
        kept = self.kernel.pruned()
        terms = [
            Dictionary([term], np.array([theta])).formula(names)
            for term, theta in zip(kept.terms, kept.theta, strict=True)
        ]
        columns = "x" if names is None else ", ".join(names)
        columns = columns if (self.x_scale == 1).all() else f"standardised {columns}"
        return "\n".join(
            [
                "k = " + "\n  + ".join(terms),
                f"on {columns}, with nugget {float(self._ridge.nugget):.3g}",
            ]
        )

    def __str__(self) -> str:
        return self.formula() if self._is_single(self.x_shift, 1) else super().__repr__()

    __repr__ = __str__

    def _moments(self, x: ArrayLike, with_variance: bool) -> tuple[Any, Any]:
        rows = self.schema.rows(x)
        with self._ridge._precision(rows):
            moments = self._ridge._moments(
                rows, self.x_shift, self.x_scale, with_variance, sparse=True
            )
        return jax.tree.map(lambda a: _fetched(a).reshape(len(rows), *self.y_shift.shape), moments)

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "path" in fields:
            fields["_path"] = stacked_path(fields.pop("path"), 1)
            fields["_ridge"] = fields.pop("ridge")
            fields["schema"] = fields["_ridge"].schema
        return fields


def _fetched(array: Any) -> Any:
    return jax.device_get(array) if is_concrete(array) else array
