"""`MmaMainloop` for rows that it rounds to FP8 itself, which saves a launch or two.

Each CTA rounds all of x while its first stages of w arrive, and keeps the codes in shared memory, as bf16. A row there
is padded with zeros to whole stages. Run r of 16 bytes in row i lies at place r ^ (r // 8 % 2) ^ (i % 2 * 2), so that
two quads' loads meet in no bank.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats import scales
from jaxq.formats.bits import infinity_to_nan, magnitude
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue import Epilogue, RegisterEpilogue
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.ptx import THREADS, WARP
from jaxq.gpu.mosaic.scheduler import TileScheduler
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mma import WARPGROUP_K, MmaMainloop
from jaxq.ops.matmul.product import Product
from jaxq.runtime.shapes import round_up

MOST_VALUES = 2**14  # In shared memory. With more, a kernel of their own rounds them sooner than every CTA could.
_RUN = 8  # The values that a thread takes at once.
_RUN_BYTES = _RUN * BF16.itemsize
_BARRIER = 15  # The last, since the bands take theirs from the first.
_WORDS = "{word0, word1, word2, word3}"


def resident_shape(m: int, k: int) -> tuple[int, int]:
    """An `mma`'s rows of x are a fixed distance from the first's, so all must exist."""
    return pl.next_power_of_2(m), round_up(k, WARPGROUP_K * (1 + (k > 4 * WARPGROUP_K)))


class CastingMainloop(MmaMainloop):
    def __post_init__(self) -> None:
        super().__post_init__()
        act_format = self.product.fusion.act_format
        assert act_format
        self._act_format, self._m = act_format, self.product.sizes[0]
        self._warp, self._lane = split(self.warpgroup * THREADS + ptx.thread_index(), WARP)
        self._x_pitch = self.x_smem.shape[1] * BF16.itemsize
        with jax.named_scope("cast"):
            self._for_each_run(self._copy)
            self._scale = self._scale_of_lanes_row()
            self._for_each_run(self._round)
            self._sync()

    @classmethod
    def scratch_types(cls, scheduler: TileScheduler, product: Product, out_dtype: np.dtype) -> tuple[PyTree, ...]:
        m, _, k = product.sizes
        return *super().scratch_types(scheduler, product, out_dtype), plgpu.SMEM(resident_shape(m, k), BF16)

    @property
    def x_smem(self) -> Ref:
        return self.scratch[1]

    def epilogue(self, out_gmem: Ref) -> Epilogue:
        row_scales = [self._scale_of(self.fragment.row + row) for row in self.fragment.rows]
        return self._epilogue(RegisterEpilogue, out_gmem, fragment=self.fragment, row_scales=row_scales)

    def _x_address(self, stage: jax.Array, k: jax.Array) -> jax.Array:
        return self._address(jnp.minimum(self._quad, self._m - 1), divide(k * self.tile.k + self._start, _RUN))

    def _address(self, row: jax.Array, run: jax.Array) -> jax.Array:
        place = run ^ ((run >> 3) & 1) ^ ((row & 1) << 1)
        return ptx.shared_address(self.x_smem) + row * self._x_pitch + place * _RUN_BYTES

    def _for_each_run(self, body: Callable[[jax.Array, jax.Array], None]) -> None:
        """Given its row and its number there. A thread has the same runs each time, and a warp's share a row."""
        in_row = self.x_smem.shape[1] // (_RUN * WARP)

        @pl.loop(self._warp, np.int32(self._m * in_row), step=self.tile.warpgroups * THREADS // WARP)
        def _(index: jax.Array) -> None:
            row, first = split(index, in_row)
            body(row, first * WARP + self._lane)

    def _copy(self, row: jax.Array, run: jax.Array) -> None:
        runs, rows = self.product.sizes[2] // _RUN, self.pipeline.scheduler.rows
        ptx.run(
            f""".reg .b64 source; cvta.to.global.u64 source, $x; mad.wide.u32 source, $index, {_RUN_BYTES}, source;
            cp.async.cg.shared.global [$target], [source], {_RUN_BYTES}, $size;""",
            {},
            x=self.product.x.values,
            index=jnp.minimum(row, rows - 1) * runs + jnp.minimum(run, runs - 1),
            target=self._address(row, run),
            size=jnp.where((run < runs) & (row < rows), np.int32(_RUN_BYTES), np.int32(0)),
        )

    def _values(self, row: jax.Array, run: jax.Array) -> jax.Array:
        name = ptx.NAMES[self.product.x.values.dtype]
        code = f".reg .b32 word<4>; .reg .b16 low, high; cp.async.wait_all; ld.shared.v4.b32 {_WORDS}, [$address];"
        for index in range(_RUN // 2):
            code += f"""mov.b32 {{low, high}}, word{index};
            cvt.f32.{name} $values[{2 * index}], low; cvt.f32.{name} $values[{2 * index + 1}], high;"""
        return ptx.run(code, {"values": ptx.fragment_like(_RUN, F32)}, address=self._address(row, run))[0]

    def _scale_of_lanes_row(self) -> jax.Array:
        """As a fragment of one register, since Mosaic cannot bitcast a scalar."""
        if (fixed := self.product.fusion.act_scale) is not None:
            return scales.fixed_scale(ptx.take([ptx.as_f32(ptx.load_bits(fixed, jnp.int32(0)), F32)], [0]))

        def amax_address(row: jax.Array) -> jax.Array:  # Where the warps will leave their sums.
            return ptx.shared_address(self.scratch[0]) + row * (0 if self._act_format.per_tensor else F32.itemsize)

        def measure(row: jax.Array, run: jax.Array) -> None:
            maxima = "".join(f"max.s32 top, top, $sizes[{index}];" for index in range(_RUN))
            code = f""".reg .b32 top; .reg .pred first; mov.b32 top, 0; {maxima} redux.sync.max.s32 top, top, -1;
            setp.eq.s32 first, $lane, 0; @first red.shared.max.s32 [$amax], top;"""
            ptx.run(code, {}, sizes=magnitude(self._values(row, run)), lane=self._lane, amax=amax_address(row))

        ptx.run("st.shared.b32 [$amax], 0;", {}, amax=amax_address(self._lane))
        self._sync()
        self._for_each_run(measure)
        self._sync()
        amax = ptx.scalar("ld.shared.b32 $result, [$amax];", amax=amax_address(self._lane))
        return scales.f32_scale(ptx.take([amax], [0]), self._act_format, ptx.PRIMITIVES)

    def _scale_of(self, row: jax.Array) -> jax.Array:
        code = f"shfl.sync.idx.b32 $result, $scale[0], $row, {WARP - 1}, -1;"
        return ptx.scalar(code, F32, scale=self._scale, row=row)

    def _round(self, row: jax.Array, run: jax.Array) -> None:
        # A fixed scale has not seen the values, so it cannot carry their infinities.
        values, is_fixed = self._values(row, run), self.product.fusion.act_scale is not None
        values = infinity_to_nan(values) if is_fixed else values
        scaled = ptx.PRIMITIVES.divide_by_scale(values, ptx.take([self._scale_of(row)], [0] * _RUN), bounded=is_fixed)
        name, decoder = ptx.NAMES[self._act_format.element], decode.Decoder(self._act_format, BF16)
        code = decode.REGISTERS + ".reg .b32 word<4>; .reg .b16 codes;"
        for index in range(_RUN // 2):
            code += f"""cvt.rn.satfinite.{name}x2.f32 codes, $scaled[{2 * index + 1}], $scaled[{2 * index}];
            cvt.u32.u16 word{index}, codes; {decoder.pair(f"word{index}", f"word{index}", 0)}"""
        ptx.run(code + f"st.shared.v4.b32 [$address], {_WORDS};", {}, scaled=scaled, address=self._address(row, run))

    def _sync(self) -> None:
        ptx.run(f"bar.sync {_BARRIER}, {self.tile.warpgroups * THREADS};", {})
