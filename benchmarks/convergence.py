"""Whether a small transformer learns as well in each recipe as in bf16."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxq
from benchmarks import small_model
from benchmarks.measurement import Count, Curve

LOSSES, FP8, FP4 = "held-out loss", "loss after FP8 training", "loss after NVFP4 training"
SIZE = small_model.Size(layers=4, width=256, context=128, batch=32, steps=400)
_NAMES = "fp8", "fp8_delayed", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"
RECIPES: dict[str, jaxq.training.Recipe | None] = {
    "bf16": None,
    **{name: jaxq.training.get_recipe(name) for name in _NAMES},
    "nvfp4, stochastic and rotated gradients": jaxq.training.get_recipe("nvfp4", stochastic=True, hadamard=True),
}
_AFTERWARDS = "bf16, quantized to nvfp4 afterwards"
_STEPS_PER_POINT = 20


def measure() -> Iterator[Count]:
    rows = {row.work: row for name in RECIPES for row in _train(name)}
    yield from rows.values()
    for name, recipe in RECIPES.items():
        if recipe and recipe.on_fp8_cores:
            yield Count(FP8, f"{name} over bf16", rows[name].value / rows["bf16"].value)
    yield Count(FP4, f"nvfp4 over {_AFTERWARDS}", rows["nvfp4"].value / rows[_AFTERWARDS].value)


def _train(name: str) -> Iterator[Count]:
    model, losses = small_model.train(SIZE, RECIPES[name])
    points = np.reshape(losses, (-1, _STEPS_PER_POINT)).mean(1).round(4).tolist()
    yield Curve(LOSSES, name, small_model.held_out_loss(model, SIZE), points)
    if RECIPES[name] is None:
        jaxq.nnx.quantize_model(model, "nvfp4", act_format="nvfp4")
        yield Count(LOSSES, _AFTERWARDS, small_model.held_out_loss(model, SIZE))


def plot(curves: Sequence[Curve], path: Path) -> None:
    """The first curve is bf16's."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, excess = figure.subplots(1, 2)
    for number, curve in enumerate(curves):
        steps = _STEPS_PER_POINT * np.arange(1, len(curve.points) + 1)
        color, width = (None, None) if number else ("black", 2.5)
        losses.plot(steps, curve.points, label=curve.work, color=color, linewidth=width)
        excess.plot(steps, 100 * (np.divide(curve.points, curves[0].points) - 1), color=color, linewidth=width)
    losses.set(xlabel="step", ylabel="training loss, nats per byte")
    excess.set(xlabel="step", ylabel="above bf16's, %")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=100)
