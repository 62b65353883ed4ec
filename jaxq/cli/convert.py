"""`jaxq convert`: quantizes or dequantizes a checkpoint, a shard at a time."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import jaxq
from jaxq.checkpoint.conversion import LazyMapping
from jaxq.checkpoint.dialects import WRITERS
from jaxq.checkpoint.entries import Packed
from jaxq.checkpoint.location import COMPANIONS, CONFIG, MODELOPT_CONFIG
from jaxq.cli.console import UsageError, output, parse_format, progress_bar
from jaxq.formats.dtypes import BF16, F32

_LARGEST_SHARD = 5 * 10**9
_CALIBRATED = (".input_scale", ".k_scale", ".v_scale")  # They belong to the source's scheme.
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")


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
) -> None:
    """Write a checkpoint in another format, with its config and tokenizer."""
    target = None if format == "bf16" else parse_format(format)
    if dialect not in WRITERS:
        raise UsageError(f"unknown dialect {dialect!r}; use one of: {', '.join(WRITERS)}")
    if target and (objection := WRITERS[dialect].objection(target, (0, 0))):
        raise UsageError(f"cannot write {format}: the {dialect} dialect {objection}; see --dialect")
    if destination.is_dir() and any(destination.iterdir()) and not force:
        raise UsageError(f"{destination} is not empty; pass --force to replace the checkpoint in it")
    checkpoint = jaxq.load(source)
    if destination.exists() and destination.samefile(checkpoint.folder):
        raise UsageError(f"{destination} holds the source, which converting would destroy; choose another folder")
    _refuse_unfit_models(checkpoint, target)

    names = {
        (entry.dense_name if isinstance(entry, Packed) else None) or name: name
        for name, entry in checkpoint.entries.items()
        if not (checkpoint.formats and name.endswith(_CALIBRATED))
    }
    for pattern in skip or []:
        if not any(jaxq.is_skipped(name.removesuffix(".weight"), pattern) for name in names):
            raise UsageError(f"--skip {pattern!r} matches no module; give whole parts of one dotted name, or a glob")
    # Requantizing starts from the exact values.
    dense = LazyMapping(names, lambda name: checkpoint.dense(names[name], F32 if target else BF16)[1])
    tensors = jaxq.quantize_weights(dense, target, skip=[*jaxq.NOT_QUANTIZED, *(skip or [])]) if target else dense
    quantized = []
    with progress_bar("Converting", len(names)) as advance:

        def converted(name: str) -> Any:
            value = tensors[name]
            advance()
            if isinstance(value, jaxq.QArray):
                quantized.append(name)
                return value
            is_narrowed = checkpoint.entries[names[name]].format or (
                not target and value.ndim > 1 and value.dtype.kind == "f"
            )
            return np.asarray(value).astype(BF16) if is_narrowed else value

        try:
            jaxq.save(
                LazyMapping(names, converted),
                destination,
                dialect=dialect,
                config=_config(checkpoint, target),
                max_shard_bytes=_shard_bytes(checkpoint),
                companions=_companions(checkpoint.folder),
            )
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(str(error)) from error
    kept = (
        f"{len(quantized)} of {len(names)} tensors quantized to {format}"
        if target
        else f"{len(names)} tensors, none quantized"
    )
    output.print(f"Wrote {destination}: {kept}.", soft_wrap=True)


def _refuse_unfit_models(checkpoint: jaxq.Checkpoint, target: jaxq.Format | None) -> None:
    if target and checkpoint.config.get("model_type") in _TRANSPOSED_MODELS:
        raise UsageError(
            f"{checkpoint.folder / CONFIG}: this model stores its weights as [in, out], which no dialect can hold"
        )
    if smoothing := next((name for name in checkpoint if name.endswith(".pre_quant_scale")), None):
        raise UsageError(
            f"{checkpoint.folder}: {smoothing!r} rescales a layer's input, which the converted model would not do"
        )


def _config(checkpoint: jaxq.Checkpoint, target: jaxq.Format | None) -> dict[str, Any]:
    dtypes = {} if target else {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in checkpoint.config}
    return checkpoint.config | dtypes


def _shard_bytes(checkpoint: jaxq.Checkpoint) -> int:
    """No more than the source's largest shard, which so bounds the memory that converting takes."""
    files = {part.path for entry in checkpoint.entries.values() for part in entry.parts}
    return min(max((file.stat().st_size for file in files), default=0), _LARGEST_SHARD)


def _companions(folder: Path) -> list[Path]:
    files = {file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()}
    return [
        file for file in files if file.name not in (CONFIG, MODELOPT_CONFIG) and not file.name.endswith(".index.json")
    ]
