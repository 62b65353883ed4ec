"""Whether a small transformer learns as well in each recipe as in bf16."""

import dataclasses
from collections.abc import Iterator

import numpy as np

import jaxq
from benchmarks import small_model
from benchmarks.measurement import Count, Curve

LOSSES, FP8, FP4 = "held-out loss", "loss after FP8 training", "loss after NVFP4 training"
SIZE = small_model.Size(layers=4, width=256, context=128, batch=32, steps=400)
MIXTURE_LOSSES, MIXTURE = "held-out loss of a mixture", "a mixture's loss after FP8 training"
_SEEDS = range(3)
_NAMES = "fp8", "fp8_delayed", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"
RECIPES: dict[str, jaxq.training.Recipe | None] = {
    "bf16": None,
    **{name: jaxq.training.get_recipe(name) for name in _NAMES},
    "nvfp4, stochastic and rotated gradients": jaxq.training.get_recipe("nvfp4", stochastic=True, hadamard=True),
}
_AFTERWARDS = "bf16, quantized to nvfp4 afterwards"
STEPS_PER_POINT = 20


def measure() -> Iterator[Count]:
    rows = {row.work: row for name in RECIPES for row in _train(name)}
    yield from rows.values()
    for name, recipe in RECIPES.items():
        if recipe and recipe.on_fp8_cores:
            yield Count(FP8, f"{name} over bf16", rows[name].value / rows["bf16"].value)
    yield Count(FP4, f"nvfp4 over {_AFTERWARDS}", rows["nvfp4"].value / rows[_AFTERWARDS].value)


def measure_mixture() -> Iterator[Count]:
    """Both recipes start from each seed's weights, and see its batches."""
    size, losses = dataclasses.replace(SIZE, experts=8), {}
    for name in ("bf16", "fp8_block"):
        own = [small_model.held_out_loss(small_model.train(size, RECIPES[name], seed)[0], size) for seed in _SEEDS]
        yield from (Count(MIXTURE_LOSSES, f"{name}, seed {seed}", own[seed]) for seed in _SEEDS)
        yield Count(MIXTURE_LOSSES, f"{name}, highest less lowest", max(own) - min(own))
        losses[name] = np.array(own)
    for seed, ratio in enumerate(losses["fp8_block"] / losses["bf16"]):
        yield Count(MIXTURE, f"fp8_block over bf16, seed {seed}", float(ratio))


def _train(name: str) -> Iterator[Count]:
    model, losses = small_model.train(SIZE, RECIPES[name])
    points = np.reshape(losses, (-1, STEPS_PER_POINT)).mean(1).round(4).tolist()
    yield Curve(LOSSES, name, small_model.held_out_loss(model, SIZE), points)
    if RECIPES[name] is None:
        jaxq.nnx.quantize_model(model, "nvfp4", act_format="nvfp4")
        yield Count(LOSSES, _AFTERWARDS, small_model.held_out_loss(model, SIZE))
