"""Marlin, set up as vLLM does it: NVFP4 weights by bf16 rows, and an MXFP4 expert layer."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

import jaxq
import torch_bridge
from benchmarks.measurement import Row, copies_for_a_graph, randn
from benchmarks.peers.experts import CALLS, Projection, Tokens
from benchmarks.peers.race import NVFP4_OTHER, NVFP4_SOME, OURS, Call, race_calls
from torch_bridge import QTensor

_WEIGHTS, _ROWS = ((4096, 4096), (28672, 4096), (4096, 14336)), (1, 16, 32, 64, 256)
_TOLERANCE = 6e-3  # Marlin may round to bf16 both before and after the global scale.
_PADDED_HIDDEN, _PADDED_WIDTH = 3072, 2944  # vLLM rounds them up to 256 and 128, for Marlin's tiles.

# vLLM itself only logs a warning if its kernels do not load.
importlib.import_module("vllm._C_stable_libtorch")
importlib.import_module("vllm._moe_C_stable_libtorch")


def measure() -> Iterator[Row]:
    return (_product(m, n, k) for (n, k), m in itertools.product(_WEIGHTS, _ROWS))


def _product(m: int, n: int, k: int) -> Row:
    x, w, work = randn(m, k), torch_bridge.quantize(randn(n, k) / 64, "nvfp4"), f"nvfp4 {m}x{n}x{k}"
    linear, weights = torch_bridge.wrap(jaxq.linear), copies_for_a_graph(w, m)
    ours: list[Call] = [functools.partial(linear, x, each) for each in weights]
    theirs = [_repacked_product(x, each) for each in weights]
    want = x.float() @ torch_bridge.dequantize(w, torch.float32).T
    times = race_calls(work, {OURS: ours, "Marlin": theirs}, want, _TOLERANCE)
    return Row(NVFP4_SOME if m in (32, 64) else NVFP4_OTHER, work, times[OURS], "Marlin", times["Marlin"])


def _repacked_product(x: Tensor, w: QTensor) -> Call:
    assert w.global_scale is not None
    n, k = w.shape
    layer = SimpleNamespace(
        weight=w.codes.view(torch.uint8),
        weight_scale=w.scales,
        weight_global_scale=w.global_scale.reshape(()),
        output_size_per_partition=n,
        input_size_per_partition=k,
        params_dtype=x.dtype,
    )
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    parts = layer.weight, layer.weight_scale, layer.weight_global_scale, layer.workspace
    return functools.partial(marlin_utils_fp4.apply_fp4_marlin_linear, x, *parts, size_n=n, size_k=k)


def expert_layers(gate_up: Projection, down: Projection, tokens: Tokens) -> dict[str, list[Call]]:
    gate_up, down = gate_up.padded(2 * _PADDED_WIDTH, _PADDED_HIDDEN), down.padded(_PADDED_HIDDEN, _PADDED_WIDTH)
    parts = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        SimpleNamespace(params_dtype=tokens.x.dtype),
        w13=gate_up.codes,
        w2=down.codes,
        w13_scale=gate_up.scales,
        w2_scale=down.scales,
        w13_bias=gate_up.bias,
        w2_bias=down.bias,
    )
    # Marlin is not charged for padding the rows, nor for clearing its locks.
    hidden = tokens.x.shape[1]
    x = torch.nn.functional.pad(tokens.x, (0, _PADDED_HIDDEN - hidden))
    workspace = marlin_utils.marlin_make_workspace_new(x.device, max_blocks_per_sm=4)

    def layer(*own: Tensor) -> Tensor:
        y = torch.empty_like(x)
        fused_marlin_moe(
            x,
            **dict(zip(("w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"), own, strict=True)),
            topk_weights=tokens.weights,
            topk_ids=tokens.ids,
            quant_type_id=scalar_types.float4_e2m1f.id,
            activation=MoEActivation.SWIGLUOAI,
            moe_sum=_custom_ops.moe_sum,
            workspace=workspace,
            output=y,
        )
        return y[:, :hidden]

    return {"Marlin": [functools.partial(layer, *map(Tensor.clone, parts)) for _ in range(CALLS)]}
