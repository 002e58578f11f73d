"""Warm time, compile time and peak memory of a call, alone or beside a baseline."""

import dataclasses
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

_BURST = 0.3  # Seconds for which a quick call is repeated in each round.


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds and bytes for one call."""

    warm: float
    """Median of the calls after the first; the first call itself if there were no more."""
    first: float
    compile: float
    """What the first call took beyond a warm one."""
    peak_bytes: int
    """The most memory that the first call added, the compiler's included."""


@dataclasses.dataclass
class Peak:
    """Bytes in use when a block began, and the most that were in use inside it."""

    start: int
    total: int

    @property
    def added(self) -> int:
        return self.total - self.start


@contextmanager
def peak_memory() -> Iterator[Peak]:
    """Sample memory every 2 ms: the process's resident set, plus an accelerator's buffers."""
    import psutil  # The device check times without it.

    process, device = psutil.Process(), jax.local_devices()[0]

    def in_use() -> int:
        return process.memory_info().rss + (device.memory_stats() or {}).get("bytes_in_use", 0)

    def sample() -> None:
        while not done.wait(0.002):
            peak.total = max(peak.total, in_use())

    start = in_use()
    peak, done = Peak(start, start), threading.Event()
    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
        peak.total = max(peak.total, in_use())


def measure(call: Callable[[], Any], *, repeats: int = 3) -> Timing:
    """Time ``call()`` once cold and ``repeats`` times warm, waiting for the arrays it returns."""
    return _measure_in_turn({"call": call}, repeats)["call"]


def once(call: Callable[[], Any]) -> tuple[Any, float, Peak]:
    """What one ``call()`` returns, its seconds and its memory."""
    with peak_memory() as peak:
        result, seconds = _timed(call)
    return result, seconds, peak


def first_and_warm(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """What ``call()`` returns, and the seconds that it takes the first time and afterwards."""
    return *_timed(call), _turn(call)


def compare(
    title: str, calls: Mapping[str, Callable[[], Any]], *, repeats: int = 3
) -> dict[str, dict[str, float]]:
    """Time several calls, print a table, and return each one's ``Timing`` fields and ``speedup``.

    The first call is the baseline: ``speedup`` is its warm time over each call's.
    """
    timings = _measure_in_turn(calls, repeats)
    baseline = next(iter(timings.values())).warm
    width = max(map(len, timings))
    print(f"{title}\n  {'':{width}}  {'warm':>10}  {'compile':>9}  {'peak':>9}  {'speedup':>8}")
    rows = {}
    for name, timing in timings.items():
        rows[name] = dataclasses.asdict(timing) | {"speedup": baseline / timing.warm}
        warm = f"{timing.warm:.2f} s" if timing.warm >= 1 else f"{1e3 * timing.warm:.2f} ms"
        print(
            f"  {name:{width}}  {warm:>10}  {timing.compile:7.2f} s  "
            f"{timing.peak_bytes / 1e6:6.0f} MB  {rows[name]['speedup']:7.2f}x",
            flush=True,
        )
    return rows


def _measure_in_turn(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, Timing]:
    first, added = {}, {}
    for name, call in calls.items():
        first[name], peak = once(call)[1:]
        added[name] = peak.added
    # Rounds take the calls in turn, so that a change in the machine's load falls on all alike.
    rounds = [{name: _turn(call) for name, call in calls.items()} for _ in range(repeats)]
    timings = {}
    for name in calls:
        warm = statistics.median(seconds[name] for seconds in rounds or [first])
        timings[name] = Timing(warm, first[name], max(first[name] - warm, 0.0), added[name])
    return timings


def _turn(call: Callable[[], Any]) -> float:
    """The median over a burst, as in a loop: LAPACK's threads spin on after the previous turn."""
    times = [_timed(call)[1]]
    while sum(times) < _BURST:
        times.append(_timed(call)[1])
    return statistics.median(times)


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - start
