"""DeepSeek's ops in Mosaic GPU."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.simt import Cta, Layout, Tile, Window, mma
from jaxq.gpu.mosaic.tile_map import MosaicTileMap
from jaxq.gpu.tile_map import on_tiles
from jaxq.ops.deepseek import reference, tiled
from jaxq.ops.experts.reference import sort_keys
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel

_COLUMNS = 64


def markov_logits(
    base: jax.Array,
    prev: jax.Array,
    w1: jax.Array,
    w2: jax.Array,
    cache: tuple[jax.Array, jax.Array] | None,
    *,
    device: Device,
) -> jax.Array:
    """The tensor cores take w2 and the embeddings straight from global memory."""
    (batch, width), (vocabulary, rank) = base.shape, w1.shape
    rows, depth = 8 if batch <= 8 else 16, max(mma.DEPTH, pl.next_power_of_2(rank))
    head_layout, embedding_layout, sums_layout = mma.layouts(_COLUMNS, rows, depth)
    down = pl.cdiv(batch, rows)

    def kernel(cta: Cta, program: jax.Array, refs: PyTree, outs: Sequence[Ref]) -> None:
        base_gmem, prev_gmem, w1_gmem, w2_gmem, cache_gmem = refs
        across, top = split(program, down)
        top, left = top * rows, across * _COLUMNS

        def element(ref: Ref, index: jax.Array) -> jax.Array:
            return simt.load(cta, Window(ref, column=index), Layout(())).scalar

        def slot_of(token: jax.Array) -> jax.Array:
            slot = element(cache_gmem[0], jnp.clip(token, 0, vocabulary - 1))
            return jnp.where((token >= 0) & (token < vocabulary), slot, np.int32(-1))

        def each_row(layout: Layout) -> list[tuple[jax.Array, jax.Array]]:
            """The token of each of this thread's rows, and its slot in the cache, or -1."""
            indices = (jnp.minimum(top + row, batch - 1) for row in simt.own_indices(cta, layout.axes[0]))
            tokens = [element(prev_gmem, index) for index in indices]
            return [(each, jnp.int32(-1) if cache is None else slot_of(each)) for each in tokens]

        def gathered(ref: Ref, layout: Layout, sources: list[jax.Array], left: jax.Array | int) -> Tile:
            """Zeros for a row that is out of range."""
            windows = [
                Window(ref, row, left, ((row >= 0) & (row < ref.shape[0])).astype(np.int32), ref.shape[1] - left)
                for row in sources
            ]
            return simt.load_rows(cta, windows, layout)

        needed, own = width - left, each_row(embedding_layout)
        if cache is not None:  # w2 is not read if every row is cached.
            slots = Tile.of_scalars(cta, Layout(embedding_layout.axes[:1]), [slot for _, slot in own])
            needed = jnp.where(simt.apply(cta, lambda slots: jnp.max(-slots), slots).scalar > 0, needed, np.int32(0))
        head = simt.load(cta, Window(w2_gmem, left, 0, needed, rank if rank < depth else None), head_layout)
        sums = mma.multiply(head, gathered(w1_gmem, embedding_layout, [token for token, _ in own], 0))
        bias = simt.apply(cta, jnp.transpose, sums)
        if cache is not None:
            own_slots = [jnp.minimum(slot, len(cache[1]) - 1) for _, slot in each_row(bias.layout)]
            slots = Tile.of_scalars(cta, Layout((bias.layout.axes[0], ())), own_slots)
            cached = gathered(cache_gmem[1], bias.layout, own_slots, left)
            bias = simt.apply(cta, lambda slots, *both: jnp.where(slots >= 0, *both), slots, cached, bias)
        window = Window(base_gmem, top, left, batch - top, width - left)
        logits = simt.apply(cta, jnp.add, simt.load(cta, window, sums_layout.transposed()), bias)
        simt.store(window._replace(ref=outs[0]), logits)

    if prev.dtype != np.int32:
        prev = sort_keys(prev, vocabulary)
    inputs, out = (base, prev, w1, w2, cache and tuple(cache)), jax.ShapeDtypeStruct(base.shape, F32)
    programs = down * pl.cdiv(width, _COLUMNS)
    return simt.launch(kernel, inputs, [out], name="markov_logits", programs=programs, device=device)[0]


KERNELS = simt.on_any_card(
    {
        reference.swiglu_qdq: Kernel(on_tiles(MosaicTileMap, tiled.swiglu_qdq)),
        reference.markov_logits: Kernel(markov_logits, tiled.cannot_run_markov_logits),
    }
)
