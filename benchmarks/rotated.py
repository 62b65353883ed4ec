"""The fused RMSNorm and 4-bit linear layer, against the same two steps in bf16 through `torch.compile`."""

import functools
from collections.abc import Iterator

import jax
import torch
from torch.nn import functional

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Row, randn, require_product

FEW, BETWEEN, MANY = (f"rotated layer, {rows} rows" for rows in ("1 to 16", "64 and 256", "4096"))
WEIGHTS = (14336, 4096), (28672, 8192)
ROWS = {1: FEW, 4: FEW, 16: FEW, 64: BETWEEN, 256: BETWEEN, 4096: MANY}
_EPS = 1e-6


def measure() -> Iterator[Row]:
    for n, k in WEIGHTS:
        w, gain = randn(n, k), randn(k)
        q = torch_bridge.quantize_rotated(w)
        for m, group in ROWS.items():
            yield _measure(group, randn(m, k), gain, w, q)


def _measure(group: str, x: torch.Tensor, gain: torch.Tensor, w: torch.Tensor, q: jaxq.RotatedArray) -> Row:
    work, ours = f"{len(x)}x{w.shape[0]}x{w.shape[1]}", Copies(x, gain, *q).in_jax(_ours)
    decode = functools.partial(torch_bridge.dequantize_rotated, dtype=torch.float32)
    want = decode(torch_bridge.quantize_rotated(x, q.rotation, norm_weight=gain)) @ decode(q).T
    require_product(ours(), want, 1e-5, work)
    torch.compiler.reset()  # It gives up on a function after eight shapes.
    peer = Copies(x, gain, w).in_torch(torch.compile(_in_bf16, dynamic=False))
    times = race({"ours": ours, "peer": peer}, ROUNDS)
    return Row(group, work, times["ours"], "compiled bf16", times["peer"])


@jax.jit
def _ours(x: jax.Array, gain: jax.Array, *w: jax.Array) -> jax.Array:
    return jaxq.rotated_linear(x, jaxq.RotatedArray(*w), norm_weight=gain, rms_eps=_EPS)


def _in_bf16(x: torch.Tensor, gain: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return functional.linear(functional.rms_norm(x, gain.shape, gain, _EPS), w)
