"""A weight on its way from a parameter to a product."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import Names, count_of, names_of, shardings_of, spec_of, units_of
from jaxq.formats.typing import PyTree
from jaxq.ops.quantize import dequantize
from jaxq.transform.layout import Layout, Run, Runs, as_stored, regrouped, size_of

Same = Callable[[jax.Array], jax.Array]  # It changes no value, but may move an array or change its derivative.
Kind = TypeVar("Kind")
ShardMapOperand = tuple[PyTree, PyTree, Callable[[PyTree], Kind]]


@dataclasses.dataclass(frozen=True)
class View(abc.ABC):
    """What has been done to a weight is noted, and is carried out only if something other than a product reads it.

    A method that returns None cannot follow the weight any further.
    """

    name: str
    layout: Layout
    casts: tuple[np.dtype, ...]

    def values(self) -> jax.Array:
        values = self.layout.arranged(self._stored())
        for dtype in self.casts:
            values = values.astype(dtype)
        return values

    def cast(self, dtype: np.dtype) -> Self:
        return dataclasses.replace(self, casts=(*self.casts, dtype))

    def laid_out(self, layout: Layout | None) -> Self | None:
        return None if layout is None else dataclasses.replace(self, layout=layout)

    @abc.abstractmethod
    def members(self, axis: int, count: int) -> tuple[jax.Array, Callable[[jax.Array], Self]] | None:
        """Cuts an axis into equal parts: an array with an entry for each, and what makes the part's view of that."""

    @abc.abstractmethod
    def through(self, same: Same) -> Self:
        """After a function of its values."""

    @abc.abstractmethod
    def varying(self, names: Names) -> Self:
        """Typed as different on each device along these of `shard_map`'s axes."""

    @abc.abstractmethod
    def resharded(self, sharding: NamedSharding) -> Self | None:
        """Over Explicit axes."""

    @abc.abstractmethod
    def sharded(self, sharding: NamedSharding) -> ShardMapOperand[Self] | None:
        """What `shard_map` takes, its specs, and what makes a shard's view of that."""

    @abc.abstractmethod
    def gathered(self, axis: int, names: Names) -> Self | None:
        """Undoes `sharded` along an axis."""

    @abc.abstractmethod
    def _stored(self) -> jax.Array:
        """The values, in the order of the runs' strides."""

    def _layout_of_a_shard(self, sharding: NamedSharding) -> Layout | None:
        layout = self.layout
        for axis, names in enumerate(names_of(sharding.spec, 0)):
            if (parted := layout.parted(axis, count_of(names, sharding.mesh))) is None:
                return None
            layout = dataclasses.replace(parted[1], shards=layout.shards + parted[0])
        return layout

    def _layout_of_the_whole(self, axis: int, names: Names) -> Layout | None:
        runs = self.layout.axes[axis]
        if not runs or (shard := Run(lax.axis_size(names), runs[0].end)) not in self.layout.shards:
            return None
        layout = self.layout.with_axis(axis, (Run(shard.size * runs[0].size, runs[0].stride), *runs[1:]))
        return dataclasses.replace(layout, shards=tuple(each for each in layout.shards if each != shard))


@dataclasses.dataclass(frozen=True)
class WideView(View):
    source: jax.Array

    @classmethod
    def of(cls, name: str, weight: jax.Array) -> Self:
        return cls(name, Layout.of(weight.shape), (), weight)

    def members(self, axis: int, count: int) -> tuple[jax.Array, Callable[[jax.Array], Self]] | None:
        if (parted := self.layout.parted(axis, count)) is None:
            return None
        outer, layout = parted
        inner = [(run,) for run in as_stored(layout.runs)]
        stack = regrouped(self.source, as_stored(outer + layout.runs), [outer, *inner])
        return stack, lambda member: dataclasses.replace(self, layout=layout, source=member)

    def through(self, same: Same) -> Self:
        return self._holding(self.layout, same(self.layout.arranged(self.source)))

    def varying(self, names: Names) -> Self:
        return dataclasses.replace(self, source=lax.pcast(self.source, names, to="varying"))

    def resharded(self, sharding: NamedSharding) -> Self | None:
        return self.through(lambda values: jax.reshard(values, sharding))

    def sharded(self, sharding: NamedSharding) -> ShardMapOperand[Self] | None:
        if (layout := self._layout_of_a_shard(sharding)) is None:
            return None
        return self.layout.arranged(self.source), sharding.spec, lambda shard: self._holding(layout, shard)

    def gathered(self, axis: int, names: Names) -> Self | None:
        layout = self._layout_of_the_whole(axis, names)
        whole = lax.all_gather(self.layout.arranged(self.source), names, axis=axis, tiled=True)
        return None if layout is None else self._holding(layout, whole)

    def _stored(self) -> jax.Array:
        return self.source

    def _holding(self, layout: Layout, values: jax.Array) -> Self:
        return dataclasses.replace(self, layout=layout, source=layout.stored(values))


