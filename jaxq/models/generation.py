"""`generate` and `stream`.

Two programs do the work, and neither has the prompt's length or the reply's in its shapes. One reads the prompts a
chunk at a time, and the other loops over new tokens.
"""

import functools
import numbers
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.models.decoder import Caches, Decoder
from jaxq.models.sampling import Sampler
from jaxq.runtime.shapes import round_up

Prompts = ArrayLike | Sequence[ArrayLike | Sequence[int]]

_LEAST_CAPACITY = 2048
_CHUNK_ROWS = {"cpu": 64, "gpu": 1024}  # A GPU needs many rows to be busy, and a CPU pays for each one of padding.
_SHORTEST_CHUNK = 64
_BURSTS = 8, 32  # A stream's first and longest runs on the device. A CPU decodes packed weights anew for each.


class Options(TypedDict, total=False):
    """The keywords that `generate` and `stream` share."""

    top_k: int | None
    top_p: float | None
    key: jax.Array | int
    end_tokens: Collection[int] | None
    cache_format: str | None
    capacity: int | None
    chunk: int | None


class _State(NamedTuple):
    """`reply` is [batch, capacity], with `length` tokens so far. The last of them is not in the caches yet."""

    caches: Caches
    reply: jax.Array
    length: jax.Array


class _Settings(NamedTuple):
    sampler: Sampler
    key: jax.Array
    end_tokens: np.ndarray


def generate(
    model: Decoder, tokens: Prompts, max_new_tokens: int, *, temperature: float = 0.0, **options: Unpack[Options]
) -> jax.Array:
    """Generates a reply to each of a batch of prompts. The first call compiles.

    Args:
        model: From `load`.
        tokens: Integers, `[batch, tokens]`, or a list of prompts of any lengths.
        max_new_tokens: The length of the longest reply.
        temperature: 0 takes the likeliest token. Anything more samples.
        **options: Any of the keywords below.

    Keyword Args:
        top_k (int | None): Samples among so many of the likeliest tokens.
        top_p (float | None): Samples among the fewest of those that hold this share of their probability.
        key (jax.Array | int): A PRNG key or a seed; by default 0.
        end_tokens (Collection[int] | None): By default the model's own. With `()`, no reply ends early.
        cache_format (str | None): "fp8" or "nvfp4"; by default bf16, or f32 for a model in f32.
        capacity (int | None): The tokens that a prompt and its reply may have together. By default it is the next power
            of two from 2048 on. Another capacity or batch size compiles anew.
        chunk (int | None): How many tokens of each prompt are read at once.

    Returns:
        int32 `[batch, max_new_tokens]`. A reply that has ended repeats its end token.

    Example:
        ```py
        model = jaxq.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", format="nvfp4")
        replies = jaxq.models.generate(model, [[1, 4093, 198], [1, 9690]], 32, temperature=0.7, top_p=0.9)
        ```
    """
    state, settings = _start(model, tokens, max_new_tokens, temperature, **options)
    state = _decode(model, settings, state, np.int32(max_new_tokens))
    reply = np.asarray(state.reply)[:, : min(int(state.length), max_new_tokens)]  # A slice in JAX would compile.
    return jax.device_put(np.pad(reply, ((0, 0), (0, max_new_tokens - reply.shape[1])), "edge"))


def stream(
    model: Decoder, tokens: Prompts, max_new_tokens: int, *, temperature: float = 0.0, **options: Unpack[Options]
) -> Iterator[np.ndarray]:
    """Generates the same replies as `generate`, from the same arguments, and gives their tokens as they come.

    Returns:
        An iterator of int32 `[batch]`, the next token of each reply. It stops when every reply has ended.

    Example:
        ```py
        model = jaxq.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", format="nvfp4")
        for [token] in jaxq.models.stream(model, [[1, 4093, 198]], 32):
            print(token)
        ```
    """
    state, settings = _start(model, tokens, max_new_tokens, temperature, **options)

    def columns(state: _State) -> Iterator[np.ndarray]:
        start = 0
        while start < max_new_tokens:
            stop = min(start + int(np.clip(start, *_BURSTS)), max_new_tokens)
            state = _decode(model, settings, state, np.int32(stop))
            burst = np.array(state.reply)[:, start : int(state.length)].T
            yield from burst
            start = stop
            if np.isin(burst[-1], settings.end_tokens).all():
                return

    return columns(state)


def capacity_for(tokens: int) -> int:
    return max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())


