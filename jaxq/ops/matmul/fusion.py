"""A single product with the steps around it, in as few kernels as will do."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxq.formats.bits import unfolded
from jaxq.formats.qarray import Operand
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul import fp8_copy
from jaxq.ops.matmul.reference import Fusion, fused_linear
from jaxq.ops.quantize.api import quantize_on
from jaxq.runtime.dispatch import Target
from jaxq.runtime.padding import Extent
from jaxq.runtime.partitioning import is_on_a_mesh

Steps = Callable[[Operand, Operand, jax.Array | None, Fusion], jax.Array]
StepsOn = Callable[[Target, Operand, Operand, jax.Array | None, Fusion], jax.Array]


def fused(step_by_step: StepsOn, target: Target, out_dtype: np.dtype, fast_accum: bool) -> Steps:
    """The same function, with the same derivative, but in one kernel wherever there is one."""

    def has_kernel(x: Operand, w: Operand, bias: jax.Array | None, fusion: Fusion) -> bool:
        backend = target.backend_for(fused_linear, x, w, bias, fusion, out_dtype=out_dtype, fast_accum=fast_accum)
        return backend == "mosaic" and not fp8_copy.is_faster(target, x, w)

    def cast(x: Operand, fusion: Fusion, extent: Extent | None = None) -> Operand:
        if fusion.act_format is None:
            return x
        quantizer = target.beside_a_product("quantize")
        return quantize_on(quantizer, fusion.act_format, None, x, fusion.act_scale, None, extent)

    @jax.custom_jvp
    def in_a_kernel(extent: Extent | None, x: Operand, w: Operand, bias: jax.Array | None, fusion: Fusion) -> jax.Array:
        if not has_kernel(x, w, bias, fusion):
            x, fusion = cast(x, fusion, extent), fusion.after_the_cast()
        x, w, fusion = jax.tree.map(unfolded, (x, w, fusion))
        return target.run_within(extent, fused_linear, x, w, bias, fusion, out_dtype=out_dtype, fast_accum=fast_accum)

    def in_steps(extent: Extent | None, *operands: PyTree) -> jax.Array:
        """A derivative's rule may be traced later, and so must not close over the target's own extent."""
        return step_by_step(dataclasses.replace(target, extent=extent), *operands)

    in_a_kernel.defjvp(functools.partial(jax.jvp, in_steps))

    def steps(x: Operand, w: Operand, bias: jax.Array | None, fusion: Fusion) -> jax.Array:
        if is_on_a_mesh((x, w, bias, fusion)) or not (fusion.act_format or fusion.has_join):
            return step_by_step(target, x, w, bias, fusion)
        if has_kernel(x, w, bias, fusion):
            return in_a_kernel(target.extent, x, w, bias, fusion)
        if not fusion.has_join:
            return step_by_step(target, x, w, bias, fusion)
        if has_kernel(jax.eval_shape(cast, x, fusion), w, bias, fusion.after_the_cast()):
            return in_a_kernel(target.extent, x, w, bias, fusion)
        return fusion.join(steps(x, w, bias, Fusion(fusion.act_format, fusion.act_scale)))

    return steps
