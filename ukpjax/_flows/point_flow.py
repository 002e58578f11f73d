"""The non-parametric Kernel Flow: the kernel stays fixed and the points move to lower ρ."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax._door import Schema, described_examples, is_concrete
from ukpjax._door.options import check_count, check_key, check_positive
from ukpjax._flows.loop import shuffled_rows
from ukpjax._flows.losses import rho
from ukpjax._flows.units import shift_and_scale, standardised
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax._pytrees import Stored
from ukpjax.kernels import Dictionary, Gaussian, Kernel, Polynomial
from ukpjax.kernels._base import as_kernel
from ukpjax.solvers import Cholesky

_CHUNK = 4096  # Rows carried at once.
_LENGTHSCALES = np.geomspace(0.03, 2.0, 16)
_PILOT_BATCHES = 12


class PointFlow(Stored):
    """A learned deformation of the input space, made by `flow_points`.

    It centres and scales a row, then for each step `t` moves it by
    `kernel(row, anchors[t]) @ weights[t]`. Called on one row it is a network, so
    `kernels.Warped(flow.kernel, flow)` is the kernel that the flow has learned.

    Attributes:
        anchors: where each step's batch stood, (steps, batch, d).
        shift: the mean of the training rows; `scale` is their root mean square distance from it.
        history: ρ on each step's batch.
    """

    kernel: Kernel
    anchors: Float[Array, "steps batch d"]
    weights: Float[Array, "steps batch d"]
    shift: Float[np.ndarray, " d"]
    scale: Float[np.ndarray, ""]
    history: Float[Array, " steps"]
    schema: Schema = eqx.field(static=True)

    def __call__(self, row: Float[ArrayLike, "..."]) -> Float[Array, " d"]:
        """`transform` for a single row."""
        return self.transform(jnp.reshape(row, (1, -1)))[0]

    def transform(
        self, x: Float[ArrayLike, "m ..."], *, steps: int | None = None
    ) -> Float[Array, "m d"]:
        """Carry rows along the flow, whether or not it was trained on them. Differentiable.

        `steps` is how far to go; with 0, rows are only centred and scaled.
        """
        total = len(self.anchors)
        steps = total if steps is None else steps
        check_count(steps, "steps", minimum=0)
        if steps > total:
            raise ValueError(f"`steps` is {steps}, but the flow has only {total}.")
        x = standardised(self.schema.rows(x), self.shift, self.scale.reshape(1))
        moved, finite = _carry(self.kernel, self.anchors, self.weights, np.arange(total) < steps, x)
        if is_concrete(finite) and not jax.device_get(finite):
            raise ValueError(
                f"Some rows of `x` lie too far from the training rows for {moved.dtype}. "
                "Check their units."
            )
        return moved

    def __repr__(self) -> str:
        if not self._is_single(self.anchors, 3):
            return super().__repr__()
        steps, _, width = self.anchors.shape
        return f"PointFlow({steps:,} steps in {width} dimensions, under {self.kernel})"

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"schema": Schema.numeric(len(fields["shift"]))} | fields


def flow_points(
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    key: PRNGKeyArray,
    kernel: Kernel | None = None,
    steps: int = 1500,
    batch_size: int = 64,
    step_size: float = 0.05,
    nugget: float = 1.0,
) -> PointFlow:
    """Move the points until `y` is a simple function of their position (Owhadi and Yoo, 2019).

    Each step takes `−∂ρ/∂x` on a random batch, extends it to all of space by kernel ridge
    regression, and moves every point along that field. Rows are first centred and scaled to mean
    squared norm 1. The result holds `2 · steps · batch_size · d` numbers.

    Args:
        y: targets, (n,) or (n, k). Give more than two classes as one-hot rows.
        kernel: the fixed kernel, on the scaled rows. The default is a Gaussian a little wider
            than the one with the lowest ρ at the start, plus a much wider one and an affine term,
            which draw distant clusters of a class together.
        batch_size: rows in a batch. A batch must be large enough to show the pattern in `y`.
        step_size: the farthest that a point moves in the first step; later steps shrink to 0.
        nugget: added to the diagonal of each Gram matrix. A small one tears classes into stripes.
    """
    check_count(steps, "steps")
    check_count(batch_size, "batch_size", minimum=2)
    check_key(key)
    check_positive(step_size, "step_size")
    check_positive(nugget, "nugget")
    x, y, schema, outputs = described_examples(x, y)
    if not is_concrete(x, y):
        raise TypeError("`x` or `y` is traced. Call `flow_points` outside `jit` and `grad`.")
    dtype = jnp.result_type(x)
    (points, shift, scale), (targets, _, _) = _normalised(x, schema), _normalised(y, outputs)
    data = jnp.asarray(points, dtype), jnp.asarray(targets, dtype)
    size, pilot_key, key = min(batch_size, len(x)), *jax.random.split(key)
    if kernel is None:
        scores = _score_lengthscales(*data, np.asarray(nugget), pilot_key, size)
        length = 1.5 * _LENGTHSCALES[np.argmin(scores)]
        terms = [Gaussian(length), Gaussian(3 * length), Polynomial(1, offset=0.5)]
        kernel = Dictionary(terms, np.sqrt([1.0, 2.0, 2.0]))
    kernel = as_kernel(kernel)
    moves = step_size * np.cos(np.pi / 2 * np.arange(steps) / steps)
    anchors, weights, history = _flow(kernel, *data, np.asarray(nugget), moves, key, size)
    if not jnp.isfinite(weights).all():
        raise ValueError(
            f"A Gram matrix plus nugget={nugget} is not positive definite in {dtype}. "
            "Raise `nugget`, or check that `kernel` is valid."
        )
    return PointFlow(kernel, anchors, weights, shift, scale, history, schema)


def _normalised(rows: Any, schema: Schema) -> tuple[Any, np.ndarray, np.ndarray]:
    """Centred rows of mean squared norm 1, with the shift and the scale."""
    shift, spreads = shift_and_scale(rows, schema.eps)
    scale = np.asarray(np.hypot.reduce(spreads) or 1.0)
    return standardised(rows, shift, scale.reshape(1)), shift, scale


@compiled
def _score_lengthscales(x: Array, y: Array, nugget: Array, key: PRNGKeyArray, size: int) -> Array:
    """The mean ρ of a Gaussian kernel at each of `_LENGTHSCALES`, on the same batches."""

    def on_batch(key: PRNGKeyArray) -> Array:
        rows = shuffled_rows(jax.random.bits(key, (), np.uint32), len(x), size)
        return lax.map(lambda s: rho(Gaussian(s), x[rows], y[rows], nugget=nugget), _LENGTHSCALES)

    return lax.map(on_batch, jax.random.split(key, _PILOT_BATCHES)).mean(axis=0)


@compiled
def _flow(
    kernel: Kernel, x: Array, y: Array, nugget: Array, moves: Array, key: PRNGKeyArray, size: int
) -> tuple[Array, Array, Array]:
    def step(points: Array, draw: tuple[Array, PRNGKeyArray]) -> tuple[Array, tuple[Array, ...]]:
        move, rows = draw[0], shuffled_rows(jax.random.bits(draw[1], (), np.uint32), len(x), size)
        anchors = points[rows]
        value, slope = jax.value_and_grad(rho, 1)(kernel, anchors, y[rows], nugget=nugget)
        gram = kernel(points, anchors)
        weights = -Cholesky().factor(gram[rows], jnp.asarray(nugget, x.dtype)).solve(slope)
        field = matmul(gram, weights)
        farthest = jnp.linalg.norm(field, axis=1).max()
        rate = move / jnp.where(farthest == 0, 1, farthest)
        return points + rate * field, (anchors, rate * weights, value)

    draws = jnp.asarray(moves, x.dtype), jax.random.split(key, len(moves))
    return lax.scan(step, x, draws)[1]  # type: ignore[return-value]


@compiled
def _carry(
    kernel: Kernel, anchors: Array, weights: Array, taken: Array, x: Array
) -> tuple[Array, Array]:
    @jax.checkpoint
    def step(rows: Array, move: tuple[Array, Array, Array]) -> tuple[Array, None]:
        anchors, weights, taken = move
        return jnp.where(taken, rows + matmul(kernel(rows, anchors), weights), rows), None

    count = max(1, -(-len(x) // _CHUNK))
    padded = jnp.pad(x.astype(anchors.dtype), ((0, -len(x) % count), (0, 0)))
    chunks = padded.reshape(count, len(padded) // count, x.shape[1])
    moved = lax.map(lambda rows: lax.scan(step, rows, (anchors, weights, taken))[0], chunks)
    moved = moved.reshape(padded.shape)[: len(x)]
    return moved, jnp.isfinite(moved).all()
