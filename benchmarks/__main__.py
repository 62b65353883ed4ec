"""Runs the suites, writes their JSON, and renders the page of figures."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import jax
import torch
import typer
from rich.console import Console
from rich.markdown import Markdown

from benchmarks import (
    attention,
    attention_training,
    autocast,
    backends,
    bridge,
    cache,
    chart,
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
    report,
    rotated,
    shapes,
    step,
    trained_experts,
    training,
    waiting,
)
from benchmarks.measurement import Count, Curve, Row, ceilings

# Wall times come first, since the profiler slows launches ever after.
SUITES: dict[str, Callable[[], Iterator[Row | Count]]] = {
    "bridge": bridge.measure,
    "generate": generate.measure,
    "decoder": decoder.measure,
    "padding": padding.measure,
    "lengths": waiting.measure_training,
    "calibration": waiting.measure_calibration,
    "step": step.measure,
    "matmul": matmul.measure,
    "memory": memory_bound.measure,
    "backends": backends.measure,
    "packed": packed.measure,
    "shapes": shapes.measure,
    "elements": shapes.measure_elements,
    "layer": shapes.measure_layer,
    "peers": peers.measure,
    "decode": decode.measure,
    "mixture": decode.measure_mixture,
    "experts": experts.measure,
    "cache": cache.measure,
    "rotated": rotated.measure,
    "training": training.measure,
    "trained_experts": trained_experts.measure,
    "autocast": autocast.measure,
    "convergence": convergence.measure,
    "mixture-loss": convergence.measure_mixture,
    "attention": attention.measure,
    "attention_training": attention_training.measure,
    "upload": checkpoint.measure_uploads,
    "checkpoint": checkpoint.measure,
}
DOCS = Path(__file__).parents[1] / "docs"


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(SUITES)}. By default all.")] = None,
    output: Annotated[Path, typer.Option(help="The JSON file, in which these suites' results are replaced.")] = DOCS
    / "benchmarks.json",
    render_only: Annotated[bool, typer.Option(help="Measure nothing, and only make the page from the JSON.")] = False,
) -> None:
    """Times jaxq and its peers. The results are written as JSON and, beside that, as Markdown."""
    if unknown := set(suites or ()) - set(SUITES):
        raise typer.BadParameter(f"no suite is called {unknown.pop()!r}")
    if not render_only and set(suites or SUITES) != {"checkpoint"} and not torch.cuda.is_available():
        raise typer.BadParameter("every suite but checkpoint needs an NVIDIA GPU, and a torch that can use it")
    results = json.loads(output.read_text()) if output.exists() else {}
    for suite in [] if render_only else suites or SUITES:
        torch.manual_seed(0)
        rows = [dataclasses.asdict(row) for row in SUITES[suite]()]
        results[suite] = {"machine": _machine(suite), "rows": rows}
        output.write_text(json.dumps(results, indent=1) + "\n")
    groups = report.groups_of(results)
    page = report.render(results, groups)
    chart.plot({name: group.rows for name, group in groups.items()}, output.with_name("speed.png"))
    if curves := [each for each in groups.get(convergence.LOSSES, report.Group()).counts if isinstance(each, Curve)]:
        convergence.plot(curves, output.with_name("training.png"))
    output.with_suffix(".md").write_text(page)
    Console().print(Markdown(page))


def _machine(suite: str) -> str:
    versions = f"jax {jax.__version__}, torch {torch.__version__}"
    if suite == "checkpoint":
        return f"{len(os.sched_getaffinity(0))} CPU cores, {versions}"
    rates = f"copy {ceilings().bytes_per_us / 1e6:.2f} TB/s, FP8 {ceilings().fp8_flops_per_us / 1e6:.0f} TFLOP/s"
    return f"{torch.cuda.get_device_name()} ({rates}), {versions}"


if __name__ == "__main__":
    typer.run(main)
