"""Block FP8 products against DeepGEMM's, on operands that are already quantized."""

import functools
import itertools
import operator
from collections.abc import Iterator

import jax
import torch
from torch import Tensor
from vllm.third_party import deep_gemm

import jaxq
import torch_bridge
from benchmarks.measurement import Row, copies_for_a_graph, randn
from benchmarks.peers.race import BLOCKS_FEW, BLOCKS_MANY, GROUPED, OURS, Call, race_calls
from torch_bridge import QTensor

_DENSE = (4096, 7168, 2048), (4096, 24576, 1536), (4096, 4096, 7168), (128, 7168, 16384), (64, 2112, 7168)
_GROUPED = (4, 8192, 4096, 7168), (8, 4096, 7168, 2048), (32, 256, 4096, 7168)  # Groups, and M, N and K of each.
_TOLERANCE = 4e-3


def measure() -> Iterator[Row]:
    yield from itertools.starmap(_dense, _DENSE)
    yield from itertools.starmap(_grouped, _GROUPED)


def _dense(m: int, n: int, k: int) -> Row:
    x, w = torch_bridge.quantize(randn(m, k), "fp8_1x128"), torch_bridge.quantize(randn(n, k), "fp8_128x128")
    linear, rows = torch_bridge.wrap(jaxq.linear), _column_major(x)

    def peer(w: QTensor) -> Tensor:
        y = torch.empty(m, n, dtype=torch.bfloat16, device=x.device)
        deep_gemm.fp8_gemm_nt(rows, (w.codes, w.scales), y)
        return y

    ours: list[Call] = [functools.partial(linear, x, each) for each in copies_for_a_graph(w, m)]
    theirs: list[Call] = [functools.partial(peer, each) for each in copies_for_a_graph(w, m)]
    return _row(BLOCKS_MANY if m == 4096 else BLOCKS_FEW, f"{m}x{n}x{k}", ours, theirs, _wide(x) @ _wide(w).T)


def _grouped(groups: int, m: int, n: int, k: int) -> Row:
    x = torch_bridge.quantize(randn(groups * m, k), "fp8_1x128")
    w = torch_bridge.quantize(randn(groups, n, k), "fp8_128x128")
    grouped_linear, rows = torch_bridge.wrap(jaxq.grouped_linear), _column_major(x)
    sizes = torch.full((groups,), m, dtype=torch.int32, device=x.device)
    # DeepGEMM needs each group to start at a multiple of 128 rows, and these do without padding.
    group_of_row = torch.arange(groups, dtype=torch.int32, device=x.device).repeat_interleave(m)

    def peer(w: QTensor) -> Tensor:
        y = torch.empty(groups * m, n, dtype=torch.bfloat16, device=x.device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, (w.codes, w.scales), y, group_of_row)
        return y

    weights = (_wide(jax.tree.map(operator.itemgetter(group), w)) for group in range(groups))
    want = torch.cat([part @ weight.T for part, weight in zip(_wide(x).split(m), weights, strict=True)])
    ours: list[Call] = [functools.partial(grouped_linear, x, each, sizes) for each in copies_for_a_graph(w, groups * m)]
    theirs: list[Call] = [functools.partial(peer, each) for each in copies_for_a_graph(w, groups * m)]
    return _row(GROUPED, f"{groups} groups of {m}x{n}x{k}", ours, theirs, want)


def _row(group: str, work: str, ours: list[Call], theirs: list[Call], want: Tensor) -> Row:
    deep_gemm.set_pdl(True)  # Programmatic dependent launch is off by default, and vLLM turns it on.
    times = race_calls(work, {OURS: ours, "DeepGEMM": theirs}, want, _TOLERANCE)
    return Row(group, work, times[OURS], "DeepGEMM", times["DeepGEMM"])


def _column_major(x: QTensor) -> tuple[Tensor, Tensor]:
    """With scales in any other layout, DeepGEMM would transpose them in every call."""
    return x.codes, x.scales.T.contiguous().T


def _wide(q: QTensor) -> Tensor:
    return torch_bridge.dequantize(q, torch.float32)
