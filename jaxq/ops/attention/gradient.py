"""Attention's two passes on each device's shard, and the derivative that joins them.

Rounding counts as the identity. As Attn-QAT found (arXiv 2603.00040), training is stable only if the backward pass
rounds the probabilities as the forward one did, and takes the softmax term from an output of unrounded ones.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxq.formats.dtypes import F32
from jaxq.formats.minifloat import widen
from jaxq.formats.typing import PyTree
from jaxq.ops.attention import reference
from jaxq.ops.attention.keys import centre_and_least_scale
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.reference import LOG2_E, Operands, Rows, Softmax
from jaxq.ops.attention.rounding import Rounding
from jaxq.runtime.dispatch import Target
from jaxq.runtime.gradients import split_as, split_of, varying_alike
from jaxq.runtime.partitioning import Axes, over_shards

_TOKENS = "b_h_"
_SOFTMAX = Softmax(_TOKENS, "bh_", "bh_")  # type: ignore[arg-type]

Inputs = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]  # q, k, v and the sinks.


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target
    rounding: Rounding | None
    scale: float


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(settings: Settings, inputs: Inputs, mask: Mask) -> jax.Array:
    return _forward(settings, inputs, mask, keeps=False)[0]


def _forward(settings: Settings, inputs: Inputs, mask: Mask, *, keeps: bool) -> tuple[jax.Array, Softmax | None]:
    def shard(_: Axes, *values: PyTree) -> tuple[jax.Array, Softmax | None]:
        operands, mask, sinks = _prepared(settings, *values)
        return settings.target.run(
            reference.attend, operands, mask, sinks, rounding=settings.rounding, scale=settings.scale, keeps=keeps
        )

    return over_shards(shard, (_TOKENS, _SOFTMAX if keeps else None), settings.target, **_labelled(inputs, mask))


def _forward_and_keep(settings: Settings, inputs: Inputs, mask: Mask) -> tuple[jax.Array, PyTree]:
    out, softmax = _forward(settings, inputs, mask, keeps=True)
    return out, (inputs, mask, softmax)


def _backward(settings: Settings, kept: tuple[Inputs, Mask, Softmax], cotangent: jax.Array) -> tuple[Inputs, None]:
    inputs, mask, softmax = kept
    arguments = _labelled(inputs, mask)
    kv_labels = arguments["k"][1]

    def shard(axes: Axes, cotangent: jax.Array, softmax: Softmax, *values: PyTree) -> Inputs:
        operands, mask, sinks = _prepared(settings, *values)
        smooth, top, total = softmax
        delta = (smooth.astype(F32) * cotangent.astype(F32)).sum(-1).swapaxes(1, 2)
        rows = Rows(top, reference.weight_of(top, total, sinks), delta)
        dq, dk, dv = settings.target.run(
            reference.pull_back, operands, mask, rows, cotangent, rounding=settings.rounding, scale=settings.scale
        )
        if kv_labels != _TOKENS:
            dk, dv = axes.sum(dk, "h"), axes.sum(dv, "h")
        if sinks is None:
            return dq, dk, dv, None
        d_sinks = jnp.where(total == 0, 0, -delta / (1 + total * jnp.exp2(top - sinks)))
        if operands.centre is not None:
            dq -= (settings.scale * d_sinks.swapaxes(1, 2)[..., None] * _for_queries(operands)).astype(dq.dtype)
        return dq, dk, dv, axes.sum(d_sinks.sum((0, 2)), "b")

    results = _TOKENS, kv_labels, kv_labels, None if inputs[3] is None else "h"
    more = {"cotangent": (cotangent, _TOKENS), "softmax": (softmax, _SOFTMAX)}
    gradients = over_shards(shard, results, settings.target, **more, **arguments)
    return jax.tree.map(lambda gradient, x: split_as(gradient, split_of(x)), gradients, inputs), None


attend.defvjp(_forward_and_keep, _backward)


def _labelled(inputs: Inputs, mask: Mask) -> dict[str, tuple[PyTree, str]]:
    q, k, v, sinks = inputs
    kv = _TOKENS if k.shape[2] > 1 else "b___"  # Every shard of the heads needs a lone KV head.
    return {"q": (q, _TOKENS), "k": (k, kv), "v": (v, kv), "sinks": (sinks, "h"), "lengths": (mask, "b")}


def _prepared(
    settings: Settings, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None, mask: Mask
) -> tuple[Operands, Mask, jax.Array | None]:
    """Centring the keys lowers all of a query's scores alike, and its sink must follow them."""
    q, k, v = varying_alike((q, k, v, mask))[:3]
    is_centred = settings.rounding is not None and settings.rounding.on_fp8_cores
    operands = Operands(q, k, v, *centre_and_least_scale(k, mask.keys) if is_centred else ())
    if sinks is None:
        return operands, mask, None
    shift = (widen(q) * _for_queries(operands)).sum(-1) if is_centred else jnp.zeros_like(q[..., 0], F32)
    return operands, mask, ((sinks[None, None] - settings.scale * shift) * LOG2_E).swapaxes(1, 2)


def _for_queries(operands: Operands) -> jax.Array:
    """The centre, shaped to broadcast against q."""
    assert operands.centre is not None
    return jnp.repeat(operands.centre, operands.q.shape[2] // operands.k.shape[2], 1)[:, None]
