"""Sparse Kernel Flows on random batches, for as many steps as the user asks."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ukpjax._door import (
    AnyArray,
    as_examples,
    check_count,
    check_key,
    check_loss,
    check_mesh,
    check_not_negative,
    fetched,
    is_concrete,
    warn,
)
from ukpjax._flows.loop import Step, ranked_rows, shuffled_rows, train
from ukpjax._flows.losses import NUGGET, Loss, Scalar, rho
from ukpjax._flows.step import ADAM, FlowState, Optimizer, check_penalty, flow_init
from ukpjax._flows.units import as_scalar, without_offset
from ukpjax._linalg.batching import batch_map, spread
from ukpjax._linalg.programs import compiled
from ukpjax._progress import progress_bar
from ukpjax._pytrees import Stored
from ukpjax.kernels._base import Kernel, as_kernel

# One compiled program runs any number of steps up to this, so `steps` never causes a compilation.
_LONGEST_RUN = 1024
_PROGRESS_UPDATES = 50
_MOST_RANKED = 4096  # Rows among which ranking all of them to draw a batch costs next to nothing.


class Learned(Stored):
    """What `learn_kernel` returns.

    Attributes:
        kernel: The trained kernel. A dropped term keeps its place, with θ exactly 0.
        nugget: The nugget that training ended with.
        history: The loss before each step taken so far, without the penalty; infinite if it failed.
        state: Where training stands.
    """

    kernel: Kernel
    nugget: Float[Array, ""]
    history: Float[Array, " steps"]
    state: FlowState
    # Whether batches come from `ranked_rows`, as those of every run stored in format 1 do.
    _ranked: bool = eqx.field(static=True, default=True)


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

    This loops `flow_step` on the device. The first quarter of the steps has no penalty, because
    a dropped term never returns. The data are used as they come: standardise them, or use `fit`.

    Args:
        kernel: Where to start. Every parameter that is not frozen is trained.
        x: Inputs, one row each.
        y: Targets, (n,) or (n, k).
        key: Decides the batches.
        l1: Each step soft-thresholds θ by `l1` times the optimiser's learning rate. With Adam,
            useful values run from about 0.03 to 0.3. It needs a `Dictionary` to act on.
        optimizer: Any optax optimiser; Adam at a rate of 0.03 by default. Each new optimiser
            object is compiled anew, so build it once outside a loop.
        steps: The length of the whole run.
        batch_size: Rows in a batch, or all of them if there are fewer.
        nugget: Added to the diagonal of each Gram matrix. With a dictionary it may rise, up to 1,
            as θ is rescaled.
        loss: A function `(kernel, x, y, *, nugget)`, such as those in `ukpjax.losses`.
        batches: How many batches, each with its own half, a step averages over.
        mesh: Devices to share each step's `batches` among. The result does not depend on it.
        progress: Show a progress bar.
        pause: Return after this many more steps, even if the run is unfinished.
        resume: A paused result to go on from. With the same other arguments, the run ends
            exactly as an unbroken one does.

    Warns:
        RuntimeWarning: If some steps diverged. The result then holds the last good kernel.
    """
    x, y = as_examples(x, y)
    check_key(key)
    check_loss(loss)
    kernel = as_kernel(kernel)
    check_penalty(l1, kernel)
    check_not_negative(nugget, "nugget")
    counts = {"steps": steps, "batches": batches, "pause": steps if pause is None else pause}
    for name, count in counts.items():
        check_count(count, name)
    check_count(batch_size, "batch_size", minimum=2)
    check_mesh(mesh)

    state = flow_init(kernel, optimizer=optimizer) if resume is None else resume.state
    history: list[Any] = [] if resume is None else [resume.history]
    start = 0 if resume is None else len(resume.history)
    ranked = len(x) <= _MOST_RANKED if resume is None else resume._ranked
    if start > steps:
        raise ValueError(f"`resume` has taken {start} steps. `steps` must count those too.")
    stop = min(steps, start + counts["pause"])
    stride = min(_LONGEST_RUN, -(-steps // _PROGRESS_UPDATES)) if progress else _LONGEST_RUN
    shape = (batches, min(batch_size, len(x)))
    x = without_offset(x, kernel)
    x, y = jax.device_put((x, y))
    data = x, y, key, as_scalar(l1), as_scalar(nugget)
    with progress_bar(stop - start, "learn_kernel", progress) as bar:
        for first in range(start, stop, stride) or [start]:
            count = min(stride, stop - first)
            span = np.array([first, count, steps // 4], np.int32)
            state, values, grown = _run(state, *data, span, shape, ranked, optimizer, loss, mesh)
            history.append(fetched(values)[:count])
            bar.update(count)
    return _conclude(state, grown, history, ranked)


@compiled
def _run(
    state: FlowState,
    x: Array,
    y: Array,
    key: PRNGKeyArray,
    l1: Array,
    nugget: Array,
    span: Int[AnyArray, "3"],
    shape: tuple[int, int],
    ranked: bool,
    optimizer: Optimizer,
    loss: Loss,
    mesh: Mesh | None,
) -> tuple[FlowState, Array, Array]:
    first, count, warm_up = span

    def step(i: Array) -> Step:
        own = jax.random.fold_in(key, first + i)
        if ranked:
            rows = ranked_rows(own, len(x), shape)
        else:
            seeds = jax.random.bits(own, shape[:1], np.uint32)
            rows = jax.vmap(lambda seed: shuffled_rows(seed, len(x), shape[1]))(seeds)
        return Step(
            lambda kernel, grown: _mean_loss(loss, kernel, x[rows], y[rows], grown, mesh),
            jnp.where(first + i < warm_up, 0, l1),
        )

    state, values = train(state, step, count, optimizer, nugget, recorded=_LONGEST_RUN)
    return state, values, state.growth * nugget


def _mean_loss(
    loss: Loss, kernel: Kernel, x: Array, y: Array, nugget: Array, mesh: Mesh | None
) -> Scalar:
    """The mean loss over the batches along the first axis of `x` and `y`."""

    def each(batches: tuple[Array, Array], shared: tuple[Kernel, Array]) -> Array:
        return batch_map(
            lambda x, y: loss(shared[0], x, y, nugget=shared[1]), *batches, entries=x.shape[1] ** 2
        )

    return jnp.mean(spread(each, (x, y), (kernel, nugget), mesh))


def _conclude(state: FlowState, nugget: Array, pieces: list[Any], ranked: bool) -> Learned:
    if not is_concrete(state):
        return Learned(state.kernel, nugget, jnp.concatenate(pieces), state, ranked)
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
    return Learned(kernel, nugget, jax.device_put(history), state, ranked)