def _start(
    model: Decoder,
    tokens: Prompts,
    max_new_tokens: int,
    temperature: float,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | int = 0,
    end_tokens: Collection[int] | None = None,
    cache_format: str | None = None,
    capacity: int | None = None,
    chunk: int | None = None,
    **unknown: object,
) -> tuple[_State, _Settings]:
    """Reads the prompts, and samples each one's first token."""
    if unknown:
        raise TypeError(
            f"there is no option {next(iter(unknown))!r}; use: temperature, {', '.join(Options.__annotations__)}"
        )
    if not isinstance(model, Decoder):
        raise TypeError(f"model is a {type(model).__name__}; pass the result of jaxq.models.load")
    prompts = _checked_prompts(tokens, len(model.embedding))
    batch, lengths = len(prompts), np.array([len(each) for each in prompts], np.int32)
    needed = int(lengths.max()) + _count("max_new_tokens", max_new_tokens, 0)
    capacity = capacity_for(needed) if capacity is None else capacity
    if _count("capacity", capacity, 1) < needed:
        raise ValueError(f"capacity is {capacity}, but the longest prompt and its reply may have {needed} tokens")
    if chunk is None:
        chunk = max(_CHUNK_ROWS.get(jax.default_backend(), 0) // batch, _SHORTEST_CHUNK)
    if needed > model.config.context:
        warnings.warn(
            f"a reply may reach {needed} tokens, beyond the model's context of {model.config.context}", stacklevel=3
        )
    settings = _Settings(Sampler.of(temperature, top_k, top_p), _key(key), _end_tokens(model, end_tokens))
    padded = np.zeros((batch, round_up(int(lengths.max()), _count("chunk", chunk, 1))), np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt
    state = _empty_state(model, batch, capacity, cache_format)
    for start in range(0, padded.shape[1], chunk):
        state = _prefill(model, settings, state, padded[:, start : start + chunk], np.clip(lengths - start, 0, chunk))
    return state, settings


@functools.partial(jax.jit, static_argnums=(1, 2, 3), keep_unused=True)  # It is placed where the model is.
def _empty_state(model: Decoder, batch: int, capacity: int, format: str | None) -> _State:
    return _State(model.empty_caches(batch, capacity, format), jnp.zeros((batch, capacity), np.int32), jnp.int32(1))


@functools.partial(jax.jit, donate_argnames="state")
def _prefill(model: Decoder, settings: _Settings, state: _State, tokens: jax.Array, counts: jax.Array) -> _State:
    """A prompt's last chunk leaves its first new token."""
    hidden, caches = model.hidden(tokens, state.caches, counts)
    last = jnp.take_along_axis(hidden, jnp.maximum(counts - 1, 0)[:, None, None], 1)
    first = settings.sampler(model.logits(last)[:, 0], jax.random.fold_in(settings.key, 0))
    return _State(caches, state.reply.at[:, 0].set(jnp.where(counts > 0, first, state.reply[:, 0])), state.length)


@functools.partial(jax.jit, donate_argnames="state")
def _decode(model: Decoder, settings: _Settings, state: _State, length: jax.Array) -> _State:
    """Until the replies have that length, or have all ended."""

    def last_tokens(state: _State) -> tuple[jax.Array, jax.Array]:
        tokens = lax.dynamic_slice_in_dim(state.reply, state.length - 1, 1, 1)
        return tokens, (tokens == settings.end_tokens[None]).any(1)

    def step(state: _State) -> _State:
        tokens, has_ended = last_tokens(state)
        logits, caches = model.extend(state.caches, tokens)
        sampled = settings.sampler(logits[:, 0], jax.random.fold_in(settings.key, state.length))
        reply = state.reply.at[:, state.length].set(jnp.where(has_ended, tokens[:, 0], sampled))
        return _State(caches, reply, state.length + 1)

    return lax.while_loop(lambda state: (state.length < length) & ~last_tokens(state)[1].all(), step, state)


def _checked_prompts(tokens: Prompts, vocabulary: int) -> list[np.ndarray]:
    rows = tokens if isinstance(tokens, list | tuple) else np.atleast_1d(np.asarray(tokens))
    if not (prompts := [np.asarray(each) for each in rows]) or any(each.ndim != 1 or not each.size for each in prompts):
        raise ValueError("tokens must be [batch, tokens], or a list of prompts, and each prompt needs a token or more")
    for number, prompt in enumerate(prompts):
        if prompt.dtype.kind not in "iu" or prompt.min() < 0 or prompt.max() >= vocabulary:
            raise ValueError(
                f"prompt {number} holds {prompt.dtype} values, but must hold integers from 0 to {vocabulary - 1}"
                if prompt.dtype.kind not in "iu"
                else f"prompt {number} has tokens from {prompt.min()} to {prompt.max()}, outside 0 to {vocabulary - 1}"
            )
    return prompts


def _key(key: jax.Array | int) -> jax.Array:
    if isinstance(key, jax.Array) and (key.ndim or not jnp.issubdtype(key.dtype, np.integer)):
        return key
    return jax.random.key(_count("key", key.item() if isinstance(key, jax.Array) else key, 0))


def _end_tokens(model: Decoder, given: Collection[int] | None) -> np.ndarray:
    if given is None:
        return np.array(model.config.end_tokens, np.int32)
    tokens = list(given) if isinstance(given, Collection) else [given]
    if any(np.asarray(each).dtype.kind not in "iu" or not 0 <= each < len(model.embedding) for each in tokens):
        raise ValueError(f"end_tokens is {given!r}, but must hold integers from 0 to {len(model.embedding) - 1}")
    return np.array(tokens, np.int32)


def _count(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} is {value!r}, but must be an integer of {least} or more")
    return int(value)
