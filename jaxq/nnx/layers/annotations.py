"""Carries a kernel's sharding annotation over to its packed parts, for `nnx.get_partition_spec`."""

from collections.abc import Hashable, Iterable

import jax
from flax import nnx
from jax.sharding import PartitionSpec

from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import count_of, names_of, units_of
from jaxq.nnx.layers.kernels import FlaxLayer, KernelAxes, stack_of


def annotate(part: nnx.Variable[jax.Array], layer: FlaxLayer, weight: QArray) -> None:
    """With the kernel's own names, which may be logical. An axis whose shards would cut a block stays whole."""
    metadata = layer.kernel.get_metadata()
    annotation = metadata.get("out_sharding")
    if not isinstance(annotation, tuple | PartitionSpec) or not 0 < len(annotation) <= layer.kernel.ndim:
        return
    units = *[1] * (weight.ndim - 2), *units_of(weight.format)
    names = [
        name if length % (count * unit) == 0 or count == 1 else None
        for name, length, count, unit in zip(
            _of_matrices(layer, annotation), weight.shape, _shard_counts(layer), units, strict=True
        )
    ]
    shared = [length == 1 < whole for length, whole in zip(part.shape, weight.codes.shape, strict=False)]
    kept = tuple(None if is_shared else name for name, is_shared in zip(names, shared, strict=False))
    part.set_metadata(out_sharding=kept, **{key: metadata[key] for key in metadata.keys() & {"sharding_rules", "mesh"}})


def _shard_counts(layer: FlaxLayer) -> list[int]:
    """1 where no mesh is at hand to tell."""
    mesh = layer.kernel.get_metadata().get("mesh") or jax.typeof(layer.kernel.get_value()).sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    spec = PartitionSpec(*_of_matrices(layer, nnx.get_partition_spec(layer.kernel).get_value()))
    return [count_of(each, mesh) if set(each) <= set(mesh.axis_names) else 1 for each in names_of(spec, len(spec))]


def _of_matrices(layer: FlaxLayer, annotation: Iterable[Hashable]) -> list[Hashable]:
    """Where several axes merge into one, only the first one's shards stay in one piece."""
    axes, depth = KernelAxes.of(layer), len(stack_of(layer))
    names = [*annotation, *[None] * layer.kernel.ndim]
    return [*names[:depth], *(names[depth + merged[0]] for merged in axes.merged)]
