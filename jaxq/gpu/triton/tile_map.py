"""The tile map in Pallas Triton."""

from collections.abc import Callable, Sequence

import jax
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.typing import AnyArray
from jaxq.gpu.tile_map import Grid, Tiled
from jaxq.gpu.triton.launch import inside, launch, load, store
from jaxq.gpu.triton.ptx import primitives_for
from jaxq.runtime.device import Device
from jaxq.runtime.padding import WITHIN_EXTENT, Extent


class TritonTileMap:
    def __init__(self, device: Device) -> None:
        self._device, self.primitives = device, primitives_for(device)

    def __call__(
        self,
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[Tiled | None],
        outputs: Sequence[Tiled],
        grid: Grid,
        *,
        name: str,
        unless: jax.Array | None = None,
        extent: Extent | None = None,
    ) -> list[jax.Array]:
        def kernel(unless_ref: Ref, rows_ref: Ref, *refs: Ref) -> None:
            program = pl.program_id(0)

            def mask(operand: Tiled) -> jax.Array | None:
                rows = rows_ref[0] if extent and operand is inputs[0] else operand.sides[0]
                return inside(grid.block_shape(operand), grid.block_index(operand, program), (rows, operand.sides[1]))

            @pl.when(True if unless_ref is None else ~(unless_ref[0] > 0))
            def _() -> None:
                tiles = [operand and load(ref, mask(operand)) for operand, ref in zip(inputs, refs, strict=False)]
                for operand, ref, value in zip(outputs, refs[len(inputs) :], function(*tiles), strict=True):
                    store(ref, value, mask(operand), "evict_first" if grid.evicts_first else None)

        return launch(
            kernel,
            [
                None if unless is None else (unless.reshape(1), pl.BlockSpec()),
                None if extent is None else (extent.length, pl.BlockSpec()),
                *(None if operand is None else _blocked(operand, grid) for operand in inputs),
            ],
            [_blocked(operand, grid) for operand in outputs],
            name=name + WITHIN_EXTENT if extent else name,
            grid=(grid.programs, grid.shape[0]),
            device=self._device,
            warps=grid.warps,
        )


def _blocked(operand: Tiled, grid: Grid) -> tuple[AnyArray, pl.BlockSpec]:
    (height, width), member = grid.block_shape(operand), () if operand.member is None else (operand.member,)

    def index(program: jax.Array, layer: jax.Array) -> tuple[jax.Array | int, ...]:
        down, across = grid.block_index(operand, program)
        return layer if operand.array.shape[0] > 1 else 0, down, *member, across

    return operand.array, pl.BlockSpec((None, height, *[None] * len(member), width), index)
