"""`jaxq convert`: quantizes or dequantizes a checkpoint, a tensor at a time."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import jax
import typer

import jaxq
from jaxq.checkpoint.dialects import WRITERS
from jaxq.checkpoint.location import resolve
from jaxq.cli import language_model
from jaxq.cli.calibration import Fitted, batches_for, within_budget
from jaxq.cli.console import UsageError, calibrating, notes, output, parse_formats, printable, progress_bar, table
from jaxq.cli.converter import Conversion, Summary
from jaxq.cli.options import AsJson, Calibration, Method, Revision, Seed, Token
from jaxq.cli.text import read_text
from jaxq.models.calibration import by_search
from jaxq.plan import Weight
from jaxq.plan.decisions import readable_size
from jaxq.plan.patterns import family


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A safetensors file, a folder, or a model's name on the Hub.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="The folder to write.")],
    format: Annotated[
        str,
        typer.Option(
            help="A format such as fp8_row or nvfp4; down_proj=fp8_row,nvfp4 for a mixture; bf16 to dequantize."
        ),
    ],
    dialect: Annotated[str, typer.Option(help=f"One of: {', '.join(WRITERS)}.")] = "compressed-tensors",
    skip: Annotated[
        list[str] | None, typer.Option(help="A module to leave unquantized, beside embeddings, heads and routers.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", "--overwrite", help="Replace the checkpoint in DST.")] = False,
    revision: Revision = None,
    token: Token = None,
    as_json: AsJson = False,
    activations: Annotated[
        Literal["dynamic", "static", "none"] | None,
        typer.Option(help="Whether engines quantize each layer's input too, as W8A8 or W4A4. By default they do not."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and write nothing.")] = False,
    method: Method = "nearest",
    bits: Annotated[
        float | None, typer.Option(help="A budget for each quantized weight. The layers that suffer most get FP8.")
    ] = None,
    calibration: Calibration = None,
    seed: Seed = 0,
) -> None:
    """Write a checkpoint in another format, with its config and tokenizer."""
    formats = None if format == "bf16" else parse_formats(format)
    if dialect not in WRITERS:
        raise UsageError(f"unknown dialect {dialect!r}; use one of: {', '.join(WRITERS)}")
    for each in filter(None, (formats or {}).values()):
        if objection := WRITERS[dialect].objection(each, (0, 0)):
            is_held = any(other.objection(each, (0, 0)) is None for other in WRITERS.values())
            cure = "see --dialect" if is_held else "no dialect holds it, so save a packed model's state_dict"
            raise UsageError(f"cannot write {each.name}: the {dialect} dialect {objection}; {cure}")
    if activations == "none" and dialect == "fp8":
        raise UsageError("the fp8 dialect always declares activations; leave out --activations none, or --dialect")
    if formats is None and (method != "nearest" or bits is not None):
        raise UsageError("--method and --bits are for quantizing; leave them out with --format bf16")
    if activations == "static" and method != "gptq":
        raise UsageError("--activations static takes its scales from a calibration; pass --method gptq")
    if calibration and method != "gptq" and bits is None:
        raise UsageError("--calibration is for --method gptq, or --bits")
    text = read_text(calibration) if calibration else None
    # Each result is awaited anyway, and each of the threads would keep the memory that it has freed.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    folder = resolve(destination)
    if not (force or dry_run):
        Conversion.refuse_occupied(folder)  # Before a download.
    try:
        checkpoint = jaxq.load(source, revision=revision, token=token)
        conversion = Conversion(checkpoint, formats, skip or [], activations, _survey)
        if method == "search":
            conversion.quantizer = by_search
        if bits is not None or (method == "gptq" and not dry_run):
            with calibrating():
                _calibrate(conversion, checkpoint, text, seed, bits, method == "gptq" and not dry_run)
        if dry_run:
            _print_plan(conversion.plan, as_json)
            return
        with notes(), progress_bar("Converting", conversion.bytes_to_read) as advance:
            summary = conversion.write(folder, dialect, replace=force, advance=advance)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    if as_json:
        fields = summary._asdict() | {"wide": [each._asdict() for each in summary.wide]}
        print(json.dumps({"source": source, "destination": str(folder), "format": format, **fields}, indent=2))
    else:
        widened = (
            "" if bits is None else " and ".join(dict.fromkeys(each.name for each in conversion.plan.formats.values()))
        )
        _print_summary(summary, destination, widened or format)


def _calibrate(
    conversion: Conversion, checkpoint: jaxq.Checkpoint, text: str | None, seed: int, bits: float | None, fits: bool
) -> None:
    if checkpoint.formats:
        raise UsageError("a quantized source cannot be calibrated; use its original, or convert it to bf16 first")
    if bits is not None:
        jaxq.calibration.spend_bits(conversion.plan, {}, bits)  # To refuse it before minutes of work.
    [model] = language_model.load(checkpoint)
    batches = batches_for(checkpoint, model, text, seed)
    if bits is not None:
        conversion.plan = within_budget(conversion.plan, model, batches, bits)
    if fits:
        is_static = conversion.activations == "static"
        fitted = Fitted(model.fitted(conversion.plan, batches, is_static))
        conversion.quantizer = fitted.weight
        conversion.input_scales = fitted.input_scales(conversion.plan) if is_static else {}


def _print_plan(plan: jaxq.plan.Plan, as_json: bool) -> None:
    steps = [
        {"name": name, "format": step.format and step.format.name, "bytes": step.nbytes, "reason": step.reason}
        for name, step in plan.items()
    ]
    totals = {"bytes_before": plan.bytes_before, "bytes_after": plan.bytes_after}
    print(json.dumps({**totals, "weights": steps}, indent=2) if as_json else plan)


def _print_summary(summary: Summary, destination: Path, format: str) -> None:
    kept = (
        f"{summary.tensors} tensors, none quantized"
        if format == "bf16"
        else f"{summary.quantized} of {summary.tensors} tensors quantized to {format}"
    )
    lines = [
        f"Wrote {destination}: {kept}.",
        f"Size: {readable_size(summary.bytes_before)} before, {readable_size(summary.bytes_after)} after.",
    ]
    for heading, names in (
        ("Left out, as scales of the source's own scheme", summary.dropped),
        ("Not read, as no part of the source's checkpoint", summary.unread_files),
        ("Removed, as the replaced model's", summary.removed_files),
    ):
        lines += [f"{heading}: {', '.join(dict.fromkeys(map(family, names)))}."] if names else []
    for line in lines:
        output.print(printable(line), soft_wrap=True)

    families: dict[tuple[str, str], list[int]] = {}
    for name, nbytes, reason in summary.wide:
        families.setdefault((family(name), reason), []).append(nbytes)
    wide = table(["left wide", "why"], ["tensors", "size"])
    for (name, reason), sizes in sorted(families.items(), key=lambda each: -sum(each[1])):
        wide.add_row(printable(name), printable(reason), str(len(sizes)), readable_size(sum(sizes)))
    if families:
        output.print("", wide)
    for objection in summary.objections:
        output.print(printable(f"Note: {objection}."), soft_wrap=True)


def _survey(checkpoint: jaxq.Checkpoint, weights: list[Weight]) -> tuple[list[Weight], list[str]]:
    """transformers knows more than names tell, where it is installed."""
    if "model_type" not in checkpoint.config or not (find_spec("torch") and find_spec("transformers")):
        return weights, []
    from torch_bridge.huggingface.survey import survey_files  # Slow to import.

    return survey_files(checkpoint, weights)
