"""`jaxq convert`: quantizes or dequantizes a checkpoint, a tensor at a time."""

import json
import re
from pathlib import Path
from typing import Annotated

import jax
import typer

import jaxq
from jaxq.checkpoint.converter import Conversion, Summary
from jaxq.checkpoint.dialects import WRITERS
from jaxq.checkpoint.location import resolve
from jaxq.cli.console import UsageError, output, parse_format, printable, progress_bar, table
from jaxq.cli.options import AsJson, Revision, Token


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A safetensors file, a folder, or a model's name on the Hub.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="The folder to write.")],
    format: Annotated[str, typer.Option(help="A format such as fp8_row or nvfp4, or bf16 to dequantize.")],
    dialect: Annotated[str, typer.Option(help=f"One of: {', '.join(WRITERS)}.")] = "compressed-tensors",
    skip: Annotated[
        list[str] | None, typer.Option(help="A module to leave unquantized, beside embeddings, heads and routers.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", "--overwrite", help="Replace the checkpoint in DST.")] = False,
    revision: Revision = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint in another format, with its config and tokenizer."""
    target = None if format == "bf16" else parse_format(format)
    if dialect not in WRITERS:
        raise UsageError(f"unknown dialect {dialect!r}; use one of: {', '.join(WRITERS)}")
    if target and (objection := WRITERS[dialect].objection(target, (0, 0))):
        raise UsageError(f"cannot write {format}: the {dialect} dialect {objection}; see --dialect")
    # Each result is awaited anyway, and each of the threads would keep the memory that it has freed.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    folder = resolve(destination)
    if not force:
        Conversion.refuse_occupied(folder)  # Before a download.
    try:
        conversion = Conversion(jaxq.load(source, revision=revision, token=token), target, skip or [])
        with progress_bar("Converting", conversion.bytes_to_read) as advance:
            summary = conversion.write(folder, dialect, replace=force, advance=advance)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    if as_json:
        fields = summary._asdict() | {"wide": [each._asdict() for each in summary.wide]}
        print(json.dumps({"source": source, "destination": str(folder), "format": format, **fields}, indent=2))
    else:
        _print_summary(summary, destination, format)


def _print_summary(summary: Summary, destination: Path, format: str) -> None:
    kept = (
        f"{summary.tensors} tensors, none quantized"
        if format == "bf16"
        else f"{summary.quantized} of {summary.tensors} tensors quantized to {format}"
    )
    lines = [
        f"Wrote {destination}: {kept}.",
        f"Size: {_size(summary.bytes_before)} before, {_size(summary.bytes_after)} after.",
    ]
    for heading, names in (
        ("Left out, as scales of the source's own scheme", summary.dropped),
        ("Not read, as no part of the source's checkpoint", summary.unread_files),
        ("Removed, as the replaced model's", summary.removed_files),
    ):
        lines += [f"{heading}: {', '.join(dict.fromkeys(map(_family, names)))}."] if names else []
    for line in lines:
        output.print(printable(line), soft_wrap=True)

    families: dict[tuple[str, str], list[int]] = {}
    for name, nbytes, reason in summary.wide:
        families.setdefault((_family(name), reason), []).append(nbytes)
    wide = table(["left wide", "why"], ["tensors", "size"])
    for (family, reason), sizes in sorted(families.items(), key=lambda each: -sum(each[1])):
        wide.add_row(printable(family), printable(reason), str(len(sizes)), _size(sum(sizes)))
    if families:
        output.print("", wide)


def _family(name: str) -> str:
    """The same for every layer and expert."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _size(nbytes: int) -> str:
    unit, name = next(each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if nbytes >= each[0] or each[0] == 1e3)
    return f"{nbytes / unit:.1f} {name}"
