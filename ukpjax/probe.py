"""Pickles of release 0.1 name classes by modules under this name."""

import sys
from collections import namedtuple
from importlib import import_module
from types import ModuleType

for _name in ("comparisons", "explanations", "resolution", "routes"):
    sys.modules[f"{__name__}.{_name}"] = import_module(f"ukpjax._compare.{_name}")
sys.modules[f"{__name__}.fingerprints"] = import_module("ukpjax._compare.fingerprints.fingerprint")
sys.modules[f"{__name__}.diagnosis"] = import_module("ukpjax._inference.diagnosis")

# A reference is factored again from its rows, so its old smoother only has to be read.
_smoothers = sys.modules[f"{__name__}.smoothers"] = ModuleType(f"{__name__}.smoothers")
vars(_smoothers)["Smoother"] = namedtuple("Smoother", ["residual", "tail"])
