"""Rounds new keys and values, and writes them into the cache in place."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.ptx import THREADS
from jaxq.gpu.mosaic.simt import Cta, Layout, Window
from jaxq.ops.attention.cache.mosaic.operands import scalar_at
from jaxq.ops.attention.cache.reference import Parts, round_tokens
from jaxq.runtime.device import Device

_RUN = 8  # The values that a thread has of k, and of v.


def append(
    keys: Parts,
    values: Parts,
    lengths: jax.Array,
    centre: jax.Array | None,
    k: jax.Array,
    v: jax.Array,
    counts: jax.Array | None,
    *,
    format: Format | None,
    device: Device,
) -> tuple[Parts, Parts]:
    """A CTA has a few tokens of one head."""
    (batch, tokens, heads, width), capacity = k.shape, keys[0].shape[2]
    height = THREADS * _RUN // width
    tiles, layout = pl.cdiv(tokens, height), Layout.strided((height, width), THREADS, _RUN)

    def round_both(k: jax.Array, v: jax.Array, centre: jax.Array | None) -> list[jax.Array]:
        k = k if centre is None else k.astype(F32) - centre[None]
        return [part for x in (k, v) for part in round_tokens(x, format, simt.primitives_for(device))]

    def kernel(cta: Cta, program: jax.Array, refs: PyTree, outs: Sequence[Ref]) -> None:
        (lengths_gmem, counts_gmem, centre_gmem, *new_gmem), (stream, tile) = refs, split(program, tiles)
        (sequence, head), first = split(stream, heads), tile * height
        source = sequence * tokens + first, head * width, tokens - first
        new = [simt.load(cta, Window(ref, *source), layout) for ref in new_gmem]
        centre = None if centre_gmem is None else simt.load(cta, Window(centre_gmem, stream), Layout(layout.axes[1:]))
        length = scalar_at(cta, lengths_gmem, sequence)
        count = tokens if counts_gmem is None else scalar_at(cta, counts_gmem, sequence)
        kept = jnp.where(length < 0, length, jnp.minimum(count, capacity - length) - first)
        for ref, part in zip(outs, simt.apply(cta, round_both, *new, centre), strict=True):
            simt.store(Window(ref, stream * capacity + length + first, height=kept), part)

    inputs = lengths, counts, centre, *(each.reshape(batch * tokens, heads * width) for each in (k, v))
    written = simt.launch(
        kernel, inputs, [*keys, *values], name="append", programs=batch * heads * tiles, device=device, uses_pdl=True
    )
    return tuple(written[: len(keys)]), tuple(written[len(keys) :])
