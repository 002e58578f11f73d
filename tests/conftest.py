import gc
import os
from concurrent.futures import wait
from pathlib import Path

# Workers, subprocesses and later runs share their compilations. Idle BLAS threads would spin.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # A third of the time to lower.

import jax
import pytest
from jax._src import compiler

from ukpjax._linalg import programs

# Fused multiply-adds and the order of sums decide these, so they get the machine code of users.
ROUNDING = (
    "tests/kernels/",
    "tests/linalg/",
    "tests/solvers/",
    "tests/storage/",
    "tests/compare/test_accuracy.py",
    "tests/compare/test_gradients.py",
    "tests/flows/test_iterative.py",
    "tests/flows/test_losses.py",
    "tests/flows/test_ridge.py",
    "tests/regression/test_solution.py",
)


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="optimise every test's machine code")


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would else walk every imported module."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True, scope="module")
def _optimise_where_rounding_matters(request):
    """LLVM's optimiser and XLA's newer emitter take most of the time of the other tests."""
    optimised = request.config.getoption("optimised") or request.node.nodeid.startswith(ROUNDING)
    jax.config.update("jax_disable_most_optimizations", not optimised)
    with pytest.MonkeyPatch.context() as patch:
        if not optimised and (hurry := programs._hurry(programs.Effort.HURRIED)):
            usual = compiler.get_compile_options

            def hurried(*args, env_options_overrides=None, **kwargs):
                overrides = hurry | {"xla_cpu_parallel_codegen_split_count": 1}
                overrides |= env_options_overrides or {}
                return usual(*args, env_options_overrides=overrides, **kwargs)

            patch.setattr(compiler, "get_compile_options", hurried)
        yield


@pytest.fixture(autouse=True)
def _no_compilation_outlasts_its_test():
    """A `fit` that raises leaves some running, which the next test would count as its own."""
    yield
    wait(list(programs._begun.values()))


@pytest.fixture
def x64():
    """Float64 for one test."""
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """The names of the programs that are compiled during one test."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
