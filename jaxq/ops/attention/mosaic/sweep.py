"""What attention's kernels share: each warpgroup keeps 64 rows of one head, and others are swept past them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES
from jaxq.gpu.mosaic.indices import Index, divide, split
from jaxq.gpu.mosaic.pipeline import Load, Pipeline, Staged, Turn, launch
from jaxq.gpu.mosaic.scheduler import GRID_AXIS, TileScheduler, WorkTile
from jaxq.gpu.mosaic.simt import Window
from jaxq.gpu.mosaic.tiling import WGMMA_M
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.mosaic import wgmma
from jaxq.ops.attention.mosaic.wgmma import Matrix


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedScheduler(TileScheduler):
    """A tile is some of a head's m rows. Its `member` is the head, counted over the batch, and `matrix` its sequence.

    Its range of K is what the mask lets it see. Under a causal mask that differs from tile to tile, so when there
    are enough, a CTA takes them in pairs from a head's two ends. CTAs that run together then still share the L2.

    Attributes:
        mask: With these rows as its queries.
        heads: Of one sequence.
        repeats: The steps for each stage of K. Keys meet each head of their group in turn.
    """

    mask: Mask
    heads: int
    repeats: int = 1

    @property
    def tables(self) -> PyTree:
        return self.mask

    def reading(self, tables_gmem: PyTree) -> Self:
        return dataclasses.replace(self, mask=tables_gmem)

    @property
    def in_pairs(self) -> bool:
        is_uneven = (self.mask.behind is None) != (self.mask.ahead is None)
        return is_uneven and self.m > self.tile.m and self.batch * pl.cdiv(self.m, self.tile.m) > self.sm_count

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.m, self.tile.m << self.in_pairs), 1

    def turns(self) -> jax.Array:
        return super().turns() << int(self.in_pairs)

    def work(self, turn: jax.Array) -> WorkTile:
        count = self.grid[0]
        index = lax.axis_index(GRID_AXIS) + (turn >> int(self.in_pairs)) * self.clusters
        head, number = split(jnp.minimum(index, self.batch * count - 1), count)
        if self.in_pairs:  # Of an odd number, one lies past the end and sees nothing.
            number = jnp.where(turn & 1 == 0, 2 * count - 1 - number, number)
        return WorkTile(head, divide(head, self.heads), number * self.tile.m, jnp.int32(self.m), jnp.int32(0))

    def mask_of(self, work: WorkTile) -> Mask:
        return jax.tree.map(lambda gmem: uniform(gmem[work.matrix]), self.mask)

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        """It may be empty."""
        start, stop = self.mask_of(work).keys_of(work.row, work.row + self.tile.m - 1)
        first = divide(start, self.tile.k)
        return first * self.repeats, jnp.where(
            start < stop, divide(stop + self.tile.k - 1, self.tile.k), first
        ) * self.repeats


class Band(NamedTuple):
    """A warpgroup's rows of one tile.

    Attributes:
        pipeline: Brings the other rows.
        turn: The tile.
        warpgroup: Its number.
        row: Its first.
        mask: The sequence's, with these rows as its queries.
        kept: Its rows of each operand that stays in shared memory.
    """

    pipeline: Pipeline
    turn: Turn
    warpgroup: jax.Array
    row: jax.Array
    mask: Mask
    kept: Sequence[Matrix]

    @property
    def head(self) -> jax.Array:
        return self.turn.work.member

    def wait(self, k: jax.Array, count: int = 2) -> list[Matrix]:
        """The first so many operands of a stage, once it is full."""
        self.pipeline.wait(self.turn.step(k))
        return [Matrix.among(each, self.stage(k)) for each in self.pipeline.smem[:count]]

    def stage(self, k: jax.Array) -> jax.Array:
        return self.pipeline.stage(self.turn.step(k))

    def release(self, k: jax.Array) -> None:
        self.pipeline.release(self.turn.step(k))

    def window(self, gmem: Ref, width: int) -> Window:
        """Its place in [batch, tokens, heads * width]."""
        sequence, head = split(self.head, gmem.shape[2] // width)
        return Window(gmem, sequence * gmem.shape[1] + self.row, head * width, gmem.shape[1] - self.row)


def uniform(value: jax.Array) -> jax.Array:
    """Tells ptxas that a warp's threads agree on it, so that addresses and loops which follow from it cost little."""
    return ptx.scalar(f"shfl.sync.idx.b32 $result, $value, 0, {ptx.WARP - 1}, -1;", value=value)


