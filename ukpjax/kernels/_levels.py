"""Kernels on columns that hold the codes of categories."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ukpjax._door import AnyArray
from ukpjax._pickles import Portable
from ukpjax.kernels._additive import Additive, SmoothAdditive
from ukpjax.kernels._base import PER_COLUMN, Combination, Kernel, SharingKernel
from ukpjax.kernels._composition import Columns
from ukpjax.kernels._pairs import Pairs
from ukpjax.kernels._parameters import parameter_name
from ukpjax.kernels._projected import Projected

GAP = -1  # The code of a missing category.

_NUMBER, _NOTHING = -2, -3
_APART = 1e4  # Codes this far apart are unrelated at any likely lengthscale.


class Levels(Portable, eqx.Module):
    """A table's features: each is a column of numbers, or marks one level of a category.

    They are arrays so that tables with other levels share programs.
    """

    columns: Int[AnyArray, " features"]
    codes: Int[AnyArray, " features"]

    @classmethod
    def of(cls, codes: Sequence[Sequence[int] | None]) -> Self:
        """From each column's marked codes, or None for a number. Blanks round their count up."""
        pairs = [(j, code) for j, own in enumerate(codes) for code in own or [_NUMBER]]
        step = 0 if len(pairs) == len(codes) else 16 if len(pairs) <= 64 else 64
        pairs += [(0, _NOTHING)] * (step and -len(pairs) % step)
        return cls(*np.array(pairs, np.int32).T)

    def expanded(self, x: Float[Array, "n d"]) -> Float[Array, "n features"]:
        cells, codes = x[:, self.columns], self.codes[None]
        marked = (cells == codes.astype(x.dtype)) & (codes >= GAP)
        return jnp.where(codes == _NUMBER, cells, marked.astype(x.dtype))

    def categorical(self, width: int, xp: Any = np) -> Bool[AnyArray, " d"]:
        columns = xp.where(self.codes >= GAP, self.columns, -1)
        return (xp.arange(width, dtype=np.int32)[:, None] == columns[None]).any(axis=1)

    def on(self, columns: Sequence[int]) -> Self:
        """Those of a table of some columns."""
        own = (self.codes[(self.columns == j) & (self.codes >= GAP)].tolist() for j in columns)
        return self.of([codes or None for codes in own])


class OneHot(SharingKernel):
    """`kernel` on `levels.expanded(x)`. All the levels of a column share its lengthscale."""

    kernel: Kernel
    levels: Levels

    def _opened(self, pairs: Pairs) -> tuple[Any, Pairs]:
        width = pairs.x.shape[1]
        if type(self.kernel) in (Additive, SmoothAdditive):  # These tell all levels apart.
            spacing = jnp.where(self.levels.categorical(width, jnp), _APART, 1)
            return self.kernel, pairs.map(lambda rows: rows * spacing[None].astype(rows.dtype))

        def shared(path: tuple[Any, ...], leaf: Any) -> Any:
            own = parameter_name(getattr(path[-1], "name", "")) in PER_COLUMN
            return leaf[self.levels.columns] if own and jnp.shape(leaf) == (width,) else leaf

        return jax.tree.map_with_path(shared, self.kernel), pairs.map(self.levels.expanded)

    def _evaluate(self, pairs: Pairs) -> Array:
        kernel, pairs = self._opened(pairs)
        return kernel._evaluate(pairs)

    def _evaluate_diagonal(self, x: Array) -> Array:
        kernel, pairs = self._opened(Pairs(x, None))
        return kernel._evaluate_diagonal(pairs.x)

    def formula(self, names: Sequence[str] | None = None) -> str:
        return self.kernel.formula(names)


def with_levels(kernel: Any, levels: Levels, width: int) -> Any:
    """`kernel`, reading the categories among its `width` columns as such and not as numbers."""
    if not levels.categorical(width).any() or isinstance(kernel, OneHot):
        return kernel
    if type(kernel) is Columns:
        chosen = [column % width for column in kernel.columns]
        inner = with_levels(kernel.kernel, levels.on(chosen), len(chosen))
        return eqx.tree_at(lambda k: k.kernel, kernel, inner)
    if isinstance(kernel, Combination) and type(kernel).gram is Combination.gram:
        terms = tuple(with_levels(term, levels, width) for term in kernel.terms)
        return eqx.tree_at(lambda k: k.terms, kernel, terms)
    if type(kernel) is Projected:  # Each level gets a direction of its own.
        kernel = kernel._spread_over(levels.columns, levels.codes == _NUMBER)
    return OneHot(kernel, levels)
