"""Pallas Mosaic GPU kernels, for what Triton cannot reach on Hopper."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxq.kernels.device import HOPPER, Device
from jaxq.kernels.kernel import Kernel
from jaxq.kernels.mosaic import fp8_matmul, rmsquant
from jaxq.kernels.mosaic.packed import linear as packed

_FP8 = Kernel(fp8_matmul.linear, fp8_matmul.cannot_run, fp8_matmul.is_slower)
_PACKED = Kernel(packed.linear, packed.cannot_run)


def _of_either(function: str) -> Callable[..., Any]:
    def call(x: Any, w: Any, bias: Any, groups: Any, **options: Any) -> Any:
        return getattr(_FP8 if fp8_matmul.fits(x, w, groups) else _PACKED, function)(x, w, bias, groups, **options)

    return call


KERNELS = {
    "linear": Kernel(*map(_of_either, ("run", "cannot_run", "is_slower"))),
    "codebook_linear": Kernel(packed.codebook_linear, packed.cannot_look_up),
    "rmsquant": Kernel(rmsquant.rmsquant, rmsquant.cannot_run),
}


def cannot_run_on(device: Device) -> str | None:
    if not device.interprets:
        return None if device.capability == HOPPER else f"needs a Hopper GPU, not {device.name}"
    if math.prod(jax.sharding.get_abstract_mesh().axis_sizes) > 1:
        return "cannot be interpreted on several CPU devices at once"
    return None
