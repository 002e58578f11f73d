"""Experiments and benchmarks, run from TOML files: ``python -m experiments CONFIG [--quick]``.

An experiment is a module with a frozen dataclass ``Config`` and ``run(config, out) -> dict``, in
``compare``, ``learn`` or ``bench``. The folders of ``configs/`` mirror those.
"""

from experiments.config import Count, NonNegative, Positive
from experiments.output import Output

__all__ = ["Count", "NonNegative", "Output", "Positive"]
