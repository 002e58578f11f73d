"""Sparse Kernel Flows on random batches, for as many steps as the user asks."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ukpjax._door import as_examples, is_concrete, warn
from ukpjax._door.options import check_count, check_key, check_loss, check_mesh, check_not_negative
from ukpjax._flows.loop import Plan, shuffled_rows, train
from ukpjax._flows.losses import NUGGET, Loss, Scalar, rho
from ukpjax._flows.proximal import Optimizer
from ukpjax._flows.step import ADAM, FlowState, Step, check_penalty, flow_init, resumed
from ukpjax._flows.units import as_scalar, without_offset
from ukpjax._linalg.batching import batch_map, spread
from ukpjax._linalg.programs import compiled
from ukpjax._progress import progress_bar
from ukpjax._pytrees import Stored
from ukpjax.kernels._base import Kernel, as_kernel
from ukpjax.kernels._units import step_factors

_PROGRESS_UPDATES = 50
_UNREAD = 10_000  # The most steps whose losses wait on the device.


class Learned(Stored):
    """What `learn_kernel` returns.

    Attributes:
        kernel: The trained kernel. A dropped term keeps its place, with θ exactly 0.
        nugget: The nugget that training ended with.
        history: The loss before each step taken so far, without the penalty; infinite if it failed.
    """

    kernel: Kernel
    nugget: Float[Array, ""]
    history: Float[Array, " steps"]
    state: FlowState
    # A stored run goes on as it began: it may rank all the rows for a batch, and scale no step.
    _ranked: bool = eqx.field(static=True, default=True)
    _scaled: bool = eqx.field(static=True, default=False)


def learn_kernel(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    key: PRNGKeyArray,
    l1: ArrayLike = 0.0,
    optimizer: Optimizer = ADAM,
    steps: int = 300,
    batch_size: int = 256,
    nugget: ArrayLike = NUGGET,
    loss: Loss = rho,
    batches: int = 1,
    mesh: Mesh | None = None,
    progress: bool = False,
    pause: int | None = None,
    resume: Learned | None = None,
) -> Learned:
    """Train a kernel by Sparse Kernel Flows: minimise ρ + l1·‖θ‖₁ on random batches.

    This loops `flow_step` on the device, on the data as they come. The first quarter of the steps
    has no penalty. It works under `jit`, `vmap` and `grad`. If steps diverge, it warns and gives
    the last good kernel.

    Args:
        kernel: Where to start. Every parameter that is not frozen is trained.
        l1: Each step soft-thresholds a `Dictionary`'s θ by `l1` times the learning rate.
        optimizer: Any optax optimiser; Adam at a rate of 0.03 by default.
        nugget: Added to each Gram matrix's diagonal. It may rise, up to 1, as θ is rescaled.
        loss: A function `(kernel, x, y, *, nugget)`, such as those in `ukpjax.losses`.
        batches: How many batches, each with its own half, a step averages over.
        mesh: Devices to share each step's `batches` among. The result does not depend on it.
        pause: Return after this many more of the `steps`, even if the run is unfinished.
        resume: A paused result to go on from. With the same other arguments, the run ends
            as an unbroken one does: exactly on a CPU, and to within rounding on an accelerator.
    """
    kernel = as_kernel(kernel)._for_rows(x)
    x, y = as_examples(x, y)
    check_key(key)
    check_loss(loss)
    check_penalty(l1, kernel)
    check_not_negative(nugget, "nugget")
    counts = {"steps": steps, "batches": batches, "pause": steps if pause is None else pause}
    for name, count in counts.items():
        check_count(count, name)
    check_count(batch_size, "batch_size", minimum=2)
    check_mesh(mesh)

    if resume is None:
        state, history = flow_init(kernel, optimizer=optimizer), []
        resume = Learned(kernel, as_scalar(nugget), as_scalar(np.zeros(0)), state, False, True)
    else:
        state, history = resumed(resume.state, optimizer), [resume.history]
    if (start := len(resume.history)) > steps:
        raise ValueError(f"`resume` has taken {start} steps. `steps` must count those too.")
    stop, shape = min(steps, start + counts["pause"]), (batches, min(batch_size, len(x)))
    stride = min(_UNREAD, -(-steps // _PROGRESS_UPDATES)) if progress else _UNREAD
    arrays = without_offset(x, kernel), y, as_scalar(l1), as_scalar(nugget), np.int32(steps // 4)
    x, y, l1, nugget, quarter = jax.device_put(arrays)
    factors = _factors(kernel, x) if resume._scaled else None
    settings: Any = x, y, key, l1, nugget, quarter, factors, loss, shape, resume._ranked, mesh
    with progress_bar(stop - start, "learn_kernel", progress) as bar:
        for first in range(start, stop, stride):
            span = range(first, min(first + stride, stop))
            plan = _Batches(jax.device_put(np.int32(span.stop)), *settings)
            state, values = train(state, plan, span, optimizer, None, recorded=True)
            history.append(values)
            bar.update(len(span))
    return _concluded(resume, state, nugget, history)


_factors = compiled(step_factors)


class _Batches(Plan):
    x: Array
    y: Array
    key: PRNGKeyArray
    l1: Array
    nugget: Array
    warm_up: Array
    factors: PyTree
    loss: Loss
    shape: tuple[int, int]
    ranked: bool
    mesh: Mesh | None

    def rows(self, i: Array) -> Array:
        key, n, (count, size) = jax.random.fold_in(self.key, i), len(self.x), self.shape
        if self.ranked:
            return jax.lax.top_k(jax.random.uniform(key, (count, n), jnp.float32), size)[1]
        seeds = jax.random.bits(key, (count,), np.uint32)
        return jax.vmap(lambda seed: shuffled_rows(seed, n, size))(seeds)

    def step(self, state: FlowState, i: Array, rows: Array) -> Step:
        def each(batches: tuple[Array, Array], shared: tuple[Kernel, Array]) -> Array:
            def one(x: Array, y: Array) -> Scalar:
                return self.loss(shared[0], x, y, nugget=shared[1])

            return batch_map(one, *batches, entries=rows.shape[1] ** 2)

        def mean_loss(kernel: Kernel, nugget: Array) -> Scalar:
            return jnp.mean(spread(each, (self.x[rows], self.y[rows]), (kernel, nugget), self.mesh))

        return Step(mean_loss, self.nugget, jnp.where(i < self.warm_up, 0, self.l1), self.factors)


def _concluded(begun: Learned, state: FlowState, nugget: Any, pieces: list[Any]) -> Learned:
    if not is_concrete(state, nugget):
        traced = state.kernel, nugget * state.growth, jnp.concatenate(pieces), state
        return Learned(*traced, begun._ranked, begun._scaled)
    history = np.concatenate(jax.device_get(pieces))
    if not np.isfinite(history).any():
        raise ValueError(
            "The loss was not finite on any batch, so no Gram matrix was positive definite. "
            "Raise `nugget`, standardise x, or check that the kernel is valid."
        )
    if failures := int(jax.device_get(state.failures)):
        warn(
            f"Training diverged on {failures} of {len(history)} steps, which were undone; the "
            "result is the last good kernel. Lower the learning rate or raise `nugget`.",
            RuntimeWarning,
        )
    kernel = state.last_good if failures else state.kernel
    nugget = jax.device_put(np.multiply(*jax.device_get((nugget, state.growth))))
    return Learned(kernel, nugget, jax.device_put(history), state, begun._ranked, begun._scaled)
