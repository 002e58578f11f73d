"""Run a function in a new process: for a cold start, or on the library of an earlier commit."""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from experiments.shared.datasets import MissingData

_ROOT = Path(__file__).parents[2]
_SCRIPT = """from __future__ import annotations
{source}
import pathlib, pickle
call = pathlib.Path("call.pickle")
call.write_bytes(pickle.dumps({name}(*pickle.loads(call.read_bytes()))))
"""


def in_new_process(
    function: Callable[..., Any],
    *arguments: Any,
    commit: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> Any:
    """`function(*arguments)`, with nothing compiled, and with the `ukpjax` of `commit` if given.

    Only the function's own source is run, so it imports what it needs. Its arguments and its result
    are pickled: keep them to Python's and NumPy's types.
    """
    script = _SCRIPT.format(source=inspect.getsource(function), name=function.__name__)
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as folder:
        if commit is not None:
            _check_out(commit, folder)
        call = Path(folder, "call.pickle")
        call.write_bytes(pickle.dumps(arguments))
        own = {"PYTHONPATH": os.pathsep.join([folder, str(_ROOT)]), "XDG_CACHE_HOME": folder}
        variables = {**inherited, **own, **(environment or {})}
        subprocess.run([sys.executable, "-c", script], cwd=folder, env=variables, check=True)
        return pickle.loads(call.read_bytes())


def _check_out(commit: str, folder: str) -> None:
    archive = subprocess.run(["git", "archive", commit, "ukpjax"], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise MissingData(f"The baseline is commit {commit}, which this clone's history lacks.")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


class Call(NamedTuple):
    result: Any
    first: float
    warm: float
    peak_bytes: int  # Of the whole process, in the first call.


def fresh_call(
    name: str, *arrays: Any, commit: str | None = None, repeats: int = 0, **options: Any
) -> Call:
    """`ukpjax.<name>(*arrays, **options)` in a new process, cold, and warm if `repeats`."""
    return Call(*in_new_process(_timed_call, name, arrays, options, repeats, commit=commit))


def _timed_call(name: str, arrays: Any, options: dict[str, Any], repeats: int) -> tuple[Any, ...]:
    import numpy as np

    import ukpjax
    from experiments.bench import timing

    def call() -> Any:
        return np.asarray(getattr(ukpjax, name)(*arrays, **options))

    result, first, peak = timing.once(call)
    warm = timing.measure(call, repeats=repeats).warm if repeats else first
    return result, first, warm, peak.total
