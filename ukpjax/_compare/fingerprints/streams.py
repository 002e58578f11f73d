"""Read a representation twice, a bounded chunk at a time, however its rows are batched.

Chunks are measured and scaled on the device. Batches that start there stay there.
"""

import math
import mmap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._compare.representations import least_row
from ukpjax._door import AnyArray, as_rows, is_concrete
from ukpjax._linalg.hashing import index_hash
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax._progress import progress_bar

_CHUNK_VALUES = 2**23  # Wide rows come in fewer at a time.
_CHUNK_ROWS = (64, 2048)  # Fewest and most for one device.
_DRIFT = 1e-4  # A model's forward pass may round differently each time; this much is no change.

_REPEATABLE = (
    "A stream is read twice, so each call of `rep` must start a fresh iterator over the same rows "
    "in the same order: turn off shuffling, augmentation and dropout."
)


class Chunk(NamedTuple):
    """Rows as `origin + unit · values`, for one early row `origin`. Zeros pad them."""

    values: Float[Array, "height width"]
    unit: Float[np.ndarray, "..."]  # One for all, or (height, 1).
    length: int


class _Summary(NamedTuple):
    """Of a chunk's rows less the origin. Each is small enough to bring to the host."""

    mean: Float[np.ndarray, " width"]
    spread: float  # The Frobenius norm about that mean.
    radius: float  # The largest norm.
    checksum: Float[np.ndarray, " 4"]  # Projections, which move by about the norm of any change.


class Survey(NamedTuple):
    """What the first pass learns. `spread` is the root mean squared centred norm."""

    rows: int
    origin: Float[np.ndarray, " width"]
    offset: Float[np.ndarray, " width"]  # The mean, less the origin.
    spread: float
    radius: float  # The largest distance from the origin.
    landmarks: Chunk
    checksums: list[tuple[np.ndarray, float]]


