"""`jaxq eval`: what each format does to a language model."""

import dataclasses
import importlib.resources
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress

import jaxq
from jaxq.cli.console import UsageError, errors, output, table

if TYPE_CHECKING:
    from jaxq.cli.quality import Quality

_LARGEST_TEXT = 16 * 2**20


def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal language model: its name, or a folder.")],
    more_formats: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(help="Formats, separated by spaces or commas; mxfp8:floor picks a scale rule. By default all."),
    ] = None,
    text: Annotated[Path | None, typer.Option(help="A UTF-8 file to predict. By default the GPL, version 3.")] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens of the text to use, at most.")] = 4096,
    window: Annotated[int, typer.Option(min=2, help="The length of each independent window.")] = 1024,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Quantize a model's weights in each format, and measure what that costs in quality."""
    if more_formats and not formats:
        raise UsageError(f"unexpected argument {more_formats[0]!r}; formats follow --formats")
    names = ",".join([*(formats or []), *(more_formats or [])]).replace(",", " ").split() or jaxq.format_names()
    chosen, sample = [_format(name) for name in dict.fromkeys(names)], _read(text)
    try:
        from jaxq.cli import language_model, quality
    except ModuleNotFoundError as error:
        raise UsageError(f"eval needs {error.name}; install jaxq with its `models` extra") from error

    network, windows = language_model.load(model, sample, tokens, window)
    with Progress(console=errors, transient=True) as progress:
        task = progress.add_task("Evaluating", total=(1 + len(chosen)) * len(windows))
        results = quality.measure(network, windows, chosen, lambda: progress.advance(task))
    count = sum(each.numel() for each in windows)
    if as_json:
        rows = [dataclasses.asdict(result, dict_factory=_finite_or_null) for result in results]
        print(json.dumps({"model": model, "tokens": count, "results": rows}, indent=2))
    else:
        output.print(f"{model}: {count} tokens on {network.device.type}, computed in f32\n")
        _print_tables(results)


def _format(name: str) -> jaxq.Format:
    base, _, rule = name.partition(":")
    try:
        format = jaxq.get_format(base)
        return dataclasses.replace(format, name=name, rule=rule or format.rule)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _read(path: Path | None) -> str:
    if path is None:
        return importlib.resources.files(__package__).joinpath("sample.txt").read_text("utf-8")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_TEXT + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if len(text) > _LARGEST_TEXT:
        raise UsageError(f"{path} has more than {_LARGEST_TEXT:,} characters; pass its beginning")
    if "\0" in text:
        raise UsageError(f"{path} holds NUL characters, as UTF-16 and binary files do; save it as UTF-8")
    if not text.strip():
        raise UsageError(f"{path} is empty; pass a file with some text")
    return text


def _finite_or_null(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def _print_tables(results: list["Quality"]) -> None:
    summary = table(["format"], ["size, MB", "perplexity", "KL", "top-1", "weight SQNR, dB"])
    layers = table(["format", "worst layers"], ["SQNR, dB"])
    for each in results:
        figures = (
            f"{each.size_bytes / 1e6:.1f}",
            f"{each.perplexity:.3f}",
            f"{each.kl:.4f}",
            f"{each.top1_agreement:.3f}",
        )
        summary.add_row(each.format, *figures, f"{each.weight_sqnr_db:.2f}" if each.worst_layers else "")
        for rank, layer in enumerate(each.worst_layers):
            layers.add_row("" if rank else each.format, layer.name, f"{layer.sqnr_db:.2f}")
    output.print(summary, "", layers)
