"""Loads a warp's keys and values from global memory, and decodes them in registers into A operands of `mma`.

A sum does not care in which order its terms come, so a thread takes whatever it can load at once. Below, g is its quad
and t its place in that.

    operand  rows    summed over  a thread's tokens  and its runs of up to 16 bytes
    K        tokens  the width    g + 8i             t + 4j
    V.T      width   tokens       2t + 8i, and next  g + 8j

Codes become f16, which holds them exactly, NVFP4's with their block scales. A token's f32 scale is left to the softmax.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Ref

from jaxq.formats.dtypes import BF16, F16
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.simt import REGISTER, Cta, Layout, Tile, Window
from jaxq.gpu.mosaic.simt.layout import LANE_BITS, Places, bits
from jaxq.gpu.mosaic.simt.warp import warp_of

G: Places = 4, 3, 2
T: Places = 1, 0
_RUN_BITS = 128
_SIGNS, _SIZES = np.uint32(0x80808080).view(np.int32), np.int32(0x1C1C1C1C)


def scalar_at(cta: Cta, ref: Ref, index: jax.Array) -> jax.Array:
    return simt.load(cta, Window(ref, column=index), Layout(((),))).scalar


class Loaded(NamedTuple):
    """A thread's part of some keys or values. `scales` are [tokens, 1], placed as the keys' tokens are."""

    words: jax.Array
    block_scales: jax.Array | None
    scales: Tile | None


class Operands:
    """Each of a CTA's warps has `height` tokens at a time."""

    def __init__(self, cta: Cta, format: Format | None, width: int, height: int) -> None:
        self._cta, self._warp, self._bits = cta, warp_of(cta), format.codes.bits if format else 16
        self._eights, self._format = height // 8, format
        self.dtype = F16 if format else BF16
        self.unit = 2.0**6 if self._bits == 4 else 1.0  # A value is what it is decoded to, times this.
        self.warps: Places = tuple(reversed(range(LANE_BITS, bits(cta.threads))))
        eights = self.warps + (REGISTER,) * bits(self._eights)
        self.key_layout = Layout((eights + G, self._runs(width, T)))
        self.value_layout = Layout(((*eights, *T, REGISTER), self._runs(width, G)))

    def load(self, refs: Sequence[Ref], layout: Layout, row: jax.Array, count: jax.Array) -> Loaded:
        """Tokens past `count` are zeros."""
        (tokens, columns), (codes, *scales) = layout.axes, (Window(ref, row, height=count) for ref in refs)

        def of(window: Window) -> Layout:
            return Layout((tokens, columns[: bits(window.ref.shape[-1])]))

        return Loaded(
            simt.load_words(self._cta, codes, of(codes)),
            simt.load(self._cta, scales[0], of(scales[0])).registers if len(scales) == 2 else None,
            simt.load(self._cta, scales[-1], Layout((self.key_layout.axes[0], ()))) if scales else None,
        )

    def keys(self, loaded: Loaded) -> jax.Array:
        scales = None if loaded.block_scales is None else loaded.block_scales * 0x101
        return self._decode(loaded.words, scales)

    def in_the_keys_order(self, registers: jax.Array) -> jax.Array:
        """A thread's part of a query. Of 4-bit codes, those that are two apart make a pair."""
        order = np.arange(self._cta.count(registers)).reshape(-1, 2, 2)
        return self._taken(registers, order.swapaxes(1, 2) if self._bits == 4 else order)

    def values(self, loaded: Loaded) -> jax.Array:
        """A pair is two tokens, so their codes are first interleaved."""
        selectors = (0x5140, 0x7362) if self._format else (0x5410, 0x7632)
        first, second = self._of_each_token(loaded.words)
        words, scales = self._interleaved([self._warp.select_bytes(first, second, each) for each in selectors]), None
        if loaded.block_scales is not None:
            first, second = self._of_each_token(loaded.block_scales)
            scales = first | second << 8
        pairs = self._decode(words, scales)
        return self._taken(pairs, np.arange(self._cta.count(pairs)).reshape(self._eights, -1).T)

    def _runs(self, width: int, lanes: Places) -> Places:
        own = bits(width) - len(lanes)
        run = min(own, bits(_RUN_BITS // self._bits))
        return (REGISTER,) * (own - run) + lanes + (REGISTER,) * run

    def _decode(self, words: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        """Each register of `block_scales` has those of a pair."""
        if self._format is None:
            return words
        # An E2M1 code's bits, in their places in E4M3, are its value divided by the unit.
        fp8 = [(each & _SIGNS) | ((each >> 2) & _SIZES) for each in (words << 4, words)] if self._bits == 4 else [words]
        pairs = self._interleaved([self._warp.widen_e4m3(each, half) for half in (0, 1) for each in fp8])
        if block_scales is None:
            return pairs
        blocks = self._cta.count(block_scales)
        owners = np.arange(blocks).repeat(self._cta.count(pairs) // blocks)
        return self._warp.multiply_f16(pairs, self._taken(self._warp.widen_e4m3(block_scales, 0), owners))

    def _of_each_token(self, registers: jax.Array) -> list[jax.Array]:
        numbers = np.arange(self._cta.count(registers)).reshape(self._eights, 2, -1)
        return [self._taken(registers, numbers[:, token]) for token in (0, 1)]

    def _interleaved(self, parts: Sequence[jax.Array]) -> jax.Array:
        numbers = np.arange(len(parts) * self._cta.count(parts[0])).reshape(len(parts), -1)
        return self._cta.take(parts, numbers.T.ravel().tolist())

    def _taken(self, registers: jax.Array, numbers: np.ndarray) -> jax.Array:
        return self._cta.take([registers], numbers.ravel().tolist())
