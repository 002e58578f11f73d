"""PyTorch's tensors as arrays, without a trip through the host where JAX has their device."""

import contextlib
import sys
from typing import Any

import jax

_ALIGNMENT = 64  # Bytes. XLA on a GPU refuses memory that starts part of the way into a block.


def jax_device(device: Any) -> Any:
    """JAX's own name for a PyTorch device; None if JAX does not run there."""
    with contextlib.suppress(KeyError, RuntimeError, StopIteration):
        kind = jax.local_devices(backend={"cpu": "cpu", "cuda": "gpu"}[device.type])
        return next(d for d in kind if device.type == "cpu" or d.local_hardware_id == device.index)
    return None


def shared(x: Any) -> Any:
    """An array on the memory of the tensor `x` where that can be, and otherwise on a copy."""
    x = x.detach().contiguous()
    if jax_device(x.device) is None:
        return x.cpu().numpy()
    with sys.modules["torch"].cuda.device_of(x):  # DLPack exports only from the current GPU.
        return jax.dlpack.from_dlpack(x.clone() if x.data_ptr() % _ALIGNMENT else x)


def tensor_values(x: Any) -> Any:
    """A tensor's values in at least single precision. Float32 on a GPU stays on the current one.

    Other types go to the host, where float64 and int64 survive.
    """
    x = x.detach()
    if x.device.type == "cuda" and x.is_floating_point() and x.element_size() <= 4:
        return shared(x.to("cuda", sys.modules["torch"].float32, copy=True))  # `x` may change.
    x = x.cpu()
    return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
