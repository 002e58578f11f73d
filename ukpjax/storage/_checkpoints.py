"""Training that survives being killed."""

import hashlib
import inspect
import json
import os
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from ukpjax._door import as_floats, check_count
from ukpjax._learn.training import Learned, learn_kernel
from ukpjax._progress import progress_bar
from ukpjax.kernels import Kernel
from ukpjax.kernels._base import as_kernel
from ukpjax.storage._description import Writer
from ukpjax.storage._files import PathLike, load, read_metadata, save

_OPENING = 4  # Steps repeated on resuming, which tell optimisers and losses apart.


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
    different run is refused and left as it is.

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

    def advance(learned: Learned | None, count: int) -> Learned:
        return learn_kernel(kernel, x, y, key=key, pause=count, resume=learned, **options)

    learned = None
    if os.path.exists(path):
        saved = read_metadata(path).get("run", {})
        differs = [f"`{name}`" for name in run if saved.get(name) != run[name]]
        if not differs:
            learned = load(path, template=kernel)
            opening = np.asarray(learned.history)[:_OPENING]
            again = advance(None, len(opening)).history
            if not np.allclose(again, opening, rtol=1e-3, atol=0, equal_nan=True):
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
                save(path, learned, metadata={"run": run})
            bar.update(len(learned.history) - done)
            done = len(learned.history)
    return learned


def _digest(value: Any) -> str:
    writer = Writer()
    digest = hashlib.sha256(json.dumps(writer.describe(value)).encode())
    for array in writer.tensors.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
