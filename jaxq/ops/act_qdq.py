"""`act_qdq`."""

import jax
from jax.typing import ArrayLike

from jaxq.formats.format import ACTIVATION_FORMAT
from jaxq.ops import arguments
from jaxq.ops.dispatch import target_for
from jaxq.ops.fake_quantize import fake_quantize_on


def act_qdq(x: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """DeepSeek V4.1's activation rounding: MXFP8 with each amax at least 1e-4. The gradient is the identity's.

    Args:
        x: [..., K] in f32, f16 or bf16, with K a multiple of 32. The result has its shape and type.
        backend: "xla" or "triton"; by default the fastest.
    """
    x = arguments.whole_blocks("x", arguments.array("x", x), 32)
    return fake_quantize_on(target_for("act_qdq", backend, x), ACTIVATION_FORMAT, x.dtype, None, None, x, None, None)
