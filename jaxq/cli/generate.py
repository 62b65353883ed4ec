"""`jaxq generate`: a model's reply to a prompt."""

import json
import time
import unicodedata
from typing import Annotated, Literal

import jax
import typer

import jaxq
from jaxq.cli.console import UsageError, errors, parse_format, parse_formats, printable
from jaxq.cli.options import AsJson, Revision, Token
from jaxq.cli.tokenizer import Tokenizer
from jaxq.models.generation import Options, capacity_for
from jaxq.models.loading import config_of
from jaxq.plan.decisions import readable_size

_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # The next token may bring its other bytes.


def generate(
    model: Annotated[str, typer.Argument(help="A language model: its name on the Hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(help="What to say to it.")],
    format: Annotated[str | None, typer.Option(help="Quantize the weights while loading, as `convert` would.")] = None,
    act_format: Annotated[
        str | None, typer.Option(help="A format for each packed layer's input, such as fp8_row.")
    ] = None,
    cache: Annotated[Literal["fp8", "nvfp4"] | None, typer.Option(help="A format for the KV cache.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Of the activations. By default the model's, or f32 on a CPU."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message, in place of the template's own.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among so many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="And among those that hold this share of the probability.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For sampling.")] = 0,
    as_json: AsJson = False,
    revision: Revision = None,
    token: Token = None,
) -> None:
    """Stream a model's reply, and report its speed and memory."""
    formats = None if format is None else parse_formats(format)
    activations = None if act_format is None else parse_format(act_format)
    checkpoint = jaxq.load(model, revision=revision, token=token)
    try:
        context = config_of(checkpoint).context
    except jaxq.CheckpointError as error:
        raise UsageError(f"{error}. transformers may run it: load it with torch_bridge.load_model") from error
    tokenizer = Tokenizer(checkpoint)
    ids = tokenizer.prompt(prompt, system, chat=chat)
    capacity = capacity_for(len(ids) + max_new_tokens)
    if len(ids) + max_new_tokens > context:
        raise UsageError(
            f"the prompt has {len(ids)} tokens and --max-new-tokens is {max_new_tokens}, "
            f"but the model's context is {context}; shorten one of them"
        )
    try:
        with errors.status("Loading and compiling"):
            decoder = jaxq.models.load(checkpoint, format=formats, act_format=activations, dtype=dtype)
            options = Options(top_k=top_k, top_p=top_p, key=seed, cache_format=cache, capacity=capacity)
            jaxq.models.generate(decoder, [ids[:1]], 1, temperature=temperature, **options)  # It compiles.
        start = time.perf_counter()
        columns = jaxq.models.stream(decoder, [ids], max_new_tokens, temperature=temperature, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    tokens, shown = [], ""
    for [latest] in columns:
        tokens.append(int(latest))
        text = tokenizer.decode([each for each in tokens if each not in decoder.config.end_tokens])
        if not as_json and not text.endswith(_HALF_A_CHARACTER):
            _show(text[len(shown) :])
            shown = text
    speed = len(tokens) / (time.perf_counter() - start)
    caches = jax.eval_shape(lambda: decoder.empty_caches(1, capacity, cache))
    memory = {"weight_bytes": decoder.nbytes, "cache_bytes": sum(each.nbytes for each in caches)}
    if as_json:
        print(
            json.dumps(
                {"text": text, "tokens": tokens, "prompt_tokens": len(ids), "tokens_per_second": speed, **memory},
                indent=2,
            )
        )
    else:
        _show(text[len(shown) :] + "\n")
        _report(len(tokens), speed, *memory.values(), has_ended=tokens[-1] in decoder.config.end_tokens)


def _show(text: str) -> None:
    print(
        "".join(each if each in "\n\t" or unicodedata.category(each) != "Cc" else printable(each) for each in text),
        end="",
        flush=True,
    )


def _report(count: int, speed: float, weights: int, cache: int, *, has_ended: bool) -> None:
    cut = "" if has_ended else ", cut off by --max-new-tokens"
    place = jax.devices()[0].device_kind
    memory = f"Weights: {readable_size(weights)}. KV cache: {readable_size(cache)}."
    errors.print(f"{count} tokens at {speed:.1f} a second on {place}{cut}. {memory}", soft_wrap=True)
