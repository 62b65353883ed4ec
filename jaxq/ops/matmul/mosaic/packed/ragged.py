"""Experts' weight gradients: the packed kernel again, where each member of a batch sums over its own range of K."""

import dataclasses

import jax

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.mosaic.epilogue.registers import COLUMN_MULTIPLE
from jaxq.gpu.mosaic.scheduler import RaggedScheduler
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M, Tiling
from jaxq.ops.matmul.mosaic.packed import linear, operands
from jaxq.ops.matmul.mosaic.packed.fp8_blocks import Fp8BlocksMainloop
from jaxq.ops.matmul.mosaic.packed.interpreted import InterpretedMainloop
from jaxq.ops.matmul.mosaic.packed.kernel import matmul
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop
from jaxq.ops.matmul.mosaic.packed.wgmma import WgmmaMainloop
from jaxq.ops.matmul.mosaic.packed.wide import WideMainloop
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import round_up


def cannot_run(left: Operand, _right: Operand, _bounds: jax.Array, *, device: Device) -> str | None:
    return linear.cannot_pack(left.shape[1], device)


def ragged_linear(left: Operand, right: Operand, bounds: jax.Array, *, device: Device) -> jax.Array:
    product = linear.product_of(left, right, None, None)
    (m, n, k), tile = product.sizes, Tiling(256, K_BLOCK, 2, K_BLOCK if product.x.format else K_BLOCK // 2)
    mainloop: type[Mainloop] = WideMainloop
    if isinstance(right, QArray):
        mainloop = Fp8BlocksMainloop if product.x.format else WgmmaMainloop
    columns = round_up(n, COLUMN_MULTIPLE)
    if device.interprets:
        tile = dataclasses.replace(tile, m=WGMMA_M, warpgroups=1)
        product, mainloop, columns = operands.in_whole_tiles(product, tile), InterpretedMainloop, round_up(n, tile.n)
    scheduler = RaggedScheduler(
        m, columns, k, tile, device.sm_count, len(bounds) - 1, bounds=bounds * (K_BLOCK // tile.k)
    )
    return matmul(product, mainloop, scheduler, F32, device.interprets)[..., :n].swapaxes(0, 1)
