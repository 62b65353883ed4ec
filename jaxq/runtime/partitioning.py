"""Runs an op on each device's shard, where its arguments' types tell how they are split.

An op labels its arguments' axes as einsum does. Axes with one label are split alike, for which an array that is whole
is sliced. Nothing is gathered: a call that needs that is refused. Three labels are special:

    *   any leading axes, which are rows
    #   those rows, flattened
    _   an axis that must be whole; "" says that of a whole pytree
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxq.formats.bits import unfolded
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.sharding import Names, count_of, names_of, refuse_cuts, shardings_of, spec_of
from jaxq.formats.typing import PyTree
from jaxq.runtime import private_jax

_NO_MESH = AbstractMesh((), ())
_FIX = "move it with jax.sharding.reshard, since jaxq gathers nothing by itself"


@dataclasses.dataclass
class Axes:
    """The mesh axes of each label. Rows have a label for each axis: its number."""

    mesh: AbstractMesh = _NO_MESH
    names: dict[str | int, Names] = dataclasses.field(default_factory=dict)
    rank: int = 0  # Of the rows.

    def __call__(self, labels: str) -> Names:
        return sum(self._of_each(labels), ())

    def sum(self, x: jax.Array, labels: str) -> jax.Array:
        return lax.psum(x, self(labels)) if self(labels) else x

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

    def sharding(self, labels: str) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(self._of_each(labels)))

    def expand(self, labels: str) -> list[str | int]:
        return [each for label in labels for each in (range(self.rank) if label == "*" else [label])]

    def _of_each(self, labels: str) -> list[Names]:
        return [self("*") if label == "#" else self.names.get(label, ()) for label in self.expand(labels)]


def over_shards(body: Callable[..., PyTree], results: PyTree, **arguments: tuple[PyTree, PyTree]) -> PyTree:
    """`body(axes, *values)`, given each argument as `(value, labels)`. Labels are a string, or a pytree of them."""
    values = jax.tree.map(unfolded, tuple(value for value, _ in arguments.values()))
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(values))
    vmapped = private_jax.vmapped_mesh_axes()
    if (mesh := next((each for each in meshes if set(each.explicit_axes) - vmapped), None)) is None:
        return body(Axes(), *values)
    arrays = list(_labelled(arguments))
    axes = _resolve(mesh, arrays)
    shardings = [shardings_of(array, axes.sharding(own), name=name) for name, array, own in arrays]
    shardings = jax.tree.unflatten(jax.tree.structure(values), jax.tree.leaves(shardings))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            functools.partial(body, axes),
            in_specs=jax.tree.map(lambda each: each.spec, shardings),
            out_specs=jax.tree.map(lambda each: axes.sharding(each).spec, results),
            axis_names=set(mesh.explicit_axes) - vmapped,
        )(*jax.sharding.reshard(values, shardings))


def shared_maximum(x: jax.Array, *axis_names: Hashable | None) -> jax.Array:
    """Of f32 magnitudes or their bits, on bits so that NaN wins. Each further argument is None, an axis or a tuple."""
    if not (names := tuple(jax.tree.leaves(axis_names))):
        return x
    return lax.bitcast_convert_type(lax.pmax(lax.bitcast_convert_type(x, np.int32), names), x.dtype)


def warn_of_auto_axes(op: str, backend: str | None, weights: PyTree) -> None:
    """Types do not tell how an array is split over those, nor what XLA will do about it."""
    mesh = jax.typeof(jax.tree.leaves(weights)[0]).sharding.mesh
    if backend is None and count_of(mesh.auto_axes, mesh) > 1:
        warnings.warn(
            f"{op}: over the Auto axes {mesh.auto_axes}, XLA may gather weights on every device; "
            "use Explicit axes or shard_map, or pass backend='xla' to leave it to XLA",
            stacklevel=3,
        )


def _labelled(arguments: dict[str, tuple[PyTree, PyTree]]) -> Iterator[tuple[str, Operand, str]]:
    """Each array and QArray, with its name and labels."""
    for name, (value, labels) in arguments.items():
        spread = jax.tree.leaves(jax.tree.broadcast(labels, jax.tree.map(lambda _: 0, value, is_leaf=_is_qarray)))
        for (path, array), own in zip(jax.tree.leaves_with_path(value, _is_qarray), spread, strict=True):
            yield name + jax.tree_util.keystr(path), array, own or "_" * array.ndim


def _is_qarray(node: object) -> bool:
    return isinstance(node, QArray)


def _resolve(mesh: AbstractMesh, arrays: Sequence[tuple[str, Operand, str]]) -> Axes:
    axes = Axes(mesh, rank=next((array.ndim - len(own) + 1 for _, array, own in arrays if "*" in own), 0))
    sources: dict[str | int, str] = {}
    for name, array, own in arrays:
        spec = jax.typeof(array.codes if isinstance(array, QArray) else array).sharding.spec
        for axis, (label, names) in enumerate(zip(axes.expand(own), names_of(spec, array.ndim), strict=True)):
            if not names or label == "#":
                continue
            source = f"{name}'s axis {axis} is split over {', '.join(map(repr, names))}"
            if label == "_":
                raise ValueError(f"{source}, but must be whole; {_FIX}")
            if axes.names.setdefault(label, names) != names:
                raise ValueError(f"{source}, but {sources[label]}, and they must agree; {_FIX}")
            sources.setdefault(label, source)
    for labels in {own for _, _, own in arrays}:  # Rows meet every other axis, and those of one array each other.
        holders: dict[Hashable, str | int] = {}
        for label in axes.expand("*" + labels):
            for mesh_axis in axes.names.get(label, ()):
                if (other := holders.setdefault(mesh_axis, label)) != label:
                    raise ValueError(f"{sources[other]} and {sources[label]}, but only one of them can be; {_FIX}")
    return axes
