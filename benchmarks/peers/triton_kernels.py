"""The MXFP4 expert layer on triton_kernels, set up as vLLM does it on Hopper."""

import functools
from types import SimpleNamespace

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernel_fused_experts
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

# isort: split
# vLLM's copy has this name only after the imports above.
from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
from triton_kernels.routing import routing_from_bitmatrix
from triton_kernels.topk import topk

from benchmarks.peers.experts import CALLS, TOP_K, Projection, Tokens
from benchmarks.peers.race import Call


def expert_layers(gate_up: Projection, down: Projection, tokens: Tokens) -> dict[str, list[Call]]:
    # No side is charged for choosing the experts, and every side is for sorting the tokens.
    weights, ids, chosen = topk(tokens.logits, TOP_K)

    def layer(w1: Tensor, w2: Tensor, config: SimpleNamespace) -> Tensor:
        routing = routing_from_bitmatrix(chosen, weights, ids, tokens.logits.shape[1], TOP_K)
        y = torch.empty_like(tokens.x)
        return triton_kernel_fused_experts(y, tokens.x, w1, w2, *routing, topk=TOP_K, quant_config=config)

    def on_a_copy(warps: int) -> Call:
        (w1, first), (w2, second) = _swizzled(gate_up, warps), _swizzled(down, warps)
        biases = {"w1_bias": gate_up.bias.float(), "w2_bias": down.bias.float()}
        return functools.partial(layer, w1, w2, SimpleNamespace(w1_precision=first, w2_precision=second, **biases))

    # The layout of the scales sets the number of warps, and with it the width of a tile.
    return {f"triton_kernels with {warps} warps": [on_a_copy(warps) for _ in range(CALLS)] for warps in (4, 8)}


def _swizzled(projection: Projection, warps: int) -> tuple[Tensor, PrecisionConfig]:
    # Where K is no multiple of 128 the kernel reads past its last scale, and a stray 255 there would give NaN.
    with_a_spare = torch.cat([projection.scales, projection.scales[:1]])
    codes, flex, scales = _swizzle_mxfp4(projection.codes, with_a_spare, warps)
    return codes, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))
