"""The persistent, warp-specialized pipeline that feeds every tensor-core kernel.

The producer warpgroup has TMA load any number of operands into a ring of stages in shared memory, and the consumer
warpgroups multiply them. The ring does not drain between tiles, as `plgpu.emit_pipeline_warp_specialized`'s would, so
loads overlap each epilogue.

It uses programmatic dependent launch (PDL): a kernel starts while the one before it ends, and waits for that one only
before it first touches global memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES, swizzle
from jaxq.gpu.mosaic.indices import Index
from jaxq.gpu.mosaic.scheduler import CLUSTER_AXIS, GRID_AXIS, TileScheduler, WorkTile
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.runtime import private_jax
from jaxq.runtime.kernel import PDL_PREFIX
from jaxq.runtime.shapes import round_up

Carry = TypeVar("Carry")
Inputs = TypeVar("Inputs")  # A pytree: of arrays outside the kernel, and of refs to global memory inside.

_WARPGROUP_AXIS = "warpgroup"
_SMEM_BYTES = 227 * 1024 - 512  # Less the barriers.
_SMEM_ALIGNMENT = 1024
_MOST_STAGES = 16
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}  # Of the producer and of each consumer, by the latter's number.

# Pallas need add no barriers: where a thread both reads and writes a piece of shared memory, its PTX has its own.
COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Warpgroup, unsafe_no_auto_barriers=True
)


class Staged(NamedTuple):
    """What a stage holds of one operand, how that is tiled and swizzled, and how many TMA loads fill it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    transforms: tuple[plgpu.Transform, ...] = ()
    loads: int = 1

    @classmethod
    def in_spans(cls, rows: int, length: int, dtype: np.dtype, *, is_swizzled: bool = True) -> Self:
        """A matrix as [spans, rows, a span], where a span is at most the swizzle's width and takes one load."""
        span = min(length, SWIZZLE_BYTES // dtype.itemsize)
        shape = length // span, rows, span
        return cls(shape, dtype, swizzle(shape, dtype) if is_swizzled else (), loads=shape[0])


class Load(NamedTuple):
    """One TMA load. With `multicast`, every CTA of the cluster asks for the same one.

    Several may fill the same place, if exactly one's `condition` holds.
    """

    gmem: Ref
    smem: Ref
    multicast: bool = False
    condition: jax.Array | bool = True


@dataclasses.dataclass(frozen=True)
class Turn:
    """A CTA's work on one tile. A step is one stage of it, and steps are counted on from turn to turn."""

    scheduler: TileScheduler
    number: jax.Array
    work: WorkTile
    k_range: tuple[Index, Index]
    first_step: jax.Array

    @functools.cached_property
    def next_work(self) -> WorkTile:
        """Looked up once, where it is first asked for, which must not be inside a loop."""
        return self.scheduler.work(self.number + 1)

    @property
    def steps(self) -> tuple[jax.Array, jax.Array]:
        return self.first_step, self.step(self.k_range[1])

    def step(self, k: Index) -> jax.Array:
        return self.first_step + (k - self.k_range[0])


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The ring, inside a kernel.

    Attributes:
        scheduler: Says which tiles pass through.
        smem: [stages, ...] for each operand.
        full: For each stage, the barrier at which TMA arrives.
        empty: For each stage, the barrier at which the consumers arrive.
    """

    scheduler: TileScheduler
    smem: Sequence[Ref]
    full: Ref
    empty: Ref

    def for_each_tile(self, body: Callable[[Turn, Carry], Carry], start: Callable[[WorkTile], Carry]) -> jax.Array:
        """Folds `body` over this CTA's turns, from `start(its first tile)`. Returns the number of steps."""

        def take_turn(number: jax.Array, state: tuple[WorkTile, jax.Array, Carry]) -> tuple[WorkTile, jax.Array, Carry]:
            work, first_step, carry = state
            turn = Turn(
                self.scheduler, number, self.scheduler.with_alignment(work), self.scheduler.k_range(work), first_step
            )
            carry = body(turn, carry)
            return turn.next_work, turn.steps[1], carry

        first = self.scheduler.work(jnp.int32(0))
        return lax.fori_loop(np.int32(0), self.scheduler.turns(), take_turn, (first, jnp.int32(0), start(first)))[1]

    def stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, np.int32(self.smem[0].shape[0]))

    def wait(self, step: jax.Array) -> list[Ref]:
        """Each operand's stage, once it is full."""
        stage = self.stage(step)
        plgpu.barrier_wait(self.full.at[stage])
        return [each.at[stage] for each in self.smem]

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.empty.at[self.stage(step)])

    def produce(self, loads: Callable[[WorkTile, jax.Array, list[Ref]], Sequence[Load]]) -> None:
        stages = self.smem[0].shape[0]

        def load_tile(turn: Turn, _carry: None) -> None:
            @pl.loop(*turn.k_range)
            def _(k: jax.Array) -> None:
                step = turn.step(k)
                stage = self.stage(step)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
                for gmem, smem, multicast, condition in loads(turn.work, k, [each.at[stage] for each in self.smem]):
                    axes, full = CLUSTER_AXIS if multicast else None, self.full.at[stage]
                    copy = functools.partial(plgpu.copy_gmem_to_smem, gmem, smem, full, collective_axes=axes)  # type: ignore[arg-type]
                    pl.when(condition)(copy)

        # A CTA must outlive its neighbour's last arrivals on its barriers.
        @pl.loop(np.int32(0), jnp.minimum(self.for_each_tile(load_tile, lambda _: None), stages))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.empty.at[stage])


