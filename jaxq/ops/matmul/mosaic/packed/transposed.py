"""`wgmma.py` for a w whose codes are stored as [K, N], as they are for the gradient in x.

A register of the A operand holds two neighbours along K, which now lie in two rows of codes, under two scales. A
thread's two rows of w are neighbours in memory, and a warp's sixteen lie in one block.
"""

import jax
import jax.numpy as jnp

from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import QUAD, swizzled_address
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.ptx import WARP
from jaxq.ops.matmul.mosaic.packed.mainloop import Scales
from jaxq.ops.matmul.mosaic.packed.wgmma import WgmmaMainloop

_WARP_K = 2 * WARP  # Of which a warp's threads load the scales together, a pair each.


class TransposedMainloop(WgmmaMainloop):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._swapped, self.w_rows = jnp.int32(0), (self.fragment.column, self.fragment.column + 1)

    def load_scales(self, starts: list[jax.Array], k: jax.Array) -> list[jax.Array]:
        if not starts or self._has_divisors:
            return super().load_scales(starts, k)
        scales_gmem = self.w.block_scales
        first = k * self.tile.k + self._slice * self._depth + 2 * (ptx.thread_index() & (WARP - 1))
        places = (jnp.minimum(first + offset, scales_gmem.shape[2] - 2) for offset in range(0, self._depth, _WARP_K))
        return [ptx.load_bits(scales_gmem, starts[0] + place, 2) for place in places]

    def decode_scales(self, loaded: list[jax.Array]) -> Scales:
        if self._has_divisors:
            return super().decode_scales(loaded)
        pairs = {f"scales{index}": self.decoder.pair_of_scales(each) for index, each in enumerate(loaded)}
        return pairs | {"in_quad": self._in_quad}

    def _w_addresses(self, stage: jax.Array, start: jax.Array) -> list[jax.Array]:
        byte = divide(self.w_rows[0], int(self.w.codes_per_byte))
        return [swizzled_address(self.w_smem, stage, start + 2 * self._in_quad + row, byte) for row in (0, 1)]

    def _load(self, column: int) -> str:
        """The swizzle repeats every eight rows."""
        bits, width = 16 // int(self.w.codes_per_byte), self.w_smem.shape[-1]
        return "\n".join(
            f"ld.shared.u{bits} {a}, [$w{index % 2} + {(column + index // 2 * 8) * width}];"
            for index, a in enumerate(self._operand(column))
        )

    def _decode(self, column: int) -> str:
        registers, lines = self._operand(column), []
        for half, (first, second) in enumerate((registers[:2], registers[2:])):
            lines.append(
                f"prmt.b32 {second}, {first}, {second}, {0x5140 if int(self.w.codes_per_byte) == 1 else 0x5410};"
            )
            lines += [self.decoder.pair(first, second, 0), self.decoder.pair(second, second, 1)]
            if self.w.block_scales is None:
                continue
            if not self._has_divisors:
                number, offset = divmod(column, _WARP_K)
                lines.append(
                    f"add.s32 address, $in_quad, {offset // 2 + QUAD * half}; "
                    f"shfl.sync.idx.b32 scales, $scales{number}, address, {WARP - 1}, -1;"
                )
            lines += [self.decoder.multiply(each, "scales") for each in (first, second)]
        return "\n".join(lines)
