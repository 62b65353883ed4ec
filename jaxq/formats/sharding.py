"""How a `QArray` or a `RotatedArray` is split between devices."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.rotation import RotatedArray
from jaxq.formats.typing import PyTree

Shardable = TypeVar("Shardable", bound=jax.Array | np.ndarray | QArray | RotatedArray)
Names = tuple[Hashable, ...]  # The mesh axes over which one axis of an array is split.

_MOST_SHARDS = 64  # That a message lists.


def shard(q: Shardable, sharding: NamedSharding) -> Shardable:
    """Splits a quantized array between devices, so that each has whole blocks and their scales.

    It is `jax.device_put` with the result of `shardings_of`.

    Args:
        q: A `QArray`, a `RotatedArray` or a plain array.
        sharding: How its values are to be split.

    Raises:
        ValueError: If that would cut a block or a packed byte. The message lists the shard counts that would not.

    Example:
        ```python
        mesh = jax.make_mesh((1,), ("model",))
        w = jaxq.quantize(jnp.ones((16, 32)), "nvfp4")
        w = jaxq.shard(w, jax.NamedSharding(mesh, jax.P("model", None)))
        ```
    """
    return jax.device_put(q, shardings_of(q, sharding))


def shardings_of(q: PyTree, sharding: NamedSharding, *, name: str = "q") -> PyTree:
    """Works out the sharding of each part of a quantized array from the sharding of its values.

    A scale that a whole axis shares is on every device. A `RotatedArray` keeps whole rows, and its rotation is on every
    device too.

    Args:
        q: A `QArray`, a `RotatedArray` or a plain array. Its parts may be `jax.ShapeDtypeStruct`s.
        sharding: How its values are to be split.
        name: What an error's message calls it.

    Returns:
        A pytree like q with a `NamedSharding` for each leaf, as `jit` takes them. Their specs suit `shard_map`.

    Raises:
        ValueError: If that would cut a block or a packed byte.

    Example:
        ```python
        mesh = jax.make_mesh((1,), ("model",))
        w = jaxq.quantize(jnp.ones((16, 32)), "nvfp4")
        shardings = jaxq.shardings_of(w, jax.NamedSharding(mesh, jax.P("model", None)))
        assert (shardings.scales.spec, shardings.global_scale.spec) == (jax.P("model", None), jax.P())
        ```
    """
    if not hasattr(q, "shape"):
        raise TypeError(f"{name} is a {type(q).__name__}; pass one array or QArray, and build Experts from those")
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"the sharding of {name} is a {type(sharding).__name__}; pass a NamedSharding")
    if len(sharding.spec) > len(q.shape):
        raise ValueError(f"{name} has shape {q.shape}, too few axes for {sharding.spec}")
    names = names_of(sharding.spec, len(q.shape))
    codes, format = (q.codes.shape, q.format) if isinstance(q, QArray) else (q.shape, None)
    refuse_cuts(name, q.shape, [count_of(each, sharding.mesh) for each in names], units_of(format))
    if isinstance(q, RotatedArray):
        if names[-1]:
            raise ValueError(
                f"{sharding.spec} splits {name}'s last axis, which its rotation mixes; split only its rows"
            )
        whole = sharding.update(spec=PartitionSpec())
        return RotatedArray(sharding, sharding.update(spec=spec_of(names[:-1])), whole, whole)

    def of_part(part: jax.Array | jax.ShapeDtypeStruct) -> NamedSharding:
        return sharding.update(spec=PartitionSpec(*split_of_part(spec_of(names), part.shape, codes)))

    return jax.tree.map(of_part, q)


def split_of_part(spec: Iterable[Hashable], part: Sequence[int], codes: Sequence[int]) -> tuple[Hashable, ...]:
    """The entries of the values' spec for a part of this shape. A scale that a whole axis shares is on every device."""
    return tuple(
        each if length == whole or length > 1 else None for each, length, whole in zip(spec, part, codes, strict=False)
    )


def units_of(format: Format | None) -> tuple[int, int]:
    """The rows and columns that must stay together."""
    return (
        (1, 1)
        if format is None
        else (format.block[0] or 1, math.lcm(format.block[1] or 1, format.codes_per_byte.numerator))
    )


def cuts_of(shape: Sequence[int], counts: Sequence[int], units: Sequence[int]) -> dict[int, int]:
    """The axes that do not split evenly into whole units, each with its unit. `units` are those of the last axes."""
    axes = zip(shape, counts, (*[1] * len(shape), *units)[len(units) :], strict=True)
    return {axis: unit for axis, (length, count, unit) in enumerate(axes) if count > 1 and length % (count * unit)}


def refuse_cuts(name: str, shape: Sequence[int], counts: Sequence[int], units: Sequence[int]) -> None:
    for axis, unit in cuts_of(shape, counts, units).items():
        problem = f"cut its blocks of {unit}" if unit > 1 else "be unequal"
        raise ValueError(
            f"{counts[axis]} shards of {name}'s axis {axis}, of length {shape[axis]}, would {problem}; "
            f"the valid shard counts are {shard_counts(shape[axis], unit)}"
        )


def shard_counts(length: int, unit: int) -> str:
    return ", ".join(str(count) for count in range(1, _MOST_SHARDS + 1) if count == 1 or length % (count * unit) == 0)


def names_of(spec: PartitionSpec, rank: int) -> list[Names]:
    names = [each if isinstance(each, tuple) else () if each is None else (each,) for each in spec]
    return names + [()] * (rank - len(names))


def spec_of(names: Sequence[Names]) -> PartitionSpec:
    return PartitionSpec(*(each or None for each in names))


def count_of(names: Names, mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[each] for each in names)
