"""Products on packed weights, against torch's bf16 product and its block-scaled FP8 one."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import torch

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.matmul import DEEPGEMM_WEIGHTS
from benchmarks.measurement import ROUNDS, Copies, Row, randn, require_product
from jaxq.formats.typing import PyTree
from torch_bridge import QTensor

BLOCKS, TWIN_2, TWIN_4 = "1x128 by 128x128", "twin, 2 groups", "twin, 4 groups"
FP8_FEW, BETWEEN, PREFILL = "FP8 weights, few rows", "packed weights, 64 and 256 rows", "packed weights, 4096 rows"
_FP8 = "fp8_row", "fp8_128x128", "fp8_32x32"
# Rows and formats. The `shapes` suite has FP4 with few rows.
_GROUPS = {
    FP8_FEW: ((1, 16), _FP8),
    BETWEEN: ((64, 256), ("fp8_32x32", "nvfp4")),
    PREFILL: ((4096,), (*_FP8, "mxfp4", "nvfp4")),
}


def measure() -> Iterator[Row]:
    for n, k in DEEPGEMM_WEIGHTS:
        w = randn(n, k)
        if n % 128 == 0:  # torch takes only whole blocks.
            yield _in_blocks(
                torch_bridge.quantize(randn(4096, k), "fp8_1x128"), torch_bridge.quantize(w, "fp8_128x128")
            )
        for group, (rows, formats) in _GROUPS.items():
            for format, m in itertools.product(formats, rows):
                work, q = f"{format} {m}x{n}x{k}", torch_bridge.quantize(w, format)
                yield _against_bf16(group, work, jaxq.linear, torch.nn.functional.linear, randn(m, k), q)
    for groups, group in ((2, TWIN_2), (4, TWIN_4)):
        q = torch_bridge.quantize(randn(groups, 1024, 4096), "fp8_32x32")
        for m in (2, 8):
            einsum = functools.partial(torch.einsum, "tgd,grd->tgr")
            yield _against_bf16(group, f"{m} rows", jaxq.batched_linear, einsum, randn(m, groups, 4096), q)


def _against_bf16(
    group: str, work: str, op: Callable[..., PyTree], peer: Callable[..., PyTree], x: torch.Tensor, q: QTensor
) -> Row:
    ours = Copies(x, q).in_jax(jax.jit(op))
    require_product(ours(), peer(x.float(), torch_bridge.dequantize(q, torch.float32)), 1e-3, work)
    times = race({"ours": ours, "peer": Copies(x, torch_bridge.dequantize(q)).in_torch(peer)}, ROUNDS)
    return Row(group, work, times["ours"], "torch in bf16", times["peer"])


def _in_blocks(x: QTensor, w: QTensor) -> Row:
    def scaled_mm(x: torch.Tensor, w: torch.Tensor, x_scales: torch.Tensor, w_scales: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(x, w.T, x_scales.T, w_scales.T, out_dtype=torch.bfloat16)

    work, ours = f"{x.shape[0]}x{w.shape[0]}x{w.shape[1]}", Copies(x, w).in_jax(jax.jit(jaxq.linear))
    want = torch_bridge.dequantize(x, torch.float32) @ torch_bridge.dequantize(w, torch.float32).T
    require_product(ours(), want, 1e-3, work)
    peer = Copies(x.codes, w.codes, x.scales.T.contiguous(), w.scales).in_torch(scaled_mm)
    times = race({"ours": ours, "peer": peer}, ROUNDS)
    return Row(BLOCKS, work, times["ours"], "cuBLAS", times["peer"])
