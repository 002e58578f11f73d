"""Read representations twice, a bounded chunk at a time, however their rows are batched.

Chunks are measured and scaled on the device. Batches that start there stay there.
"""

import itertools
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ukpjax._compare.representations import least_row
from ukpjax._door import AnyArray, as_rows, is_concrete
from ukpjax._door.alignment import label_sums
from ukpjax._linalg.hashing import index_hash
from ukpjax._linalg.products import matmul
from ukpjax._linalg.programs import compiled
from ukpjax._progress import progress_bar

_CHUNK_VALUES = 2**23  # Wide rows come in fewer at a time.
_CHUNK_ROWS = (64, 2048)  # Fewest and most for one device.
_DRIFT = 1e-4  # A model's forward pass may round differently each time; this much is no change.
_END = object()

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


class Survey:
    """What the first pass learns of one representation. Positions are measured from `origin`."""

    def __init__(self, origin: np.ndarray, dtype: Any, rank: int, seed: int) -> None:
        self.origin, self._seed = np.asarray(origin, np.float64), seed
        self.rows, self.offset = 0, np.zeros(len(origin))  # The mean.
        self.radius = self._norm = 0.0  # The largest norm; the Frobenius norm about the mean.
        self.checksums: list[tuple[np.ndarray, float]] = []
        self.labels: np.ndarray | None = None  # The `label_sums` of frames.
        self._values = _zeros((rank, len(origin)), dtype)
        self._priorities, self._units = np.zeros(0, np.uint64), np.zeros(0)

    @property
    def spread(self) -> float:
        """The root mean squared centred norm."""
        return self._norm / math.sqrt(self.rows)

    @property
    def landmarks(self) -> Chunk:
        """The rows `landmark_rows(n, rank, seed=seed)`."""
        return Chunk(head(self._values, len(self._units)), self._units[:, None], len(self._units))

    def add(self, chunk: Chunk, summary: _Summary) -> None:
        rows, count, step = self.rows, chunk.length, summary.mean - self.offset
        own = math.hypot(summary.spread, math.sqrt(count) * math.hypot(*summary.mean))
        self.checksums.append((summary.checksum, own))
        between = math.sqrt(rows * count / (rows + count)) * math.hypot(*step)
        self._norm = math.hypot(self._norm, summary.spread, between)
        self.rows, self.radius = rows + count, max(self.radius, summary.radius)
        self.offset += step * (count / self.rows)

        drawn = index_hash(np.arange(rows, self.rows), seed=self._seed)
        held, rank = len(self._priorities), len(self._values)
        if held < rank or drawn.min() < self._priorities[-1]:
            kept = np.argsort(everyone := np.concatenate([self._priorities, drawn]))[:rank]
            places = np.where(kept < held, kept, kept - held + rank)
            self._values = _chosen(self._values, chunk.values, np.resize(places, rank))
            self._units = np.append(self._units, [chunk.unit] * count)[kept]
            self._priorities = everyone[kept]


