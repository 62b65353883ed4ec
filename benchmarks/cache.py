"""One token's attention over a packed cache, against cuDNN's over the same tokens in bf16."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxq
import torch_bridge
from benchmarks.clock import Contestant, race
from benchmarks.measurement import ROUNDS, Copies, Row, randn, require

FP8, NVFP4, BF16, OTHERS = (f"decoding over a cache, {each}" for each in ("FP8", "NVFP4", "bf16", "other shapes"))
_GROUPS = {"fp8": FP8, "nvfp4": NVFP4, None: BF16}
# Sequences, tokens, heads, KV heads and width. The others are Llama-3-8B's early on, gpt-oss's and Qwen3-30B-A3B's.
_SHAPES = (32, 4096, 32, 8, 128), (1, 32768, 32, 8, 128)
_OTHER_SHAPES = (1, 1024, 32, 8, 128), (20, 5000, 64, 8, 64), (7, 16384, 32, 4, 128)

_ours = jax.jit(jaxq.cached_attention)
_cudnn = jax.jit(functools.partial(jax.nn.dot_product_attention, implementation="cudnn"))


def measure() -> Iterator[Row]:
    for shape in _SHAPES:
        yield from _measure(_GROUPS, *shape)
    for shape in _OTHER_SHAPES:
        yield from _measure({"fp8": OTHERS, "nvfp4": OTHERS}, *shape)


def _measure(
    groups: dict[str | None, str], batch: int, tokens: int, heads: int, kv_heads: int, width: int
) -> Iterator[Row]:
    tensors = randn(batch, 1, heads, width), *(randn(batch, tokens, kv_heads, width) for _ in "kv")
    (q, k, v), peer = map(torch_bridge.to_jax, tensors), Copies(*tensors).in_jax(_cudnn)
    for format, group in groups.items():
        cache = jaxq.KVCache.empty(batch, tokens, kv_heads, width, format).append(k, v)
        work = f"{format or 'bf16'}, {batch} x {tokens} tokens, {heads} heads on {kv_heads} of {width}"
        ours, want = _past_the_l2(q, cache), _cudnn(q, *cache.dequantize()).astype(jnp.float32)
        require(jnp.linalg.norm(ours() - want) < 0.01 * jnp.linalg.norm(want), work)
        times = race({"ours": ours, "peer": peer}, ROUNDS)
        yield Row(group, work, times["ours"], "cuDNN's bf16", times["peer"])


def _past_the_l2(q: jax.Array, cache: jaxq.KVCache) -> Contestant:
    leaves, structure = jax.tree.flatten(cache)
    return Copies(*map(torch_bridge.to_torch, leaves)).in_jax(lambda *own: _ours(q, jax.tree.unflatten(structure, own)))
