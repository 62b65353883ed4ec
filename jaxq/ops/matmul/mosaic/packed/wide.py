"""`wgmma.py` for experts whose weights are in x's own 16-bit type, and so need no decoding."""

import jax

from jaxq.gpu.mosaic.fragments import QUAD, SWIZZLE_BYTES, swizzled_address
from jaxq.ops.matmul.mosaic.packed.wgmma import WgmmaMainloop


class WideMainloop(WgmmaMainloop):
    @property
    def gain(self) -> float:
        return 1.0

    def _w_addresses(self, stage: jax.Array, start: jax.Array) -> list[jax.Array]:
        byte = (start + self._per_register * self._in_quad) * self._x_bytes
        return [swizzled_address(self.w_smem, stage, row, byte) for row in self.w_rows]

    def _load(self, column: int) -> str:
        lines = []
        for index, a in enumerate(self._operand(column)):
            span, byte = divmod((column + index // 2 * QUAD * self._per_register) * self._x_bytes, SWIZZLE_BYTES)
            offset = span * self.tile.n * SWIZZLE_BYTES
            lines.append(f"xor.b32 address, $w{index % 2}, {byte}; ld.shared.b32 {a}, [address + {offset}];")
        return "\n".join(lines)

    def _decode(self, column: int) -> str:
        return ""
