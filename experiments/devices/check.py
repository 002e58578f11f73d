"""Check each main job against its float64 oracle, and time it, on the device that JAX finds."""

import argparse
import dataclasses
import functools
import math
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from experiments.bench.timing import first_and_warm
from experiments.devices import report
from experiments.devices.jobs import JOBS, ROWS, parse_arguments
from ukpjax._linalg.programs import recording

_OUT_OF_TIME = "not run: out of time"


@dataclasses.dataclass
class _Line:
    """A route or a baseline. Lines run in order of `urgency`: 0 for the route that users get."""

    job: str
    route: str
    urgency: int
    limit: float | None = None
    size: str = ""
    device: str = ""
    error: float = math.nan
    first: float = math.nan
    warm: float = math.nan
    verdict: str = _OUT_OF_TIME

    @property
    def failed(self) -> bool:
        if self.verdict == _OUT_OF_TIME:
            return self.urgency == 0
        return self.limit is not None and self.verdict not in ("ok", report.SKIPPED)


def relative_error(found: Any, expected: Any) -> float:
    """The worst relative error in norm among the arrays of a result; NaN if any holds NaN."""
    errors = []
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        difference = np.asarray(a, np.float64).reshape(np.shape(b)) - b
        errors.append(np.linalg.norm(difference) / np.linalg.norm(b))
    return float(np.max(errors))


def _ran_on(devices: list[Any], result: Any) -> str:
    """The devices that ran the library's programs, or else those that hold a baseline's result."""
    leaves = [] if devices else jax.tree.leaves(result)
    devices = devices or [d for x in leaves if isinstance(x, jax.Array) for d in x.devices()]
    names = {f"{device.device_kind}:{device.id}" for device in devices}
    names |= {f"{x.device} (PyTorch)" for x in leaves if hasattr(x, "detach")}
    return " + ".join(sorted(names)) or "host"


def _plan(name: str, rows: int) -> list[tuple[_Line, Callable[[], None]]]:
    """A job's lines, baseline first, each with the function that fills it in."""
    try:
        job = JOBS[name](rows)
    except Exception as error:
        traceback.print_exc()
        return [(_Line(name, "", 0, limit=0, verdict=report.failure(error)), lambda: None)]
    oracle = functools.cache(job.oracle)

    def fill(line: _Line, call: Callable[[], Any]) -> None:
        devices: list[Any] = []

        def watched() -> Any:
            with recording() as calls:
                result = call()
            devices[:] = [device for *_, device in calls]
            return result

        try:
            result, line.first, line.warm = first_and_warm(watched)
            line.device = _ran_on(devices, result)
            line.error = relative_error(job.read(result), oracle())
        except Exception as error:
            line.verdict = report.failure(error)
            if line.verdict != report.SKIPPED:
                traceback.print_exc()
        else:
            passed = line.limit is not None and line.error <= line.limit
            line.verdict = "ok" if passed else "baseline" if line.limit is None else "FAILED"

    lines = [(_Line(name, job.baseline[0], 1, size=job.size), job.baseline[1])]
    for i, (label, route) in enumerate(job.routes.items()):
        lines.append((_Line(name, label, 2 if i else 0, route.limit), route.call))
    return [(line, functools.partial(fill, line, call)) for line, call in lines]


def _table(lines: list[_Line]) -> str:
    def number(value: float | None, form: str) -> str:
        return "" if value is None or math.isnan(value) else form.format(value)

    names = "job", "route", "ran on", "error", "limit", "first call", "warm", "speed-up", "result"
    rows, baseline = [report.header(*names)], math.nan
    for line in lines:
        baseline = line.warm if line.limit is None else baseline
        cells = [
            line.job + (f" ({line.size})" if line.size else ""),
            line.route,
            line.device,
            "" if math.isnan(line.warm) else f"{line.error:.1e}",
            number(line.limit or None, "{:.0e}"),
            number(line.first, "{:.2f} s"),
            number(1e3 * line.warm, "{:,.1f} ms"),
            number(baseline / line.warm, "{:.2f}×"),
        ]
        rows.append(report.row([*cells, line.verdict]))
    return "\n".join(rows)


def main(argv: Sequence[str] | None = None) -> int:
    """Print the table. Return 1 if a route failed, or if no time was left for a default one."""
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--minutes", type=float, default=7, help="start nothing after this (7)")
    args = parse_arguments(parser, argv, list(JOBS))
    start, device = time.monotonic(), jax.local_devices()[0]
    rows = args.rows or (ROWS if device.platform == "cpu" else 2 * ROWS)
    plan = [step for name in args.jobs for step in _plan(name, rows)]
    for line, fill in sorted(plan, key=lambda step: step[0].urgency):
        if time.monotonic() - start < 60 * args.minutes:
            print(f"{line.job}: {line.route}", file=sys.stderr, flush=True)
            fill()

    lines = [line for line, _ in plan]
    failed, passed = sum(x.failed for x in lines), sum(x.verdict == "ok" for x in lines)
    late = sum(line.verdict == _OUT_OF_TIME for line in lines)
    print(
        f"JAX: {device.device_kind} ({device.platform}, 1 of {jax.local_device_count()}), on "
        f"{platform.system()} {platform.machine()} with {os.cpu_count()} cores.",
        f"{report.versions()}.\n",
        _table(lines),
        f"\n{passed} routes passed and {failed} failed, in {time.monotonic() - start:.0f} s."
        + (f" {late} lines were not run: name fewer jobs, or raise --minutes." if late else ""),
        sep="\n",
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
