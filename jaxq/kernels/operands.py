"""A product's operands as matmul kernels take them."""

import jax
import jax.numpy as jnp

from jaxq.formats.qarray import QArray
from jaxq.reference.linear import Operand


def as_matrix(operand: Operand) -> tuple[jax.Array, jax.Array | None]:
    """Values or codes [rows, K], and their scales if they have any: [1] or [rows]."""
    if not isinstance(operand, QArray):
        return operand.reshape(-1, operand.shape[-1]), None
    scales = operand.scales
    if scales.size > 1:
        scales = jnp.broadcast_to(scales, (*operand.shape[:-1], 1))
    return operand.codes.reshape(-1, operand.shape[-1]), scales.reshape(-1)
