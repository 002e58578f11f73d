"""Compile each main job's programs for a TPU v5e, on a machine that has none."""

import argparse
import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence

from experiments.devices import report

TOPOLOGY = "v5e:2x2"
# libtpu reads these as it loads. Without the second, it asks a cloud metadata server what it is on.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Print a line for each route. Return 1 if one failed."""
    if sys.modules.get("jax") or sys.modules.get("libtpu"):
        raise RuntimeError("JAX is imported already. Run this module as a process of its own.")
    os.environ.update(ENVIRONMENT)
    from jax.experimental import topologies

    from experiments.devices import jobs, replay

    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--lower", action="store_true", help="only lower, for TPU and CUDA")
    args = jobs.parse_arguments(parser, argv)
    if args.lower:
        title, columns, describe = "Lowered for TPU and CUDA", [], replay.lower
    elif importlib.util.find_spec("libtpu") is None:
        parser.error('libtpu is missing. Install ".[tpu]", or pass --lower, which needs none')
    else:
        device = topologies.get_topology_desc(TOPOLOGY, "tpu").devices[0]
        title, columns = f"Compiled for {device.device_kind}", ["compile time", "peak memory"]

        def describe(programs: list[replay.Program]) -> list[str]:
            seconds, peak = replay.compile_for(device, programs)
            return [f"{seconds:.1f} s", f"{peak / 1e6:,.1f} MB"]

    print(f"{title}, not run. {report.versions()}.\n")
    print(report.header("job", "route", "programs", "in float64", *columns, "result"))
    failed = 0
    for name in args.jobs:
        job = jobs.JOBS[name](args.rows or jobs.ROWS)
        for label, route in job.routes.items():
            try:
                programs = replay.record(route.call)
                counts = len(programs), sum(program.x64 for program in programs)
                cells = [*counts, *(describe(programs) or []), "ok"]
            except Exception as error:
                traceback.print_exc()
                cells, failed = [*[""] * (2 + len(columns)), report.failure(error)], failed + 1
            print(report.row([f"{name} ({job.size})", label, *cells]), flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
