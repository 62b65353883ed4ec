"""The cache's two steps in jax.numpy.

Keys are stored as `Parts`, and so are values: the codes, any block scales, and any f32 scales, each of them
[batch, heads, capacity, bytes or values]. FP8 and bf16 are held as integers, since XLA on a CPU would convert a whole
array of them to write one token.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import blocks, scales
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.quantize import reference as quantize

Parts = tuple[jax.Array, ...]


def round_tokens(x: jax.Array, format: Format | None, primitives: Primitives) -> Parts:
    """A row has an f32 scale of its own, so that it depends on no other."""
    if format is None:
        return (lax.bitcast_convert_type(x.astype(BF16), np.int16),)
    outer = scales.f32_scale(scales.amax(primitives.widen(x), (-1,), finite_only=format.two_level), format, primitives)
    narrow = blocks.quantize(x, outer, None, format, primitives)[: 1 + format.two_level]
    return *(lax.bitcast_convert_type(each, np.uint8) for each in narrow), outer


def viewed(parts: Parts, format: Format | None) -> Operand:
    """In their own types."""
    if format is None:
        return parts[0] if parts[0].dtype == F32 else parts[0].view(BF16)
    codes, block_scales = parts[0].view(format.codes_dtype), parts[1].view(format.scale_dtype)
    return QArray(codes, block_scales, parts[2][..., 0] if format.two_level else None, format)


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
) -> tuple[Parts, Parts]:
    """Leaves out the tokens that are past a sequence's count, or past the capacity."""
    k = k if centre is None else PORTABLE.widen(k) - centre[:, None]
    sequence, token = jnp.indices(k.shape[:2], np.int32)
    places = lengths[:, None] + token
    if counts is not None:
        places = jnp.where(token < counts[:, None], places, -1)

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[sequence, :, places].set(new, mode="drop", wrap_negative_indices=False)

    def stored(x: jax.Array) -> Parts:
        return (PORTABLE.widen(x),) if keys[0].dtype == F32 else round_tokens(x, format, PORTABLE)

    return jax.tree.map(write, (keys, values), (stored(k), stored(v)))


def mean_key(k: jax.Array, counts: jax.Array | None) -> jax.Array:
    """Of each sequence's real tokens, or zeros."""
    counts = jnp.full(len(k), k.shape[1], np.int32) if counts is None else counts
    is_real = jnp.arange(k.shape[1], dtype=np.int32)[None] < counts[:, None]
    return jnp.where(is_real[..., None, None], k.astype(F32), 0).sum(1) / counts.clip(1).astype(F32)[:, None, None]


def sinks_for(q: jax.Array, sinks: jax.Array, centre: jax.Array, scale: float) -> jax.Array:
    """[batch, tokens, heads]. The centre is missing from all of a query's scores, so it must be from its sink too."""
    centre = centre.repeat(q.shape[2] // centre.shape[1], 1)
    return sinks.astype(F32)[None, None] - scale * (q.astype(F32) * centre[:, None]).sum(-1)


def decode(parts: Parts, lengths: jax.Array, format: Format | None, centre: jax.Array | None = None) -> jax.Array:
    """In f32, with zeros past each sequence's end, where there may be anything."""
    stored = viewed(parts, format)
    if isinstance(stored, QArray):
        stored = quantize.dequantize(*quantize.parts(stored), format=stored.format, dtype=F32)
    stored = stored.astype(F32) if centre is None else stored.astype(F32) + centre[:, :, None]
    is_stored = lax.broadcasted_iota(np.int32, stored.shape, 2) < lengths[:, None, None, None]
    return jnp.where(is_stored, stored, 0)


def attend(
    q: jax.Array,
    keys: Parts,
    values: Parts,
    lengths: jax.Array,
    counts: jax.Array | None,
    sinks: jax.Array | None,
    *,
    format: Format | None,
    scale: float,
    window: int | None,
) -> jax.Array:
    """The first `counts` queries of a sequence are its last tokens. Each also sees `window` tokens before itself.

    `sinks` are [heads], or [batch, tokens, heads].
    """
    (batch, tokens, _, width), (_, heads, capacity, _) = q.shape, keys[0].shape
    grouped = q.astype(F32).reshape(batch, tokens, heads, q.shape[2] // heads, width)
    _, _, _, query, key = jnp.indices((1, 1, 1, tokens, capacity), np.int32, sparse=True)
    length = lengths.reshape(batch, 1, 1, 1, 1)
    count = tokens if counts is None else counts.reshape(length.shape)
    distance = length - count + query - key
    is_seen = (query < count) & (distance >= 0) & (distance <= (capacity if window is None else window))

    k, v = (decode(each, lengths, format) for each in (keys, values))
    scores = scale * jnp.einsum("bthgd,bhsd->bhgts", grouped, k, precision="highest")
    scores = jnp.where(is_seen, scores, -np.inf)
    sink = jnp.broadcast_to(np.float32(-np.inf) if sinks is None else sinks.astype(F32), q.shape[:3])
    sink = jnp.moveaxis(sink.reshape(*grouped.shape[:4], 1), 1, 3)
    top = jnp.maximum(scores.max(-1, keepdims=True, initial=np.finfo(F32).min), sink)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink - top)
    weights /= jnp.where(length > capacity, np.nan, jnp.where(total == 0, 1, total))
    out = jnp.einsum("bhgts,bhsd->bthgd", weights, v, precision="highest")
    return out.reshape(q.shape).astype(q.dtype)
