"""What a plan is told about each weight."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from jaxq.formats.dtypes import WIDE_DTYPES
from jaxq.plan.architectures import DOWN, GATE_UP, Architecture, Stacking, architecture_of, model_type_of, stack_of
from jaxq.plan.patterns import is_skipped


@dataclasses.dataclass(frozen=True)
class Weight:
    """Describes one of a model's tensors to `make_plan`.

    Attributes:
        name: `<module>.weight`, or the name of a stack of experts.
        shape: Its shape, as the model holds it.
        itemsize: The bytes of one value.
        is_product: Whether it is known to be a linear layer's, or a stack of experts. Otherwise its name must tell.
        is_transposed: Whether it is a matrix that is held as `[in, out]`.
        stacking: Its layout, if it is a stack of experts.
        role: Why it stays wide by default, if more than its name shows that.
        obstacle: Why it cannot be quantized at all.
        aliases: Other names of its module, such as transformers' for one in a file.
        is_shared: Whether an earlier weight is the same tensor, so that it takes no bytes of its own.
    """

    name: str
    shape: tuple[int, ...]
    itemsize: int
    is_product: bool = False
    is_transposed: bool = False
    stacking: Stacking | None = None
    role: str | None = None
    obstacle: str | None = None
    aliases: tuple[str, ...] = ()
    is_shared: bool = False

    @property
    def module(self) -> str:
        """Its name without the ".weight", ".kernel" or ".w" that torch, Flax or Haiku ends it in."""
        return re.sub(r"\.(weight|kernel|w)$", "", self.name)  # As torch, Flax and Haiku call it.

    @property
    def nbytes(self) -> int:
        """The bytes that it takes as it is."""
        return 0 if self.is_shared else math.prod(self.shape) * self.itemsize

    @property
    def matrices(self) -> tuple[int, int, int]:
        """How many matrices it holds, and the outputs and the inputs of each."""
        *leading, rows, columns = self.shape
        if self.is_transposed or (self.stacking and self.stacking.is_transposed):
            rows, columns = columns, rows
        members = 2 if self.stacking and self._stack == GATE_UP else 1
        return math.prod(leading) * members, rows // members, columns

    @property
    def spellings(self) -> tuple[str, ...]:
        """The names that a pattern may match."""
        names = self.module, *self.aliases
        if self.stacking and self._stack == GATE_UP:
            return *names, *(f"{self.module.rpartition('.')[0]}.{each}" for each in ("gate_proj", "up_proj"))
        return names

    @property
    def _stack(self) -> str:
        return (stack_of(self.name) or self.name.rpartition("."))[-1]


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def weights_by_name(tensors: Mapping[str, Described], config: Mapping[str, object]) -> Iterator[Weight]:
    """Of a model of which only the tensors' names and shapes, and maybe the config, are known."""
    architecture = architecture_of(config)
    stacks = {place: each.shape for name, each in tensors.items() if len(each.shape) == 3 and (place := stack_of(name))}
    for name, tensor in tensors.items():
        weight = Weight(name, tuple(tensor.shape), tensor.dtype.itemsize)
        if tensor.dtype not in WIDE_DTYPES:
            yield dataclasses.replace(weight, obstacle=f"its type is {tensor.dtype}")
        elif (place := stack_of(name)) and place in stacks:
            shapes = stacks.get((place[0], GATE_UP)), stacks.get((place[0], DOWN))
            # Biased experts may interleave their gate and up rows, which no shape shows.
            is_known = architecture.stacking or f"{place[0]}.{GATE_UP}_bias" not in tensors
            stacking = _stacking(*shapes, architecture) if is_known else None
            doubt = "its layout is unknown" + ("" if model_type_of(config) else " without a config")
            yield dataclasses.replace(weight, is_product=True, stacking=stacking, obstacle=None if stacking else doubt)
        elif len(tensor.shape) != 2:
            yield dataclasses.replace(weight, obstacle="not a matrix")
        elif not name.endswith(".weight"):
            yield dataclasses.replace(weight, obstacle="not called <module>.weight")
        else:
            role = "a head" if weight.module in architecture.tied_heads else None
            yield dataclasses.replace(
                weight, is_transposed=is_skipped(weight.module, architecture.transposed), role=role
            )


def _stacking(
    gate_up: tuple[int, ...] | None, down: tuple[int, ...] | None, architecture: Architecture
) -> Stacking | None:
    """Only one way round can gate and up be [2 * I, H] while down is [H, I]."""
    if gate_up is None or down is None or gate_up[0] != down[0]:
        return None
    known = architecture.stacking or Stacking()
    if gate_up[1:] == (2 * down[2], down[1]):
        return known._replace(is_transposed=False)
    return known._replace(is_transposed=True) if gate_up[1:] == (down[2], 2 * down[1]) else None
