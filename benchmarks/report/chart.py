"""The two charts: speed beside the peers, and training loss by recipe."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import attention, cache, convergence, decoder, matmul, packed, shapes, step, trained_experts
from benchmarks.measurement import Curve
from benchmarks.peers import race as peers
from benchmarks.report.tables import Results
from benchmarks.results import Group

_RATIOS = {
    "Against the fastest peers": {
        "FP8 product / cuBLAS": [matmul.ACCURATE, matmul.FAST, matmul.SKINNY],
        "block FP8 product / DeepGEMM": [peers.BLOCKS_MANY, peers.BLOCKS_FEW, peers.GROUPED],
        "NVFP4 product / Marlin": [peers.NVFP4_OTHER, peers.NVFP4_SOME],
        "MXFP4 experts / Marlin, triton_kernels": [peers.EXPERTS],
        "FP8 attention's kernel / cuDNN in FP8": [attention.KERNEL],
    },
    "Against bf16": {
        "training two Llama layers in FP8": [step.FUSED, step.AUTOCAST],
        "training experts in FP8": [trained_experts.SMALL, trained_experts.LARGE],
        "decoding over an FP8 or FP4 cache": [cache.FP8, cache.NVFP4, cache.OTHERS],
        "packed weights, 1 and 16 rows": [packed.FP8_FEW, shapes.ONE_OR_16],
        "packed weights, 32 to 256 rows": [shapes.SOME, packed.BETWEEN],
        "packed weights, 4096 rows": [packed.PREFILL],
        "packed weights, drawn and small shapes": [shapes.LARGE, shapes.SMALL],
    },
}
_TICKS = (0.5, 0.7, 1, 1.5, 2, 3)
_WINS, _LOSES, _PEER = "tab:blue", "tab:orange", "silver"


def plot_speed(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 6.4), layout="constrained")
    tokens, *panels = figure.subplots(3, height_ratios=[5, *map(len, _RATIOS.values())])
    _tokens_a_second(tokens, results)
    panels[0].sharex(panels[1])
    for axes, (title, lines) in zip(panels, _RATIOS.items(), strict=True):
        _ratios(axes, lines, results)
        _frame(axes, title, list(lines))
    panels[1].set_xlabel("speed ratio: a dot for each case, a bar for their geometric mean")
    figure.savefig(path, dpi=110)


def _tokens_a_second(axes: Axes, results: Results) -> None:
    rows = sorted(Group.of(results, decoder.FP4, decoder.FP8).rows, key=lambda row: row.work)
    sides = ("{:.0f}", _WINS, [row.ours_us for row in rows]), ("{:.0f} in bf16", _PEER, [row.peer_us for row in rows])
    for offset, (label, color, times) in zip((-0.2, 0.2), sides, strict=True):
        bars = axes.barh(np.arange(len(rows)) + offset, 1e6 / np.array(times), 0.38, color=color)
        axes.bar_label(bars, fmt=label, padding=3, fontsize=9)
    axes.margins(x=0.08)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    device = f", {results['decoder'].device}" if "decoder" in results else ""
    _frame(axes, f"Tokens a second, one sequence{device}", [row.work for row in rows])


def _ratios(axes: Axes, lines: Mapping[str, Sequence[str]], results: Results) -> None:
    for height, names in enumerate(lines.values()):
        if ratios := [row.speedup for row in Group.of(results, *names).rows]:
            colors = [_WINS if ratio >= 1 else _LOSES for ratio in ratios]
            axes.scatter(ratios, [height] * len(ratios), s=26, c=colors, alpha=0.65, linewidths=0)
            axes.scatter(statistics.geometric_mean(ratios), height, s=160, c="black", marker="|")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick}x" for tick in _TICKS])
    axes.minorticks_off()


def _frame(axes: Axes, title: str, labels: Sequence[str]) -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(max(len(labels), 1) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)


def plot_losses(results: Results, path: Path) -> None:
    """The first curve is bf16's."""
    if not (curves := [each for each in Group.of(results, convergence.LOSSES).counts if isinstance(each, Curve)]):
        return
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, excess = figure.subplots(1, 2)
    for number, curve in enumerate(curves):
        steps = convergence.STEPS_PER_POINT * np.arange(1, len(curve.points) + 1)
        color, width = (None, None) if number else ("black", 2.5)
        losses.plot(steps, curve.points, label=curve.work, color=color, linewidth=width)
        excess.plot(steps, 100 * (np.divide(curve.points, curves[0].points) - 1), color=color, linewidth=width)
    losses.set(xlabel="step", ylabel="training loss, nats per byte")
    excess.set(xlabel="step", ylabel="above bf16's, %")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=100)