def launch(
    *,
    name: str,
    scheduler: TileScheduler,
    inputs: Inputs,
    out: PyTree,
    operands: Sequence[Staged],
    scratch: PyTree,
    loads: Callable[[Inputs, WorkTile, jax.Array, list[Ref]], Sequence[Load]],
    consume: Callable[[Pipeline, jax.Array, Inputs, PyTree, PyTree], None],
    interpret: bool,
) -> PyTree:
    """Runs a kernel on the pipeline, with as many stages as fit beside `scratch`.

    Args:
        name: For profiles.
        scheduler: The tiles.
        inputs: Every array that the kernel reads.
        out: What it writes: a shape and type, or a list of them.
        operands: What passes through the stages.
        scratch: The consumers' own shared memory and barriers.
        loads: Given the inputs, a tile, a stage's index along K, and each operand's place in it.
        consume: A consumer's whole job, given the pipeline, its warpgroup's number, the inputs, `out` and `scratch`.
        interpret: For a CPU.
    """
    tile = scheduler.tile
    registers, uses_pdl = _REGISTERS.get(tile.warpgroups), not interpret and jax.__version_info__ >= (0, 11)

    def kernel(inputs: Inputs, tables: PyTree, *out_refs: Ref, ring: PyTree, scratch: PyTree) -> None:
        warpgroup = lax.axis_index(_WARPGROUP_AXIS)
        if uses_pdl:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()  # Not before: the next kernel may take all earlier ones as done.
        pipeline = Pipeline(scheduler.reading(tables), *ring)

        @pl.when(warpgroup == tile.warpgroups)
        @jax.named_scope("producer")
        def _() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="decrease")
            pipeline.produce(functools.partial(loads, inputs))

        @pl.when(warpgroup < tile.warpgroups)
        @jax.named_scope("consumer")
        def _() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="increase")
            consume(pipeline, warpgroup, inputs, out_refs if isinstance(out, list) else out_refs[0], scratch)

    is_clustered = tile.cluster_size > 1
    return plgpu.kernel(
        kernel,
        out_type=out,
        scratch_types={"ring": _ring(tile, operands, scratch), "scratch": scratch},
        grid=(scheduler.clusters,),
        grid_names=(GRID_AXIS,),
        cluster=(tile.cluster_size,) if is_clustered else (),
        cluster_names=(CLUSTER_AXIS,) if is_clustered else (),
        num_threads=tile.warpgroups + 1,
        thread_name=_WARPGROUP_AXIS,
        kernel_name=f"{PDL_PREFIX if uses_pdl else 'jaxq_'}{name}",
        compiler_params=COMPILER_PARAMS,
        interpret=private_jax.mosaic_interpreter() if interpret else None,
    )(inputs, scheduler.tables)


def _ring(tile: Tiling, operands: Sequence[Staged], scratch: PyTree) -> PyTree:
    """The memory and barriers of a `Pipeline`."""
    buffers = [each for each in jax.tree.leaves(scratch) if isinstance(each, pl.MemoryRef)]
    free = _SMEM_BYTES - sum(round_up(_bytes(each), _SMEM_ALIGNMENT) for each in buffers)
    stages = min(free // sum(map(_bytes, operands)), _MOST_STAGES)
    assert stages > 1, "the tile is too large for shared memory"
    smem = [plgpu.SMEM((stages, *each.shape), each.dtype, transforms=each.transforms) for each in operands]
    full = plgpu.Barrier(num_arrivals=sum(each.loads for each in operands), num_barriers=stages)
    if tile.cluster_size == 1:
        return smem, full, plgpu.Barrier(num_arrivals=tile.warpgroups, num_barriers=stages)
    return (
        smem,
        full,
        plgpu.ClusterBarrier(collective_axes=(CLUSTER_AXIS,), num_arrivals=tile.warpgroups, num_barriers=stages),
    )


def _bytes(memory: Staged | pl.MemoryRef) -> int:
    return math.prod(memory.shape) * memory.dtype.itemsize
