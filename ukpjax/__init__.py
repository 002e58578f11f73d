"""Differentiable distances between representations, and sparse kernel learning, in JAX.

`ukpjax.plot`, `ukpjax.sklearn` and `ukpjax.torch` need their extras and are imported separately.
"""

from ukpjax import kernels, losses, measures, storage
from ukpjax._compare.all_pairs import pairwise
from ukpjax._compare.comparisons import Reference, reference
from ukpjax._compare.diagnosis import Diagnosis, diagnose
from ukpjax._compare.distances import distance, squared_distance
from ukpjax._compare.explanations import Explanation, explain
from ukpjax._compare.fingerprints import Fingerprint, fingerprint, fingerprint_error
from ukpjax._door import ResolutionWarning
from ukpjax._learn.fitting import fit
from ukpjax._learn.forecasting import Forecaster, fit_forecaster
from ukpjax._learn.losses import rho
from ukpjax._learn.model import Candidate, Model
from ukpjax._learn.point_flow import PointFlow, flow_points
from ukpjax._learn.proximal import proximal_l1
from ukpjax._learn.ridge import KernelRidge, kernel_ridge
from ukpjax._learn.step import FlowState, flow_init, flow_step
from ukpjax._learn.training import Learned, learn_kernel
from ukpjax.storage import learn_with_checkpoints, load, save

__version__ = "0.1.0"

__all__ = [
    "Candidate",
    "Diagnosis",
    "Explanation",
    "Fingerprint",
    "FlowState",
    "Forecaster",
    "KernelRidge",
    "Learned",
    "Model",
    "PointFlow",
    "Reference",
    "ResolutionWarning",
    "diagnose",
    "distance",
    "explain",
    "fingerprint",
    "fingerprint_error",
    "fit",
    "fit_forecaster",
    "flow_init",
    "flow_points",
    "flow_step",
    "kernel_ridge",
    "kernels",
    "learn_kernel",
    "learn_with_checkpoints",
    "load",
    "losses",
    "measures",
    "pairwise",
    "proximal_l1",
    "reference",
    "rho",
    "save",
    "squared_distance",
    "storage",
]
