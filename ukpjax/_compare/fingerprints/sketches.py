"""Sketch the smoother of Nyström features from sums over rows.

With features F, the smoother is `H = F (FᵀF + nλI)⁻¹ Fᵀ`, so `Pᵀ H Q` needs only `FᵀF`, `PᵀF` and
`QᵀF`. Here P and Q add each row, with a random sign, to one of `BLOCKS · side` buckets. That costs
no matrix product, so there can be many buckets, and the error of a sketch falls with their number.
`Pᵀ H Q` is then too large to keep. A Hadamard transform spreads every bucket over all the blocks,
after which each diagonal block is by itself an unbiased sketch of H, and only those are kept.

The buckets, the signs and the transform are part of the file format.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from ukpjax._linalg.batching import batch_map, member
from ukpjax._linalg.hashing import index_hash
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax.kernels import Kernel
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.features import inverse_root, nystrom_features

BLOCKS = 64
TAIL_BLOCKS = 8  # Enough for an error bar.


class Sums(NamedTuple):
    """Sums over rows. A row's residual is the part of `k(x, x)` that its features miss."""

    moments: Float[Array, "m m"]  # FᵀF
    columns: Float[Array, " m"]  # Fᵀ1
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


class Summing:
    """Adds up chunks of rows. Each device keeps sums of its own, which meet at the end."""

    def __init__(
        self, kernel: Kernel, landmarks: Array, basis: Array, buckets: int, seed: int, mesh: Any
    ) -> None:
        self._mesh, self._start = mesh, 0
        self._placement = partial(placement, buckets=buckets, seed=seed)
        self._shared = jax.tree.map(partial(self._place, split=False), (kernel, landmarks, basis))
        devices = 1 if mesh is None else mesh.size
        self._sums = jax.tree.map(self._place, _zeros(basis, buckets, devices))

    def _place(self, x: Any, split: bool = True) -> Any:
        if (mesh := self._mesh) is None or not eqx.is_array(x):
            return x
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names) if split else PartitionSpec())
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    def add(self, rows: Float[Array, "height width"], count: int) -> None:
        places, signs = self._placement(self._start, len(rows))
        signs[count:] = 0  # Padding.
        # Waiting here keeps one chunk in flight while the next is read, and no more.
        jax.block_until_ready(self._sums)
        features = _features(self._shared, self._place(rows), self._mesh)
        self._sums = _add(self._sums, (*features, *map(self._place, (places, signs))), self._mesh)
        self._start += count

    def total(self) -> Sums:
        return _total(self._sums, self._mesh)


def _by_rows(function: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    """`function(shared, split)` on each device's share of the leading axis of `split`."""
    if mesh is None:
        return function
    split = PartitionSpec(mesh.axis_names)
    specs = (PartitionSpec(), split)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)


@compiled
def _zeros(basis: Array, buckets: int, devices: int) -> Sums:
    m = len(basis)
    shapes = [(m, m), (m,), (buckets, m), (buckets, m), (buckets,), ()]
    return Sums(*(jnp.zeros((devices, *shape), basis.dtype) for shape in shapes))


@compiled
def _features(shared: tuple[Kernel, Array, Array], rows: Array, mesh: Mesh | None) -> Any:
    """The only step that sees the width, and so the only one compiled again for each model."""
    arrays, static = eqx.partition(shared, eqx.is_array)

    def on_device(arrays: Any, rows: Array) -> tuple[Array, Array]:
        kernel, landmarks, basis = eqx.combine(arrays, static)
        gram = Gram(kernel, rows)
        return nystrom_features(gram, landmarks, basis), gram.diagonal()

    return _by_rows(on_device, mesh)(arrays, rows)


@partial(compiled, donate=True)
def _add(sums: Sums, batch: tuple[Array, ...], mesh: Mesh | None) -> Sums:
    def on_device(_: None, share: tuple[Sums, tuple[Array, ...]]) -> Sums:
        sums, (features, diagonal, places, signs) = share
        signs = signs.astype(sums.moments.dtype)
        real = jnp.abs(signs[:, 0])
        features = real[:, None] * features.astype(signs.dtype)
        residuals = real * diagonal.astype(signs.dtype) - jnp.square(features).sum(axis=1)
        return Sums(
            sums.moments + matmul(features.T, features)[None],
            sums.columns + features.sum(axis=0)[None],
            sums.left.at[0, places[:, 0]].add(signs[:, :1] * features),
            sums.right.at[0, places[:, 1]].add(signs[:, 1:] * features),
            sums.residuals.at[0, places[:, 0]].add(signs[:, 0] * residuals),
            sums.residual + residuals.sum(),
        )

    return _by_rows(on_device, mesh)(None, (sums, batch))


@compiled
def _total(sums: Sums, mesh: Mesh | None) -> Sums:
    if mesh is None:
        return member(sums, 0)

    def total(sums: Sums) -> Sums:
        return jax.lax.psum(member(sums, 0), mesh.axis_names)

    split = PartitionSpec(mesh.axis_names)
    return jax.shard_map(total, mesh=mesh, in_specs=split, out_specs=PartitionSpec())(sums)


@compiled
def sketches(sums: Sums, ridges: Float[Array, " L"]) -> tuple[Any, Float[Array, ""]]:
    """`_sketch` at each `ridge = nλ`; and how much of `tr K` the later landmarks took up."""
    m = len(sums.moments)
    each = batch_map(partial(_sketch, sums), ridges, entries=2 * sums.left.size)
    return each, jnp.diagonal(sums.moments)[m // 2 :].sum()


def _sketch(sums: Sums, ridge: Float[Array, ""]) -> tuple[Array, Array, Float[Array, " 3"]]:
    """The blocks; what the later half of the landmarks adds to them; and tr H, 1ᵀH1 and ‖H‖²."""
    m, dtype = len(sums.moments), sums.moments.dtype
    index = np.arange(BLOCKS)
    hadamard = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(dtype)

    # The factor is triangular, so the first j columns here belong to the first j landmarks.
    root = inverse_root(sums.moments, ridge)
    both = matmul(jnp.concatenate([sums.left, sums.right]), root)
    left, right = (
        matmul(hadamard, half.reshape(BLOCKS, -1)).reshape(BLOCKS, -1, m)
        for half in jnp.split(both, 2)
    )
    tail = matmul(left[:TAIL_BLOCKS, :, m // 2 :], right[:TAIL_BLOCKS, :, m // 2 :].mT)
    small = matmul(root.T, matmul(sums.moments, root))  # It has the eigenvalues of H.
    squares = [jnp.square(x).sum() for x in (matmul(sums.columns, root), small)]
    return matmul(left, right.mT), tail, jnp.stack([jnp.trace(small), *squares])