@dataclasses.dataclass(frozen=True)
class PackedView(View):
    """A member of a stack is only noted, since XLA would copy it for a kernel.

    Attributes:
        source: [N, K], or a stack, [S, N, K].
        strides: Those of S and of N, as they were before any sharding.
        member: Where its first matrix is in the stack, or None if it has them all.
        act_format: That of its products' other operand.
    """

    source: QArray
    strides: tuple[int, int]
    member: jax.Array | None
    act_format: Format | None

    @property
    def stack_runs(self) -> Runs:
        return as_stored(run for run in self.layout.runs if self.axis_of(run) == -3)

    def axis_of(self, run: Run) -> int | None:
        """The source's, counted from the last. None if the run lies across two."""
        axes = {-1 - sum(offset >= stride for stride in self.strides) for offset in (run.stride, run.end - 1)}
        return axes.pop() if len(axes) == 1 else None

    def matrices(self) -> QArray:
        """Those that it holds: one, or a stack in the order of `stack_runs`."""
        if self.member is None:
            return self.source
        return self.source[self.indices() if self.stack_runs else self.member]

    def indices(self) -> jax.Array:
        """Those of `matrices` in the source."""
        return self._offsets(self.stack_runs) + (0 if self.member is None else self.member)

    def laid_out(self, layout: Layout | None) -> Self | None:
        return super().laid_out(layout) if layout and all(map(self.axis_of, layout.runs)) else None

    def members(self, axis: int, count: int) -> tuple[jax.Array, Callable[[jax.Array], Self]] | None:
        parted = self.layout.parted(axis, count)
        if parted is None or any(self.axis_of(run) != -3 for run in parted[0]):
            return None

        runs, layout = parted
        members = self._offsets(runs) if self.member is None else self.member + self._offsets(runs)
        return members, lambda each: dataclasses.replace(self, layout=layout, member=each if runs else self.member)

    def through(self, same: Same) -> Self:
        return self

    def varying(self, names: Names) -> Self:
        def cast(part: jax.Array) -> jax.Array:
            return lax.pcast(part, tuple(set(names) - jax.typeof(part).mat.varying), to="varying")

        return dataclasses.replace(self, source=jax.tree.map(cast, self.source))

    def resharded(self, sharding: NamedSharding) -> Self | None:
        shardings = self._shardings(sharding)
        return None if shardings is None else dataclasses.replace(self, source=jax.reshard(self.source, shardings))

    def sharded(self, sharding: NamedSharding) -> ShardMapOperand[Self] | None:
        shardings, layout = self._shardings(sharding), self._layout_of_a_shard(sharding)
        if shardings is None or layout is None:
            return None
        specs = jax.tree.map(lambda each: each.spec, shardings), PartitionSpec()
        return (
            (self.source, self.member),
            specs,
            lambda shard: dataclasses.replace(self, layout=layout, source=shard[0], member=shard[1]),
        )

    def gathered(self, axis: int, names: Names) -> Self | None:
        if (layout := self._layout_of_the_whole(axis, names)) is None:
            return None
        own = self.axis_of(layout.axes[axis][0])
        assert own in (-2, -1)

        def gather(part: jax.Array) -> jax.Array:
            return lax.all_gather(part, names, axis=part.ndim + own, tiled=True)

        q = self.matrices()
        scales = q.scales if q.format.block[own] is None else gather(q.scales)
        whole = dataclasses.replace(q, codes=gather(q.codes), scales=scales)
        return None if self.stack_runs else dataclasses.replace(self, layout=layout, source=whole, member=None)

    def _stored(self) -> jax.Array:
        return dequantize(self.matrices())

    def _offsets(self, runs: Runs) -> jax.Array:
        """In the stack, of each index of these runs."""
        steps = np.array([run.stride // self.strides[0] for run in runs], np.int32)
        return jnp.asarray(steps @ np.indices([run.size for run in runs], np.int32).reshape(len(runs), size_of(runs)))

    def _shardings(self, sharding: NamedSharding) -> QArray | None:
        """Of the source's parts. None unless each device would have one piece of a matrix, of whole blocks."""
        names: list[Names] = [()] * self.source.ndim
        for runs, own in zip(self.layout.axes, names_of(sharding.spec, len(self.layout.axes)), strict=True):
            if (count := count_of(own, sharding.mesh)) == 1:
                continue
            axis = self.axis_of(runs[0])
            if axis not in (-2, -1) or runs[0].end not in self.strides or runs[0].size % count:
                return None
            if self.source.shape[axis] % (count * units_of(self.source.format)[axis]):
                return None
            names[axis] = own
        return shardings_of(self.source, sharding.update(spec=spec_of(names)))
