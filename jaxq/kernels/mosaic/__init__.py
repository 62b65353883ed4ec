"""Pallas Mosaic GPU kernels, for what Triton cannot reach on Hopper."""

import math

import jax

from jaxq.kernels.device import HOPPER, Device
from jaxq.kernels.kernel import Kernel
from jaxq.kernels.mosaic import matmul

KERNELS = {"linear": Kernel(matmul.linear, matmul.cannot_run, matmul.is_slower)}


def cannot_run_on(device: Device) -> str | None:
    if not device.interprets:
        return None if device.capability == HOPPER else f"needs a Hopper GPU, not {device.name}"
    if math.prod(jax.sharding.get_abstract_mesh().axis_sizes) > 1:
        return "cannot be interpreted on several CPU devices at once"
    return None
