"""The README's chart: every shape's speed over its peer's."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import decode, experts, matmul, packed, rotated, training
from benchmarks.measurement import Row

_LINES = {
    "against torch._scaled_mm": {
        "FP8 product": [matmul.ACCURATE],
        "with fast accumulation": [matmul.FAST],
        "16 and 64 rows": [matmul.SKINNY],
        "1x128 by 128x128 blocks": [packed.BLOCKS],
        "training a layer, casts included": [training.COMPILED],
    },
    "against torch in bf16": {
        "FP8 weights, 1 and 16 rows": [packed.FP8_FEW],
        "FP4 weights, 1 and 16 rows": [packed.FP4_FEW],
        "either, 64 and 256 rows": [packed.BETWEEN],
        "either, 4096 rows": [packed.PREFILL],
        "a decoding step of an 8B model": [decode.FP8, decode.FP4, decode.NVFP4],
        "experts, 1 to 32 tokens": [experts.FEW],
        "experts, 8192 tokens": [experts.MANY, experts.FP8],
        "rotated layer, 1 to 16 rows": [rotated.FEW],
        "rotated layer, 64 to 4096 rows": [rotated.BETWEEN, rotated.MANY],
        "training a layer in FP8": list(training.GROUPS.values()),
    },
}
_TICKS = (0.6, 0.8, 1, 1.5, 2, 3, 4)


def plot(groups: Mapping[str, Sequence[Row]], path: Path) -> None:
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    panels = figure.subplots(len(_LINES), sharex=True, height_ratios=[len(lines) for lines in _LINES.values()])
    for axes, (peer, lines) in zip(panels, _LINES.items(), strict=True):
        for height, names in enumerate(lines.values()):
            if ratios := [row.speedup for name in names for row in groups.get(name, ())]:
                colors = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
                axes.scatter(ratios, [height] * len(ratios), s=22, c=colors, alpha=0.6, linewidths=0)
                axes.scatter(statistics.geometric_mean(ratios), height, s=160, c="black", marker="|")
        axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
        axes.set_title(peer, loc="left", fontsize=10, fontweight="bold")
        axes.set(xscale="log", yticks=range(len(lines)), yticklabels=list(lines), ylim=(len(lines) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        axes.minorticks_off()
    panels[-1].set_xticks(_TICKS, [f"{tick}x" for tick in _TICKS])
    panels[-1].set_xlabel("speed over the peer's: a dot for each case, and their geometric mean")
    figure.savefig(path, dpi=110)
