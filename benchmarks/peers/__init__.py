"""DeepGEMM, Marlin and triton_kernels, as `pip install vllm==0.24.0` brings them. Each is raced if it imports."""

import functools
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

import torch

from benchmarks.measurement import Row
from benchmarks.peers import experts
from benchmarks.peers.race import BLOCKS_FEW, BLOCKS_MANY, EXPERTS, GROUPED, NVFP4_OTHER, NVFP4_SOME, Case

__all__ = ["BLOCKS_FEW", "BLOCKS_MANY", "EXPERTS", "GROUPED", "NVFP4_OTHER", "NVFP4_SOME", "cases", "measure"]

_MODULES = {"DeepGEMM": "deep_gemm", "Marlin": "marlin", "triton_kernels": "triton_kernels"}


def measure() -> Iterator[Row]:
    for case in cases():
        yield case()
        torch.cuda.empty_cache()


def cases() -> list[Case]:
    return [*deep_gemm_cases(), *marlin_cases(), *expert_cases()]


def deep_gemm_cases() -> list[Case]:
    return peer.cases() if (peer := _load("DeepGEMM")) else []


def marlin_cases() -> list[Case]:
    return peer.cases() if (peer := _load("Marlin")) else []


def expert_cases() -> list[Case]:
    return experts.cases({name: peer.expert_layers for name in ("Marlin", "triton_kernels") if (peer := _load(name))})


@functools.cache
def _load(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"{__name__}.{_MODULES[name]}")
    except (ImportError, AssertionError) as error:  # DeepGEMM asserts that it has found a CUDA toolkit.
        print(f"{name} is not raced, since it cannot be imported from vllm 0.24.0: {error!r}", file=sys.stderr)
        return None
