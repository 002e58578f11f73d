"""Pickles of release 0.1 name classes and functions by modules under this name."""

import sys
from importlib import import_module

for _name in ("forecasting", "losses", "model", "point_flow", "ridge", "step", "training"):
    sys.modules[f"{__name__}.{_name}"] = import_module(f"ukpjax._learn.{_name}")
