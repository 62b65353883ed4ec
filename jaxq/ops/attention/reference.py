"""Attention's two passes in jax.numpy. They take a tile of queries at a time, so memory is linear in the length.

Scores are in bits: a probability is `2 ** (score - top) / total`, where `top` is the least whole number that no score
of the row exceeds. Being whole, it moves no rounding, so both passes round alike in whatever order they meet the keys.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.typing import PyTree
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.rounding import TILE, Rounding, round_probabilities, round_tile
from jaxq.runtime.shapes import pad_to, round_up

LOG2_E = math.log2(math.e)
LEAST_TOP = -(2.0**100)  # That of a row with no keys. It is finite, so that a masked score less it is not NaN.

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Operands(NamedTuple):
    """Not yet rounded, and zero past each sequence's length.

    Attributes:
        q: [batch, queries, heads, width].
        k: [batch, keys, KV heads, width].
        v: The same.
        centre: None, or f32 [batch, KV heads, width], to subtract from the keys.
        least_scale: With a centre, f32 [batch, KV heads, 1]. All keys but outliers take it for their scale.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    centre: jax.Array | None = None
    least_scale: jax.Array | None = None


class Softmax(NamedTuple):
    """What the forward pass keeps for the backward one.

    Attributes:
        smooth: The output of unrounded probabilities.
        top: f32 [batch, heads, queries].
        total: The same shape: the sum over the keys, without a sink.
    """

    smooth: jax.Array
    top: jax.Array
    total: jax.Array


class Rows(NamedTuple):
    """What the backward pass knows of each query, in f32 [batch, heads, queries].

    Attributes:
        top: As in the forward pass.
        weight: `weight_of` its total.
        delta: The softmax term: the smooth output times the cotangent.
    """

    top: jax.Array
    weight: jax.Array
    delta: jax.Array


