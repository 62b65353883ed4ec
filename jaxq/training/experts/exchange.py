"""Expert parallelism: tokens go to the devices that hold their experts, and their results come back.

Each device has room for every token of every other, so none is dropped. A token travels once to each device, however
many of its experts are there.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.ops.quantize.api import dequantize, quantize_on
from jaxq.runtime.dispatch import Target
from jaxq.runtime.gradients import varying_alike

Layer = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # Of tokens, their slots' keys, and their weights.


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Over these mesh axes. Tokens and the gradients of their results travel in these formats, or else as they are."""

    target: Target
    names: tuple[Hashable, ...]
    activation: Format | None
    gradient: Format | None

    def around(self, layer: Layer, experts: int, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        """`layer` has this device's `experts`. The int32 ids count on through the devices, and may be out of range."""
        keys = ids[None] - experts * jnp.arange(lax.axis_size(self.names), dtype=jnp.int32)[:, None, None]
        is_there = (keys >= 0) & (keys < experts)
        keys, weights = (self._swapped(jnp.where(is_there, *each)) for each in ((keys, experts), (weights[None], 0)))
        is_sent = is_there.any(2, keepdims=True)
        return _collect(self, layer(_dispatch(self, x, is_sent), keys, weights), is_sent)

    def sent(self, x: jax.Array, is_sent: jax.Array, format: Format | None) -> jax.Array:
        """[T, H] to the [devices * T, H] that arrive here."""

        def send(part: jax.Array) -> jax.Array:
            bits = lax.bitcast_convert_type(part, np.uint8) if part.dtype.itemsize == 1 else part  # XLA may widen FP8.
            arrived = self._swapped(jnp.where(is_sent, bits[None], jnp.zeros((), bits.dtype)))
            return lax.bitcast_convert_type(arrived, part.dtype)

        if format is None:
            return send(x)
        target = self.target.beside_a_product()
        arrived = jax.tree.map(send, quantize_on(target, format, None, x, None, None))
        return varying_alike((dequantize(arrived, x.dtype, backend=target.backend), x))[0]  # Even with no tokens.

    def returned(self, y: jax.Array) -> jax.Array:
        """The other way, unrounded. A token's parts are added in f32."""
        devices = lax.axis_size(self.names)
        parts = lax.all_to_all(y.reshape(devices, len(y) // devices, y.shape[1]), self.names, 0, 0)
        return parts.sum(0, F32).astype(y.dtype)

    def _swapped(self, for_each_device: jax.Array) -> jax.Array:
        return lax.collapse(lax.all_to_all(for_each_device, self.names, 0, 0), 0, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatch(exchange: Exchange, x: jax.Array, is_sent: jax.Array) -> jax.Array:
    return exchange.sent(x, is_sent, exchange.activation)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _collect(exchange: Exchange, y: jax.Array, _is_sent: jax.Array) -> jax.Array:
    return exchange.returned(y)


_dispatch.defvjp(
    lambda exchange, x, is_sent: (_dispatch(exchange, x, is_sent), None),
    lambda exchange, _, g: (exchange.returned(g), None),
)
_collect.defvjp(
    lambda exchange, y, is_sent: (exchange.returned(y), is_sent),
    lambda exchange, is_sent, g: (exchange.sent(g, is_sent, exchange.gradient), None),
)
