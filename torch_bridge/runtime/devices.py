"""Finds JAX's handle for a torch device, starting JAX's back end without letting it take the GPU."""

import os

import jax
import torch

from jaxq.runtime import private_jax

_MEMORY_SETTINGS = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


_is_forked = False


def prepare_jax() -> None:
    """Call it before anything that may start JAX's back end, which by default then reserves 75% of the GPU."""
    refuse_forked_process()
    if not any(setting in os.environ for setting in _MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def refuse_forked_process() -> None:
    """A call there would wait forever for threads that the fork left behind."""
    if _is_forked:
        raise RuntimeError(
            "JAX cannot run in a process forked after it started; give the DataLoader multiprocessing_context='spawn'"
        )


def _after_fork() -> None:
    global _is_forked
    _is_forked = private_jax.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def jax_device(device: torch.device) -> jax.Device:
    prepare_jax()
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
