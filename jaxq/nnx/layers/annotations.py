"""Carries a kernel's sharding annotation over to its packed parts, for `nnx.get_partition_spec`."""

from collections.abc import Hashable, Iterable

import jax
from flax import nnx
from jax.sharding import PartitionSpec

from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import count_of, cuts_of, names_of, split_of_part, units_of
from jaxq.nnx.layers.kernels import FlaxLayer, KernelAxes, stack_shape


def annotate(parts: Iterable[nnx.Variable[jax.Array] | None], layer: FlaxLayer, weight: QArray) -> None:
    """With the kernel's own names, which may be logical. An axis whose shards would cut a block stays whole."""
    metadata = layer.kernel.get_metadata()
    annotation = metadata.get("out_sharding")
    if not isinstance(annotation, tuple | PartitionSpec) or not 0 < len(annotation) <= layer.kernel.ndim:
        return
    cuts = cuts_of(weight.shape, _shard_counts(layer), units_of(weight.format))
    names = [None if axis in cuts else name for axis, name in enumerate(_of_matrices(layer, annotation))]
    context = {key: metadata[key] for key in metadata.keys() & {"sharding_rules", "mesh"}}
    for part in parts:
        if part is not None and part.ndim:
            part.set_metadata(out_sharding=split_of_part(names, part.shape, weight.codes.shape), **context)


def _shard_counts(layer: FlaxLayer) -> list[int]:
    """1 where no mesh is at hand to tell."""
    mesh = layer.kernel.get_metadata().get("mesh") or jax.typeof(layer.kernel.get_value()).sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    spec = PartitionSpec(*_of_matrices(layer, nnx.get_partition_spec(layer.kernel).get_value()))
    return [count_of(each, mesh) if set(each) <= set(mesh.axis_names) else 1 for each in names_of(spec, len(spec))]


def _of_matrices(layer: FlaxLayer, annotation: Iterable[Hashable]) -> list[Hashable]:
    """Where several axes merge into one, only the first one's shards stay in one piece."""
    axes, depth = KernelAxes.of(layer), len(stack_shape(layer))
    names = [*annotation, *[None] * layer.kernel.ndim]
    return [*names[:depth], *(names[depth + merged[0]] for merged in axes.merged)]
