"""The cache itself."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import get_format
from jaxq.formats.minifloat import narrow
from jaxq.formats.qarray import Operand
from jaxq.formats.typing import PyTree
from jaxq.ops.attention.cache import reference
from jaxq.ops.attention.cache.reference import Parts
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.partitioning import Axes, over_shards

TOKENS = "b_h_"  # The labels of what enters and leaves a cache.
CACHE_FORMATS = {"fp8": get_format("fp8_row"), "nvfp4": get_format("nvfp4"), "f32": None, None: None}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of one attention layer, kept in FP8 or NVFP4 between decoding steps.

    It is a pytree whose shapes never change. Make one with `empty`, and read it with `cached_attention`.

    Attributes:
        key_parts: The bits of the keys' codes and scales, each `[batch, kv_heads, capacity, ...]`. `keys` views them.
        value_parts: The same for the values.
        lengths: int32 `[batch]`: how many tokens each sequence has been given. To forget the last ones, lower it with
            `dataclasses.replace`.
        format: "fp8", "nvfp4", "f32", or None for bf16.
        centre: None, or f32 `[batch, kv_heads, width]`, which is subtracted from keys before they are rounded.

    Example:
        ```python
        k, v = jnp.ones((2, 1, 5, 2, 64), jnp.bfloat16)
        cache = jaxq.KVCache.empty(batch=1, capacity=128, kv_heads=2, width=64, format="fp8")
        cache = cache.append(k, v)
        assert cache.lengths.tolist() == [5]
        ```
    """

    key_parts: Parts
    value_parts: Parts
    lengths: jax.Array
    format: str | None = dataclasses.field(metadata={"static": True})
    centre: jax.Array | None = None

    @classmethod
    def empty(cls, batch: int, capacity: int, kv_heads: int, width: int, format: str | None = "fp8") -> Self:
        """Makes a cache with room for `capacity` tokens a sequence, in "fp8", "nvfp4", "f32", or with None in bf16."""
        for name, size in (("batch", batch), ("capacity", capacity), ("kv_heads", kv_heads), ("width", width)):
            if not isinstance(size, numbers.Integral) or size < 1:
                raise ValueError(f"{name} is {size!r}, but must be a positive Python integer")
        if not isinstance(format, str | None) or format not in CACHE_FORMATS:
            raise ValueError(f"format is {format!r}; a cache takes 'fp8', 'nvfp4', 'f32', or None for bf16")
        if (own := CACHE_FORMATS[format]) and width % (own.block[1] or 1):
            raise ValueError(f"width is {width}, but {format} has blocks of {own.block[1]}; pad the heads, or use fp8")
        types = _types((int(batch), int(kv_heads), int(capacity), int(width)), format)
        keys, values = (tuple(jnp.zeros(each.shape, each.dtype) for each in types) for _ in range(2))
        return cls(keys, values, jnp.zeros(batch, np.int32), format)

    @property
    def keys(self) -> Operand:
        """The stored keys, less any centre: a `QArray`, or a wide array. What lies past `lengths` means nothing."""
        return reference.viewed(self.key_parts, CACHE_FORMATS[self.format])

    @property
    def values(self) -> Operand:
        """The stored values, laid out as `keys` are."""
        return reference.viewed(self.value_parts, CACHE_FORMATS[self.format])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `keys` and of `values`: `[batch, kv_heads, capacity, width]`."""
        shape, format = self.key_parts[0].shape, CACHE_FORMATS[self.format]
        return format.values_shape(shape) if format else shape

    @property
    def capacity(self) -> int:
        """How many tokens each sequence has room for."""
        return self.shape[-2]

    @property
    def nbytes(self) -> int:
        """The size of all its arrays, in bytes."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def overflowed(self) -> jax.Array:
        """For each sequence, whether it was given more tokens than fit. `cached_attention` then gives it NaN."""
        return self.lengths > self.capacity

    def centred_on(self, k: ArrayLike, counts: ArrayLike | None = None) -> Self:
        """Returns a cache whose empty sequences will store their keys less the mean of these, such as a prompt's.

        What all keys share then costs no accuracy. It appends nothing, and the arguments are as for `append`.
        """
        k, counts = _checked_keys(checked(self), k, counts)
        return dataclasses.replace(self, centre=_centre(self, k, counts))

    def append(
        self, k: ArrayLike, v: ArrayLike, counts: ArrayLike | None = None, *, backend: str | None = None
    ) -> Self:
        """Returns a cache with these tokens after each sequence's own.

        It is written in place if `jit` is given the cache to donate.

        Args:
            k: `[batch, tokens, kv_heads, width]` in f32, f16 or bf16.
            v: Like k.
            counts: Integers `[batch]`: how many of each sequence's tokens are real. The rest, at the end, are padding.
            backend: "mosaic" or "xla"; by default the fastest.

        Raises:
            ValueError: If the tokens do not fit. Under `jit` they are left out, and the sequence has `overflowed`.
        """
        k, counts = _checked_keys(checked(self), k, counts)
        v = arguments.shaped("v", arguments.array("v", v), k.shape, "that of k")
        tokens, capacity = k.shape[1], self.capacity
        if tokens > capacity and counts is None:
            raise ValueError(f"k has {tokens} tokens, but the cache's capacity is {capacity}; make a larger cache")
        if arguments.is_visible(self.lengths) and arguments.is_visible(counts):
            _refuse_overflow(np.asarray(self.lengths) + (tokens if counts is None else np.asarray(counts)), capacity)
        keys, values, lengths = _append(target_for("append", backend, self, k), self, k, v, counts)
        return type(self)(keys, values, lengths, self.format, self.centre)

    def dequantize(self, dtype: DTypeLike = BF16) -> tuple[jax.Array, jax.Array]:
        """Decodes the keys and the values to `[batch, capacity, kv_heads, width]`, with zeros past `lengths`."""
        return _dequantize(arguments.dtype("dtype", dtype), checked(self))

    def specs(self, batch: Hashable = None, heads: Hashable = None) -> PyTree:
        """Returns each leaf's `PartitionSpec`, for `shard_map`, given the mesh axes that split sequences and heads."""
        return jax.tree.map(lambda leaf: PartitionSpec(*(batch, heads)[: leaf.ndim]), self)


