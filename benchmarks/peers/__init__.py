"""DeepGEMM, Marlin and triton_kernels, as `pip install vllm==0.24.0` brings them. Each is raced if it imports."""

import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

from benchmarks.measurement import Row
from benchmarks.peers import experts


def measure_deep_gemm() -> Iterator[Row]:
    if peer := _load("deep_gemm"):
        yield from peer.measure()


def measure_marlin() -> Iterator[Row]:
    if peer := _load("marlin"):
        yield from peer.measure()


def measure_experts() -> Iterator[Row]:
    """It takes both peers, since either may be the faster."""
    if (marlin := _load("marlin")) and (triton_kernels := _load("triton_kernels")):
        yield from experts.measure([marlin.expert_layers, triton_kernels.expert_layers])


def _load(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except (ImportError, AssertionError) as error:  # DeepGEMM asserts that it has found a CUDA toolkit.
        print(f"{name} is not raced, since it cannot be imported from vllm 0.24.0: {error!r}", file=sys.stderr)
        return None
