"""The only classes and functions that a file can refer to without a template.

The names, and the fields of the classes, are the file format. A class may move, but one that is
renamed must keep its old name here.
"""

from typing import Any

from ukpjax import kernels
from ukpjax._compare.comparisons import Reference
from ukpjax._compare.fingerprints.fingerprint import Fingerprint
from ukpjax._door import Schema
from ukpjax._flows.point_flow import PointFlow
from ukpjax._flows.ridge import KernelRidge
from ukpjax._flows.spread import Spread
from ukpjax._flows.step import FlowState
from ukpjax._flows.training import Learned
from ukpjax._forecast.forecasting import Forecaster
from ukpjax._forecast.rules import Rule
from ukpjax._forecast.seasons import Seasonal, Seasons
from ukpjax._regression.classifier import Classifier
from ukpjax._regression.encoding import Encoding
from ukpjax._regression.model import Candidate, Model
from ukpjax.kernels._base import FunctionKernel
from ukpjax.kernels._levels import Levels, OneHot
from ukpjax.kernels._parameters import Frozen

_TOOLS = {"Kernel", "default_dictionary", "freeze", "squared_distances", "trainable"}
_ALL = [getattr(kernels, name) for name in kernels.__all__ if name not in _TOOLS]
_ALL += [Frozen, FunctionKernel, Levels, OneHot, Fingerprint, Reference]
_ALL += [FlowState, KernelRidge, Learned, PointFlow, Spread]
_ALL += [Candidate, Classifier, Encoding, Model, Schema]
_ALL += [Forecaster, Rule, Seasonal, Seasons]

CLASSES: dict[str, type] = {cls.__name__: cls for cls in _ALL if isinstance(cls, type)}
FUNCTIONS: dict[str, Any] = {f.__name__: f for f in _ALL if not isinstance(f, type)}
