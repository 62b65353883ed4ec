"""A decoder's layer. Each part is a pytree, and activations are [batch, tokens, hidden]."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.models.config import Config
from jaxq.models.rope import Angles
from jaxq.ops.attention import attention
from jaxq.ops.attention.cache import KVCache, cached_attention
from jaxq.ops.experts import Experts, moe
from jaxq.ops.matmul import linear, swiglu_linear

Adapter = Callable[[jax.Array], jax.Array]  # A pytree too. From a module's input to what is added to its result.

_STATIC = {"static": True}


def rms_norm(x: jax.Array, weight: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(np.float32)
    wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * lax.broadcast_to_rank(weight.astype(np.float32), x.ndim)).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """`name` is the checkpoint's, within its layer. The weight is [out, in]."""

    name: str = dataclasses.field(metadata=_STATIC)
    weight: jax.Array | QArray
    bias: jax.Array | None = None
    act_format: Format | None = dataclasses.field(default=None, metadata=_STATIC)
    act_scale: jax.Array | None = None
    adapters: tuple[Adapter, ...] = ()

    def __call__(self, x: jax.Array, residual: jax.Array | None = None, dtype: np.dtype | None = None) -> jax.Array:
        return _adapted(self.product(x, residual, dtype), self.adapters, x)

    def product(self, x: jax.Array, residual: jax.Array | None, dtype: np.dtype | None) -> jax.Array:
        return linear(
            x,
            self.weight,
            self.bias,
            act_format=self.act_format,
            act_scale=self.act_scale,
            residual=residual,
            out_dtype=dtype,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """`qkv` has one projection if the three could be fused."""

    qkv: tuple[Linear, ...]
    out: Linear
    head_norms: tuple[jax.Array, jax.Array] | None
    sinks: jax.Array | None
    window: int | None = dataclasses.field(metadata=_STATIC)

    def heads(self, config: Config, x: jax.Array, angles: Angles) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values."""
        parts = [each(x).reshape(*x.shape[:2], -1, config.width) for each in self.qkv]
        q, k, v = parts if len(parts) > 1 else jnp.split(parts[0], [config.heads, config.heads + config.kv_heads], 2)
        if self.head_norms:
            q, k = rms_norm(q, self.head_norms[0], config.epsilon), rms_norm(k, self.head_norms[1], config.epsilon)
        return angles.rotate(q), angles.rotate(k), v

    def attend(
        self, config: Config, x: jax.Array, angles: Angles, cache: KVCache | None, counts: jax.Array | None
    ) -> tuple[jax.Array, KVCache | None]:
        """The heads' results side by side, and the cache with x's tokens."""
        q, k, v = self.heads(config, x, angles)
        window = (self.window - 1, 0) if self.window else None
        if cache is None:
            y = attention(
                q, k, v, format=config.attention_format, is_causal=True, local_window_size=window, sinks=self.sinks
            )
        else:
            if cache.centre is not None and x.shape[1] > 1:
                cache = cache.centred_on(k, counts)
            cache = cache.append(k, v, counts)
            y = cached_attention(q, cache, local_window_size=window, query_seq_lengths=counts, sinks=self.sinks)
        return y.reshape(*x.shape[:2], -1), cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mlp:
    """`gate_up` has one projection if the two could be fused."""

    gate_up: tuple[Linear, ...]
    down: Linear

    def __call__(self, _config: Config, x: jax.Array, residual: jax.Array) -> jax.Array:
        first, *others = self.gate_up
        if others or first.adapters:
            gate, up = (first(x), others[0](x)) if others else jnp.split(first(x), 2, -1)
            hidden = (jax.nn.silu(gate.astype(np.float32)) * up.astype(np.float32)).astype(x.dtype)
        else:
            hidden = swiglu_linear(x, first.weight, first.bias, act_format=first.act_format, act_scale=first.act_scale)
        return self.down(hidden, residual)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    router: Linear
    experts: Experts
    adapters: tuple[Adapter, ...] = ()
    name: str = dataclasses.field(default="mlp.experts", metadata=_STATIC)

    def route(self, config: Config, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their weights. `jaxq.route` takes no packed router, and always renormalizes."""
        logits = self.router(x, dtype=np.dtype(np.float32))
        best, ids = lax.top_k(logits, config.top_k)
        return ids, jnp.exp(best - jax.nn.logsumexp(best if config.renormalizes else logits, -1, keepdims=True))

    def __call__(self, config: Config, x: jax.Array, residual: jax.Array) -> jax.Array:
        return residual + _adapted(moe(x, self.experts, *self.route(config, x)), self.adapters, x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    attention_norm: jax.Array
    attention: Attention
    mlp_norm: jax.Array
    mlp: Mlp | Mixture

    def __call__(
        self,
        config: Config,
        x: jax.Array,
        angles: Angles,
        cache: KVCache | None = None,
        counts: jax.Array | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        y, cache = self.attention.attend(
            config, rms_norm(x, self.attention_norm, config.epsilon), angles, cache, counts
        )
        x = self.attention.out(y, residual=x)
        return self.mlp(config, rms_norm(x, self.mlp_norm, config.epsilon), residual=x), cache

    def modules(self) -> dict[str, Linear | Mixture]:
        """In the order in which they run."""
        return {each.name: each for each in jax.tree.leaves(self, _is_module) if _is_module(each)}

    def with_modules(self, modules: Mapping[str, Linear | Mixture]) -> "Layer":
        return jax.tree.map(
            lambda each: modules.get(each.name, each) if _is_module(each) else each, self, is_leaf=_is_module
        )


def _is_module(node: object) -> bool:
    return isinstance(node, Linear | Mixture)


def _adapted(y: jax.Array, adapters: tuple[Adapter, ...], x: jax.Array) -> jax.Array:
    for adapter in adapters:
        if (change := adapter(x)).shape not in ((), y.shape):
            raise ValueError(f"an adapter gives shape {change.shape}, but its module's result has {y.shape}")
        y += change.astype(y.dtype)
    return y
