"""All pairs of a measure that embeds each representation once, in blocks that fit memory."""

import abc
from collections.abc import Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.representations import row_weights
from ukpjax._door import check_running
from ukpjax._linalg.batching import batch_map, spread, stacked
from ukpjax._linalg.devices import check_memory, device_of, working_memory
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax._linalg.threads import in_shares, own_threads
from ukpjax._progress import progress_bar

_WORKSPACE = 7  # Matrices that embedding one representation holds at its peak.
_CPU_CHUNK = 2**28  # Bytes of embeddings per call on CPU, where a larger batch gains nothing.


class Measure(eqx.Module):
    """How to embed one representation, and how to compare batches of embeddings."""

    @abc.abstractmethod
    def prepare(self, x: Float[Array, "n d"], weights: Float[Array, " n"]) -> Any:
        """The step that depends on the width. Its result's shape must not."""

    def embed(self, prepared: Any, weights: Float[Array, " n"]) -> tuple[Any, Any]:
        """An embedding, and small notes to hand back to the caller."""
        return prepared, None

    def adopt(self, known: Any, weights: Float[Array, " n"]) -> tuple[Any, Any]:
        """What `embed` would give, from a `Reference`'s smoothers."""
        raise TypeError("This measure takes arrays, not a `Reference`.")

    def compare(self, e: Any, f: Any | None) -> Float[Array, "m k ..."]:
        """The symmetric measure between two batches, or within one: by default, inner products."""
        return matmul(e, (e if f is None else f).T)

    @abc.abstractmethod
    def footprint(self, n: int) -> tuple[int, int]:
        """The entries in one working matrix, and in one embedding."""

    def shared(self, n: int) -> bool:
        """Whether a CPU embeds faster with a share of the representations on each thread."""
        return False


