"""Attention, and its packed cache. Tokens are padded to buckets, so that a growing length seldom compiles."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.nn import functional

import jaxq
from torch_bridge.ops.arguments import Format, refuse_out_of_range, under_autocast
from torch_bridge.runtime.buckets import bucket
from torch_bridge.runtime.dtypes import to_torch_dtype
from torch_bridge.runtime.typing import PyTree
from torch_bridge.runtime.wrapper import define_op

_LEAST_KEYS = 128
Window = int | tuple[int, int] | None

_attention = define_op("attention", jaxq.attention)
_cached_attention = define_op(
    "cached_attention", lambda q, fields, **options: jaxq.cached_attention(q, jaxq.KVCache(*fields), **options)
)
_centre = define_op("centre", lambda fields, *new: jaxq.KVCache(*fields).centred_on(*new).centre, differentiable=False)
_dequantize = define_op("dequantize_cache", lambda fields, dtype: jaxq.KVCache(*fields).dequantize(dtype))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    format: Format | None = "fp8",
    is_causal: bool = False,
    scale: float | None = None,
    local_window_size: Window = None,
    query_seq_lengths: Tensor | None = None,
    key_value_seq_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes attention with both of its products in a narrow format: [`jaxq.attention`][] for tensors.

    They are `[batch, tokens, heads, width]`, which is not the order of `scaled_dot_product_attention`. Under autocast,
    q, k and v are cast. Tokens are padded to buckets, so that a growing length seldom compiles.

    Example:
        ```python
        q, k, v = torch.randn(3, 1, 16, 2, 64, dtype=torch.bfloat16)
        out = torch_bridge.attention(q, k, v, is_causal=True)  # [1, 16, 2, 64]
        ```
    """
    q, k, v = under_autocast(q, k, v)
    padded_q, query_seq_lengths = _padded(q, "query_seq_lengths", query_seq_lengths)
    if _tokens_of(k) == _tokens_of(v):  # Or else padding would hide the mistake.
        v, _ = _padded(v, "key_value_seq_lengths", key_value_seq_lengths, _LEAST_KEYS)
        k, key_value_seq_lengths = _padded(k, "key_value_seq_lengths", key_value_seq_lengths, _LEAST_KEYS)
    out = _attention(
        padded_q,
        k,
        v,
        format=format,
        is_causal=is_causal,
        scale=scale,
        local_window_size=local_window_size,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        query_offsets=query_offsets,
        sinks=sinks,
        backend=backend,
    )
    return out if padded_q is q else out.narrow(-3, 0, q.shape[-3])


@dataclasses.dataclass(eq=False)
class KVCache:
    """The keys and values of one attention layer, in FP8 or NVFP4: [`jaxq.KVCache`][], with tensors for its fields.

    Unlike that, it is changed in place, so a CUDA graph can hold it. For a transformers model, use `PackedCache`.

    Example:
        ```python
        q, k, v = torch.randn(3, 1, 4, 2, 64, dtype=torch.bfloat16)
        cache = torch_bridge.KVCache.empty(batch=1, capacity=128, kv_heads=2, width=64)
        out = torch_bridge.cached_attention(q, cache.append(k, v))  # [1, 4, 2, 64]
        ```
    """

    key_parts: tuple[Tensor, ...]
    value_parts: tuple[Tensor, ...]
    lengths: Tensor
    format: str | None
    centre: Tensor | None = None

    @classmethod
    def empty(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        width: int,
        format: str | None = "fp8",
        *,
        device: torch.device | str | None = None,
    ) -> Self:
        """Makes a cache on `device`, with room for `capacity` tokens in each sequence."""
        try:
            shapes = jax.eval_shape(lambda: jaxq.KVCache.empty(batch, capacity, kv_heads, width, format))
        except ValueError as error:
            raise RuntimeError(str(error)) from error
        zeros = jax.tree.map(
            lambda each: torch.zeros(each.shape, dtype=to_torch_dtype(each.dtype), device=device), shapes
        )
        return cls(*_fields(zeros))

    @property
    def capacity(self) -> int:
        """How many tokens each sequence has room for."""
        return self.key_parts[0].shape[2]

    @property
    def nbytes(self) -> int:
        """The size of all its tensors, in bytes."""
        return sum(each.nbytes for each in jax.tree.leaves(_fields(self)) if isinstance(each, Tensor))

    @property
    def overflowed(self) -> Tensor:
        """For each sequence, whether it was given more tokens than fit. `cached_attention` then gives it NaN."""
        return self.lengths > self.capacity

    def centred_on(self, k: Tensor, counts: Tensor | None = None) -> Self:
        """Has empty sequences store their keys less the mean of these. It changes this cache, and returns it."""
        centre = _centre(_fields(self), *_padded(k, "counts", counts))
        self.centre = centre if self.centre is None else self.centre.copy_(centre)
        return self

    def append(self, k: Tensor, v: Tensor, counts: Tensor | None = None, *, backend: str | None = None) -> Self:
        """Writes `[batch, tokens, kv_heads, width]` after each sequence's own tokens, and returns this cache.

        Tokens that do not fit raise on a CPU. On a GPU they are left out, and the sequence has `overflowed`. With
        `counts`, only that many of each sequence's tokens are real, and the padding after them need not fit.
        """
        if (tokens := _tokens_of(k)) > self.capacity and counts is None:
            raise RuntimeError(
                f"k has {tokens} tokens, but the cache's capacity is {self.capacity}; make a larger cache"
            )
        if tokens == _tokens_of(v):
            v, _ = _padded(v, "counts", counts)
            k, counts = _padded(k, "counts", counts)
        places, parts, lengths = _stage(_fields(self), k, v, counts, backend=backend)
        if lengths.is_cpu and not torch.compiler.is_compiling() and lengths.max() > self.capacity:
            raise RuntimeError(
                f"sequence {lengths.argmax()} would have {lengths.max()} tokens, but the cache's capacity is "
                f"{self.capacity}; make a larger cache"
            )
        index = places.long()[:, None, :, None]
        for old, new in zip((*self.key_parts, *self.value_parts), parts, strict=True):
            old.scatter_(2, index.expand_as(new), new)
        self.lengths.copy_(lengths)
        return self

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor]:
        """Decodes the keys and the values to `[batch, capacity, kv_heads, width]`, with zeros past `lengths`."""
        return _dequantize(_fields(self), dtype)


