"""Read a representation twice, a bounded chunk at a time, however its rows are batched."""

import dataclasses
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ukpjax._door import as_rows, is_concrete
from ukpjax._linalg.hashing import index_hash
from ukpjax._progress import progress_bar

_CHUNK_VALUES = 2**23  # Wide rows come in fewer at a time.
_CHUNK_ROWS = (64, 2048)  # Fewest and most for one device.
_DRIFT = 1e-4  # A model's forward pass may round differently each time; this much is no change.

_REPEATABLE = (
    "A stream is read twice, so each call of `rep` must start a fresh iterator over the same rows "
    "in the same order: turn off shuffling, augmentation and dropout."
)

Chunk = Float[np.ndarray, "rows width"]


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the first pass learns, in float64. `spread` is the root mean squared centred norm."""

    rows: int
    dtype: np.dtype
    mean: Float[np.ndarray, " width"]
    spread: float
    landmarks: Float[np.ndarray, "m width"]
    checksums: list[tuple[np.ndarray, float]]


class Stream:
    """The rows of `rep` as float64 chunks, whose edges depend only on the width and `devices`."""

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
        self._dtype = np.dtype(np.float32)

    def survey(self, *, rank: int, seed: int) -> Survey:
        """The first pass. Its landmarks are the rows `landmark_rows(n, rank, seed=seed)`."""
        rows, norm, checksums = 0, 0.0, []
        for chunk in self._chunks("first pass", getattr(self._rep, "shape", ())):
            if not rows:  # Sums about one of the rows cannot lose digits to an offset.
                origin, total = chunk[0].copy(), np.zeros(chunk.shape[1])
                landmarks, priorities = chunk[:0], np.zeros(0, np.uint64)
            shifted = chunk - origin
            total += shifted.sum(axis=0)
            checksums.append((_checksum(chunk), _norm(shifted)))
            norm = np.hypot(norm, checksums[-1][1])

            drawn = index_hash(np.arange(rows, rows + len(chunk)), seed=seed)
            entering = drawn < priorities[-1] if len(priorities) == rank else slice(None)
            if drawn[entering].size:
                priorities = np.concatenate([priorities, drawn[entering]])
                kept = np.argsort(priorities)[:rank]
                landmarks = np.concatenate([landmarks, chunk[entering]])[kept]
                priorities = priorities[kept]
            rows += len(chunk)
        if rows < 2:
            raise ValueError(f"`rep` has {rows} rows. Pass at least 2, one per input.")
        offset, about_origin = total / rows, norm / np.sqrt(rows)
        spread = about_origin and about_origin * np.sqrt(1 - (_norm(offset) / about_origin) ** 2)
        return Survey(rows, self._dtype, origin + offset, float(spread), landmarks, checksums)

    def replay(self, survey: Survey) -> Iterator[Chunk]:
        """The second pass, which must bring the rows that `survey` saw."""
        rows, checksums = 0, iter(survey.checksums)
        chunks = self._chunks("second pass", (survey.rows,))
        for chunk in chunks:
            start, rows = rows, rows + len(chunk)
            if rows > survey.rows:
                raise ValueError(
                    f"`rep` gave {survey.rows} rows on the first pass and more on the second. "
                    + _REPEATABLE
                )
            expected, norm = next(checksums)
            same_width = chunk.shape[1] == len(survey.mean)
            if not same_width or np.abs(_checksum(chunk) - expected).max() > _DRIFT * norm:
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

    def _chunks(self, label: str, shape: tuple[int, ...]) -> Iterator[Chunk]:
        start, filled, chunk = 0, 0, None
        with progress_bar(shape[0] if len(shape) else None, label, self._progress) as bar:
            for piece in self._pieces():
                if chunk is None:
                    self._dtype, width = piece.dtype, piece.shape[1]
                    fewest, most = (count * self._devices for count in _CHUNK_ROWS)
                    chunk = np.empty((min(max(_CHUNK_VALUES // width, fewest), most), width))
                _check_piece(piece, chunk.shape[1], start + filled)
                while len(piece):
                    count = min(len(piece), len(chunk) - filled)
                    chunk[filled : filled + count] = piece[:count]
                    piece, filled = piece[count:], filled + count
                    if filled == len(chunk):
                        yield chunk
                        bar.update(filled)
                        start, filled, chunk = start + filled, 0, np.empty_like(chunk)
            if chunk is not None and filled:
                yield chunk[:filled]
                bar.update(filled)

    def _pieces(self) -> Iterator[Float[np.ndarray, "_ width"]]:
        """Batches as float matrices, cut small enough that converting one is cheap."""
        batches = self._rep() if callable(self._rep) else [self._rep]
        if hasattr(batches, "shape") or not isinstance(batches, Iterable):
            raise TypeError(
                f"`rep()` returned a {type(batches).__name__}. It must return an iterator of "
                "batches; pass an array as `rep` itself."
            )
        for batch in batches:
            if isinstance(batch, jax.Array):
                batch = np.asarray(batch)  # Slicing on the device would compile for every size.
            if not len(getattr(batch, "shape", ())):
                batch = as_rows(batch, "rep", finite=False)
            step = max(_CHUNK_VALUES // max(int(np.prod(batch.shape[1:])), 1), 1)
            for start in range(0, batch.shape[0], step):
                yield np.asarray(as_rows(batch[start : start + step], "rep", finite=False))
                _drop_pages(batch)


def _check_piece(piece: np.ndarray, width: int, first_row: int) -> None:
    if piece.shape[1] != width:
        raise ValueError(
            f"`rep` has {width} columns at first, but {piece.shape[1]} from row {first_row}. "
            "Batches may differ only in their first axis: pool over any other that varies."
        )
    if not np.isfinite(piece).all():
        row = first_row + np.isfinite(piece).all(axis=1).argmin()
        raise ValueError(
            f"`rep` holds NaN or infinity, first in row {row}. Drop or fill such rows, in the same "
            "way for every representation."
        )


def _drop_pages(array: Any) -> None:
    """Let go of what has been read from a memory map, which would otherwise stay resident."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    # A copy-on-write map would lose its edits.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def _norm(x: np.ndarray) -> float:
    """The Euclidean norm, without overflow or underflow in the squares."""
    peak = float(max(x.max(), -x.min()))
    return peak and peak * float(np.square(x / peak).sum()) ** 0.5


def _checksum(chunk: Chunk) -> Float[np.ndarray, " 4"]:
    """Random projections, which move by about the norm of any change to the chunk."""
    rng = np.random.default_rng(0)
    # Unlike `@`, einsum wakes no BLAS threads, which would spin on and slow XLA's own.
    row = np.einsum("i,ij->j", rng.normal(size=len(chunk)), chunk)
    return np.einsum("j,jk->k", row, rng.normal(size=(chunk.shape[1], 4)))