class Stream:
    """The rows of `rep` in chunks, whose edges depend only on the width and `devices`.

    Batches that are dicts hold several layers. A lone representation is the layer `...`.
    """

    def __init__(self, rep: Any, *, devices: int, progress: bool) -> None:
        whole = hasattr(rep, "shape") or isinstance(rep, Mapping | list | tuple | str | bytes)
        if isinstance(rep, Iterable) and not (callable(rep) or whole):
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
        self._layers: dict[Any, _Layer] = {}

    def survey(self, *, rank: int, seed: int) -> dict[Any, Survey]:
        """The first pass."""
        surveys: dict[Any, Survey] = {}
        for key, chunk, summary in self._measured("first pass", getattr(self._rep, "shape", ())):
            if key not in surveys:
                surveys[key] = Survey(self._layers[key].origin, chunk.values.dtype, rank, seed)
            surveys[key].add(chunk, summary)
        for key in self._layers or [...]:
            if (rows := surveys[key].rows if key in surveys else 0) < 2:
                raise ValueError(f"`{named(key)}` has {rows} rows. Pass at least 2, one per input.")
            surveys[key].labels = self._layers[key].labels
        return {key: surveys[key] for key in self._layers}

    def replay(self, surveys: dict[Any, Survey]) -> Iterator[tuple[Any, Chunk]]:
        """The second pass, which must bring the rows that `surveys` saw."""
        rows = dict.fromkeys(surveys, 0)
        checksums = {key: iter(survey.checksums) for key, survey in surveys.items()}

        def refuse(key: Any, second: Any) -> NoReturn:
            raise ValueError(
                f"`{named(key)}` gave {surveys[key].rows} rows on the first pass and {second} on "
                f"the second. {_REPEATABLE}"
            )

        chunks = self._measured("second pass", (next(iter(surveys.values())).rows,))
        for key, chunk, summary in chunks:
            start, rows[key] = rows[key], rows[key] + chunk.length
            if rows[key] > surveys[key].rows:
                refuse(key, "more")
            expected, norm = next(checksums[key])
            if np.abs(summary.checksum - expected).max() > _DRIFT * norm:
                if rows[key] < surveys[key].rows and next(chunks, None) is None:
                    break  # It ended early, which is the better thing to say.
                raise ValueError(
                    f"`{named(key)}` changed between passes, first within rows {start} to "
                    f"{rows[key] - 1}. {_REPEATABLE}"
                )
            yield key, chunk
        for key, survey in surveys.items():
            if rows[key] != survey.rows:
                refuse(key, rows[key])

    def _measured(self, label: str, shape: Any) -> Iterator[tuple[Any, Chunk, _Summary]]:
        batches = self._rep() if callable(self._rep) else [self._rep]
        if hasattr(batches, "shape") or not isinstance(batches, Iterable):
            raise TypeError(
                f"`rep()` returned a {type(batches).__name__}. It must return an iterator of "
                "batches; pass an array as `rep` itself."
            )
        with progress_bar(shape[0] if len(shape) else None, label, self._progress) as bar:
            for batch in itertools.chain(batches, [_END]):
                batch = dict.fromkeys(self._layers, _END) if batch is _END else batch
                batch = batch if isinstance(batch, Mapping) else {...: batch}
                self._layers = self._layers or {k: _Layer(named(k), self._devices) for k in batch}
                if batch.keys() != self._layers.keys():
                    raise ValueError("The batches of `rep` must all be dicts with the same keys.")
                for place, (key, layer) in enumerate(self._layers.items()):
                    for chunk, summary in layer.chunks(batch[key]):
                        yield key, chunk, summary
                        bar.update(0 if place else chunk.length)


def named(key: Any) -> str:
    """What a message calls a layer of a stream."""
    return "rep" if key is ... else f"rep[{key!r}]"


