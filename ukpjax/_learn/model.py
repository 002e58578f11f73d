"""What `fit` returns."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from ukpjax._door import AnyArray, as_queries, check_not_negative, is_concrete
from ukpjax._learn.ridge import KernelRidge, moments, precision_of, root
from ukpjax.kernels import Dictionary


class Candidate(eqx.Module):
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


class Model(eqx.Module):
    """A learned kernel with its kernel ridge predictor. Printing it gives the formula.

    Attributes:
        kernel: The chosen dictionary, on standardised x. A dropped term keeps its place, with
            θ exactly 0.
        path: Every `Candidate` that was scored, in the order of the search.
        ridge: The predictor on standardised x and y, without the dropped terms.
        x_shift: Standardised x is (x − x_shift) / x_scale.
        x_scale: See `x_shift`. It is infinite for a column that was constant, and is ignored.
        y_shift: y is y_shift + y_scale · standardised y.
        y_scale: See `y_shift`.
        calibration: The factor from the kernel's own standard deviation to standardised y's.
    """

    kernel: Dictionary
    path: tuple[Candidate, ...]
    ridge: KernelRidge
    x_shift: Float[np.ndarray, " d"]
    x_scale: Float[np.ndarray, " d"]
    y_shift: Float[np.ndarray, "..."]
    y_scale: Float[np.ndarray, "..."]
    calibration: Float[np.ndarray, "..."]

    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[False] = False) -> AnyArray: ...
    @overload
    def predict(self, x: ArrayLike, *, return_std: Literal[True]) -> tuple[AnyArray, AnyArray]: ...
    def predict(self, x: ArrayLike, *, return_std: bool = False) -> Any:
        """The mean at the rows of `x`; with `return_std`, also a new observation's deviation.

        Both are shaped like y and in its units, and the deviation includes the noise. They are
        NumPy float64 arrays, or JAX arrays under `jit`, `grad` and `vmap`. Columns are matched by
        position, even in a data frame.
        """
        mean, variance = self._moments(x, return_std)
        mean = self.y_shift + self.y_scale * mean
        if not return_std:
            return mean
        return mean, self.y_scale * self.calibration * root(variance + self.ridge.nugget)

    def error_bound(self, x: ArrayLike, *, norm: ArrayLike | None = None) -> AnyArray:
        """σ(x)·‖u‖ in y's units, which bounds the error if y holds noise-free values of u.

        This is equation 8 of the MDL paper. `norm` is the RKHS norm of the standardised u. The
        default, the fit's own norm, approaches it from below, so it gives no guarantee.
        """
        if norm is not None:
            check_not_negative(norm, "norm")
        norm = self.ridge.norm.reshape(self.y_scale.shape) if norm is None else norm
        return self.y_scale * norm * root(self._moments(x, True)[1])

    def formula(self, names: Sequence[str] | None = None) -> str:
        """The kernel as text, one term a line, with `names` for the columns."""
        width = len(self.x_shift)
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
                f"on {columns}, with nugget {float(self.ridge.nugget):.3g}",
            ]
        )

    def __str__(self) -> str:
        return self.formula() if is_concrete(self) else super().__repr__()

    __repr__ = __str__

    def _moments(self, x: ArrayLike, with_variance: bool) -> tuple[Any, Any]:
        rows = as_queries(x, len(self.x_shift))
        with precision_of(self.ridge, rows):
            rows = np.asarray(rows) if is_concrete(rows) else rows
            mean, variance = moments(
                self.ridge, (rows - self.x_shift) / self.x_scale, with_variance
            )
        shape = (len(rows), *self.y_shift.shape)
        return mean.reshape(shape), variance.reshape(shape) if with_variance else None