def weight_of(top: jax.Array, total: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """What makes probabilities of a row's powers."""
    return jnp.where(total == 0, 0, 1 / (total if sinks is None else total + jnp.exp2(sinks - top)))


def attend(
    operands: Operands, mask: Mask, sinks: jax.Array | None, *, rounding: Rounding | None, scale: float, keeps: bool
) -> tuple[jax.Array, Softmax | None]:
    """`sinks` are f32 [batch, heads, queries], in bits."""
    (q, k, v), like = _rounded(operands, rounding), operands.q

    def of_tile(tile: tuple[jax.Array, jax.Array, jax.Array | None]) -> tuple[jax.Array, Softmax | None]:
        number, q, sinks = tile
        scores = _scores(q, k, number, mask, scale)
        top = jnp.ceil(scores.max(-1, initial=LEAST_TOP))
        powers = jnp.exp2(scores - top[..., None])
        rounded, total = _rounded_powers(powers, rounding), powers.sum(-1)

        def output(p: jax.Array, total: jax.Array) -> jax.Array:
            return (_einsum("bhgqk,bhkd->bhgqd", p, v) * weight_of(top, total, sinks)[..., None]).astype(like.dtype)

        out = output(rounded, rounded.sum(-1) if rounding and rounding.on_fp8_cores else total)
        return out, Softmax(output(powers, total), top, total) if keeps else None

    tiles = jax.tree.map(lambda each: _in_tiles(each, k.shape[1]), (q, sinks))
    numbers = jnp.arange(len(tiles[0]), dtype=jnp.int32)
    out, kept = jax.tree.map(lambda each: _joined(each, like), lax.map(of_tile, (numbers, *tiles)))
    return out.swapaxes(1, 2), kept and kept._replace(smooth=kept.smooth.swapaxes(1, 2))


def pull_back(
    operands: Operands, mask: Mask, rows: Rows, cotangent: jax.Array, *, rounding: Rounding | None, scale: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of the rounded q, k and v. Only v's sees the rounding of the probabilities."""
    q, k, v = _rounded(operands, rounding)

    def add_tile(sums: tuple[jax.Array, jax.Array], tile: PyTree) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        number, q, d_out, rows = tile
        top, weight, delta = (each[..., None] for each in rows)
        powers = jnp.exp2(_scores(q, k, number, mask, scale) - top)
        d_scores = powers * weight * scale * (_einsum("bhgqd,bhkd->bhgqk", d_out, v) - delta)
        dk = _einsum("bhgqk,bhgqd->bhkd", d_scores, q)
        dv = _einsum("bhgqk,bhgqd->bhkd", _rounded_powers(powers, rounding) * weight, d_out)
        return (sums[0] + dk, sums[1] + dv), _einsum("bhgqk,bhkd->bhgqd", d_scores, k)

    tiles = jax.tree.map(lambda each: _in_tiles(each, k.shape[1]), (q, widen(cotangent).swapaxes(1, 2), rows))
    numbers = jnp.arange(len(tiles[0]), dtype=jnp.int32)
    (dk, dv), dq = lax.scan(add_tile, (jnp.zeros_like(k), jnp.zeros_like(v)), (numbers, *tiles))
    dq, dk, dv = (each.swapaxes(1, 2).astype(cotangent.dtype) for each in (_joined(dq, operands.q), dk, dv))
    return dq, dk, dv


def _rounded(operands: Operands, rounding: Rounding | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """In f32 [batch, heads, tokens, width]."""
    q, k, v = (widen(each).swapaxes(1, 2) for each in operands[:3])
    if operands.centre is not None:
        k -= operands.centre[:, :, None]
    if rounding is None:
        return q, k, v
    k = _round(k, rounding.qk, operands.least_scale)
    return _round(q, rounding.qk), k, _round(v, rounding.v, along_tokens=True)


def _round(
    x: jax.Array, format: Format, least_scale: jax.Array | None = None, *, along_tokens: bool = False
) -> jax.Array:
    def of_tile(tile: jax.Array, least: jax.Array | None) -> jax.Array:
        rounded = round_tile(tile.T if along_tokens else tile, least, format, F32, PORTABLE)
        return rounded.T if along_tokens else rounded

    batch, heads, tokens, width = x.shape
    padded = pad_to(x, (batch, heads, round_up(tokens, TILE), width))
    least = None if least_scale is None else jnp.repeat(least_scale, padded.shape[2] // TILE, 2).reshape(-1, 1, 1)
    return jax.vmap(of_tile)(padded.reshape(-1, TILE, width), least).reshape(padded.shape)[:, :, :tokens]


def _rounded_powers(powers: jax.Array, rounding: Rounding | None) -> jax.Array:
    return powers if rounding is None else round_probabilities(powers, rounding.p, F32, PORTABLE)


def _scores(q: jax.Array, k: jax.Array, number: jax.Array, mask: Mask, scale: float) -> jax.Array:
    """Of a tile of queries: [batch, KV heads, group, queries, keys]."""
    queries = number * q.shape[3] + lax.broadcasted_iota(jnp.int32, (1, 1, 1, q.shape[3], 1), 3)
    keys = lax.broadcasted_iota(jnp.int32, (1, 1, 1, 1, k.shape[2]), 4)
    start, stop = jax.tree.map(lambda each: each.reshape(-1, 1, 1, 1, 1), mask).keys_of(queries, queries)
    scores = _einsum("bhgqd,bhkd->bhgqk", q, k) * (scale * LOG2_E)
    return jnp.where((start <= keys) & (keys < stop), scores, -jnp.inf)


def _in_tiles(x: jax.Array, kv_heads: int) -> jax.Array:
    """[batch, heads, queries, ...] to [tiles, batch, KV heads, group, queries, ...]."""
    batch, heads, queries, *rest = x.shape
    height = min(TILE, queries)
    padded = pad_to(x, (batch, heads, round_up(queries, height), *rest))
    return jnp.moveaxis(padded.reshape(batch, kv_heads, heads // kv_heads, -1, height, *rest), 3, 0)


def _joined(tiles: jax.Array, q: jax.Array) -> jax.Array:
    """The inverse."""
    batch, queries, heads, _ = q.shape
    return jnp.moveaxis(tiles, 0, 3).reshape(batch, heads, -1, *tiles.shape[5:])[:, :, :queries]
