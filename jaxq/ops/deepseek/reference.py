"""DeepSeek V4.1's activation, and its Markov head: a low-rank bias on the logits, from the previous token."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.ops.experts.activation import gated
from jaxq.ops.experts.reference import sort_keys
from jaxq.ops.experts.variants import VARIANTS


def swiglu_qdq(
    gate: jax.Array,
    up: jax.Array,
    route_weight: jax.Array | None,
    *,
    limit: float | None,
    primitives: Primitives = PORTABLE,
) -> jax.Array:
    """[rows, width] twice and f32 [rows, 1] to bf16 [rows, width], in DeepSeek's order of operations."""
    return gated(gate, up, route_weight, VARIANTS["deepseek_v41"]._replace(limit=limit), BF16, primitives)[0]


def markov_logits(
    base: jax.Array, prev: jax.Array, w1: jax.Array, w2: jax.Array, cache: tuple[jax.Array, jax.Array] | None
) -> jax.Array:
    """f32 [B, Vr], with [B], [V, rank] and [Vr, rank]. A token that is out of range adds nothing."""
    tokens, wide = sort_keys(prev, len(w1)), w2.astype(F32)
    bias = lax.map(lambda embedding: _row(wide, embedding), w1.at[tokens].get(mode="fill", fill_value=0))
    if cache is not None:
        slots = cache[0].at[tokens].get(mode="fill", fill_value=-1)
        bias = jnp.where(slots[:, None] >= 0, cache[1].at[slots].get(mode="clip"), bias)
    return base + bias


@jax.custom_batching.sequential_vmap
def _row(w2: jax.Array, embedding: jax.Array) -> jax.Array:
    """One at a time, and behind barriers, so that the order of a sum cannot depend on the batch."""
    embedding = lax.optimization_barrier(embedding).astype(F32)
    return lax.optimization_barrier(jnp.matmul(w2, embedding, precision=lax.Precision.HIGHEST))
