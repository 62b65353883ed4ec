"""A product's operands as matmul kernels take them."""

import jax
import jax.numpy as jnp

from jaxq.formats.qarray import QArray
from jaxq.reference.linear import Operand, scales_after_sum
from jaxq.reference.quantize import parts


def as_matrix(operand: Operand) -> tuple[jax.Array, jax.Array | None]:
    """Values or codes [rows, K], and the scales that hold all along K, if there are any: [1] or [rows]."""
    if not isinstance(operand, QArray):
        return operand.reshape(-1, operand.shape[-1]), None
    codes, _, global_scale = parts(operand)
    scales = operand.scales if scales_after_sum(operand) else global_scale
    if scales is not None and scales.size > 1:
        scales = jnp.broadcast_to(scales, (*codes.shape[:-1], 1))
    return codes.reshape(-1, codes.shape[-1]), None if scales is None else scales.reshape(-1)


def block_scales(operand: Operand) -> jax.Array | None:
    """The scales that change along K, as a matrix, with E8M0 as bytes."""
    if not isinstance(operand, QArray) or scales_after_sum(operand):
        return None
    return parts(operand)[1].reshape(-1, operand.scales.shape[-1])
