"""FastVideo's NVFP4 fake quantizer, and flashinfer's quantize and decode pair. All divide, in ModelOpt's order."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jaxq
from torch_bridge.runtime.wrapper import define_op

_NVFP4 = jaxq.get_format("nvfp4")
_BY_ELEMENT = {
    "e2m1": _NVFP4,
    "e4m3": dataclasses.replace(_NVFP4, name="nvfp8", element=jaxq.get_format("fp8").element),
}
_WIDE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class SfLayout(enum.Enum):
    """How `nvfp4_quantize` lays out its scales: swizzled in tiles of 128 by 4, or row by row."""

    layout_128x4 = 0
    layout_linear = 2


def fake_quantize(
    x: Tensor, block_out: int, block_quant: int, dst_dtype: torch.dtype | None = None, element: str = "e2m1"
) -> tuple[Tensor, Tensor]:
    """Returns x, `[..., K]`, rounded with a global scale for each `[block_out, block_quant]` tile, and x in f32."""
    if element not in _BY_ELEMENT:
        raise ValueError(f"element is {element!r}; use 'e2m1' or 'e4m3'")
    if block_out <= 0 or block_quant <= 0 or block_quant % 16:
        raise ValueError(
            f"the tile is {block_out}x{block_quant}, but must be positive, with block_quant a multiple of 16"
        )
    if x.dtype not in _WIDE_DTYPES or (dst_dtype or x.dtype) not in _WIDE_DTYPES:
        raise TypeError(f"x is {x.dtype} and dst_dtype {dst_dtype}, but each must be float16, bfloat16 or float32")
    return _fake_quantize(x, element, (block_out, block_quant), dst_dtype), x.to(torch.float32, copy=True)


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes 16-bit `[M, K]` to packed codes, uint8 `[M, K / 2]`, and E4M3 scales as uint8.

    `a_global_sf` is `2688 / amax`, the reciprocal of the global scale.
    """
    if do_shuffle or sf_vec_size != 16:
        raise ValueError(f"do_shuffle is {do_shuffle} and sf_vec_size {sf_vec_size}; only False and 16 are supported")
    if a.dtype not in _WIDE_DTYPES[:2]:
        raise TypeError(f"a is {a.dtype}, but must be float16 or bfloat16; convert it first")
    if a.ndim != 2 or a.shape[1] % 16:
        raise ValueError(f"a has shape {list(a.shape)}, but must be [M, K] with K a multiple of 16")
    # An all-zero tensor comes with an infinite factor.
    global_scale = a_global_sf.to(a.device, torch.float32).reciprocal().clamp_min(torch.finfo(torch.float32).tiny)
    codes, scales, swizzled = _quantize(a, a.new_ones((len(a), 1), dtype=torch.uint8), global_scale)
    rows, columns = scales.shape
    if SfLayout(sfLayout) is SfLayout.layout_linear or not columns:
        return codes, scales
    padded_columns = columns + -columns % 4
    size = (rows + -rows % 128) * padded_columns  # The op may have added rows, which come last in this layout.
    return codes, swizzled[0, :size].view(-1, padded_columns if size % columns else columns)


def e2m1_and_ufp8sf_scale_to_float(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
) -> Tensor:
    """Decodes packed codes, uint8 `[M, K / 2]`, to f32 `[M, K]` on the CPU.

    `global_scale` multiplies. The scales are E4M3, or E8M0 if `ufp8_type` is 0.
    """
    if packed.ndim != 2 or ufp8_type not in (0, 1):
        raise ValueError(
            f"packed has shape {list(packed.shape)} and ufp8_type is {ufp8_type}; use [M, K / 2], and 0 or 1"
        )
    factor = torch.ones(()) if global_scale is None else global_scale.to("cpu", torch.float32).reshape(())
    return _decode(packed.cpu(), scales.cpu().view(torch.uint8), factor, sf_vec_size, ufp8_type, is_sf_swizzled_layout)


def _jax_fake_quantize(x: jax.Array, element: str, tile: tuple[int, int], dtype: jnp.dtype | None) -> jax.Array:
    width = x.shape[-1]
    even = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width % 2)])
    return jaxq.fake_quantize(even, _BY_ELEMENT[element], tile=tile, dtype=dtype)[..., :width]


def _jax_quantize(a: jax.Array, is_real: jax.Array, global_scale: jax.Array) -> tuple[jax.Array, ...]:
    q = jaxq.quantize(a, _NVFP4, scale=global_scale)
    scales = q.scales.view(jnp.uint8)
    return q.codes, scales, jaxq.swizzle_scales(scales * is_real)[None]  # Rows of padding have zero bytes.


def _jax_decode(
    packed: jax.Array, scales: jax.Array, factor: jax.Array, block: int, ufp8_type: int, swizzled: bool
) -> jax.Array:
    format = dataclasses.replace(_NVFP4 if ufp8_type else jaxq.get_format("mxfp4"), block=(1, block))
    shape = format.scales_shape((len(packed), 2 * packed.shape[1]))
    scales = jaxq.unswizzle_scales(scales.ravel(), *shape) if swizzled else scales.reshape(shape)
    q = jaxq.QArray.from_parts(
        packed, scales.view(format.scale_dtype), format, global_scale=factor if ufp8_type else None
    )
    values = jaxq.dequantize(q, jnp.float32)
    return values if ufp8_type else values * factor  # With scales that are powers of two, the brackets do not matter.


_fake_quantize = define_op("nvfp4.fake_quantize", _jax_fake_quantize, row_arguments=1)
_quantize = define_op("nvfp4.quantize", _jax_quantize, differentiable=False, row_arguments=2)
_decode = define_op("nvfp4.decode", _jax_decode, differentiable=False)