def cached_attention(
    q: Tensor,
    cache: KVCache,
    *,
    scale: float | None = None,
    local_window_size: Window = None,
    query_seq_lengths: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Attends from the last tokens to all that a `KVCache` holds: [`jaxq.cached_attention`][] for tensors."""
    if not isinstance(cache, KVCache):
        raise RuntimeError(f"cache is a {type(cache).__name__}; pass a KVCache, from torch_bridge.KVCache.empty")
    padded, counts = _padded(q, "query_seq_lengths", query_seq_lengths)
    out = _cached_attention(
        padded,
        _fields(cache),
        scale=scale,
        local_window_size=local_window_size,
        query_seq_lengths=counts,
        sinks=sinks,
        backend=backend,
    )
    return out if padded is q else out[:, : q.shape[1]]


def _fields(cache: KVCache | jaxq.KVCache) -> PyTree:
    return cache.key_parts, cache.value_parts, cache.lengths, cache.format, cache.centre


def _tokens_of(x: object) -> int:
    """Or 0 for what the op is going to refuse."""
    return x.shape[-3] if isinstance(x, Tensor) and x.ndim in (3, 4) else 0


def _padded(x: Tensor, name: str, lengths: Tensor | None, least: int = 1) -> tuple[Tensor, Tensor | None]:
    """With its tokens' bucket filled up, and how many of each sequence's are real."""
    if not (tokens := _tokens_of(x)):
        return x, lengths
    if isinstance(lengths, list | tuple):
        lengths = torch.tensor(lengths, device=x.device)
    elif lengths is not None and not isinstance(lengths, Tensor):
        raise RuntimeError(f"{name} is a {type(lengths).__name__}; pass a tensor or a list, with one for each sequence")
    refuse_out_of_range(name, lengths, 0, tokens)
    if lengths is not None and lengths.dtype == torch.int64:
        lengths = lengths.clamp(0, tokens).int()
    size = tokens if torch.compiler.is_compiling() else max(bucket(tokens), least)
    if size == tokens:
        return x, lengths
    if lengths is None:
        lengths = torch.full(x.shape[:-3] or (1,), tokens, dtype=torch.int32, device=x.device)
    return functional.pad(x, (0, 0, 0, 0, 0, size - tokens)), lengths.clamp(max=tokens)


def _staged(fields: PyTree, k: jax.Array, v: jax.Array, counts: jax.Array | None, *, backend: str | None) -> PyTree:
    """An op cannot write into its arguments. So this appends to a copy of the places after each sequence's end.

    Returns those places, what each part should hold there, and the new lengths. Places past the capacity wrap round,
    to stay distinct, and keep what they held.
    """
    cache = jaxq.KVCache(*fields)
    jax.eval_shape(cache.append, k, v, counts)  # It checks the arguments.
    tokens, lengths = k.shape[1], cache.lengths
    k, v = k[:, : cache.capacity], v[:, : cache.capacity]  # No more can fit, and their places would repeat.
    places = (lengths[:, None] + jnp.arange(k.shape[1], dtype=jnp.int32)[None]) % cache.capacity
    keys, values = jax.tree.map(
        lambda part: jnp.take_along_axis(part, places[:, None, :, None], 2, mode="clip"), fields[:2]
    )
    counts = jnp.full_like(lengths, tokens) if counts is None else counts.astype(jnp.int32).clip(0, tokens)
    copy = dataclasses.replace(cache, key_parts=keys, value_parts=values, lengths=jnp.zeros_like(lengths))
    copy = copy.append(k, v, jnp.minimum(counts, cache.capacity - lengths), backend=backend)
    return places, (*copy.key_parts, *copy.value_parts), lengths + counts


_stage = define_op("stage_tokens", _staged, differentiable=False)
