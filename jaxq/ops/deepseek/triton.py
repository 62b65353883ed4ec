"""SwiGLU with the rounding of its result, and the Markov head, each in one pass."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import BF16, F32
from jaxq.gpu.triton.launch import launch, load, store
from jaxq.gpu.triton.ptx import primitives_for
from jaxq.gpu.triton.tile_map import Tiled, choose_tile, map_tiles
from jaxq.ops.deepseek import reference
from jaxq.ops.experts.reference import sort_keys
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel

_ROWS, _COLUMNS, _DEEPEST = 16, 64, 512


def swiglu_qdq(
    gate: jax.Array, up: jax.Array, route_weight: jax.Array | None, *, limit: float | None, device: Device
) -> jax.Array:
    rows, width = gate.shape
    shape = (1, rows, width)
    (hidden,) = map_tiles(
        lambda *tiles: [reference.swiglu_qdq(*tiles, limit=limit, primitives=primitives_for(device))],
        [Tiled(gate[None]), Tiled(up[None]), None if route_weight is None else Tiled(route_weight[None], (1, None))],
        [Tiled(jax.ShapeDtypeStruct(shape, BF16))],
        name="swiglu_qdq",
        shape=shape,
        tile=choose_tile(rows, width, (1, 32)),
        device=device,
    )
    return hidden[0]


def _cannot_run(
    _base: object, _prev: object, w1: jax.Array, w2: jax.Array, *_args: object, **_options: object
) -> str | None:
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


KERNELS = {reference.swiglu_qdq: Kernel(swiglu_qdq), reference.markov_logits: Kernel(markov_logits, _cannot_run)}
