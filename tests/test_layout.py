"""Imports point one way, and importing the library is light."""

import ast
import subprocess
import sys
from pathlib import Path

import ukpjax

ROOT = Path(ukpjax.__file__).parent
BASE = {"_door", "_pickles", "_progress", "_pytrees"}
# Each part of the core, and the other parts that it may import. Everything else is an edge.
CORE = {name: BASE for name in BASE} | {
    "_linalg": BASE,
    "kernels": BASE | {"_linalg"},
    "solvers": BASE | {"_linalg", "kernels"},
    "_compare": BASE | {"_linalg", "kernels", "solvers"},
    "_flows": BASE | {"_linalg", "kernels", "solvers"},
    "_regression": BASE | {"_linalg", "kernels", "solvers", "_flows"},
    "_forecast": BASE | {"_linalg", "kernels", "solvers", "_flows", "_regression"},
    "measures": BASE | {"_linalg", "kernels", "solvers", "_compare"},
    "_inference": BASE | {"_linalg", "kernels", "_compare", "measures"},
    "losses": {"_flows"},
}
HEAVY = {"torch", "transformers", "matplotlib", "sklearn"}
LAZY = {"narwhals", "pandas", "polars", "pyarrow"}  # Imported to read a frame, or to give one.


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_the_core_imports_only_what_lies_below_it():
    seen = set()
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).with_suffix("").parts[0]
        seen.add(part)
        for top, *rest in imports(path):
            assert top not in ("experiments", "tests"), path
            if part in CORE:
                assert top not in HEAVY | {"safetensors"}, path
                assert top != "ukpjax" or (rest and rest[0] in CORE[part] | {part}), (path, rest)
    assert seen > set(CORE)


LIGHT = f"""
import sys, jax
before = dict(jax.config.values)
import ukpjax, ukpjax.cli
assert not {HEAVY | LAZY} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # Raises once a device has been started.
"""


def test_importing_loads_nothing_heavy_and_leaves_jax_as_it_was():
    assert subprocess.run([sys.executable, "-c", LIGHT], cwd=ROOT.parent).returncode == 0
