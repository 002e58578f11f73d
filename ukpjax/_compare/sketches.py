"""Sketch the smoother of Nyström features from sums over rows.

With features F, the smoother is `H = F (FᵀF + nλI)⁻¹ Fᵀ`, so `Pᵀ H Q` needs only `FᵀF`, `PᵀF` and
`QᵀF`. Here P and Q add each row, with a random sign, to one of `BLOCKS · side` buckets. That costs
no matrix product, so there can be many buckets, and the error of a sketch falls with their number.
`Pᵀ H Q` is then too large to keep. A Hadamard transform spreads every bucket over all the blocks,
after which each diagonal block is by itself an unbiased sketch of H, and only those are kept.

The buckets, the signs and the transform are part of the file format.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from ukpjax._linalg.factorisations import cholesky, solve_triangular
from ukpjax._linalg.hashing import index_hash
from ukpjax._linalg.products import matmul
from ukpjax.kernels import Kernel

BLOCKS = 64
TAIL_BLOCKS = 8  # Enough for an error bar.


class Sums(NamedTuple):
    """Sums over rows. A row's residual is the part of `k(x, x)` that its features miss."""

    moments: Float[Array, "m m"]  # FᵀF
    left: Float[Array, "buckets m"]  # PᵀF
    right: Float[Array, "buckets m"]  # QᵀF
    residuals: Float[Array, " buckets"]  # Pᵀ residuals
    residual: Float[Array, ""]


def placement(
    start: int, count: int, *, buckets: int, seed: int
) -> tuple[Int[np.ndarray, "count 2"], Float[np.ndarray, "count 2"]]:
    """The bucket and the sign, in P and in Q, of `count` rows from index `start`.

    Each run of `buckets` rows is dealt one to a bucket, so up to that many rows never collide.
    """
    first, last = start // buckets, (start + count - 1) // buckets
    indices = np.arange(first * buckets, (last + 1) * buckets)
    wanted = slice(start - first * buckets, start - first * buckets + count)
    places, signs = [], []
    for side in range(2):
        order = index_hash(indices, seed=seed, stream=1 + side).reshape(-1, buckets).argsort(axis=1)
        places.append(order.ravel()[wanted])
        signs.append(np.where(index_hash(indices[wanted], seed=seed, stream=3 + side) >> 63, -1, 1))
    return np.stack(places, axis=1).astype(np.int32), np.stack(signs, axis=1).astype(np.float32)


def sum_rows(
    kernel: Kernel,
    landmarks: Float[np.ndarray, "m width"],
    whitener: Float[Array, "m m"],
    chunks: Iterable[Float[np.ndarray, "_ width"]],
    *,
    buckets: int,
    seed: int,
    mesh: Mesh | None,
) -> Sums:
    """Add up the chunks. Each device keeps sums of its own, which meet once, at the end."""
    devices, m, dtype = 1 if mesh is None else mesh.size, len(landmarks), landmarks.dtype

    def place(x: Any, split: bool = True) -> Any:
        if mesh is None:
            return jax.device_put(x)
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names) if split else PartitionSpec())
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    whitener = place(whitener, split=False)
    basis = jax.tree.map(
        lambda x: place(x, split=False) if eqx.is_array(x) else x, (kernel, landmarks)
    )
    shapes = [(m, m), (buckets, m), (buckets, m), (buckets,), ()]
    sums = Sums(*(place(np.zeros((devices, *shape), dtype)) for shape in shapes))
    start, height = 0, 0
    for chunk in chunks:
        # Every chunk is padded to the shape of the first, with real rows whose sign is 0.
        height = height or -(-len(chunk) // devices) * devices
        places, signs = placement(start, height, buckets=buckets, seed=seed)
        signs[len(chunk) :] = 0
        rows = chunk if len(chunk) == height else np.resize(chunk, (height, chunk.shape[1]))
        # Waiting here keeps one chunk in flight while the next is read, and no more.
        jax.block_until_ready(sums)
        columns = _kernel_columns(basis, place(rows), mesh)
        sums = _add(sums, whitener, (*columns, place(places), place(signs.astype(dtype))), mesh)
        start += len(chunk)
    if mesh is not None:
        sums = _across_devices(sums, mesh)
    return jax.tree.map(lambda x: np.asarray(x)[0], sums)


def _by_rows(function: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    """`function(shared, split)` on each device's share of the leading axis of `split`."""
    if mesh is None:
        return function
    split = PartitionSpec(mesh.axis_names)
    specs = (PartitionSpec(), split)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)


@eqx.filter_jit
def _kernel_columns(basis: tuple[Kernel, Array], rows: Array, mesh: Mesh | None) -> Any:
    """The only step that sees the width, and so the only one compiled again for each model."""
    arrays, static = eqx.partition(basis, eqx.is_array)

    def on_device(arrays: Any, rows: Array) -> tuple[Array, Array]:
        kernel, landmarks = eqx.combine(arrays, static)
        return kernel(rows, landmarks), kernel.diag(rows)

    return _by_rows(on_device, mesh)(arrays, rows)


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _add(sums: Sums, whitener: Array, batch: tuple[Array, ...], mesh: Mesh | None) -> Sums:
    def on_device(whitener: Array, share: tuple[Sums, tuple[Array, ...]]) -> Sums:
        sums, (columns, diagonal, places, signs) = share
        real = jnp.abs(signs[:, 0])
        features = real[:, None] * matmul(columns, whitener)
        residuals = real * diagonal - jnp.square(features).sum(axis=1)
        return Sums(
            sums.moments + matmul(features.T, features)[None],
            sums.left.at[0, places[:, 0]].add(signs[:, :1] * features),
            sums.right.at[0, places[:, 1]].add(signs[:, 1:] * features),
            sums.residuals.at[0, places[:, 0]].add(signs[:, 0] * residuals),
            sums.residual + residuals.sum(),
        )

    return _by_rows(on_device, mesh)(whitener, (sums, batch))


@partial(jax.jit, static_argnums=1)
def _across_devices(sums: Sums, mesh: Mesh) -> Sums:
    total = partial(jax.lax.psum, axis_name=mesh.axis_names)
    split = PartitionSpec(mesh.axis_names)
    return jax.shard_map(total, mesh=mesh, in_specs=split, out_specs=PartitionSpec())(sums)


@jax.jit
def sketch(
    sums: Sums, ridge: Float[Array, ""]
) -> tuple[Float[Array, "blocks side side"], Float[Array, "tail side side"], Float[Array, ""]]:
    """The blocks at `ridge = nλ`; what the later half of the landmarks adds to them; and tr H."""
    m, dtype = len(sums.moments), sums.moments.dtype
    lower = cholesky(sums.moments + ridge * jnp.eye(m, dtype=dtype))
    index = np.arange(BLOCKS)
    hadamard = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(dtype)

    # The factor is triangular, so the first j columns here belong to the first j landmarks.
    both = solve_triangular(lower, jnp.concatenate([sums.left, sums.right]).T).T
    left, right = (
        matmul(hadamard, half.reshape(BLOCKS, -1)).reshape(BLOCKS, -1, m)
        for half in jnp.split(both, 2)
    )
    tail = matmul(left[:TAIL_BLOCKS, :, m // 2 :], right[:TAIL_BLOCKS, :, m // 2 :].mT)
    return matmul(left, right.mT), tail, jnp.square(both).sum() / 2