class _Layer:
    """Gathers one representation's batches in a buffer, which lies where the first of them does."""

    def __init__(self, name: str, devices: int) -> None:
        self._name, self._devices = name, devices
        self.origin: Any = None
        self._buffer: Any = None
        self.labels: np.ndarray | None = None
        self._first_pass = True
        self._start = self._filled = 0

    def chunks(self, batch: Any) -> Iterator[tuple[Chunk, _Summary]]:
        """Those that `batch` completes; at the `_END` of a pass, what is left."""
        if self._first_pass and hasattr(batch, "iloc"):
            self.labels = label_sums(batch.index, self._start + self._filled, self.labels)
        if batch is _END:
            if self._filled:
                yield self._emptied()
            self._start, self._buffer, self._first_pass = 0, None, False
        elif isinstance(batch, jax.Array) or not len(getattr(batch, "shape", ())):
            yield from self._taking(as_rows(batch, self._name, finite=False))
        else:  # On the host it is cut, so that converting a piece is cheap.
            step = max(_CHUNK_VALUES // max(int(np.prod(batch.shape[1:])), 1), 1)
            for i in range(0, batch.shape[0], step):
                yield from self._taking(as_rows(batch[i : i + step], self._name, finite=False))
                _drop_pages(batch)

    def _taking(self, piece: AnyArray) -> Iterator[tuple[Chunk, _Summary]]:
        if self._buffer is None:
            fewest, most = (n * self._devices for n in _CHUNK_ROWS)
            height = _CHUNK_VALUES // piece.shape[1] // self._devices * self._devices
            zeros: Any = _zeros if isinstance(piece, jax.Array) else np.zeros
            self._buffer = zeros((min(max(height, fewest), most), piece.shape[1]), piece.dtype)
        (height, width), taken = self._buffer.shape, 0
        if piece.shape[1] != width:
            raise ValueError(
                f"`{self._name}` has {width} columns at first, but {piece.shape[1]} from row "
                f"{self._start + self._filled}. Batches may differ only in their first axis: pool "
                "over any other that varies."
            )
        piece = np.asarray(piece) if isinstance(self._buffer, np.ndarray) else piece
        while taken < len(piece):
            buffer, filled = self._buffer, self._filled
            count = min(len(piece) - taken, height - filled)
            if isinstance(buffer, np.ndarray):
                self._buffer = np.asarray(buffer, np.promote_types(buffer.dtype, piece.dtype))
                self._buffer[filled : filled + count] = piece[taken : taken + count]
            else:
                self._buffer = _filled(buffer, piece, np.int32(taken - filled))
            taken, self._filled = taken + count, filled + count
            if self._filled == height:
                yield self._emptied()

    def _emptied(self) -> tuple[Chunk, _Summary]:
        rows, count, height = self._buffer, self._filled, len(self._buffer)
        if self.origin is None:
            least, xp = (least_row, np) if isinstance(rows, np.ndarray) else (_least, jnp)
            self.origin = jax.device_get(least(rows, np.int32(count), xp)).copy()
        elif rows.shape[1] != len(self.origin):
            raise ValueError(f"`{self._name}` changed between passes, in its width. {_REPEATABLE}")
        if not self._start:  # A short stream is one chunk, which need not be full size.
            height = min(self._devices << (count - 1).bit_length(), height)
        origin, unit = self.origin, np.ones(())
        if rows.dtype != jax.dtypes.canonicalize_dtype(rows.dtype):
            rows, origin, unit = _narrowed(rows, origin, count)
        values, small = _measure(rows, origin, np.int32(count), height)
        peak, fault, *parts = jax.device_get(small)
        if fault < count:
            raise ValueError(
                f"`{self._name}` holds NaN or infinity, first in row {self._start + fault}. Drop "
                "or fill such rows, in the same way for every representation."
            )
        unit, self._start, self._filled = unit * float(peak), self._start + count, 0
        return Chunk(values, unit, count), _Summary._make(unit * p.astype(float) for p in parts)


def rescaled(chunk: Chunk, centre: Float[np.ndarray, " width"], scale: float) -> Array:
    """`(rows − origin − centre) / scale`, on the device."""
    with np.errstate(over="ignore"):  # An infinity is refused with its remedy.
        terms = [np.asarray(a / scale).astype(chunk.values.dtype) for a in (chunk.unit, centre)]
    return _affine(chunk.values, *terms)


_least, _zeros = compiled(least_row), compiled(jnp.zeros)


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
    right = rng.normal(size=(len(mean), 4)).astype(values.dtype)
    left = rng.normal(size=height).astype(values.dtype)
    radius = jnp.sqrt(jnp.square(values).sum(axis=1).max())
    return values, (peak, fault, mean, spread, radius, matmul(matmul(left, values), right))


def _drop_pages(array: Any) -> None:
    """Let go of what has been read from a memory map, which would otherwise stay resident."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    # A copy-on-write map would lose its edits.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
