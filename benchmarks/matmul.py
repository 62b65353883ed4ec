"""The FP8 product against cuBLAS's, through `torch._scaled_mm`, with per-tensor scales and bf16 output."""

import functools
from collections.abc import Callable, Iterator

import jax
import torch

import jaxq
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Row, fp8_operands, require_product
from torch_bridge import QTensor

DEEPGEMM_WEIGHTS = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
LARGE = [(512, 4096, 4096), (4096, 4096, 4096), (8192, 8192, 8192), *((4096, *w) for w in DEEPGEMM_WEIGHTS)]
FEW_ROWS = [(m, *w) for m in (16, 64) for w in DEEPGEMM_WEIGHTS]

FAST, ACCURATE, TRITON, SKINNY = "matmul, fast_accum", "matmul", "matmul, Triton", "matmul, few rows"
_PRODUCTS: dict[str, Callable[..., jax.Array]] = {
    FAST: functools.partial(jaxq.linear, fast_accum=True),
    ACCURATE: jaxq.linear,
    TRITON: functools.partial(jaxq.linear, backend="triton"),
    SKINNY: jaxq.linear,
}


def measure() -> Iterator[Row]:
    for shapes, groups in ((LARGE, (FAST, ACCURATE, TRITON)), (FEW_ROWS, (SKINNY,))):
        for shape in shapes:
            yield from _measure_shape(*shape, groups)


def _measure_shape(m: int, n: int, k: int, groups: tuple[str, ...]) -> Iterator[Row]:
    x, w = fp8_operands(m, n, k)
    inputs, work = Copies(x, w), f"{m}x{n}x{k}"
    exact = (x.codes.double() * x.scales) @ (w.codes.double() * w.scales).T
    ours = {group: inputs.in_jax(jax.jit(_PRODUCTS[group])) for group in groups}
    for group, contestant in ours.items():
        require_product(contestant(), exact, 2e-2 if group == FAST else 1e-3, f"{group} {work}")
    peer_of = {group: "cuBLAS, fast" if group == FAST else "cuBLAS" for group in groups}
    peers = {
        peer: inputs.in_torch(functools.partial(_scaled_mm, fast_accum=group == FAST))
        for group, peer in peer_of.items()
    }
    times = race(ours | peers, ROUNDS)
    for group, peer in peer_of.items():
        yield Row(group, work, times[group], peer, times[peer])


def _scaled_mm(x: QTensor, w: QTensor, fast_accum: bool) -> torch.Tensor:
    return torch._scaled_mm(x.codes, w.codes.T, x.scales, w.scales, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)
