"""Time and memory of streaming a memory-mapped file into a fingerprint, and of comparing many."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ukpjax
from experiments import Count, Output
from experiments.bench import timing
from ukpjax._linalg.products import matmul

_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int
    rows: Count
    width: Count
    rank: Count
    fingerprints: Count

    def __post_init__(self) -> None:
        if self.rows < 10 * max(_CHUNK, self.rank):
            raise ValueError(f"rows must be at least ten times both rank and {_CHUNK}")


def run(config: Config, out: Output) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=out.folder) as folder:
        streamed, sample = _stream(config, _write_activations(config, Path(folder, "rows.bin")))

    # The time does not depend on the values, so rescaled copies do for a zoo.
    scales = np.linspace(0.5, 1.5, config.fingerprints, dtype=np.float32)
    zoo = [dataclasses.replace(sample, _blocks=scale * sample._blocks) for scale in scales]
    pairs = timing.measure(lambda: ukpjax.pairwise(zoo), repeats=0).first
    print(f"all pairs of {len(zoo):,} fingerprints: {pairs:.1f} s")
    return streamed | {"all_pairs_seconds": pairs}


def _write_activations(config: Config, path: Path) -> np.memmap:
    """A random ReLU layer on 16-dimensional inputs, written a chunk at a time."""
    rng = np.random.default_rng(config.seed)
    weights = rng.standard_normal((16, config.width), np.float32)
    with path.open("wb") as file:
        for start in range(0, config.rows, _CHUNK):
            inputs = rng.standard_normal((min(_CHUNK, config.rows - start), 16), np.float32)
            np.maximum(inputs @ weights, 0).tofile(file)
    return np.memmap(path, np.float32, "r", shape=(config.rows, config.width))


@jax.jit
def _products(rows: jax.Array, landmarks: jax.Array, whitener: jax.Array) -> jax.Array:
    """Every matrix product that a fingerprint takes for one chunk."""
    features = matmul(matmul(rows, landmarks.T), whitener)
    return matmul(features.T, features)


def _stream(config: Config, rep: np.memmap) -> tuple[dict[str, float], Any]:
    def fingerprint(rows: int) -> Any:
        return ukpjax.fingerprint(rep[:rows], rank=config.rank)

    square = np.full((config.rank, config.rank), 1 / config.rank, np.float32)
    operands = jax.device_put((np.array(rep[:_CHUNK]), np.array(rep[: config.rank]), square))
    chunks = config.rows // (10 * _CHUNK)

    def products() -> float:
        """Seconds for all the rows, from a tenth of them: every chunk costs the same."""
        each = timing.measure(lambda: _products(*operands), repeats=chunks).warm
        return each * config.rows / _CHUNK

    with timing.peak_memory() as peak:
        sample = fingerprint(_CHUNK)  # Compiles all that the longer runs need.
        before = products()
        tenth = timing.measure(lambda: fingerprint(config.rows // 10), repeats=0).first
        whole = timing.measure(lambda: fingerprint(config.rows), repeats=0).first
    alone = (before + products()) / 2
    print(
        f"fingerprint of {config.rows:,} x {config.width} at rank {config.rank}: {whole:.1f} s, "
        f"peak {peak.total / 1e9:.2f} GB for the whole process\n"
        f"  {whole / alone:.2f} times its matrix products alone ({alone:.1f} s, extrapolated)\n"
        f"  {whole / tenth:.1f} times a tenth of the rows ({tenth:.1f} s)",
        flush=True,
    )
    results = {"seconds": whole, "tenth_seconds": tenth, "products_seconds": alone}
    return results | {"peak_bytes": peak.total}, sample
