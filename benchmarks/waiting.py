"""What a user waits for, in wall time: a training step at a new length, and the calibration of a block."""

import functools
import statistics
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_bridge
from benchmarks.clock import seconds
from benchmarks.measurement import Count, Row
from benchmarks.torch_models import llama

NEW_LENGTH, CALIBRATION = "a training step at a new length", "calibrating a Llama-3-8B block"


def measure_training() -> Iterator[Row]:
    """Of four layers. The peer is the next steps at that length.

    Attention is FlashAttention, since cuDNN's makes a plan for each new length, in bf16 too.
    """
    model = torch_bridge.train_model(llama(layers=4).train(), "fp8")

    def step(length: int) -> None:
        ids = torch.randint(model.config.vocab_size, (1, length), device="cuda")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            model(ids, labels=ids, use_cache=False).loss.backward()

    torch_bridge.warm_up(step, 1536, max_rows=1)  # The step itself compiles the one bucket that is needed here.
    step(1536)
    for length in (1100, 1333, 1477):
        first, *later = (seconds(functools.partial(step, length)) for _ in range(6))
        yield Row(NEW_LENGTH, f"fp8, {length} tokens", 1e6 * first, "a warm step", 1e6 * statistics.median(later))


def measure_calibration() -> Iterator[Count]:
    """On as many tokens as `jaxq convert` takes."""
    batches = [{"input_ids": torch.randint(32000, (8, 256), device="cuda"), "use_cache": False} for _ in range(8)]
    for block in ("the first block, with its compiles", "a later block"):
        fit = functools.partial(torch_bridge.quantize_model, llama(layers=1), "nvfp4", calibration=batches)
        yield Count(CALIBRATION, block, seconds(fit))
