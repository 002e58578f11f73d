"""The only classes and functions that a file can refer to without a template.

The names, and the fields of the classes, are the file format. Code may move or be renamed, but a
name here must keep its meaning.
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

CLASSES: dict[str, type] = {
    "Additive": kernels.Additive,
    "Candidate": Candidate,
    "Classifier": Classifier,
    "Columns": kernels.Columns,
    "Constant": kernels.Constant,
    "Dictionary": kernels.Dictionary,
    "Encoding": Encoding,
    "Fingerprint": Fingerprint,
    "FlowState": FlowState,
    "Forecaster": Forecaster,
    "Frozen": Frozen,
    "FunctionKernel": FunctionKernel,
    "Gaussian": kernels.Gaussian,
    "KernelRidge": KernelRidge,
    "Laplace": kernels.Laplace,
    "Learned": Learned,
    "Levels": Levels,
    "Linear": kernels.Linear,
    "LocallyPeriodic": kernels.LocallyPeriodic,
    "Matern12": kernels.Matern12,
    "Matern32": kernels.Matern32,
    "Matern52": kernels.Matern52,
    "Measured": kernels.Measured,
    "Model": Model,
    "OneHot": OneHot,
    "Periodic": kernels.Periodic,
    "PointFlow": PointFlow,
    "Polynomial": kernels.Polynomial,
    "Product": kernels.Product,
    "Projected": kernels.Projected,
    "RationalQuadratic": kernels.RationalQuadratic,
    "Reference": Reference,
    "Rule": Rule,
    "Schema": Schema,
    "Spread": Spread,
    "Seasonal": Seasonal,
    "Seasons": Seasons,
    "SmoothAdditive": kernels.SmoothAdditive,
    "Sum": kernels.Sum,
    "Triangular": kernels.Triangular,
    "Warped": kernels.Warped,
}

FUNCTIONS: dict[str, Any] = {
    "constant": kernels.constant,
    "gaussian": kernels.gaussian,
    "laplace": kernels.laplace,
    "linear": kernels.linear,
    "locally_periodic": kernels.locally_periodic,
    "matern12": kernels.matern12,
    "matern32": kernels.matern32,
    "matern52": kernels.matern52,
    "parabola": kernels.parabola,
    "periodic": kernels.periodic,
    "polynomial": kernels.polynomial,
    "rational_quadratic": kernels.rational_quadratic,
    "triangular": kernels.triangular,
}
