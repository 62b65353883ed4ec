"""DeepSeek's ops in Pallas Triton."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.gpu.tile_map import on_tiles
from jaxq.gpu.triton.launch import launch, load, store
from jaxq.gpu.triton.tile_map import TritonTileMap
from jaxq.ops.deepseek import reference, tiled
from jaxq.ops.experts.reference import sort_keys
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel

_ROWS, _COLUMNS = 16, 64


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

    def kernel(base_ref: Ref, prev_ref: Ref, w1_ref: Ref, w2_ref: Ref, slots_ref: Ref, rows_ref: Ref, out: Ref) -> None:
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


KERNELS = {
    reference.swiglu_qdq: Kernel(on_tiles(TritonTileMap, tiled.swiglu_qdq)),
    reference.markov_logits: Kernel(markov_logits, tiled.cannot_run_markov_logits),
}
