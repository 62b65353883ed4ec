"""`quantize_weights` and `plan_weights`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np

from jaxq.checkpoint import parting
from jaxq.checkpoint.entries import Tensor
from jaxq.checkpoint.notes import Notes, notes_of
from jaxq.checkpoint.reader import Checkpoint
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.ops.quantize import amax, quantize
from jaxq.plan import Formats, Plan, Stacking, Weight, fused_with, make_plan, shared_global_scale
from jaxq.plan.weights import weights_by_name

Value = TypeVar("Value")
# Of a matrix, given its names in the files and in the model, a format, and any global scale that it shares.
Quantizer = Callable[[list[str], jax.Array | np.ndarray, Format, float | None], QArray]


def to_nearest(_names: list[str], w: jax.Array | np.ndarray, format: Format, scale: float | None) -> QArray:
    return quantize(w, format, scale=scale)


class LazyMapping(Mapping[str, Value]):
    """Computes a value each time that it is asked for."""

    def __init__(self, names: Iterable[str], compute: Callable[[str], Value], notes: Notes | None = None) -> None:
        self._names, self._compute, self.notes = dict.fromkeys(names), compute, notes

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise KeyError(name)
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def plan_weights(
    tensors: Mapping[str, Tensor],
    format: Formats,
    *,
    skip: Iterable[str] | None = None,
    config: Mapping[str, object] | None = None,
) -> Plan:
    """Tells what `quantize_weights` would do with the same arguments. A `Checkpoint`'s tensors are not read for it.

    Returns:
        Each weight's format, or the reason why it stays wide. Print it for a table.

    Example:
        ```python
        tensors = {"up_proj.weight": jnp.ones((16, 32)), "lm_head.weight": jnp.ones((16, 32))}
        print(jaxq.plan_weights(tensors, "nvfp4"))
        ```
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; pass a mapping from names to arrays")
    if isinstance(tensors, Checkpoint):
        config = tensors.config if config is None else config
        described = {name: entry.abstract() for name, entry in tensors.entries.items()}
    else:
        described = {name: _described(name, tensors[name]) for name in tensors}
    wide = {name: each for name, each in described.items() if not isinstance(each, QArray)}
    packed = [
        Weight(name, each.shape, 1, obstacle="it is quantized already")
        for name, each in described.items()
        if isinstance(each, QArray)
    ]
    return make_plan([*weights_by_name(wide, config or {}), *packed], format, skip=skip, for_files=True)


def quantize_weights(
    tensors: Mapping[str, Tensor],
    format: Formats,
    *,
    skip: Iterable[str] | None = None,
    act_format: str | Format | None = None,
    config: Mapping[str, object] | None = None,
) -> Mapping[str, Tensor]:
    """Quantizes a model's weights by their names, for `save`. Each is quantized only when it is read.

    It takes each floating-point matrix that is called `<module>.weight`, and parts a stack of experts into each
    expert's matrices. NVFP4 projections that engines fuse share their global scale. A matrix whose rows are not made of
    whole blocks stays as it is, unless the blocks are square, since no dialect could hold it.

    Args:
        tensors: JAX or NumPy arrays by name, or a `Checkpoint`.
        format: A name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them. They replace
            the default, which leaves embeddings, heads and routers. To leave more, map patterns to None in `format`.
        act_format: Declares that each quantized layer's input is quantized too.
        config: The model's config.json, which tells how its weights lie; by default a `Checkpoint`'s own.

    Returns:
        A lazy mapping of all the tensors, which keeps none of them in memory.

    Example:
        ```python
        tensors = {"up_proj.weight": jnp.ones((16, 32)), "down_proj.weight": jnp.ones((32, 16))}
        jaxq.save(jaxq.quantize_weights(tensors, {"down_proj": "fp8_row", "*": "nvfp4"}), "packed")
        ```
    """
    plan = plan_weights(tensors, format, skip=skip, config=config)
    act_format = None if act_format is None else get_format(act_format)
    return apply_plan(plan, tensors, lambda _: act_format)


