"""The quantizers' kernels, as functions of tiles."""

from jaxq.gpu.tile_map import TileMap, on_tiles
from jaxq.ops.quantize import reference
from jaxq.ops.quantize.tiled import amax, blocks, cast
from jaxq.runtime.kernel import Kernel, Kernels


def kernels(kind: type[TileMap]) -> Kernels:
    return {
        reference.amax: Kernel(on_tiles(kind, amax.amax)),
        reference.outer_scale: Kernel(on_tiles(kind, amax.outer_scale)),
        reference.quantize: Kernel(on_tiles(kind, blocks.quantize), blocks.cannot_run),
        reference.dequantize: Kernel(on_tiles(kind, blocks.dequantize), blocks.cannot_run),
        reference.fake_quantize: Kernel(on_tiles(kind, blocks.fake_quantize), blocks.cannot_run),
        reference.maxima: Kernel(on_tiles(kind, cast.maxima)),
        reference.cast: Kernel(on_tiles(kind, cast.cast), cast.cannot_run),
        reference.produced_maxima: Kernel(on_tiles(kind, cast.produced_maxima)),
        reference.produced_cast: Kernel(on_tiles(kind, cast.produced_cast), cast.cannot_run),
    }
