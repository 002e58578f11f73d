"""Pickles of release 0.1 name classes and functions by modules under this name."""

import sys
from importlib import import_module

for _part, _names in {
    "_flows": ("losses", "point_flow", "ridge", "step", "training"),
    "_regression": ("model",),
    "_forecast": ("forecasting",),
}.items():
    for _name in _names:
        sys.modules[f"{__name__}.{_name}"] = import_module(f"ukpjax.{_part}.{_name}")
