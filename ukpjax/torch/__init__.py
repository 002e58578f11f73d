"""PyTorch models as sources of representations, and UKP as a PyTorch loss (the `torch` extra)."""

import os

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ukpjax.torch needs PyTorch: install it, or ukpjax's `torch` extra.", name=error.name
    ) from error

from ukpjax.torch._activations import activations, stream
from ukpjax.torch._losses import alignment_loss, squared_distance

# JAX reads this when it first computes. Without it, it takes three quarters of PyTorch's GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = ["activations", "alignment_loss", "squared_distance", "stream"]
