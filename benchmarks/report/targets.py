"""The figures that developers aim for. `python -m benchmarks` prints them; they are not on the users' page."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping

from rich.table import Table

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
    rotated,
    shapes,
    step,
    trained_experts,
    training,
    waiting,
)
from benchmarks.peers import race as peers
from benchmarks.results import Group, Record


@dataclasses.dataclass(frozen=True)
class Target:
    meaning: str
    summarize: Callable[[Group], float]
    bound: float
    is_upper_bound: bool = False


def _mean_speedup(group: Group) -> float:
    return statistics.geometric_mean(row.speedup for row in group.rows)


def _least_mean_speedup(group: Group) -> float:
    """Each row's work starts with its format."""
    formats = {row.work.split()[0] for row in group.rows}
    return min(
        statistics.geometric_mean(row.speedup for row in group.rows if row.work.split()[0] == each) for each in formats
    )


def _longest(group: Group) -> float:
    return max(row.ours_us for row in group.rows)


def _worst_slowdown(group: Group) -> float:
    return max(1 / row.speedup for row in group.rows)


def _least_speedup(group: Group) -> float:
    return min(row.speedup for row in group.rows)


def _largest(group: Group) -> float:
    return max(count.value for count in group.counts)


_SPEEDUP = "speed over the peer's, geometric mean"
_BY_FORMAT = "speed over the peer's, geometric mean of the slowest format"
_LEAST = "least speed over the peer's"
TARGETS = {
    matmul.FAST: Target(_SPEEDUP, _mean_speedup, 0.97),
    matmul.ACCURATE: Target(_SPEEDUP, _mean_speedup, 0.95),
    matmul.TRITON: Target(_SPEEDUP, _mean_speedup, 0.28),
    matmul.SKINNY: Target(_SPEEDUP, _mean_speedup, 0.95),
    memory_bound.QUANTIZERS: Target("least share of copy bandwidth", _least_speedup, 0.85),
    memory_bound.RMSQUANT_FEW: Target("longest time, us", _largest, 4, is_upper_bound=True),
    memory_bound.RMSQUANT_MANY: Target("share of copy bandwidth", _least_speedup, 0.55),
    rotated.FEW: Target(_LEAST, _least_speedup, 1.8),
    rotated.MANY: Target(_LEAST, _least_speedup, 0.9),
    packed.BLOCKS: Target(_SPEEDUP, _mean_speedup, 0.9),
    packed.FP8_FEW: Target(_BY_FORMAT, _least_mean_speedup, 1.5),
    packed.PREFILL: Target(_BY_FORMAT, _least_mean_speedup, 0.75),
    packed.TWIN_2: Target(_SPEEDUP, _mean_speedup, 1.25),
    packed.TWIN_4: Target(_SPEEDUP, _mean_speedup, 1.4),
    shapes.ONE_OR_16: Target(_SPEEDUP, _mean_speedup, 2.7),
    shapes.SOME: Target(_LEAST, _least_speedup, 1.25),
    shapes.LARGE: Target(_LEAST, _least_speedup, 0.9),
    shapes.SMALL: Target(_LEAST, _least_speedup, 0.75),
    shapes.MXFP4_BY_FP8: Target(_LEAST, _least_speedup, 1.25),
    shapes.NVFP4_BY_FP8: Target(_LEAST, _least_speedup, 0.85),
    shapes.GRADIENT: Target(_LEAST, _least_speedup, 0.8),
    shapes.LAYER: Target("longest time, us", _longest, 58, is_upper_bound=True),
    peers.BLOCKS_MANY: Target(_SPEEDUP, _mean_speedup, 1.0),
    peers.GROUPED: Target(_LEAST, _least_speedup, 0.97),
    peers.NVFP4_SOME: Target(_LEAST, _least_speedup, 1.0),
    peers.EXPERTS: Target(_LEAST, _least_speedup, 1.05),
    decode.FP8: Target(_LEAST, _least_speedup, 1.25),
    decode.FP4: Target(_LEAST, _least_speedup, 1.45),
    decode.NVFP4: Target(_LEAST, _least_speedup, 1.9),
    decode.MIXTURE: Target(_LEAST, _least_speedup, 1.5),
    decoder.FP4: Target("longest time, us", _longest, 3125, is_upper_bound=True),  # 320 tokens a second.
    decoder.FP8: Target("longest time, us", _longest, 4347, is_upper_bound=True),  # And 230.
    decoder.PROMPT: Target(_LEAST, _least_speedup, 1.4),
    cache.FP8: Target(_LEAST, _least_speedup, 1.6),
    cache.NVFP4: Target(_LEAST, _least_speedup, 2.2),
    generate.TOKENS: Target(_LEAST, _least_speedup, 1.0),
    generate.NEW_LENGTH: Target("longest stall, s", _largest, 0.1, is_upper_bound=True),
    generate.WARM_UP: Target("longest time, s", _largest, 20, is_upper_bound=True),
    generate.WARM_UP_AGAIN: Target("longest time, s", _largest, 4, is_upper_bound=True),
    waiting.NEW_LENGTH: Target("longest time over the peer's", _worst_slowdown, 1.2, is_upper_bound=True),
    waiting.CALIBRATION: Target("longest time, s", _largest, 30, is_upper_bound=True),
    backends.GROUP: Target("longest time over the peer's", _worst_slowdown, 1.05, is_upper_bound=True),
    shapes.INT4: Target(_BY_FORMAT, _least_mean_speedup, 1.0),
    experts.FEW: Target(_SPEEDUP, _mean_speedup, 2.6),
    experts.MANY: Target(_LEAST, _least_speedup, 0.8),
    experts.FP8: Target(_LEAST, _least_speedup, 1.3),
    experts.MARKOV_COPY: Target("least share of copy bandwidth", _least_speedup, 0.7),
    training.COMPILED: Target(_LEAST, _least_speedup, 0.95),
    training.GROUPS["fp8"]: Target(_LEAST, _least_speedup, 1.45),
    training.GROUPS["fp8_row"]: Target(_LEAST, _least_speedup, 1.2),
    training.GROUPS["fp8_block"]: Target(_LEAST, _least_speedup, 1.2),
    step.FUSED: Target(_LEAST, _least_speedup, 1.4),
    trained_experts.BF16: Target(_LEAST, _least_speedup, 1.0),
    trained_experts.SMALL: Target(_LEAST, _least_speedup, 1.25),
    trained_experts.LARGE: Target(_LEAST, _least_speedup, 1.45),
    trained_experts.UNEVEN: Target("longest time over even routing's", _worst_slowdown, 1.15, is_upper_bound=True),
    autocast.GROUP: Target("longest time over the hand-written calls'", _worst_slowdown, 1.03, is_upper_bound=True),
    convergence.FP8: Target("largest, over bf16's", _largest, 1.01, is_upper_bound=True),
    convergence.MIXTURE: Target("largest of three seeds, over bf16's", _largest, 1.01, is_upper_bound=True),
    convergence.FP4: Target("over that of quantizing afterwards", _largest, 1, is_upper_bound=True),
    attention.FP8: Target(_LEAST, _least_speedup, 1.25),
    attention.KERNEL: Target(_LEAST, _least_speedup, 0.95),
    attention.TRAINING: Target(_LEAST, _least_speedup, 0.5),
    attention_training.GAIN: Target("largest, over that of rounding afterwards", _largest, 1, is_upper_bound=True),
    bridge.HOST: Target("longest time, us", _longest, 40, is_upper_bound=True),
    bridge.LAYER_HOST: Target("longest time over the peer's", _worst_slowdown, 1.2, is_upper_bound=True),
    bridge.REPLAY: Target("longest time over the kernel's own", _worst_slowdown, 1.05, is_upper_bound=True),
    bridge.MEMORY: Target("largest growth, MB", _largest, 1, is_upper_bound=True),
    bridge.COMPILES: Target("compiles", _largest, 24, is_upper_bound=True),
    checkpoint.UPLOADING: Target(_LEAST, _least_speedup, 0.8),
    checkpoint.LOADING: Target(_LEAST, _least_speedup, 0.8),
    checkpoint.GROWTH: Target("peak memory at ten times the size", _largest, 1.1, is_upper_bound=True),
}


def table(results: Mapping[str, Record]) -> Table:
    verdicts = Table("work", "figure", "measured", "target", "", box=None)
    for name, target in TARGETS.items():
        if (group := Group.of(results, name)).found:
            figure, side = target.summarize(group), "at most" if target.is_upper_bound else "at least"
            is_met = figure <= target.bound if target.is_upper_bound else figure >= target.bound
            verdicts.add_row(
                name, target.meaning, f"{figure:.4g}", f"{side} {target.bound}", "met" if is_met else "[red]missed"
            )
    return verdicts