def all_pairs(
    measure: Measure,
    whole: Comparison,
    m: int | None,
    *,
    remedy: str,
    memory_limit: float | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> tuple[Float[Array, "m k ..."], Any]:
    """The measure from the first `m` representations to the rest, or among all; and their notes.

    Two blocks of embeddings are held at a time. If the representations fill more, later blocks
    are embedded again for each earlier one.
    """
    check_running(memory_limit, mesh)
    count, same = len(whole.rows), m is None
    m = count if m is None else m
    chunk, size = _plan(measure, whole, remedy, memory_limit, mesh)
    if progress:
        chunk = min(chunk, max(-(-count // 10), 1 if mesh is None else mesh.size))
    if count <= 2 * size:
        size = count
    left = list(_runs(range(m), size))
    right = left if same else list(_runs(range(m, count), size))
    total = m + sum(len(b) for i in range(len(left)) for b in right[(i + 1) * same :])
    notes: dict[int, Any] = {}
    tiles: list[list[Any]] = []
    with progress_bar(total, "factorising", progress) as bar:

        def embedded(block: range) -> Any:
            out, notes[block.start] = _embed_block(measure, whole, block, chunk, mesh, bar)
            return out

        for i, block in enumerate(left):
            e = embedded(block)
            tiles.append([])
            for j, other in enumerate(right):
                tile = None
                if not same or j >= i:
                    tile = _compare(measure, e, None if same and j == i else embedded(other), mesh)
                tiles[i].append(jax.block_until_ready(tile))
            del e
    return _assemble(tiles, [notes[start] for start in sorted(notes)])


def least_memory(measure: Measure, n: int, dtype: Any) -> int:
    """Bytes needed with blocks of one representation."""
    matrix, stored = measure.footprint(n)
    return (_WORKSPACE * matrix + 4 * stored) * dtype.itemsize


def _plan(
    measure: Measure, whole: Comparison, remedy: str, limit: Any, mesh: Mesh | None
) -> tuple[int, int]:
    """How many representations to embed in one call, and how many make a block."""
    n, dtype, count = len(whole.rows[0]), whole.dtype, len(whole.rows)
    device = device_of(whole.rows, mesh)
    matrix, stored = (entries * dtype.itemsize for entries in measure.footprint(n))
    least = least_memory(measure, n, dtype)
    check_memory(least, f"Comparing {n:,} rows", remedy, device, limit)
    budget = max(least, working_memory(device, limit))
    devices = 1 if mesh is None else mesh.size
    if device.platform == "cpu":  # A batch runs as a loop, so its members share a workspace.
        fixed, each = _WORKSPACE * matrix, matrix + stored
        chunk = min(_CPU_CHUNK // stored, (budget - fixed) // (3 * each))
    else:
        fixed, each = 0, _WORKSPACE * matrix + stored
        chunk = budget // (3 * each)
    chunk = min(max(chunk, devices), count)
    return chunk, max(1, (budget - fixed - chunk * each) // (2 * stored))


def _runs(indices: range, longest: int) -> Iterator[range]:
    """Split evenly, so that few different shapes are compiled."""
    length = -(-len(indices) // -(-len(indices) // longest))
    return (indices[i : i + length] for i in range(0, len(indices), length))


def _embed_block(
    measure: Measure, whole: Comparison, members: range, chunk: int, mesh: Any, bar: Any
) -> Any:
    part, count = whole.among(members), len(members)
    n, mask, dtype = len(whole.rows[0]), whole.mask, whole.dtype
    runs = list(_runs(range(count), 1 if any(part.known) else chunk))
    ragged = len({x.shape for x in part.rows}) > 1
    embedded = partial(_embed, measure, mask, n, dtype, ragged, mesh)
    block, threads = None, own_threads(part, mesh) if measure.shared(n) else 1
    for run in runs:
        start = min(run.start, count - len(runs[0]))  # A short last run overlaps: one shape.
        items = list(part.rows[start : start + len(runs[0])])
        if known := part.known[start]:
            out = _adopt(measure, known, mask, n, dtype)
        else:
            if ragged:  # Only the first step is compiled for each width.
                items = [_prepare(measure, x, mask, dtype) for x in items]
            out = in_shares(embedded, items, threads)
        del items
        if len(runs) == 1:
            block = out
        else:
            block = _put(_empty(out, count) if block is None else block, out, np.int32(start))
        del out
        jax.block_until_ready(block)  # Queued calls would each hold their buffers.
        bar.update(len(run))
    return block


@partial(compiled, hurried=True)
def _prepare(measure: Measure, x: Array, mask: Any, dtype: Any) -> Any:
    return measure.prepare(x.astype(dtype), row_weights(mask, len(x), dtype))


@partial(compiled, hurried=True)
def _embed(
    measure: Measure, mask: Any, n: int, dtype: Any, ready: bool, mesh: Any, items: list[Any]
) -> Any:
    def share(batch: Any, shared: tuple[Measure, Array]) -> Any:
        measure, weights = shared

        def one(item: Any) -> Any:
            prepared = item if ready else measure.prepare(item.astype(dtype), weights)
            return measure.embed(prepared, weights)

        return batch_map(one, batch)

    return spread(share, stacked(items), (measure, row_weights(mask, n, dtype)), mesh)


@compiled
def _adopt(measure: Measure, known: Any, mask: Any, n: int, dtype: Any) -> Any:
    out = measure.adopt(known, row_weights(mask, n, dtype))
    return jax.tree.map(lambda x: x[None].astype(dtype), out)


@compiled
def _empty(like: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), like)


@partial(compiled, donate=True)
def _put(block: Any, chunk: Any, start: Any) -> Any:
    return jax.tree.map(lambda b, c: lax.dynamic_update_slice_in_dim(b, c, start, 0), block, chunk)


@partial(compiled, hurried=True)
def _compare(measure: Measure, e: Any, f: Any | None, mesh: Mesh | None) -> Array:
    if mesh is None:
        return measure.compare(e, f)
    shared = (measure, e if f is None else f)
    out = spread(lambda rows, shared: shared[0].compare(rows, shared[1]), e, shared, mesh)
    return out if f is not None else (out + jnp.swapaxes(out, 0, 1)) / 2


@compiled
def _assemble(tiles: list[list[Any]], notes: list[Any]) -> tuple[Array, Any]:
    """Join the blocks. One that is None mirrors another."""
    rows = [
        [jnp.swapaxes(tiles[j][i], 0, 1) if tile is None else tile for j, tile in enumerate(row)]
        for i, row in enumerate(tiles)
    ]
    table = jnp.concatenate([jnp.concatenate(row, axis=1) for row in rows])
    return table, jax.tree.map(lambda *x: jnp.concatenate(x), *notes)
