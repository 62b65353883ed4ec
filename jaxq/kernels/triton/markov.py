"""The Markov head, in one pass over its second matrix. Tiles have one shape, so no row depends on its batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats.format import BF16, F32
from jaxq.kernels.device import Device
from jaxq.kernels.triton.launch import launch, load, store
from jaxq.reference.moe import sort_keys

_ROWS, _COLUMNS, _DEEPEST = 16, 64, 512


def cannot_run(_base: Any, _prev: Any, w1: jax.Array, w2: jax.Array, *_args: Any, **_options: Any) -> str | None:
    fits = w1.dtype == w2.dtype == BF16 and w1.shape[1] <= _DEEPEST
    return None if fits else f"needs bf16 matrices of rank {_DEEPEST} or less"


def markov_logits(
    base: jax.Array,
    prev: jax.Array,
    w1: jax.Array,
    w2: jax.Array,
    cache: tuple[jax.Array, jax.Array] | None,
    *,
    device: Device,
) -> jax.Array:
    (batch, width), (vocabulary, rank) = base.shape, w1.shape
    depth = max(16, pl.next_power_of_2(rank))

    def kernel(base_ref: Any, prev_ref: Any, w1_ref: Any, w2_ref: Any, slots_ref: Any, rows_ref: Any, out: Any) -> None:
        rows, columns = (
            pl.program_id(axis) * size + jnp.arange(size, dtype=jnp.int32)
            for axis, size in enumerate((_ROWS, _COLUMNS))
        )
        inner = jnp.arange(depth, dtype=jnp.int32)[None, :]
        inside = (rows < batch)[:, None] & (columns < width)[None, :]
        tokens = sort_keys(prev_ref[jnp.minimum(rows, batch - 1)], vocabulary)
        is_token, tokens = tokens < vocabulary, jnp.minimum(tokens, vocabulary - 1)

        def compute() -> jax.Array:
            head = load(w2_ref.at[columns[:, None], inner], (columns < width)[:, None] & (inner < rank))
            embeddings = load(w1_ref.at[tokens[:, None], inner], inner < rank)
            sums = lax.dot_general(embeddings, head, (((1,), (1,)), ((), ())), preferred_element_type=F32)
            return jnp.where(is_token[:, None], sums, np.float32(0))  # Or Triton would start the sum from `base`.

        if slots_ref is None:
            bias = compute()
        else:
            slots = jnp.where(is_token, jnp.minimum(slots_ref[tokens], rows_ref.shape[0] - 1), -1)[:, None]
            cached = load(rows_ref.at[slots, columns[None, :]], inside & (slots >= 0))
            bias = lax.cond(slots.min() >= 0, lambda: cached, lambda: jnp.where(slots >= 0, cached, compute()))
        store(out, load(base_ref, inside) + bias, inside)

    tile = pl.BlockSpec((_ROWS, _COLUMNS), lambda i, j: (i, j))
    whole = [None if each is None else (each, pl.BlockSpec()) for each in (prev, w1, w2, *(cache or (None, None)))]
    return launch(
        kernel,
        [(base, tile), *whole],
        [(jax.ShapeDtypeStruct(base.shape, F32), tile)],
        name="markov_logits",
        grid=(pl.cdiv(batch, _ROWS), pl.cdiv(width, _COLUMNS)),
        device=device,
    )[0]
