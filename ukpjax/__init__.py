"""Differentiable distances between representations, and sparse kernel learning, in JAX.

`ukpjax.plot`, `ukpjax.sklearn` and `ukpjax.torch` need their extras and are imported separately.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from ukpjax import kernels, measures
from ukpjax._compare.alignment import alignment_loss
from ukpjax._compare.all_pairs import pairwise
from ukpjax._compare.comparisons import Reference, reference
from ukpjax._compare.distances import distance, squared_distance
from ukpjax._compare.explanations import Explanation, explain
from ukpjax._compare.fingerprints.fingerprint import Fingerprint, fingerprint, fingerprint_error
from ukpjax._door import ResolutionWarning
from ukpjax._inference.rankings import Ranking, ranking
from ukpjax._inference.reports import Closeness, Diagnosis, Intervals, closer, diagnose, intervals

if TYPE_CHECKING:
    from ukpjax import losses, storage
    from ukpjax._flows.losses import rho
    from ukpjax._flows.point_flow import PointFlow, flow_points
    from ukpjax._flows.proximal import proximal_l1, sparsify
    from ukpjax._flows.ridge import KernelRidge, kernel_ridge
    from ukpjax._flows.step import FlowState, flow_init, flow_step
    from ukpjax._flows.training import Learned, learn_kernel
    from ukpjax._forecast.forecasting import Forecaster
    from ukpjax._forecast.identification import fit_forecaster
    from ukpjax._regression.fitting import fit
    from ukpjax._regression.model import Candidate, Model
    from ukpjax.storage import learn_with_checkpoints, load, save

__version__ = "0.3.0"

# Comparing representations.
__all__ = ["Reference", "alignment_loss", "distance", "pairwise", "reference", "squared_distance"]
__all__ += ["Explanation", "Fingerprint", "explain", "fingerprint", "fingerprint_error"]
__all__ += ["Closeness", "Diagnosis", "Intervals", "closer", "diagnose", "intervals"]
__all__ += ["Ranking", "ResolutionWarning", "measures", "ranking"]
# Learning kernels.
__all__ += ["Candidate", "Forecaster", "Model", "fit", "fit_forecaster", "kernels", "losses"]
__all__ += ["KernelRidge", "Learned", "PointFlow", "flow_points", "kernel_ridge", "learn_kernel"]
__all__ += ["FlowState", "flow_init", "flow_step", "proximal_l1", "rho", "sparsify"]
__all__ += ["learn_with_checkpoints", "load", "save", "storage"]

# Learning needs optax, which takes a tenth of the time to import. So it is loaded on first use.
_LATER = {
    "_regression.fitting": ("fit",),
    "_forecast.forecasting": ("Forecaster",),
    "_forecast.identification": ("fit_forecaster",),
    "_flows.losses": ("rho",),
    "_regression.model": ("Candidate", "Model"),
    "_flows.point_flow": ("PointFlow", "flow_points"),
    "_flows.proximal": ("proximal_l1", "sparsify"),
    "_flows.ridge": ("KernelRidge", "kernel_ridge"),
    "_flows.step": ("FlowState", "flow_init", "flow_step"),
    "_flows.training": ("Learned", "learn_kernel"),
    "storage": ("learn_with_checkpoints", "load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in ("losses", "storage"):
        return _import_module(f"ukpjax.{name}")
    for module, names in _LATER.items():
        if name in names:
            return globals().setdefault(name, getattr(_import_module(f"ukpjax.{module}"), name))
    raise AttributeError(f"module 'ukpjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
