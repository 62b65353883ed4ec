"""A warp's instructions on pairs of 16-bit floats, each pair in one register. `fragments.py` draws `mma`'s layouts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import E4M3, F16, F32
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import QUAD
from jaxq.gpu.mosaic.ptx import I32, WARP, vector_of
from jaxq.gpu.mosaic.simt.cta import Cta
from jaxq.gpu.mosaic.simt.interpreted import InterpretedCta

_QUADS = WARP // QUAD


class Warp:
    def __init__(self, cta: Cta) -> None:
        self.cta = cta

    def select_bytes(self, low: jax.Array, high: jax.Array, selector: int) -> jax.Array:
        """Each nibble of `selector` is the number of one of their eight bytes."""
        return ptx.elementwise(f"prmt.b32 $0, $1, $2, {selector};", low, high)

    def widen_e4m3(self, words: jax.Array, half: int) -> jax.Array:
        """The two bytes in half 0 or 1, as f16."""
        code = f"{{ .reg .b16 half<2>; mov.b32 {{half0, half1}}, $1; cvt.rn.f16x2.e4m3x2 $0, half{half}; }}"
        return ptx.elementwise(code, words)

    def multiply_f16(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return ptx.elementwise("mul.rn.f16x2 $0, $1, $2;", a, b)

    def transpose(self, pairs: jax.Array) -> jax.Array:
        """Each register is an 8x8 matrix, of which a quad has a row."""
        return ptx.elementwise("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pairs)

    def mma(self, a: jax.Array, b: jax.Array, sums: jax.Array, dtype: np.dtype) -> jax.Array:
        """`sums + a @ b.T` in f32, where b has 8 rows.

        A thread's registers are [rows, pairs] of a, [pairs] of b and [rows, 2] of the sums. Its rows are 8 apart.
        """
        pairs, name, lines = self.cta.count(b), ptx.NAMES[dtype], []
        for pair, row in itertools.product(range(0, pairs, 2), range(0, self.cta.count(sums) // 2, 2)):
            own = vector_of(f"$sums[{2 * row + index}]" for index in range(4))
            left = vector_of(f"$a[{(row + half) * pairs + pair + step}]" for step in (0, 1) for half in (0, 1))
            right = vector_of(f"$b[{pair + step}]" for step in (0, 1))
            lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {own}, {left}, {right}, {own};")
        operands = {"sums": ptx.as_fragment(sums), "a": ptx.as_fragment(a), "b": ptx.as_fragment(b)}
        return ptx.run("\n".join(lines), {"sums": sums}, **operands)[0]


class InterpretedWarp(Warp):
    cta: InterpretedCta

    def select_bytes(self, low: jax.Array, high: jax.Array, selector: int) -> jax.Array:
        eight = jnp.hstack([lax.bitcast_convert_type(each, np.uint8) for each in (low, high)])
        return lax.bitcast_convert_type(eight[:, np.array([selector >> 4 * byte & 7 for byte in range(4)])], I32)

    def widen_e4m3(self, words: jax.Array, half: int) -> jax.Array:
        low, high = self.cta.widen_pairs(words >> 16 * half, E4M3)
        return self.cta.narrow_pairs(low, high, F16)

    def multiply_f16(self, a: jax.Array, b: jax.Array) -> jax.Array:
        low, high = (_values(a, F16) * _values(b, F16)).T
        return self.cta.narrow_pairs(low, high, F16)

    def transpose(self, pairs: jax.Array) -> jax.Array:
        halves = lax.bitcast_convert_type(self.cta.of_all_threads(pairs), np.uint16)
        halves = halves.reshape(-1, QUAD, 2, QUAD, len(pairs), 2).transpose(0, 3, 5, 1, 4, 2)
        return lax.bitcast_convert_type(halves, I32).reshape(self.cta.threads, -1)[self.cta.thread]

    def mma(self, a: jax.Array, b: jax.Array, sums: jax.Array, dtype: np.dtype) -> jax.Array:
        lanes = self.cta.threads // WARP, _QUADS, QUAD
        left, right = (_values(self.cta.of_all_threads(each), dtype) for each in (a, b))
        left, right = left.reshape(*lanes, -1, 2 * len(b)), right.reshape(*lanes, -1)
        products = jnp.einsum("wgtrk,wntk->wgrn", left, right).reshape(*lanes[:2], -1, QUAD, 2)
        return sums + products.swapaxes(2, 3).reshape(self.cta.threads, -1)[self.cta.thread]


def warp_of(cta: Cta) -> Warp:
    return InterpretedWarp(cta) if isinstance(cta, InterpretedCta) else Warp(cta)


def _values(pairs: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(lax.bitcast_convert_type(pairs, np.uint16), dtype).astype(F32)
