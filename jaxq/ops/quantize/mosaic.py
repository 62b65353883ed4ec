"""The quantizers in Mosaic GPU."""

from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.tile_map import MosaicTileMap
from jaxq.ops.quantize import tiled

KERNELS = simt.on_any_card(tiled.kernels(MosaicTileMap))
