"""Two projections and SwiGLU. Neither its result nor the projections' gradients are ever stored wide."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import PyTree
from jaxq.runtime.gradients import split_as, split_of, varying_alike
from jaxq.training import shards
from jaxq.training.fused import producers
from jaxq.training.fused.casting import rounded_gradients, shared_input
from jaxq.training.gradient import linear, refuse_tangents
from jaxq.training.layer import Layer
from jaxq.training.passes import forward
from jaxq.training.rounded import SharedInput

Pair = tuple[jax.Array, jax.Array]  # For gate and up.


class _Static(NamedTuple):
    layer: Layer
    w_dtypes: tuple[np.dtype, ...]
    specs: tuple[jax.P, ...]  # Of x and both weights.


def swiglu(layer: Layer, x: SharedInput, weights: Pair) -> SharedInput:
    if not layer.recipe.on_fp8_cores:
        return SharedInput(_joined(*(linear(x, w, **layer.options) for w in weights)), None, layer.recipe)
    static = _Static(layer, tuple(w.dtype for w in weights), tuple(map(split_of, (x.values, *weights))))
    hidden, projected = _swiglu(static, *varying_alike((x, weights)))
    return shared_input(layer, hidden, producers.swiglu, projected)


def _joined(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Under differentiation, unlike the producer's, this sigmoid cannot overflow."""
    return (jax.nn.silu(gate.astype(F32)) * up.astype(F32)).astype(gate.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _swiglu(static: _Static, x: SharedInput, weights: Pair) -> tuple[jax.Array, Pair]:
    """The result, and the projections for its cast alone: no gradient flows back through those."""
    gate, up = (forward(x, w, wants=(False, False), **static.layer.options)[0] for w in weights)
    return _joined(gate, up), (gate, up)


def _forward(static: _Static, x: SharedInput, weights: Pair) -> tuple[tuple[jax.Array, Pair], PyTree]:
    refuse_tangents((x.values, weights))
    (gate, up), saved = zip(*(forward(x, w, **static.layer.options) for w in weights), strict=True)
    return (_joined(gate, up), (gate, up)), (saved, gate, up)


def _backward(static: _Static, residuals: PyTree, cotangents: tuple[jax.Array, Pair]) -> tuple[PyTree, PyTree]:
    (saved, gate, up), g, layer = residuals, cotangents[0], static.layer
    refuse_tangents(g)
    gradients = rounded_gradients(layer, producers.swiglu_gradients, (g, gate, up))
    each = zip(static.w_dtypes, saved, gradients, strict=True)
    dxs, dws, *_ = zip(*(shards.backward(layer, *own, [None] * 3, None) for own in each), strict=True)
    dx, d_gate, d_up = map(split_as, (dxs[0] + dxs[1], *dws), static.specs)
    return SharedInput(dx, None, layer.recipe), (d_gate, d_up)


_swiglu.defvjp(_forward, _backward)
