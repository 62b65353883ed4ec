"""Layers of Llama-3-8B in plain JAX, without RoPE. `product(x, w)` is the caller's."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxq.formats.typing import PyTree

WIDTH, _HEAD, _KV_WIDTH, _INNER = 4096, 128, 1024, 14336
SHAPES = {  # As [in, out].
    **dict.fromkeys("qo", (WIDTH, WIDTH)),
    **dict.fromkeys("kv", (WIDTH, _KV_WIDTH)),
    **dict.fromkeys(("gate", "up"), (WIDTH, _INNER)),
    "down": (_INNER, WIDTH),
}

Layer = Mapping[str, PyTree]
Product = Callable[[jax.Array, PyTree], jax.Array]


def run(layers: Layer | Sequence[Layer], x: jax.Array, product: Product = jnp.matmul) -> jax.Array:
    """A list of layers is unrolled, and a stack of them is scanned."""
    if isinstance(layers, Mapping):
        return jax.lax.scan(lambda x, w: (_layer(w, x, product), None), x, layers)[0]
    for w in layers:
        x = _layer(w, x, product)
    return x


def _layer(w: Layer, x: jax.Array, product: Product) -> jax.Array:
    normed = _normed(x)
    q, k, v = (product(normed, w[name]).reshape(*x.shape[:2], -1, _HEAD) for name in "qkv")
    x += product(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), w["o"])
    normed = _normed(x)
    return x + product(jax.nn.silu(product(normed, w["gate"])) * product(normed, w["up"]), w["down"])


def _normed(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)
