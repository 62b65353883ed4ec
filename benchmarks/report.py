"""The page of figures: each target beside its measurement, and then every row."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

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
    peers,
    rotated,
    shapes,
    step,
    trained_experts,
    training,
    waiting,
)
from benchmarks.convergence import SIZE
from benchmarks.measurement import ROUNDS, Count, Curve, Row
from jaxq.checkpoint.location import Json

_METHOD = f"""\
# Benchmarks

`python -m benchmarks` measures these figures, writes them to `benchmarks.json`, and makes this page from that.

Times are medians of {ROUNDS} calls. They count the time in which `torch.profiler` sees any of a call's kernels run, so
one clock serves JAX and torch. Contestants take turns in one process, on random inputs that are rotated past the L2;
the few rows of `rmsquant` are too small for that. Each result is checked before it is timed. Clock rates drift, so
compare only within a row. Until they are measured again, the profiler's figures below are sums of durations, which
count overlapping kernels twice.

"Of ceiling" compares with a 1 GiB copy, counting each input once and each output once. Where a tensor-wide amax comes
first, the input counts twice, unless the table's title says "by the bytes that must move". For a product that its
arithmetic limits, it compares with `torch._scaled_mm` at 8192x8192x8192 with fast accumulation. Shapes are M x N x K,
and the quantizers work on 16384x4096 in bf16. torch's block-scaled product is given its scales in its own layout.

A model's step, and an expert layer, is a CUDA graph on both sides, timed with events so that the gaps between kernels
count. The layer on `torch._grouped_mm` goes through `torch.compile`, and does not round its activations to FP8. XLA's
`ragged_dot` multiplies every row by every expert, so it is timed for few tokens only.

The `shapes` suite is timed in CUDA graphs too, casts included. A time is one call's share of a graph of 2 to 12 calls,
each on its own cold copy of the weight. It draws forty shapes: a projection of a public model, 1 to 8192 rows, a
format, and bf16 or f16. Set `SEED` to draw others. The `layer` and `peers` suites are timed in the same way. The
first is the products of a Llama-3-8B layer with SwiGLU and both residuals, where q, k and v are one product on both
sides, as are gate and up. The second races DeepGEMM, Marlin and triton_kernels as vLLM 0.24.0 sets them up, and
says which of them it cannot import.

Training is one layer's three products with their casts, as one compiled function on each side, with accurate
accumulation. Losses are in nats per byte on held-out text, from one run of each recipe with the same start and batches:
{SIZE.steps} steps of {SIZE.batch * SIZE.context} bytes through {SIZE.layers} layers of width {SIZE.width}. The text is
Python's language reference, of which a tenth is held out. The mixture is that model with eight experts in place of
each MLP, of which a token takes two. A training step with fused casts, or under autocast, is both passes of two
Llama-3-8B layers with bf16 weights, their norms, and cuDNN's causal attention, but no RoPE. It is in wall time, over
eight steps in a row.

Attention's shapes are sequences x tokens, and its peer is cuDNN through JAX. The model that trains with 4-bit attention
learns the same text, in {attention_training.SIZE.steps} steps with heads of 64 and rotary embeddings.
Its losses are means over three seeds.

Experts in training are a whole layer's two passes, from unsorted tokens and bf16 weights to all the gradients, in
medians of {trained_experts.ROUNDS} calls on one copy of the inputs. The peer permutes rows by a gather in both passes.

Host times are wall times of warm calls on 16 rows or fewer, in bursts of 200 without synchronizing. Loading is
wall time too, from the page cache. On the CPU the peer's time varies threefold, by whether its allocator has
pages to reuse. jaxq maps the file there, with `mmap=True`, and the time includes touching every page. Mapping needs
a file that is aligned as `jaxq.save` aligns it; for any other, the figures without mmap apply.

`generate` is wall time on a model shaped like Llama-3-8B, with 16 host cores. A token's time is the median of three
replies. The warm-up covers every number of rows up to 8192. A training step at a new length is that of four such
layers and the head, with FlashAttention. A block is calibrated on 16,384 tokens.

