"""Finds JAX's handle for a torch device, starting JAX's back end without letting it take the GPU."""

import os

import jax
import torch

_MEMORY_SETTINGS = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def jax_device(device: torch.device) -> jax.Device:
    # JAX reads this when its back end starts, and by default then reserves 75% of the GPU.
    if not any(setting in os.environ for setting in _MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if device.type != "cuda":
        raise RuntimeError(f"the tensor is on {device}, but jaxq runs on the CPU and on CUDA; move it to one of them")
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise RuntimeError(
            f"the tensor is on {device}, but JAX has no CUDA back end; "
            "install jaxq's `cuda` extra, and let JAX_PLATFORMS allow it"
        ) from error
    return next(each for each in devices if each.local_hardware_id == device.index)
