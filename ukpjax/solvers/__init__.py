"""Kernel → lazy Gram → factorisation: the layer under both halves. It is internal."""

# ruff: noqa: F401

from ukpjax.solvers.cholesky import Cholesky
from ukpjax.solvers.deflated import Deflated
from ukpjax.solvers.eigh import Eigh
from ukpjax.solvers.features import Covariance, Nystrom
from ukpjax.solvers.interface import Factorisation, Posterior, Solver, Task, cheapest, named
from ukpjax.solvers.iterative import Iterative
