"""Compile each main job's programs for a TPU v5e or an H100, on a machine that has neither."""

import argparse
import importlib.util
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from experiments.devices import hlo, report

TOPOLOGY = "v5e:2x2"
# The plug-ins read these as they load. Without the second, libtpu asks a cloud metadata server what
# it is on.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # Only the device could read a program back.
}
_MEMORY = {"tpu": 16 * 10**9, "gpu": 63 * 10**9}  # JAX takes three quarters of a GPU's.
_WORKSPACE = 2**26  # Bytes for cuBLAS and small arrays, which no memory check counts.
_COMPILED = ["compile time", "peak memory", "beyond inputs", "claimed"]
_ON_GPU = ["library calls", "waits for the host", "operations in products"]


def main(argv: Sequence[str] | None = None) -> int:
    """Print a line for each route. Return 1 if one failed."""
    if sys.modules.get("jax") or sys.modules.get("libtpu"):
        raise RuntimeError("JAX is imported already. Run this module as a process of its own.")
    os.environ.update(ENVIRONMENT)
    from jax.experimental.topologies import get_topology_desc

    from experiments.devices import jobs, large, replay

    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--gpu", action="store_true", help="compile for an H100, not a TPU")
    target.add_argument("--lower", action="store_true", help="only lower, for TPU and CUDA")
    args = jobs.parse_arguments(parser, argv, [*jobs.JOBS, *large.JOBS])
    if args.gpu:
        if not any(importlib.util.find_spec(f"jax_cuda{v}_plugin") for v in (12, 13)):
            parser.error('JAX\'s CUDA plug-in is missing. Install ".[cuda]", which needs no card')
        card = Path(__file__).with_name("h100.txtpb").read_text(encoding="utf-8")
        devices = get_topology_desc(platform="cuda", target_config=card, topology="1x1x8").devices
    elif args.lower:
        devices = []
    elif importlib.util.find_spec("libtpu") is None:
        parser.error('libtpu is missing. Install ".[tpu]", or pass --lower, which needs none')
    else:
        devices = get_topology_desc(TOPOLOGY, "tpu").devices

    title = f"Compiled for {devices[0].device_kind}" if devices else "Lowered for TPU and CUDA"
    columns = ["programs", "in float64", *_COMPILED * bool(devices), *_ON_GPU * args.gpu]
    print(f"{title}, not run. {report.versions()}.\n")
    print(report.header("job", "route", *columns, "result"))
    failed, platform = 0, devices[0].platform if devices else "gpu"
    for job, label, find, trains in _routes(args.jobs, args.rows or jobs.ROWS, devices):
        try:
            with replay.planning_for(platform, _MEMORY[platform]) as claims:
                programs = find()
                if not devices:
                    _ = [program.lower(to) for program in programs for to in ("tpu", "gpu")]
                built = [replay.build(program, devices[0]) for program in programs if devices]
            cells, faults = judged(built, claims, args.gpu, trains) if devices else ([], [])
            cells = [len(programs), sum(program.x64 for program in programs), *cells]
            result = "FAILED: " + "; ".join(faults) if faults else "ok"
        except Exception as error:
            cells, result = [""] * len(columns), report.failure(error)
            if result.startswith("FAILED"):
                traceback.print_exc()
        failed += result.startswith("FAILED")
        print(report.row([job, label, *cells, result]), flush=True)
    return 1 if failed else 0


def _routes(
    names: list[str], rows: int, devices: list[Any]
) -> Iterator[tuple[str, str, Callable[[], list[Any]], bool]]:
    """Each route's job and label, what finds its programs, and whether it must train unaided."""
    from experiments.devices import jobs, large, replay

    for name in names:
        if name in jobs.JOBS:
            job = jobs.JOBS[name](rows)
            for label, route in job.routes.items():
                yield (
                    f"{name} ({job.size})",
                    label,
                    partial(replay.record, route.call),
                    route.trains,
                )
        elif devices:
            size, routes = large.JOBS[name](devices)
            yield from ((f"{name} ({size})", *route, False) for route in routes.items())


def judged(built: list[Any], claims: list[int], gpu: bool, trains: bool) -> tuple[list, list[str]]:
    """The cells for a route's compiled programs, and what is wrong with them."""
    peak, added = (max(getattr(one, name) for one in built) for name in ("peak", "added"))
    sizes = [f"{size / 1e6:,.0f} MB" if size else "" for size in (peak, added, max(claims or [0]))]
    cells, faults = [f"{sum(one.seconds for one in built):.1f} s", *sizes], []
    if claims and added > max(claims) + _WORKSPACE:
        faults.append("the memory check claims less than the compiler needs")
    if not gpu:
        return cells, faults
    work = hlo.Work()
    for one in built:
        work.add(hlo.read(one.text), one.times)
    if trains and not work.training:
        faults.append("no loop takes the training steps")
    if trains and (waits := sum(work.training, Counter())):
        faults.append(f"training waits for the host ({_listed(waits)})")
    return [
        *cells,
        _listed(work.calls),
        _listed(work.waits),
        _listed(work.operations, ".2g"),
    ], faults


def _listed(counts: Counter[str], form: str = ",") -> str:
    return ", ".join(f"{name} {count:{form}}" for name, count in counts.most_common())


if __name__ == "__main__":
    sys.exit(main())
