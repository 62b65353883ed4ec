"""`jaxq inspect`: a checkpoint's tensors, formats and bits per weight."""

import json
import math
from typing import Annotated

import typer

import jaxq
from jaxq.checkpoint.location import Json
from jaxq.cli.console import output, printable, table, track
from jaxq.cli.options import AsJson, Revision, Token


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A safetensors file, a folder, or a model's name on the Hub.")],
    as_json: AsJson = False,
    revision: Revision = None,
    token: Token = None,
) -> None:
    """List a checkpoint's tensors with their formats and bits per weight, and check every scale."""
    opened = jaxq.load(checkpoint, revision=revision, token=token)
    tensors: list[Json] = []
    totals: dict[str, list[Json]] = {}
    for name, entry in track(opened.entries.items(), "Checking scales"):
        entry.check()
        format = entry.format.name if entry.format else entry.dtype.name
        tensors.append(
            {"name": name, "shape": list(entry.shape), **_summary(format, math.prod(entry.shape), entry.nbytes)}
        )
        totals.setdefault(format, []).append(tensors[-1])
    formats = [
        {
            "tensors": len(rows),
            **_summary(format, sum(row["values"] for row in rows), sum(row["bytes"] for row in rows)),
        }
        for format, rows in (*totals.items(), ("total", tensors))
    ]
    if as_json:
        print(
            json.dumps(
                {"dialect": opened.dialect, "tensors": tensors, "formats": formats[:-1], "total": formats[-1]}, indent=2
            )
        )
        return
    each_tensor, each_format = (
        table(["tensor", "format"], ["shape", "bits"]),
        table(["format"], ["tensors", "values", "MB", "bits per weight"]),
    )
    for row in tensors:
        each_tensor.add_row(
            printable(row["name"]), row["format"], "x".join(map(str, row["shape"])), f"{row['bits_per_weight']:.2f}"
        )
    for row in formats:
        each_format.add_row(
            row["format"],
            str(row["tensors"]),
            f"{row['values']:,}",
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['bits_per_weight']:.2f}",
        )
    output.print(each_tensor, "", each_format, f"\ndialect: {opened.dialect or 'none in the config'}")


def _summary(format: str, values: int, size: int) -> Json:
    return {"format": format, "values": values, "bytes": size, "bits_per_weight": 8 * size / values if values else 0.0}
