"""`jaxq.models.generate` in wall time, on models shaped like Llama-3-8B and gpt-oss-20b, with random weights."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.clock import seconds
from benchmarks.measurement import Row
from jaxq.formats.qarray import Operand
from jaxq.models import Config, Decoder
from jaxq.models.layers import Attention, Layer, Linear, Mixture, Mlp

FP4, FP8 = "the decoder, one sequence in FP4", "the decoder, one sequence in FP8"
BATCH, PROMPT = "the decoder, 32 sequences", "the decoder, a prompt of 8192 tokens"
_PROMPT, _REPLY, _RUNS = 1024, 128, 3


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    model_type: str
    layers: int
    hidden: int
    inner: int
    heads: int
    vocabulary: int
    experts: int = 0


LLAMA = Shape("Llama-3-8B", "llama", 32, 4096, 14336, 32, 128256)
GPT_OSS = Shape("gpt-oss-20b", "gpt_oss", 24, 2880, 2880, 64, 201088, experts=32)


def measure() -> Iterator[Row]:
    for shape, formats in ((LLAMA, ("nvfp4", "fp8_row")), (GPT_OSS, ("mxfp4",))):
        for batch in (1, 32):
            peer = token_time(random_decoder(shape, None), batch)
            for format in formats:
                ours = token_time(random_decoder(shape, format), batch)
                group = BATCH if batch > 1 else FP4 if "fp4" in format else FP8
                yield Row(group, f"{shape.name} in {format}", ours, "bf16", peer)
    ours, peer = (prompt_time(random_decoder(LLAMA, each, each)) for each in ("fp8_row", None))
    yield Row(PROMPT, f"{LLAMA.name} in fp8_row, activations too", ours, "bf16", peer)


def token_time(model: Decoder, batch: int) -> float:
    """A long reply's time beyond that of a reply of one token."""
    return (_microseconds(model, batch, _PROMPT, 1 + _REPLY) - _microseconds(model, batch, _PROMPT, 1)) / _REPLY


def prompt_time(model: Decoder) -> float:
    return _microseconds(model, 1, 8192, 1, capacity=8192 + 256, chunk=8192)


def _microseconds(
    model: Decoder, batch: int, prompt: int, reply: int, capacity: int = 2048, chunk: int | None = None
) -> float:
    def generate() -> None:
        jaxq.models.generate(model, tokens, reply, capacity=capacity, chunk=chunk).block_until_ready()

    tokens = np.random.default_rng(0).integers(len(model.embedding), size=(batch, prompt))
    generate()
    return 1e6 * statistics.median(seconds(generate) for _ in range(_RUNS))


def random_decoder(shape: Shape, format: str | None, act_format: str | None = None) -> Decoder:
    """The head stays wide and, as published, so does gpt-oss's attention."""
    sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.hidden, "num_attention_heads": shape.heads}
    config = Config.from_json(
        {"model_type": shape.model_type, "num_key_value_heads": 8, "max_position_embeddings": 2**14, **sizes}
    )
    keys, hidden, inner = iter(jax.random.split(jax.random.key(0), 1000)), shape.hidden, shape.inner

    def weight(*sides: int, format: str | None = None) -> Operand:
        return _random(next(keys), sides, format)

    def zeros(*sides: int) -> jax.Array:
        return jnp.zeros(sides, jnp.bfloat16)

    def linear(name: str, rows: int, columns: int) -> Linear:
        if shape.experts:
            return Linear(name, weight(rows, columns), zeros(rows))
        return Linear(
            name, weight(rows, columns, format=format), None, jaxq.get_format(act_format) if act_format else None
        )

    def mlp() -> Mlp | Mixture:
        if not (count := shape.experts):
            return Mlp((linear("mlp.gate_up_proj", 2 * inner, hidden),), linear("mlp.down_proj", hidden, inner))
        stacks = weight(count, 2, inner, hidden, format=format), weight(count, hidden, inner, format=format)
        experts = jaxq.Experts.from_stacked(*stacks, zeros(count, 2, inner), zeros(count, hidden), None, config.variant)
        return Mixture(linear("mlp.router", count, hidden), experts)

    def layer(window: int | None) -> Layer:
        qkv = linear("self_attn.qkv_proj", (config.heads + 2 * config.kv_heads) * config.width, hidden)
        out = linear("self_attn.o_proj", hidden, config.heads * config.width)
        sinks = zeros(config.heads) if config.family.has_sinks else None
        return Layer(1 + zeros(hidden), Attention((qkv,), out, None, sinks, window), 1 + zeros(hidden), mlp())

    embedding, head = (_random(next(keys), (shape.vocabulary, hidden), None) for _ in range(2))
    layers = tuple(map(layer, config.windows))
    return Decoder(config, embedding * hidden**0.5, layers, 1 + zeros(hidden), Linear("lm_head", head))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random(key: jax.Array, shape: tuple[int, ...], format: str | None) -> Operand:
    values = jax.random.normal(key, shape, jnp.bfloat16) * shape[-1] ** -0.5
    return values if format is None else jaxq.quantize(values, format)