def staged(rows: int, width: int, dtype: np.dtype) -> Staged:
    """A narrower matrix takes a whole span too."""
    return Staged.in_spans(rows, max(width, SWIZZLE_BYTES // dtype.itemsize), dtype)


def rows_of(gmem: Ref, head: jax.Array, row: jax.Array, smem: Ref) -> list[Load]:
    """Fills `staged` memory from an array [batch, tokens, heads * width], or [batch * heads, tokens, width]."""
    spans, rows, span = smem.shape
    member, head = split(head, gmem.shape[2] // (spans * span))
    return [
        Load(gmem.at[member, pl.ds(row, rows), pl.ds((head * spans + i) * span, span)], smem.at[i])
        for i in range(spans)
    ]


def sweep(
    *,
    name: str,
    scheduler: MaskedScheduler,
    kept: Sequence[jax.Array],
    inputs: PyTree,
    out: PyTree,
    operands: Sequence[Staged],
    loads: Callable[[PyTree, WorkTile, jax.Array, list[Ref]], Sequence[Load]],
    mainloop: Callable[[Band, PyTree], PyTree],
    epilogue: Callable[[Band, PyTree, PyTree, PyTree], None],
    spare: int = 0,
) -> PyTree:
    """`pipeline.launch`, for a warpgroup's `mainloop(band, inputs)` and then `epilogue(band, inputs, out, its result)`.

    A band has the rows of each array in `kept`, which are `scheduler.n` wide, and then `spare` matrices [64, 64].
    """
    warpgroups, dtype = scheduler.tile.warpgroups, kept[0].dtype
    rooms = [staged(WGMMA_M, width, dtype) for width in [scheduler.n] * len(kept) + [WGMMA_M] * spare]

    def consume(pipeline: Pipeline, warpgroup: jax.Array, gmem: PyTree, out_gmem: PyTree, scratch: PyTree) -> None:
        (kept_gmem, inputs), (kept_smem, arrived), own = gmem, scratch, pipeline.scheduler
        assert isinstance(own, MaskedScheduler)
        warpgroup = uniform(warpgroup)

        def fetch(work: WorkTile) -> None:
            for source, smem in zip(kept_gmem, kept_smem, strict=False):
                for load in rows_of(source, work.member, work.row + warpgroup * WGMMA_M, smem.at[warpgroup]):
                    plgpu.copy_gmem_to_smem(load.gmem, load.smem, arrived.at[warpgroup])  # type: ignore[arg-type]

        def take_turn(turn: Turn, _: None) -> None:
            row, matrices = turn.work.row + warpgroup * WGMMA_M, [Matrix.among(each, warpgroup) for each in kept_smem]
            band = Band(pipeline, turn, warpgroup, row, own.mask_of(turn.work), matrices)
            plgpu.barrier_wait(arrived.at[warpgroup])
            with jax.named_scope("mainloop"):
                result = mainloop(band, inputs)
            wgmma.sync(warpgroup)  # No warp still reads the rows that the next ones replace.
            following = turn.next_work
            pl.when(turn.number + 1 < own.turns())(lambda: fetch(following))
            with jax.named_scope("epilogue"):
                epilogue(band, inputs, out_gmem, result)

        pipeline.for_each_tile(take_turn, fetch)

    return launch(
        name=name,
        scheduler=scheduler,
        inputs=(kept, inputs),
        out=out,
        operands=operands,
        scratch=(
            [plgpu.SMEM((warpgroups, *each.shape), dtype, transforms=each.transforms) for each in rooms],
            plgpu.Barrier(num_arrivals=len(kept) * rooms[0].loads, num_barriers=warpgroups),
        ),
        loads=lambda gmem, *where: loads(gmem[1], *where),
        consume=consume,
        interpret=False,
    )
