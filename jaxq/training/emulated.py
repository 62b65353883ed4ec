"""A layer's passes off the FP8 tensor cores: operands are rounded, and multiplied exactly in a wider type."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.bits import up_to_a_power_of_two
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.rotation import hadamard_transform
from jaxq.ops.matmul import reference as matmul
from jaxq.ops.quantize import reference as quantizers
from jaxq.ops.quantize.api import dequantize, quantize_on
from jaxq.runtime.dispatch import Target
from jaxq.runtime.partitioning import shared_maximum
from jaxq.runtime.shapes import pad_to, round_up
from jaxq.training.casts import cast_weight
from jaxq.training.layer import Layer
from jaxq.training.recipes import ROTATED

_DEPTH_MULTIPLE = 64  # Of the fastest product, and of every block.


def quantized_weight(layer: Layer, w: jax.Array) -> QArray:
    """NVFP4's global scale is a power of two, which files hold exactly and fused projections can share."""
    target, format, scale = layer.target.beside_a_product(), layer.recipe.weight, None
    if format.block[1] is None:  # Its scales may span shards.
        rounded = cast_weight(layer, w, (format, None), None)[0]
        assert rounded
        return rounded
    w = w.T if layer.transposed else w
    if format.two_level:
        scale = shared_maximum(target.run(quantizers.outer_scale, w, format=format), layer.split("NK"))
        scale = up_to_a_power_of_two(scale)
    return quantize_on(target, format, None, w, scale, None)


def forward(layer: Layer, x: jax.Array, w: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, Operand, QArray]:
    """One shard's product, and its operands."""
    target, format = layer.target, layer.recipe.activation
    qx = (
        quantize_on(target.beside_a_product(), format, layer.split("#k"), x, None, None, target.extent) if format else x
    )
    qw = quantized_weight(layer, w)
    return _product(target, qx, layer.gathered(qw, "NK"), bias, layer.partial_dtype("k", x.dtype)), qx, qw


def backward(
    layer: Layer, w_dtype: np.dtype, g: jax.Array, x: Operand | None, w: QArray | None, key: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    """One shard's gradients at the rounded x and w, passed straight through the rounding."""
    target, recipe, others = layer.target, layer.recipe, layer.target.beside_a_product()
    key = key if recipe.stochastic else None
    if key is not None and layer.split("#nk"):
        key = jax.random.fold_in(key, jax.lax.axis_index(layer.split("#nk")))

    def widened(saved: Operand, dtype: np.dtype) -> jax.Array:
        return dequantize(saved, dtype, backend=others.backend) if isinstance(saved, QArray) else saved.astype(dtype)

    def rounded(values: jax.Array, number: int, labels: str, *, rotates: bool) -> QArray:
        assert recipe.gradient
        values = pad_to(values, (len(values), round_up(values.shape[1], _DEPTH_MULTIPLE)))
        noise = None if key is None else jax.random.fold_in(key, number)
        return quantize_on(
            others, recipe.gradient, layer.split(labels), _rotate(values) if rotates else values, None, noise
        )

    def product(number: int, left: jax.Array, saved: Operand, labels: tuple[str, str], dtype: np.dtype) -> jax.Array:
        dtype = layer.partial_dtype(labels[1][0], dtype)
        if recipe.gradient is None:
            return _wide_product(target, left, widened(saved, g.dtype)).astype(dtype)
        if recipe.reuses_weight and number == 0:  # bf16 holds both exactly, but for g's global scale.
            q = rounded(left, 0, labels[0], rotates=False)
            values = widened(dataclasses.replace(q, global_scale=None), BF16)[:, : left.shape[1]]
            sums = _wide_product(target, values, widened(saved, BF16))
            return (sums if q.global_scale is None else sums * q.global_scale).astype(dtype)
        operands = [
            rounded(values, 2 * number + side, labels[side], rotates=recipe.hadamard)
            for side, values in enumerate((left, widened(saved, F32).T))
        ]
        return _product(target, operands[0], operands[1], None, dtype)

    dx = product(0, g, layer.gathered(w, "NK"), ("#n", "nk"), g.dtype) if w else None
    if x is None:
        return dx, None
    dw = product(1, g.T, x, ("n#", "#k"), w_dtype)
    return dx, dw.T if layer.transposed else dw


def _product(target: Target, x: Operand, w: QArray, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """bf16 holds x's values exactly, but for its global scale, which joins w's if w has one."""
    if isinstance(x, QArray):
        if x.global_scale is not None and w.global_scale is not None:
            w = dataclasses.replace(w, global_scale=x.global_scale * w.global_scale)
            x = dataclasses.replace(x, global_scale=None)
        x = dequantize(
            x,
            BF16 if x.global_scale is None and not x.format.has_wide_scales else F32,
            backend=target.beside_a_product().backend,
        )
    return target.run(matmul.linear, x, w, bias, None, out_dtype=dtype, fast_accum=False)


def _wide_product(target: Target, left: jax.Array, right: jax.Array) -> jax.Array:
    if target.device.interprets:  # On a CPU, XLA lacks a bf16 dot for some layouts.
        left, right = left.astype(F32), right.astype(F32)
    return jnp.matmul(left, right, preferred_element_type=F32)


def _rotate(values: jax.Array) -> jax.Array:
    """The rotation is orthogonal, and so cancels between a product's operands."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], F32), (1, ROTATED)) * np.float32(ROTATED**-0.5)
    return hadamard_transform(values.astype(F32).reshape(-1, ROTATED) * signs).reshape(values.shape)
