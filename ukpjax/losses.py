"""Losses for `learn_kernel` and `fit`: functions `(kernel, x, y, *, nugget)` of one batch."""

from ukpjax._flows.losses import (
    code_length,
    half_batch_error,
    leave_one_out_error,
    marginal_likelihood,
    rho,
)

__all__ = ["code_length", "half_batch_error", "leave_one_out_error", "marginal_likelihood", "rho"]
