"""From a representation to its smoothers, through a solver."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ukpjax._compare.clipping import clipped
from ukpjax._compare.medians import median_distance
from ukpjax._compare.representations import filled, normalized
from ukpjax._compare.resolution import Health, Shape, gram_shape, huge_rows
from ukpjax._door import AnyArray
from ukpjax._linalg.batching import batch_map, batch_size
from ukpjax._linalg.products import unfused
from ukpjax._linalg.programs import constant
from ukpjax.kernels import Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.solvers import Solver
from ukpjax.solvers.smoothers import Smoother

Prepared = tuple[Any, Shape]
Embedded = tuple[Smoother, Health]


class Route(eqx.Module):
    """Checked settings."""

    kernel: Kernel
    lam: Float[AnyArray, " L"]
    solver: Solver
    normalize: bool | str = eqx.field(static=True)

    def grid(self, dtype: Any) -> Float[Array, " L"]:
        lam = jnp.asarray(self.lam, dtype)
        return jnp.where(lam > 0, lam, jnp.nan)

    def gram(self, rows: Float[AnyArray, "n d"], weights: Float[Array, " n"]) -> Gram:
        x = filled(jnp.asarray(rows, weights.dtype), weights)
        if self.normalize:
            x = clipped(x, weights)[0] if self.normalize == "robust" else normalized(x, weights)
        x = x / median_distance(x, weights) if self.normalize == "median" else x
        return Gram(self.kernel, unfused(x), jnp.sqrt(weights), centred=bool(self.normalize))

    def shaped(self, rows: Float[AnyArray, "n d"], weights: Array) -> tuple[Gram, Shape]:
        gram = self.gram(rows, weights)
        huge = huge_rows(constant(rows), constant(gram.x), constant(weights), self.normalize)
        return gram, gram_shape(constant(gram))._replace(huge=huge)

    def prepare(self, rows: Float[AnyArray, "n d"], weights: Float[Array, " n"]) -> Prepared:
        """What the solver reads of the Gram matrix, and that matrix's shape."""
        gram, shape = self.shaped(rows, weights)
        return self.solver.read(gram), shape

    def decompose(self, prepared: Prepared) -> Prepared:
        return self.solver.decompose(prepared[0]), prepared[1]

    def at(self, shared: Prepared, lam: Array) -> Embedded:
        factorisation, shape = self.solver.factor(shared[0], lam), shared[1]
        h = factorisation.smoother()
        rounding = factorisation.rounding(h, shape.trace)
        health = Health(h.diagonal().sum(), rounding, shape.trace / lam, *shape[1:])
        return h, lax.stop_gradient(health)

    def together(self, n: int, device: Any) -> int:
        """How many λ `device` works on at once, for n rows."""
        most = 1 if device.platform == "cpu" else batch_size(n * self.solver.columns(n))
        return min(len(self.lam), most)

    def over_grid(self, function: Callable[..., Any], weights: Array, *grids: Any) -> Any:
        """`function(lam, *items)` at each λ, for rows with these weights."""
        entries = len(weights) * self.solver.columns(len(weights))
        return batch_map(function, self.grid(weights.dtype), *grids, entries=entries)
