"""The Kernel Flows training loop."""

import warnings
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
    is_concrete,
)
from ukpjax._learn.losses import NUGGET, Loss, Scalar, rho
from ukpjax._learn.step import ADAM, FlowState, Optimizer, check_penalty, descend, flow_init
from ukpjax._learn.units import without_offset
from ukpjax._linalg.batching import spread
from ukpjax._progress import progress_bar
from ukpjax.kernels._base import Kernel, as_kernel

# One compiled program runs any number of steps up to this, so `steps` never causes a compilation.
_LONGEST_RUN = 1024
_PROGRESS_UPDATES = 50


class Learned(eqx.Module):
    """What `learn_kernel` returns.

    Attributes:
        kernel: The trained kernel. A dropped term keeps its place, with θ exactly 0.
        nugget: The nugget that training ended with.
        history: The loss before each step taken so far, without the penalty.
        state: Where training stands.
    """

    kernel: Kernel
    nugget: Float[Array, ""]
    history: Float[Array, " steps"]
    state: FlowState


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
    if start > steps:
        raise ValueError(f"`resume` has taken {start} steps. `steps` must count those too.")
    stop = min(steps, start + counts["pause"])
    stride = min(_LONGEST_RUN, -(-steps // _PROGRESS_UPDATES)) if progress else _LONGEST_RUN
    shape = (batches, min(batch_size, len(x)))
    x = without_offset(x, kernel)
    data = jnp.asarray(x), jnp.asarray(y), key, jnp.asarray(l1), jnp.asarray(nugget)
    with progress_bar(stop - start, "learn_kernel", progress) as bar:
        for first in range(start, stop, stride):
            count = min(stride, stop - first)
            span = np.array([first, count, steps // 4], np.int32)
            state, values = _run(state, *data, span, shape, optimizer, loss, mesh)
            history.append(np.asarray(values)[:count] if is_concrete(values) else values[:count])
            bar.update(count)
    return _conclude(state, state.growth * data[-1], history)


@eqx.filter_jit
def _run(
    state: FlowState,
    x: Array,
    y: Array,
    key: PRNGKeyArray,
    l1: Array,
    nugget: Array,
    span: Int[AnyArray, "3"],
    shape: tuple[int, int],
    optimizer: Optimizer,
    loss: Loss,
    mesh: Mesh | None,
) -> tuple[FlowState, Array]:
    first, count, warm_up = span
    arrays, static = eqx.partition(state, eqx.is_array)

    def step(i: Array, carry: tuple[FlowState, Array]) -> tuple[FlowState, Array]:
        # The largest of n uniform draws pick distinct rows in random order, without a full sort.
        draws = jax.random.uniform(
            jax.random.fold_in(key, first + i), (shape[0], len(x)), jnp.float32
        )
        rows = jax.lax.top_k(draws, shape[1])[1]
        state, value = descend(
            eqx.combine(carry[0], static),
            lambda kernel, grown: _mean_loss(loss, kernel, x[rows], y[rows], grown, mesh),
            optimizer,
            jnp.where(first + i < warm_up, 0, l1),
            nugget,
        )
        return eqx.filter(state, eqx.is_array), carry[1].at[i].set(value)

    arrays, values = jax.lax.fori_loop(0, count, step, (arrays, jnp.zeros(_LONGEST_RUN)))
    return eqx.combine(arrays, static), values


def _mean_loss(
    loss: Loss, kernel: Kernel, x: Array, y: Array, nugget: Array, mesh: Mesh | None
) -> Scalar:
    """The mean loss over the batches along the first axis of `x` and `y`."""

    def each(batches: tuple[Array, Array], shared: tuple[Kernel, Array]) -> Array:
        def of_batch(batch: tuple[Array, ...]) -> Scalar:
            return loss(shared[0], *batch, nugget=shared[1])

        if len(batches[0]) == 1:
            return of_batch((batches[0][0], batches[1][0]))[None]
        return jax.lax.map(of_batch, batches)

    return jnp.mean(spread(each, (x, y), (kernel, nugget), mesh))


def _conclude(state: FlowState, nugget: Array, pieces: list[Any]) -> Learned:
    if not is_concrete(state):
        return Learned(state.kernel, nugget, jnp.concatenate(pieces), state)
    history = np.concatenate(pieces)
    if not np.isfinite(history).any():
        raise ValueError(
            "The loss was not finite on any batch, so no Gram matrix was positive definite. "
            "Raise `nugget`, standardise x, or check that the kernel is valid."
        )
    if failures := int(state.failures):
        warnings.warn(
            f"Training diverged on {failures} of {len(history)} steps, which were undone; the "
            "result is the last good kernel. Lower the learning rate or raise `nugget`.",
            RuntimeWarning,
            stacklevel=3,
        )
    return Learned(
        state.last_good if failures else state.kernel, nugget, jnp.asarray(history), state
    )
