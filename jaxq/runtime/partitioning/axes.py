"""What an op's body knows of the split, and its collectives."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxq.formats.sharding import Names, count_of, refuse_cuts, spec_of

Label = str | int  # Rows have a label for each axis: its number.

_NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass
class Axes:
    """The mesh axes of each label. For a capital, `names` has only those that its small letter lacks."""

    mesh: AbstractMesh = _NO_MESH
    names: dict[Label, Names] = dataclasses.field(default_factory=dict)
    rank: int = 0  # Of the rows.

    def __call__(self, labels: str) -> Names:
        return sum(self._of_each(labels), ())

    def of(self, label: Label) -> Names:
        if label == "#":
            return self("*")
        return (self.of(small(label)) if is_capital(label) else ()) + self.names.get(label, ())

    def sum(self, x: jax.Array, labels: str) -> jax.Array:
        return lax.psum(x, self(labels)) if self(labels) else x

    def gather(self, x: jax.Array, labels: str) -> jax.Array:
        """Joins the parts of each capital's axis, which is then split like its small letter."""
        dtype = x.dtype
        for axis, names in self._capitals(labels):
            if dtype.itemsize == 1:  # XLA may widen FP8 to send it.
                x = lax.bitcast_convert_type(x, np.uint8)
            x = lax.bitcast_convert_type(lax.all_gather(x, names, axis=axis, tiled=True), dtype)
        return x

    def sum_rows_and_scatter(self, x: jax.Array, labels: str) -> jax.Array:
        """The sum over the rows' shards, of which each device gets the part that it would give to `gather`."""
        others = self("*")
        for axis, names in self._capitals(labels):
            x = lax.psum_scatter(x, names, scatter_dimension=axis, tiled=True)
            others = tuple(each for each in others if each not in names)
        return lax.psum(x, others) if others else x

    def index(self, labels: str) -> jax.Array | int:
        """Which shard this is."""
        return lax.axis_index(self(labels)) if self(labels) else 0

    def once(self, bias: jax.Array | None, labels: str) -> jax.Array | None:
        """Zeros on all shards but one, for a product whose shards are then summed."""
        return (
            bias if bias is None or not self(labels) else jnp.where(self.index(labels) == 0, bias, jnp.zeros_like(bias))
        )

    def keep_blocks(self, name: str, shape: Sequence[int], labels: str, units: Sequence[int]) -> None:
        """Raises unless a shard of this shape has whole blocks along its last axes."""
        if self(labels):
            counts = [count_of(each, self.mesh) for each in self._of_each(labels)]
            refuse_cuts(name, [length * count for length, count in zip(shape, counts, strict=True)], counts, units)

    def keep_rows(self, name: str, shape: Sequence[int], unit: int) -> None:
        """The same for blocks of flattened rows."""
        if split := [axis for axis, names in enumerate(self._of_each("*")) if count_of(names, self.mesh) > 1]:
            inner = math.prod(shape[split[-1] + 1 : self.rank])
            units = unit // math.gcd(unit, inner), *[1] * (self.rank - split[-1] - 1)
            self.keep_blocks(name, shape[: self.rank], "*", units)

    def clash(self, labels: Iterable[Label]) -> tuple[Label, Label] | None:
        """Two labels that have a mesh axis in common, among those of one array and the rows, which meet every axis."""
        holders: dict[Hashable, Label] = {}
        for label in map(small, (*range(self.rank), *labels)):
            for mesh_axis in self.names.get(label, ()):
                if (other := holders.setdefault(mesh_axis, label)) != label:
                    return other, label
        return None

    def sharding(self, labels: str) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(self._of_each(labels)))

    def expand(self, labels: str) -> list[Label]:
        return [each for label in labels for each in (range(self.rank) if label == "*" else [label])]

    def _of_each(self, labels: str) -> list[Names]:
        return list(map(self.of, self.expand(labels)))

    def _capitals(self, labels: str) -> list[tuple[int, Names]]:
        return [(axis, self.names[each]) for axis, each in enumerate(labels) if each.isupper() and self.names.get(each)]


def is_capital(label: Label) -> bool:
    return isinstance(label, str) and label.isupper()


def small(label: Label) -> Label:
    return label.lower() if isinstance(label, str) else label


def shared_maximum(x: jax.Array, *axis_names: Hashable | None) -> jax.Array:
    """Of f32 magnitudes or their bits, on bits so that NaN wins. Each further argument is None, an axis or a tuple."""
    if not (names := tuple(jax.tree.leaves(axis_names))):
        return x
    varying, manual = jax.typeof(x).mat.varying, jax.sharding.get_abstract_mesh().manual_axes
    if varying.intersection(names):  # Newer JAX refuses an x that varies over only some of the axes.
        x = lax.pcast(x, tuple(each for each in names if each in manual and each not in varying), to="varying")
    return lax.bitcast_convert_type(lax.pmax(lax.bitcast_convert_type(x, np.int32), names), x.dtype)
