"""The unrounded ops, whose derivatives `straight_through` gives to the rounded ones."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.dtypes import F32
from jaxq.ops.experts.reference import sort_keys


def smooth_markov_logits(base: jax.Array, prev: jax.Array, w1: jax.Array, w2: jax.Array) -> jax.Array:
    embeddings = w1.at[sort_keys(prev, len(w1))].get(mode="fill", fill_value=0)
    return base + jnp.matmul(embeddings.astype(F32), w2.astype(F32).T, precision=lax.Precision.HIGHEST)
