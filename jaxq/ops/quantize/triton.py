"""The quantizers in Pallas Triton."""

from jaxq.gpu.triton.tile_map import TritonTileMap
from jaxq.ops.quantize import tiled

KERNELS = tiled.kernels(TritonTileMap)
