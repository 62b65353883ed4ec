"""The table of suites."""

import datetime
import math
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import torch

from benchmarks import (
    attention,
    attention_training,
    autocast,
    backends,
    bridge,
    cache,
    checkpoint,
    convergence,
    decode,
    decoder,
    experts,
    generate,
    matmul,
    memory_bound,
    packed,
    padding,
    peers,
    rotated,
    shapes,
    step,
    trained_experts,
    training,
    waiting,
)
from benchmarks.measurement import Count, Row
from benchmarks.results import Record

# For a suite that is timed nearly throughout, or whose peer XLA tunes by timing it while it compiles.
WHOLE_GPU = math.inf


class Suite(NamedTuple):
    """`gigabytes` is an estimate of the GPU's memory that it takes, which decides what may run beside it."""

    measure: Callable[[], Iterable[Row | Count]]
    gigabytes: float

    def run(self, commit: str) -> Record:
        """In a fresh process. Rows are printed as they come, so that those before a failure can be read."""
        os.environ["JAXQ_CACHE"] = "off"  # Or what an earlier run compiled would shorten this one's waits.
        if self.gigabytes < WHOLE_GPU:
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        torch.manual_seed(0)
        rows = []
        for row in self.measure():
            print(row, flush=True)
            rows.append(row)
        parts = [torch.cuda.get_device_name()] if self.gigabytes else []
        parts += [f"{len(os.sched_getaffinity(0))} CPU cores", f"jax {jax.__version__}", f"torch {torch.__version__}"]
        parts += os.environ.get("XLA_FLAGS", "").split()
        return Record(", ".join(parts), datetime.date.today().isoformat(), commit, None, [], rows)


SUITES = {
    "decoder": Suite(decoder.measure, WHOLE_GPU),
    "step": Suite(step.measure, WHOLE_GPU),
    "generate": Suite(generate.measure, WHOLE_GPU),
    "decode": Suite(decode.measure, 44),
    "mixture": Suite(decode.measure_mixture, 52),
    "deep_gemm": Suite(peers.measure_deep_gemm, 12),
    "marlin": Suite(peers.measure_marlin, 6),
    "mxfp4_experts": Suite(peers.measure_experts, 10),
    "matmul": Suite(matmul.measure, 8),
    "attention": Suite(attention.measure, 10),
    "cache": Suite(cache.measure, 8),
    "packed": Suite(packed.measure, 10),
    "shapes": Suite(shapes.measure, 10),
    "elements": Suite(shapes.measure_elements, 8),
    "experts": Suite(experts.measure, 36),
    "rotated": Suite(rotated.measure, 10),
    "training": Suite(training.measure, 14),
    "trained_experts": Suite(trained_experts.measure, 52),
    "autocast": Suite(autocast.measure, 20),
    "memory": Suite(memory_bound.measure, 8),
    "backends": Suite(backends.measure, 6),
    "bridge": Suite(bridge.measure, 4),
    "padding": Suite(padding.measure, 4),
    "lengths": Suite(waiting.measure_training, 18),
    "calibration": Suite(waiting.measure_calibration, 18),
    "convergence": Suite(convergence.measure, 3),
    "mixture-loss": Suite(convergence.measure_mixture, 3),
    "attention_training": Suite(attention_training.measure, 3),
    "upload": Suite(checkpoint.measure_uploads, 4),
    "checkpoint": Suite(checkpoint.measure, 0),
}
