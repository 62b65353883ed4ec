"""A persistent, warp-specialized pipeline over the tiles of a product.

One warpgroup copies operands into a ring of stages, and the others multiply them. The ring does not
drain between tiles, as `plgpu.emit_pipeline_warp_specialized`'s would, so loads overlap each epilogue.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.gpu.mosaic.scheduler import BLOCK_AXIS, CLUSTER_AXIS, Place, Schedule
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.runtime import private_jax

_WARPGROUP_AXIS = "warpgroup"
_SHARED_MEMORY = 227 * 1024 - 512  # Less the barriers.
_MOST_STAGES = 16
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}  # Of the loader and of each other warpgroup, by their number.

# Pallas need add no barriers: where a thread both reads and writes a piece of shared memory, its PTX has its own.
COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Warpgroup, unsafe_no_auto_barriers=True
)

Copy = tuple[str, Any, Any]  # "x" or "w", global memory, and where in a stage it goes.


def stages_beside(other_bytes: int, stage_bytes: int) -> int:
    stages = (_SHARED_MEMORY - other_bytes) // stage_bytes
    assert stages > 1, "the tile is too large for shared memory"
    return min(stages, _MOST_STAGES)


@dataclasses.dataclass(frozen=True)
class Ring:
    """Stages of x and w in shared memory, each with a barrier for "filled" and one for "drained"."""

    x: Any
    w: Any
    filled: Any
    drained: Any

    @staticmethod
    def barriers(tile: Tiling, stages: int, copies: int) -> tuple[Any, Any]:
        filled = plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
        if tile.shared is None:
            return filled, plgpu.Barrier(num_arrivals=tile.warpgroups, num_barriers=stages)
        return filled, plgpu.ClusterBarrier(
            collective_axes=(CLUSTER_AXIS,), num_arrivals=tile.warpgroups, num_barriers=stages
        )

    def slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, np.int32(self.x.shape[0]))

    def acquire(self, step: jax.Array) -> tuple[Any, Any]:
        """Waits for a step's x and w."""
        slot = self.slot(step)
        plgpu.barrier_wait(self.filled.at[slot])
        return self.x.at[slot], self.w.at[slot]

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.drained.at[self.slot(step)])

    def fill(self, schedule: Schedule, copies: Callable[[Place, jax.Array, Any, Any], Sequence[Copy]]) -> None:
        """The loading warpgroup's whole job. `copies` takes a tile, its step, and the two stages."""
        tile, stages = schedule.tile, self.x.shape[0]

        @pl.loop(np.int32(0), schedule.turns())
        def _(turn: jax.Array) -> None:
            place = schedule.place(turn)

            @pl.loop(np.int32(0), np.int32(schedule.steps))
            def _(step: jax.Array) -> None:
                number = turn * schedule.steps + step
                slot = self.slot(number)
                pl.when(number >= stages)(lambda: plgpu.barrier_wait(self.drained.at[slot]))
                for name, source, target in copies(place, step, self.x.at[slot], self.w.at[slot]):
                    axes = CLUSTER_AXIS if tile.shared == name else None
                    plgpu.copy_gmem_to_smem(source, target, self.filled.at[slot], collective_axes=axes)

        # A block must outlive its neighbour's last arrivals on its barriers.
        @pl.loop(np.int32(0), jnp.minimum(schedule.turns() * schedule.steps, stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(self.drained.at[slot])


def specialize(tile: Tiling, load: Callable[[], None], compute: Callable[[jax.Array], None]) -> None:
    """Runs `load` in the last warpgroup, which gives up its registers, and `compute(its number)` in each other."""
    group = lax.axis_index(_WARPGROUP_AXIS)
    registers = _REGISTERS.get(tile.warpgroups)

    @pl.when(group == tile.warpgroups)
    def _() -> None:
        if registers:
            plgpu.set_max_registers(registers[0], action="decrease")
        load()

    @pl.when(group < tile.warpgroups)
    def _() -> None:
        if registers:
            plgpu.set_max_registers(registers[1], action="increase")
        compute(group)


def launch(
    kernel: Callable[..., None], schedule: Schedule, out: Any, scratch: Any, *, name: str, interpret: bool
) -> Callable[..., jax.Array]:
    tile = schedule.tile
    cluster: dict[str, Any] = {"cluster": (math.prod(tile.cluster),), "cluster_names": (CLUSTER_AXIS,)}
    return plgpu.kernel(
        kernel,
        out_type=out,
        scratch_types=scratch,
        grid=(schedule.clusters,),
        grid_names=(BLOCK_AXIS,),
        num_threads=tile.warpgroups + 1,
        thread_name=_WARPGROUP_AXIS,
        kernel_name=f"jaxq_{name}",
        compiler_params=COMPILER_PARAMS,
        interpret=private_jax.mosaic_interpreter() if interpret else None,
        **(cluster if tile.shared else {}),
    )