def apply_plan(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    act_format_for: Callable[[Format], Format | None],
    quantizer: Quantizer = to_nearest,
) -> LazyMapping[Tensor]:
    stacks = parting.stacks_to_part(plan)
    parts = {part.name: part for stack in stacks for part in parting.parts_of(plan[stack].weight, tensors)}
    sources = {part.source for part in parts.values()}
    formats = {name: format for name, format in plan.formats.items() if name not in sources}
    formats |= {name: plan.formats[part.source] for name, part in parts.items() if part.source in plan.formats}
    transposed = {name for name in formats if name in plan and plan[name].weight.is_transposed}

    @functools.lru_cache(1)  # A stack's parts are asked for in a row.
    def stack(name: str) -> np.ndarray:
        return np.asarray(tensors[name])

    def wide(name: str) -> Tensor:
        if name in parts:
            return parts[name].of(stack(parts[name].source))
        return np.asarray(tensors[name]).T if name in transposed else tensors[name]

    @functools.cache
    def largest_magnitude(name: str) -> float:
        return float(amax(_array(wide(name))))

    in_model = {name: f"{alias}.weight" for name in formats if name in plan for alias in plan[name].weight.aliases}
    in_files = {alias: name for name, alias in in_model.items()}

    def group_of(name: str) -> list[str]:
        """By the names in the files, or else by the model's."""
        group = fused_with(name, formats)
        if len(group) > 1 or name not in in_model:
            return group
        return [in_files[each] for each in fused_with(in_model[name], in_files)]

    def compute(name: str) -> Tensor:
        if (format := formats.get(name)) is None:
            return wide(name)
        fused = [each for each in group_of(name) if formats[each] == format] if format.two_level else []
        scale = shared_global_scale(map(largest_magnitude, fused), format) if len(fused) > 1 else None
        return quantizer([name, in_model.get(name, name)], _array(wide(name)), format, scale)

    inherited, modules = notes_of(tensors), {name.removesuffix(".weight"): each for name, each in formats.items()}
    weights = [step.weight for step in plan.values()]
    notes = dataclasses.replace(
        inherited,
        act_formats={
            **inherited.act_formats,
            **{m: act for m, each in modules.items() if (act := act_format_for(each))},
        },
        transposed=[*inherited.transposed, *(name.removesuffix(".weight") for name in sorted(transposed))],
        stacks={**inherited.stacks, **stacks},
        aliases={
            **inherited.aliases,
            **{each.module: each.aliases for each in weights if {*each.aliases} - {each.module}},
        },
    )
    parted = parting.by_source(parts.values())
    return LazyMapping((each for name in tensors for each in parted.get(name, [name])), compute, notes)


def with_stacks_joined(tensors: Mapping[str, Tensor], stacks: Mapping[str, Stacking]) -> LazyMapping[Tensor]:
    """Undoes the parting of these stacks, for tensors that are not quantized."""
    parts = {part.name: part for stack in stacks for part in parting.parts_among(tensors, stack, stacks[stack])}
    parted = parting.by_source(parts.values())

    def compute(name: str) -> Tensor:
        if name not in parted:
            return tensors[name]
        return parting.joined([parts[each] for each in parted[name]], lambda each: np.asarray(tensors[each]))

    return LazyMapping((parts[name].source if name in parts else name for name in tensors), compute)


def _array(value: Tensor) -> jax.Array | np.ndarray:
    assert not isinstance(value, QArray)
    return value


def _described(name: str, value: object) -> jax.ShapeDtypeStruct | QArray:
    """Without its values, which a lazy mapping must be free to drop."""
    if isinstance(value, QArray):
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    if isinstance(value, int | float):
        return jax.ShapeDtypeStruct((), np.result_type(value))
    cure = (
        'flatten it to dotted names, such as "layers.0.q_proj.weight"'
        if isinstance(value, Mapping)
        else "pass JAX or NumPy arrays; torch_bridge.export gives a torch model's"
    )
    raise TypeError(f"{name} is a {type(value).__name__}; {cure}")
