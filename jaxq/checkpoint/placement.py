"""Reads tensors straight onto shardings."""

import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.sharding import NamedSharding

from jaxq.checkpoint.entries import Entry, Tensor
from jaxq.checkpoint.shards import Span
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import shardings_of


def assign(entries: Mapping[str, Entry], shardings: Mapping[str, NamedSharding]) -> dict[str, NamedSharding]:
    """Each matched tensor's sharding, checked before anything is read."""
    assigned: dict[str, NamedSharding] = {}
    for pattern, sharding in shardings.items():
        names = [pattern] if pattern in entries else [name for name in entries if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"shardings has {pattern!r}, which matches no tensor; a glob must match a whole name")
        assigned = dict.fromkeys(names, sharding) | assigned
    for name, sharding in assigned.items():
        shardings_of(entries[name].abstract(), sharding, name=name)
    return assigned


def place(
    name: str, whole: jax.ShapeDtypeStruct | QArray, sharding: NamedSharding, read: Callable[[list[Span]], Tensor]
) -> Tensor:
    """The array or QArray that `whole` describes. `read` gets a span of each axis, once for each shard that is here."""
    shardings = shardings_of(whole, sharding, name=name)
    parts: dict[tuple[Span, ...], Tensor] = {}
    shards = []
    for device, index in sharding.addressable_devices_indices_map(whole.shape).items():
        spans = tuple(each.indices(length)[:2] for each, length in zip(index or (), whole.shape, strict=True))
        if spans not in parts:
            with jax.default_device(device):
                parts[spans] = read(list(spans))
        shards.append(jax.device_put(parts[spans], device))

    def assemble(leaf: jax.ShapeDtypeStruct, own: NamedSharding, *arrays: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(leaf.shape, own, list(arrays), dtype=leaf.dtype)

    return jax.tree.map(assemble, whole, shardings, *shards)


def read(entry: Entry, sharding: NamedSharding | None) -> Tensor:
    """On this sharding, or with None on the default device."""
    if sharding is None or jax.dtypes.canonicalize_dtype(entry.dtype) != entry.dtype:
        return entry.read()
    return place(entry.name, entry.abstract(), sharding, functools.partial(read_part, entry))


def read_part(entry: Entry, spans: Sequence[Span]) -> Tensor:
    if all(span == (0, length) for span, length in zip(spans, entry.shape, strict=True)):
        return entry.read()
    return entry.read(spans[-2] if len(spans) > 1 else None, spans[-1], spans[:-2])
