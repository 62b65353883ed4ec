"""What a user waits for, in wall time: a training step at a new length, and the calibration of a block."""

import functools
import statistics
from collections.abc import Iterator

import torch

import torch_bridge
from benchmarks.clock import seconds
from benchmarks.decode import llama
from benchmarks.measurement import Count, Row, randn

NEW_LENGTH, CALIBRATION = "a training step at a new length", "calibrating a Llama-3-8B block"


def measure_training() -> Iterator[Row]:
    """The peer is the next steps at that length."""
    layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda", dtype=torch.bfloat16)
    model = torch_bridge.train_model(torch.nn.Sequential(layer), "fp8")

    def step(x: torch.Tensor) -> None:
        model(x).square().mean().backward()

    torch_bridge.warm_up(step, randn(2048, 4096).requires_grad_(), max_rows=2048)
    for rows in (333, 1100, 1777):
        first, *later = (seconds(functools.partial(step, randn(rows, 4096).requires_grad_())) for _ in range(6))
        yield Row(NEW_LENGTH, f"fp8, {rows}x4096x4096", 1e6 * first, "a warm step", 1e6 * statistics.median(later))


def measure_calibration() -> Iterator[Count]:
    """On as many tokens as `jaxq convert` takes."""
    batches = [{"input_ids": torch.randint(32000, (8, 256), device="cuda"), "use_cache": False} for _ in range(8)]
    for block in ("the first, with its compiles", "a later one"):
        fit = functools.partial(torch_bridge.quantize_model, llama(layers=1), "nvfp4", calibration=batches)
        yield Count(CALIBRATION, f"{block}, seconds", seconds(fit))