def checked(cache: object) -> KVCache:
    """JAX rebuilds a pytree from any leaves, and a kernel would read past those that do not fit each other."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass a KVCache, from jaxq.KVCache.empty")
    if len(shape := cache.shape) != 4:
        raise ValueError(f"cache has shape {shape}, but must be [batch, kv_heads, capacity, width]; pass one layer's")
    parts = ", ".join(map(_type_of, _types(shape, cache.format)))
    centre = "" if cache.centre is None else f"float32{[*shape[:2], shape[3]]}"
    rules = {"key_parts": parts, "value_parts": parts, "lengths": f"int32[{shape[0]}]", "centre": centre}
    for name, rule in rules.items():
        if (own := ", ".join(map(_type_of, jax.tree.leaves(getattr(cache, name))))) != rule:
            raise ValueError(f"cache.{name} holds {own}, but a {cache.format or 'bf16'} cache of {shape} needs {rule}")
    return cache


def labelled(cache: KVCache) -> dict[str, tuple[PyTree, str]]:
    """For `over_shards`. Every shard of the queries' heads needs a lone KV head."""
    labels, stored = "bh__" if cache.shape[1] > 1 else "b___", (cache.key_parts, cache.value_parts)
    return {"cache": (stored, labels), "lengths": (cache.lengths, "b"), "centre": (cache.centre, labels[:3])}


def clipped(counts: jax.Array | None, tokens: int) -> jax.Array | None:
    """Traced ones cannot be checked."""
    return None if counts is None else jnp.clip(counts.astype(np.int32), 0, tokens)


def _checked_keys(cache: KVCache, k: ArrayLike, counts: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
    (batch, heads, _, width), k = cache.shape, arguments.array("k", k)
    tokens = k.shape[1] if k.ndim > 1 else 1
    arguments.shaped("k", k, (batch, tokens, heads, width), "[batch, tokens, kv_heads, width]")
    return k, arguments.for_each_sequence("counts", counts, batch, 0, tokens)


def _types(shape: tuple[int, ...], name: str | None) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Of the keys' parts."""
    if (format := CACHE_FORMATS[name]) is None:
        return (jax.ShapeDtypeStruct(shape, F32 if name else np.int16),)
    codes = jax.ShapeDtypeStruct((*shape[:-1], shape[-1] // format.codes_per_byte), np.uint8)
    block_scales = [jax.ShapeDtypeStruct(format.scales_shape(shape), np.uint8)] if format.two_level else []
    return codes, *block_scales, jax.ShapeDtypeStruct((*shape[:-1], 1), F32)


def _type_of(leaf: jax.Array | jax.ShapeDtypeStruct) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"


def _refuse_overflow(lengths: np.ndarray, capacity: int) -> None:
    if lengths.max() > capacity:
        raise ValueError(
            f"sequence {lengths.argmax()} would have {lengths.max()} tokens, but the cache's capacity is {capacity}; "
            "make a larger cache"
        )


@functools.partial(jax.jit, static_argnums=0)
def _append(
    target: Target, cache: KVCache, k: jax.Array, v: jax.Array, counts: jax.Array | None
) -> tuple[Parts, Parts, jax.Array]:
    def shard(_: Axes, stored: PyTree, lengths: jax.Array, centre: PyTree, new: PyTree, counts: PyTree) -> PyTree:
        (keys, values), (k, v) = stored, new
        return target.run(
            reference.append, keys, values, lengths, centre, k, v, counts, format=CACHE_FORMATS[cache.format]
        )

    cache, k, v, counts = lax.stop_gradient((cache, k, v, clipped(counts, k.shape[1])))
    given = labelled(cache) | {"tokens": ((k, v), TOKENS), "counts": (counts, "b")}
    keys, values = over_shards(shard, given["cache"][1], target, **given)
    return keys, values, cache.lengths + (k.shape[1] if counts is None else counts)


@functools.partial(jax.jit, static_argnums=0)
def _dequantize(dtype: np.dtype, cache: KVCache) -> tuple[jax.Array, jax.Array]:
    def shard(_: Axes, stored: PyTree, lengths: jax.Array, centre: jax.Array | None) -> tuple[jax.Array, ...]:
        decode = functools.partial(reference.decode, lengths=lengths, format=CACHE_FORMATS[cache.format])
        return tuple(narrow(x, dtype).swapaxes(1, 2) for x in (decode(stored[0], centre=centre), decode(stored[1])))

    return over_shards(shard, TOKENS, None, **labelled(lax.stop_gradient(cache)))


@jax.jit
def _centre(cache: KVCache, k: jax.Array, counts: jax.Array | None) -> jax.Array:
    mean = lax.stop_gradient(reference.mean_key(k, clipped(counts, k.shape[1])))
    return jnp.where(cache.lengths[:, None, None] == 0, mean, 0 if cache.centre is None else cache.centre)