class Stream:
    """The rows of `rep` in chunks, whose edges depend only on the width and `devices`."""

    def __init__(self, rep: Any, *, devices: int, progress: bool) -> None:
        if isinstance(rep, Iterable) and not (
            callable(rep) or hasattr(rep, "shape") or isinstance(rep, list | tuple | str | bytes)
        ):
            raise TypeError(
                f"`rep` is a {type(rep).__name__}. Pass an array, or a function that returns a "
                "fresh iterator of batches, such as `lambda: (model(x) for x in loader)`: a "
                "stream is read twice."
            )
        if not callable(rep) and not is_concrete(rep):
            raise TypeError(
                "`rep` is traced, or spread over several processes, but fingerprints are made from "
                "rows on the host. Under jit or grad, use `squared_distance(a, b, rank=...)`."
            )
        self._rep, self._devices, self._progress = rep, devices, progress
        self._origin: Any = None

    def survey(self, *, rank: int, seed: int) -> Survey:
        """The first pass. Its landmarks are the rows `landmark_rows(n, rank, seed=seed)`."""
        rows, norm, radius, checksums = 0, 0.0, 0.0, []
        for chunk, summary in self._measured("first pass", getattr(self._rep, "shape", ())):
            if not rows:
                offset, priorities, units = 0 * summary.mean, np.zeros(0, np.uint64), np.zeros(0)
                landmarks = _zeros((rank, len(offset)), chunk.values.dtype)
            count, step = chunk.length, summary.mean - offset
            own = math.hypot(summary.spread, math.sqrt(count) * math.hypot(*summary.mean))
            checksums.append((summary.checksum, own))
            between = math.sqrt(rows * count / (rows + count)) * math.hypot(*step)
            norm, radius = math.hypot(norm, summary.spread, between), max(radius, summary.radius)
            offset = offset + step * (count / (rows + count))

            drawn = index_hash(np.arange(rows, rows + count), seed=seed)
            if len(priorities) < rank or drawn.min() < priorities[-1]:
                kept = np.argsort(everyone := np.concatenate([priorities, drawn]))[:rank]
                places = np.where(kept < len(priorities), kept, kept - len(priorities) + rank)
                landmarks = _chosen(landmarks, chunk.values, np.resize(places, rank))
                units, priorities = np.append(units, [chunk.unit] * count)[kept], everyone[kept]
            rows += count
        if rows < 2:
            raise ValueError(f"`rep` has {rows} rows. Pass at least 2, one per input.")
        marks = Chunk(head(landmarks, len(units)), units[:, None], len(units))
        origin = np.asarray(self._origin, np.float64)
        return Survey(rows, origin, offset, norm / math.sqrt(rows), radius, marks, checksums)

    def replay(self, survey: Survey) -> Iterator[Chunk]:
        """The second pass, which must bring the rows that `survey` saw."""
        rows, checksums = 0, iter(survey.checksums)
        chunks = self._measured("second pass", (survey.rows,))
        for chunk, summary in chunks:
            start, rows = rows, rows + chunk.length
            if rows > survey.rows:
                raise ValueError(
                    f"`rep` gave {survey.rows} rows on the first pass and more on the second. "
                    + _REPEATABLE
                )
            expected, norm = next(checksums)
            if np.abs(summary.checksum - expected).max() > _DRIFT * norm:
                if rows < survey.rows and next(chunks, None) is None:
                    break  # It ended early, which is the better thing to say.
                raise ValueError(
                    f"`rep` changed between passes, first within rows {start} to {rows - 1}. "
                    + _REPEATABLE
                )
            yield chunk
        if rows != survey.rows:
            raise ValueError(
                f"`rep` gave {survey.rows} rows on the first pass and {rows} on the second. "
                + _REPEATABLE
            )

    def _measured(self, label: str, shape: tuple[int, ...]) -> Iterator[tuple[Chunk, _Summary]]:
        start = 0
        with progress_bar(shape[0] if len(shape) else None, label, self._progress) as bar:
            for rows, count in self._gathered():
                if self._origin is None:
                    least, xp = (least_row, np) if isinstance(rows, np.ndarray) else (_least, jnp)
                    self._origin = jax.device_get(least(rows, np.int32(count), xp)).copy()
                elif rows.shape[1] != len(self._origin):
                    raise ValueError("`rep` changed between passes, in its width. " + _REPEATABLE)
                height = len(rows)
                if not start:  # A short stream is one chunk, which need not be full size.
                    height = min(self._devices << (count - 1).bit_length(), height)
                origin, unit = self._origin, np.ones(())
                if rows.dtype != jax.dtypes.canonicalize_dtype(rows.dtype):
                    rows, origin, unit = _narrowed(rows, origin, count)
                values, small = _measure(rows, origin, np.int32(count), height)
                peak, fault, *parts = jax.device_get(small)
                if fault < count:
                    raise ValueError(
                        f"`rep` holds NaN or infinity, first in row {start + fault}. Drop or fill "
                        "such rows, in the same way for every representation."
                    )
                unit = unit * float(peak)
                summary = _Summary._make(unit * np.float64(p) for p in parts)
                yield Chunk(values, unit, count), summary
                bar.update(count)
                start += count

    def _gathered(self) -> Iterator[tuple[AnyArray, int]]:
        """Buffers of one shape, where the first batch lies, and how many rows each holds."""
        start, filled = 0, 0
        buffer: Any = None
        for piece in self._pieces():
            if buffer is None:
                width, (fewest, most) = piece.shape[1], (n * self._devices for n in _CHUNK_ROWS)
                height = min(
                    max(_CHUNK_VALUES // width // self._devices * self._devices, fewest), most
                )
                on_device = isinstance(piece, jax.Array)
                buffer = (_zeros if on_device else np.zeros)((height, width), piece.dtype)
            if piece.shape[1] != width:
                raise ValueError(
                    f"`rep` has {width} columns at first, but {piece.shape[1]} from row {start}. "
                    "Batches may differ only in their first axis: pool over any other that varies."
                )
            piece, taken = piece if on_device else np.asarray(piece), 0
            while taken < len(piece):
                count = min(len(piece) - taken, height - filled)
                if on_device:
                    buffer = _filled(buffer, piece, np.int32(taken - filled))
                else:
                    buffer = buffer.astype(np.promote_types(buffer.dtype, piece.dtype), copy=False)
                    buffer[filled : filled + count] = piece[taken : taken + count]
                taken, filled = taken + count, filled + count
                if filled == height:
                    yield buffer, filled
                    filled = 0
            start += len(piece)
        if buffer is not None and filled:
            yield buffer, filled

    def _pieces(self) -> Iterator[Float[AnyArray, "_ width"]]:
        """Batches as float matrices. Those on the host are cut so that converting one is cheap."""
        batches = self._rep() if callable(self._rep) else [self._rep]
        if hasattr(batches, "shape") or not isinstance(batches, Iterable):
            raise TypeError(
                f"`rep()` returned a {type(batches).__name__}. It must return an iterator of "
                "batches; pass an array as `rep` itself."
            )
        for batch in batches:
            if isinstance(batch, jax.Array) or not len(getattr(batch, "shape", ())):
                yield as_rows(batch, "rep", finite=False)
                continue
            step = max(_CHUNK_VALUES // max(int(np.prod(batch.shape[1:])), 1), 1)
            for start in range(0, batch.shape[0], step):
                yield as_rows(batch[start : start + step], "rep", finite=False)
                _drop_pages(batch)


def rescaled(chunk: Chunk, centre: Float[np.ndarray, " width"], scale: float) -> Array:
    """`(rows − origin − centre) / scale`, on the device."""
    with np.errstate(over="ignore"):  # An infinity is refused with its remedy.
        terms = [np.asarray(a / scale).astype(chunk.values.dtype) for a in (chunk.unit, centre)]
    return _affine(chunk.values, *terms)


_least = compiled(least_row)


@compiled
def _zeros(shape: tuple[int, int], dtype: Any) -> Array:
    return jnp.zeros(shape, dtype)


@compiled
def _affine(values: Array, gain: Array, shift: Array) -> Array:
    return values * gain - shift[None]


@compiled
def _filled(buffer: Array, piece: Array, lead: Array) -> Array:
    """`buffer`, with row `i + lead` of `piece` as its row i where there is one."""
    rows = jnp.arange(len(buffer)) + lead
    inside = (rows >= 0) & (rows < len(piece))
    return jnp.where(inside[:, None], piece[jnp.clip(rows, 0, len(piece) - 1)], buffer)


@compiled
def _chosen(landmarks: Array, values: Array, places: Array) -> Array:
    return jnp.concatenate([landmarks, values])[places]


@compiled
def head(rows: Array, count: int) -> Array:
    return rows[:count]


def _narrowed(rows: Any, origin: np.ndarray, count: int) -> tuple[Any, Any, Any]:
    """Float64 host rows without the offset and the scale that a cast to float32 would destroy."""
    with np.errstate(invalid="ignore"):
        rows = rows - origin
        unit = np.abs(rows[:count]).max(where=np.isfinite(rows[:count]), initial=0) or 1.0
    rows[count:] = 0
    return (rows / unit).astype(np.float32), np.zeros(len(origin), np.float32), np.asarray(unit)


@compiled
def _measure(rows: Array, origin: Array, count: Array, height: int) -> tuple[Array, Any]:
    """Values of at most 1; their unit, the first row that is not finite, and their summary."""
    real = jnp.arange(height)[:, None] < count
    values = jnp.where(real, rows[:height] - origin[None].astype(rows.dtype), 0)
    fault = jnp.where(jnp.isfinite(values).all(axis=1), height, jnp.arange(height)).min()
    peak = jnp.abs(values).max()
    values = values / jnp.where(peak == 0, 1, peak)
    mean = values.sum(axis=0) / count.astype(values.dtype)
    spread = jnp.sqrt(jnp.square(jnp.where(real, values - mean[None], 0)).sum())
    rng = np.random.default_rng(0)
    right, left = (
        rng.normal(size=shape).astype(values.dtype) for shape in [(len(mean), 4), (height,)]
    )
    radius = jnp.sqrt(jnp.square(values).sum(axis=1).max())
    return values, (peak, fault, mean, spread, radius, matmul(matmul(left, values), right))


def _drop_pages(array: Any) -> None:
    """Let go of what has been read from a memory map, which would otherwise stay resident."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    # A copy-on-write map would lose its edits.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