The decoder's times are wall times of `jaxq.models.generate`, as medians of three, with a bf16 cache. A token's is the
time that 128 more of them add. The prompt is read as one chunk. The peer is the same decoder with bf16 weights.

The warm-ups, the calibration, the new lengths and padded rows, attention, the cache, and the training of experts and
of a whole step shared the GPU with other jobs, so they are noisier than the rest.

A checkpoint's peak memory is the largest resident size of a fresh process, imports included, on bf16 weights of
2048x4096. Converting is `jaxq convert --format fp8_row`. Growth is one peak over that at a tenth of the size.
"""


class Suite(TypedDict):
    """As `benchmarks.json` holds it."""

    machine: str
    rows: list[Json]


@dataclasses.dataclass(frozen=True)
class Group:
    """What one heading of the page shows: either times or counts."""

    rows: list[Row] = dataclasses.field(default_factory=list)
    counts: list[Count] = dataclasses.field(default_factory=list)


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
    return min(_mean_speedup(Group([row for row in group.rows if row.work.split()[0] == each])) for each in formats)


def _least_share(group: Group) -> float:
    return min(row.share for row in group.rows)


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
    memory_bound.QUANTIZERS: Target("least share of copy bandwidth", _least_share, 0.85),
    memory_bound.RMSQUANT_FEW: Target("longest time, us", _longest, 4, is_upper_bound=True),
    memory_bound.RMSQUANT_MANY: Target("share of copy bandwidth", _least_share, 0.55),
    rotated.FEW: Target(_LEAST, _least_speedup, 1.8),
    rotated.MANY: Target(_LEAST, _least_speedup, 0.9),
    packed.BLOCKS: Target(_SPEEDUP, _mean_speedup, 0.9),
    packed.FP8_FEW: Target(_BY_FORMAT, _least_mean_speedup, 1.5),
    packed.FP4_FEW: Target(_BY_FORMAT, _least_mean_speedup, 2.0),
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
    experts.MARKOV: Target("least share of copy bandwidth", _least_share, 0.7),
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


def groups_of(results: dict[str, Suite]) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for suite in results.values():
        for row in suite["rows"]:
            group = groups.setdefault(row["group"], Group())
            if "value" in row:
                group.counts.append(Curve(**row) if "points" in row else Count(**row))
            else:
                group.rows.append(Row(**row))
    return groups


def render(results: dict[str, Suite], groups: dict[str, Group]) -> str:
    machines = _table(["suite", "measured on"], ([name, suite["machine"]] for name, suite in results.items()))
    sections = [_METHOD, machines, "## Targets\n"]
    sections.append(
        _table(
            ["work", "figure", "measured", "target", ""],
            (_verdict(name, group) for name, group in groups.items() if name in TARGETS),
        )
    )
    for name, group in groups.items():
        sections += [f"## {name}\n", _counts(group.counts) if group.counts else _times(group.rows)]
    return "\n".join(sections)


def _counts(counts: Sequence[Count]) -> str:
    return _table(["count", "measured"], ([count.work, f"{count.value:.4g}"] for count in counts))


def _times(rows: Sequence[Row]) -> str:
    header = ["work", "jaxq, us", f"{rows[0].peer}, us", "speed ratio", "of ceiling"][: 5 if rows[0].ceiling_us else 4]
    cells = (
        [row.work, f"{row.ours_us:.1f}", f"{row.peer_us:.1f}", f"{row.speedup:.2f}", f"{row.share:.2f}"] for row in rows
    )
    return _table(header, (each[: len(header)] for each in cells))


def _verdict(name: str, group: Group) -> list[str]:
    target = TARGETS[name]
    figure = target.summarize(group)
    met = figure <= target.bound if target.is_upper_bound else figure >= target.bound
    return [
        name,
        target.meaning,
        f"{figure:.4g}",
        f"{'at most' if target.is_upper_bound else 'at least'} {target.bound}",
        "met" if met else "missed",
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))
