"""Run experiments from their configs."""

import argparse
import datetime
import importlib.metadata
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from experiments.config import ConfigError, Job, load_job
from experiments.output import Output
from experiments.shared.datasets import MissingData

_RECORDED = ("ukpjax", "jax", "jaxlib", "equinox", "optax", "numpy", "scipy", "scikit-learn")


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 if every config ran, 1 if one failed, and 2 if one is invalid and none was run."""
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path, metavar="CONFIG", help="a TOML file")
    parser.add_argument("--quick", action="store_true", help="apply each config's [quick] table")
    parser.add_argument("--fresh", action="store_true", help="recompute finished work")
    parser.add_argument("--check", action="store_true", help="validate the configs and stop")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="output folder (runs)")
    args = parser.parse_args(argv)
    os.environ.setdefault("MPLBACKEND", "Agg")

    jobs, errors = [], []
    for path in args.configs:
        try:
            jobs.append(load_job(path, quick=args.quick))
        except ConfigError as error:
            errors.append(str(error))
    if errors:
        print(*errors, sep="\n", file=sys.stderr)
        return 2
    if args.check:
        return 0
    if len(jobs) == 1:
        return _run(jobs[0], args.runs, fresh=args.fresh)

    # A process each, so that none inherits another's memory, compiled code or failure.
    command = [sys.executable, "-m", "experiments", f"--runs={args.runs}"]
    command += ["--quick"] * args.quick + ["--fresh"] * args.fresh
    failed = [path for path in args.configs if subprocess.call([*command, "--", path])]
    if failed:
        print("failed:", *failed, file=sys.stderr)
    return 1 if failed else 0


def _run(job: Job, runs: Path, *, fresh: bool) -> int:
    timed = job.experiment.startswith("bench.")
    out = Output(runs / job.name, job.config, reuse=not (fresh or timed))
    # Results of an earlier run must not stand beside this run's config if it fails.
    for stale in [out.folder / "results.json", *out.folder.glob("*.png")]:
        stale.unlink(missing_ok=True)
    record = {"experiment": job.experiment, "quick": job.quick, "seed": job.config.seed}
    record |= _environment()
    out.json("config", job.config)
    out.json("run", record)
    print(f"== {job.name}", flush=True)
    start = time.perf_counter()
    try:
        results = job.module.run(job.config, out)
    except MissingData as error:
        print(f"{job.name}: {error}", file=sys.stderr)
        return 1
    seconds = time.perf_counter() - start
    out.json("results", results)
    out.json("run", record | {"seconds": seconds, "reused": out.reused})
    note = f", reusing {out.reused} finished steps (--fresh recomputes)" if out.reused else ""
    print(f"wrote {out.folder} in {seconds:.0f} s{note}", flush=True)
    return 0


def _environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "device": {
            "platform": jax.default_backend(),
            "kind": jax.devices()[0].device_kind,
            "count": jax.device_count(),
            "cpu_cores": os.cpu_count(),
            "system": platform.platform(),
        },
    }


if __name__ == "__main__":
    sys.exit(main())
