"""A map over a batch whose items are divided among the devices of a mesh."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec


def spread(function: Callable[[Any, Any], Any], batch: Any, shared: Any, mesh: Mesh | None) -> Any:
    """`function(batch, shared)`, with each device taking a share of the leading axis.

    Inputs and results are whole on every device, so callers see no sharding and counts need not
    divide evenly. Every result must keep the batch's leading axis.
    """
    if mesh is None:
        return function(batch, shared)
    count = len(jax.tree.leaves(batch)[0])
    share = -(-count // mesh.size)
    arrays, static = eqx.partition(shared, eqx.is_array)

    def on_device(batch: Any, arrays: Any) -> Any:
        mine = jnp.minimum(lax.axis_index(mesh.axis_names) * share + jnp.arange(share), count - 1)
        out = function(jax.tree.map(lambda x: x[mine], batch), eqx.combine(arrays, static))
        return jax.tree.map(lambda x: lax.all_gather(x, mesh.axis_names, tiled=True)[:count], out)

    whole = PartitionSpec()
    return jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(
        batch, arrays
    )
