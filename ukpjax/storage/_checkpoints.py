"""Training that survives being killed."""

import hashlib
import inspect
import json
import os
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ukpjax._door import as_floats, check_count
from ukpjax._flows.proximal import Optimizer, propose
from ukpjax._flows.step import flow_init
from ukpjax._flows.training import Learned, learn_kernel
from ukpjax._linalg.programs import compiled
from ukpjax._progress import progress_bar
from ukpjax.kernels import Kernel, trainable
from ukpjax.kernels._base import as_kernel
from ukpjax.storage._description import Writer
from ukpjax.storage._files import PathLike, load, read_metadata, save

_OPENING = 4  # Steps repeated on resuming, which tell losses apart.
_STRETCHES = 64  # Of the run, over each of which the optimiser's response is summed.


def learn_with_checkpoints(
    kernel: Kernel,
    x: Float[ArrayLike, "n ..."],
    y: Float[ArrayLike, "n ..."],
    *,
    key: PRNGKeyArray,
    path: PathLike,
    every: int = 100,
    progress: bool = False,
    **options: Any,
) -> Learned:
    """`learn_kernel`, saved to `path` as it goes. The same call again resumes from that file.

    However often it is interrupted, the run ends with the result of `learn_kernel`. A file from a
    different run is refused and left as it is. Optimisers are told apart by how they respond to
    the same made-up gradients over all `steps`, and losses by the first four steps.

    Args:
        kernel, x, y, key, progress: as in `learn_kernel`.
        path: the checkpoint, which `load` reads too. With several processes, all must see it.
        every: steps between saves.
        options: further arguments of `learn_kernel`, other than `pause` and `resume`.
    """
    check_count(every, "every")
    if reserved := {"pause", "resume"} & set(options):
        raise TypeError(f"`{min(reserved)}` is set from the checkpoint. Leave it out.")
    kernel = as_kernel(kernel)
    call = inspect.signature(learn_kernel).bind(kernel, x, y, key=key, **options)
    call.apply_defaults()
    given = call.arguments
    run = {name: _digest(given[name]) for name in ("kernel", "key")}
    for name in ("x", "y", "steps", "l1", "nugget", "batch_size", "batches"):
        run[name] = _digest(np.asarray(as_floats(given[name], name), np.float64))

    start = flow_init(kernel, optimizer=given["optimizer"])
    check_count(given["steps"], "steps")
    response = _response(start.kernel, start._moments, given["optimizer"], np.array(given["steps"]))
    response = np.nan_to_num(jax.device_get(response))

    def advance(learned: Learned | None, count: int) -> Learned:
        return learn_kernel(kernel, x, y, key=key, pause=count, resume=learned, **options)

    learned = None
    if os.path.exists(path):
        metadata = read_metadata(path)
        saved = metadata.get("run", {})
        differs = [f"`{name}`" for name in run if saved.get(name) != run[name]]
        # A file of format 1 holds no response, and is judged by its opening alone.
        if not np.allclose(metadata.get("response", response), response, rtol=1e-4, atol=0):
            differs.append("`optimizer` or schedule")
        if not differs:
            learned = load(path, template=kernel)
            opening = np.nan_to_num(learned.history[:_OPENING], nan=np.inf, posinf=np.inf)
            unbegun = Learned(
                start.kernel, learned.nugget, opening[:0], start, learned._ranked, learned._scaled
            )
            if not np.allclose(advance(unbegun, len(opening)).history, opening, rtol=1e-3, atol=0):
                differs = ["`optimizer` or `loss`"]
        if differs:
            what = f"comes from a run with another {differs[0]}" if saved else "is no checkpoint"
            raise ValueError(f"{path} {what}. Choose another `path`, or delete the file.")

    done = 0 if learned is None else len(learned.history)
    with progress_bar(given["steps"], "learn_kernel", progress) as bar:
        bar.update(done)
        while learned is None or done < given["steps"]:
            learned = advance(learned, every)
            if jax.process_index() == 0:
                save(path, learned, metadata={"run": run, "response": response.tolist()})
            bar.update(len(learned.history) - done)
            done = len(learned.history)
    return learned


@compiled
def _response(kernel: Kernel, moments: tuple, optimizer: Optimizer, steps: Any) -> Array:
    """The size of the optimiser's updates in each stretch of a run on made-up gradients.

    An optimiser is a pair of closures, with nothing to compare. These gradients change in sign,
    and in size from 1e-4 to 100, so that rates, schedules, momenta, decay and clips all show.
    """
    params = eqx.filter(kernel, trainable(kernel))

    def step(i: Array, carry: tuple[tuple, Array]) -> tuple[tuple, Array]:
        slope = (1 + 2 * jnp.cos(i)) * 10 ** (3 * jnp.sin(0.7 * i) - 1)

        def bowl(there: Any) -> Array:
            pairs = zip(jax.tree.leaves(there), jax.tree.leaves(params), strict=True)
            return sum((jnp.sum((a - b + slope) ** 2) / 2 for a, b in pairs), jnp.zeros(()))

        _, updates, moments = propose(bowl, params, optimizer, carry[0])
        size = sum(jnp.abs(update).mean() for update in jax.tree.leaves(updates))
        return moments, carry[1].at[i // -(-steps // _STRETCHES)].add(size)

    return jax.lax.fori_loop(0, steps, step, (moments, jnp.zeros(_STRETCHES)))[1]


def _digest(value: Any) -> str:
    writer = Writer()
    digest = hashlib.sha256(json.dumps(writer.describe(value)).encode())
    for array in writer.tensors.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
