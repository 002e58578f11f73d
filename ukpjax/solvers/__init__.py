"""Kernel → lazy Gram → factorisation: the layer under both halves. It is internal."""

from ukpjax.solvers.cholesky import Cholesky
from ukpjax.solvers.eigh import Eigh
from ukpjax.solvers.features import Covariance, Nystrom
from ukpjax.solvers.interface import Factorisation, Posterior, Solver, Task, cheapest, named

__all__ = [
    "Cholesky",
    "Covariance",
    "Eigh",
    "Factorisation",
    "Nystrom",
    "Posterior",
    "Solver",
    "Task",
    "cheapest",
    "named",
]
