"""`jaxq eval`: what each format does to a language model."""

import dataclasses
import importlib.resources
import itertools
import json
import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import jaxq
from jaxq.cli import language_model, quality
from jaxq.cli.calibration import batches_for
from jaxq.cli.console import UsageError, calibrating, output, parse_format, progress_bar, table
from jaxq.cli.options import AsJson, Calibration, Method, Revision, Seed, Token
from jaxq.cli.text import read_text
from jaxq.cli.tokenizer import Tokenizer

_ROTATED = "rotated_w4a4"
_NO_DATA = {"nearest": None, "search": "search"}
_CACHES, _ATTENTIONS = ("fp8", "nvfp4"), ("fp8", "mxfp8", "mxfp4", "nvfp4")


def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal language model: its name, or a folder.")],
    more_formats: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Formats or {_ROTATED}, separated by spaces or commas; mxfp8:floor picks a rule. By default all."
        ),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The original of a quantized MODEL, to compare it with.")
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(help="A UTF-8 file to predict. By default a model-written sample of mixed prose and code."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens of the text to use, at most.")] = 4096,
    window: Annotated[int, typer.Option(min=2, help="The length of each independent window.")] = 1024,
    as_json: AsJson = False,
    revision: Revision = None,
    reference_revision: Annotated[str | None, typer.Option(help="The same for --reference.")] = None,
    token: Token = None,
    method: Method = "nearest",
    calibration: Calibration = None,
    seed: Seed = 0,
    cache: Annotated[
        list[str] | None, typer.Option(help=f"Formats of the KV cache, separated by commas: {', '.join(_CACHES)}.")
    ] = None,
    attention: Annotated[
        list[str] | None, typer.Option(help=f"Formats of attention, separated by commas: {', '.join(_ATTENTIONS)}.")
    ] = None,
) -> None:
    """Measure what each format costs a model in quality, or measure a checkpoint that is already quantized."""
    if more_formats and not formats:
        raise UsageError(f"unexpected argument {more_formats[0]!r}; formats follow --formats")
    names = _listed([*(formats or []), *(more_formats or [])])
    caches, attentions = _among("--cache", cache, _CACHES), _among("--attention", attention, _ATTENTIONS)
    is_about_attention = (caches or attentions) and method == "nearest"
    chosen = {name: _parse(name) for name in names or ([] if is_about_attention else _default_formats(method))}
    if None in chosen.values() and method != "nearest":
        raise UsageError(f"{_ROTATED} has no --method; measure it on its own")
    if calibration and method != "gptq":
        raise UsageError("--calibration is for --method gptq")
    sample = (
        read_text(text) if text else importlib.resources.files(__package__).joinpath("sample.txt").read_text("utf-8")
    )
    if (calibration_text := read_text(calibration) if calibration else None) == sample:
        raise UsageError("the text to calibrate on is the one that is measured, which would flatter it; use another")
    checkpoints = [
        jaxq.load(name, revision=own, token=token)
        for name, own in ((reference, reference_revision), (model, revision))
        if name
    ]
    if reference and (checkpoints[0].formats or _shapes(checkpoints[0]) != _shapes(checkpoints[1])):
        raise UsageError(f"{reference} is not the original of {model}: it must have the same weights, unquantized")
    if reference or checkpoints[0].formats:
        if names or method != "nearest":
            option = "--formats" if names else "--method"
            raise UsageError(
                f"{model} is measured as it is stored; {option} is for an unquantized model, without --reference"
            )
        chosen = {}
    models = language_model.load(*checkpoints)
    first = quality.as_stored(checkpoints[0], models[0])
    stored = [quality.as_stored(checkpoints[1], each, "unquantized") for each in models[1:]]
    ids = Tokenizer(checkpoints[0]).encode(sample, least=2)[:tokens]
    window = min(window, first.model.context or window)
    windows = [np.array(ids[start : start + window]) for start in range(0, len(ids) - 1, window)]
    with calibrating():
        fit = batches_for(checkpoints[0], first.model, calibration_text, seed) if method == "gptq" else _NO_DATA[method]
    measured = stored[0] if stored else first
    changed = [quality.with_cache(measured, each) for each in caches]
    changed += [quality.with_attention(measured, each) for each in attentions]
    passes = (len(checkpoints) + len(chosen) + len(changed)) * len(windows)
    with calibrating(), progress_bar("Evaluating", passes) as advance:
        others = stored or (quality.in_format(checkpoints[0], first.model, *each, fit) for each in chosen.items())
        results = quality.measure(first, itertools.chain(others, changed), windows, advance)
    count = sum(each.size for each in windows)
    if as_json:
        rows = [dataclasses.asdict(result, dict_factory=_finite_or_null) for result in results]
        print(json.dumps({"model": model, "tokens": count, "results": rows}, indent=2))
    else:
        source = text or "model-written sample text"
        output.print(f"{model}: {count} tokens of {source} on {first.model.device}, computed in f32\n")
        _print_tables(results)


def _listed(values: list[str]) -> list[str]:
    return ",".join(values).replace(",", " ").split()


def _among(option: str, values: list[str] | None, known: tuple[str, ...]) -> list[str]:
    names = list(dict.fromkeys(_listed(values or [])))
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"{option} does not take {unknown[0]!r}; use one of: {', '.join(known)}")
    return names


def _default_formats(method: str) -> list[str]:
    """A calibration takes minutes, and gains little at 8 bits."""
    return [*jaxq.format_names(), _ROTATED] if method == "nearest" else ["mxfp4", "nvfp4"]


def _parse(name: str) -> jaxq.Format | None:
    try:
        return None if name == _ROTATED else parse_format(name)
    except UsageError as error:
        raise UsageError(f"{error}; eval also takes {_ROTATED}") from error


def _shapes(checkpoint: jaxq.Checkpoint) -> dict[str, list[int]]:
    """Of the layers' weights. A tied head may or may not be stored, and a conversion may transpose or part others."""
    return {
        name: sorted(entry.shape)
        for name, entry in checkpoint.entries.items()
        if name.endswith(".weight") and name != "lm_head.weight" and "experts." not in name and len(entry.shape) < 3
    }


def _finite_or_null(fields: list[tuple[str, object]]) -> dict[str, object]:
    """JSON has no NaN or infinity."""
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def _print_tables(results: list[quality.Quality]) -> None:
    summary = table(["format"], ["size, MB", "perplexity", "KL", "top-1", "weight SQNR, dB"])
    layers = table(["format", "worst layers"], ["KL", "SQNR, dB"])
    for each in results:
        figures = (
            (each.size_bytes / 1e6, 1),
            (each.perplexity, 3),
            (each.kl, 4),
            (each.top1_agreement, 3),
            (each.weight_sqnr_db, 2),
        )
        summary.add_row(
            each.format, *("-" if math.isnan(value) else f"{value:.{digits}f}" for value, digits in figures)
        )
        for rank, layer in enumerate(each.worst_layers):
            layers.add_row("" if rank else each.format, layer.name, f"{layer.kl:.4f}", f"{layer.sqnr_db:.2f}")
    output.print(summary, *(("", layers) if layers.rows else ()))
