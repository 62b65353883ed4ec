"""`grouped_linear`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.linear import linear_on
from jaxq.ops.sharded import warn_of_auto_axes
from jaxq.reference.groups import Groups
from jaxq.reference.linear import Operand


def grouped_linear(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    group_sizes: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    act_format: str | Format | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`x[i] @ w[e].T + bias[e]` for each row i of expert e, and zeros for the rows that are left over.

    Args:
        x: [M, K], sorted by expert; floating point, or quantized in blocks of one row.
        w: [E, N, K], floating point or quantized.
        group_sizes: [E] integers that add up to M or less. If they are traced, that cannot be checked: a negative size
            then counts as zero, and groups are cut off at M.
        bias: [E, N].
        act_format: Quantizes x on the way in, with a straight-through gradient.
        out_dtype: f32, f16 or bf16. By default x's type, or bf16 for a QArray.
        backend: "xla", "triton" or "mosaic"; by default the fastest.
    """
    x, w = arguments.operand("x", x), arguments.operand("w", w)
    if x.ndim != 2 or w.ndim != 3 or w.shape[2] != x.shape[1] or not w.shape[0]:
        raise ValueError(
            f"x has shape {x.shape} and w {w.shape}, but they must be [M, K] and [E, N, K], with E above 0"
        )
    sizes = arguments.integers("group_sizes", group_sizes, 0, x.shape[0])
    arguments.shaped("group_sizes", sizes, w.shape[:1], "one for each expert")
    if arguments.is_visible(group_sizes) and (total := np.asarray(group_sizes).sum()) > x.shape[0]:
        raise ValueError(f"group_sizes add up to {total}, but x has only {x.shape[0]} rows")
    bias = arguments.bias_for(bias, w)
    if isinstance(x, QArray) and (act_format is not None or x.format.block[0] not in (1, None)):
        raise ValueError(f"x is quantized to {x.format.name}; its blocks must be of one row, and act_format left out")
    if act_format is not None:
        act_format = arguments.row_local("act_format", get_format(act_format))
        x = arguments.quantizable(x, act_format)
    out_dtype = arguments.out_dtype_for(out_dtype, x)
    warn_of_auto_axes("grouped_linear", backend, w)
    return _grouped_linear(target_for("grouped_linear", backend, x, w), act_format, out_dtype, x, w, bias, sizes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _grouped_linear(
    target: Target,
    act_format: Format | None,
    out_dtype: np.dtype[Any],
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    sizes: jax.Array,
) -> jax.Array:
    groups = Groups.of(sizes, x.shape[0])
    y = linear_on(target, act_format, out_dtype, False, x, w, bias, None, groups)
    has_expert = jnp.arange(len(y), dtype=jnp.int32)[:, None] < groups.tiles[2].max(initial=0)
    return jnp.where(has_expert, y, jnp.zeros_like(y))
