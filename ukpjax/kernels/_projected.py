"""A radial kernel that learns along which directions to measure."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._door import check_count, is_concrete
from ukpjax._linalg.products import matmul
from ukpjax.kernels._base import SharingKernel
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import Frozen, thawed, unfrozen
from ukpjax.kernels._stationary import Radial

_PACE = 0.3  # A is this multiple of what is stored, so that it learns more slowly than the rest.
_PRIOR = 20.0  # Nats for each unit of ‖A‖².


class Projected(SharingKernel):
    """`kernel` with `r = ‖((x − y)/lengthscale) (I + A)‖₂`, for signals along mixed directions.

    `A` starts at 0 and is trained; `fit` holds it near 0 unless the data pay for more.

    Args:
        kernel: A Gaussian, Matérn or rational quadratic kernel, which holds the lengthscales.
        width: The number of columns.
        rank: That of `A`, which then has `2·width·rank` parameters in place of `width²`.
    """

    kernel: Radial
    raw_mixing: Any
    raw_basis: Any

    def __init__(self, kernel: Radial, width: int, rank: int | None = None) -> None:
        if not isinstance(kernel, Radial) or type(kernel).gram is not Radial.gram:
            raise TypeError(
                f"`kernel` is {kernel!r}. Pass a Gaussian, Matérn or rational quadratic kernel, "
                "or use `Warped` with a linear layer."
            )
        check_count(width, "width")
        if rank is not None:
            check_count(rank, "rank")
        full, rank = rank is None, min(rank or width, width)
        self.kernel, self.raw_mixing = kernel, np.zeros((width, rank))
        # Were both factors 0, neither would have a gradient.
        waves = np.cos(np.pi / width * np.outer(np.arange(rank) + 0.5, np.arange(width) + 0.5))
        self.raw_basis = None if full else np.sqrt(2 / width) * waves

    @property
    def rank(self) -> int | None:
        return None if self.raw_basis is None else len(unfrozen(self.raw_basis))

    @property
    def mixing(self) -> Float[Array, "d d"]:
        """`A`: entry (i, j) is how much of column i joins direction j."""
        return self._mixed(np.eye(len(unfrozen(self.raw_mixing)), dtype=np.float32))

    def _spread_over(self, columns: Any, numeric: Any) -> "Projected":
        """On features that come from these `columns`. Only the `numeric` ones begin mixed."""
        wide, old = Projected(self.kernel, len(columns), self.rank), thawed(self)
        mixing = old.raw_mixing[columns] * numeric[:, None]
        if self.raw_basis is None:
            new = {"raw_mixing": mixing[:, columns] * numeric[None]}
        else:
            used = not is_concrete(mixing) or mixing.any()
            basis = old.raw_basis[:, columns] * numeric[None] if used else wide.raw_basis
            new = {"raw_mixing": mixing, "raw_basis": basis}
        leaves = [Frozen(a) if isinstance(vars(self)[k], Frozen) else a for k, a in new.items()]
        return eqx.tree_at(lambda k: [getattr(k, name) for name in new], wide, leaves)

    def _mixed(self, rows: Any) -> Array:
        out = matmul(rows, _PACE * unfrozen(self.raw_mixing))
        return out if self.raw_basis is None else matmul(out, unfrozen(self.raw_basis))

    def _scaled(self, pairs: Pairs) -> Pairs:
        if pairs.x.shape[1] != (width := len(unfrozen(self.raw_mixing))):
            raise ValueError(f"`width` is {width}, but the data has {pairs.x.shape[1]} columns.")
        return self.kernel._scaled(pairs).map(lambda rows: rows + self._mixed(rows))

    def _evaluate(self, pairs: Pairs) -> Array:
        return self.kernel._of_squared(self._scaled(pairs).squared)

    _evaluate_diagonal, _shiftable = Radial._evaluate_diagonal, Radial._shiftable

    def _prior_nats(self) -> Any:
        left = _PACE * unfrozen(self.raw_mixing)
        if self.raw_basis is None:
            return _PRIOR * jnp.square(left).sum()
        right = unfrozen(self.raw_basis)
        return _PRIOR * (matmul(left.T, left) * matmul(right, right.T)).sum()

    def _free_numbers(self, n: Any) -> Any:
        # An entry is written to a precision of about 3/√n, so one near 0 costs almost nothing.
        entries = 0 if isinstance(self.raw_mixing, Frozen) else _PACE * self.raw_mixing
        return self.kernel._free_numbers(n) + jnp.log1p(n / 10 * entries**2).sum() / jnp.log(n)

    def formula(self, names: Sequence[str] | None = None) -> str:
        return f"Projected({self.kernel.formula(names)})"
