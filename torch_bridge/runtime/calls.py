"""A program and its inputs, and what is compiled for them: their own shapes, or their bucket's."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from torch_bridge.runtime import buckets
from torch_bridge.runtime.buckets import Shape
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.program import Program
from torch_bridge.runtime.transfer import plain, to_torch

_MOST_UNSKIPPED_ROWS = 256  # So few are one tile of a product, whose time goes to reading the weight.


class Specialization(NamedTuple):
    """What an `Executable` is made of. The samples give its types and its device, and may have other rows."""

    program: Program
    samples: Sequence[Tensor]
    shapes: Sequence[Shape]

    @property
    def key(self) -> str:
        """A string, which remembers its hash."""
        return f"{self.program.name} {self.samples[0].device} {[t.dtype for t in self.samples]} {self.shapes}"


class Call:
    def __init__(self, program: Program, tensors: Sequence[Tensor]) -> None:
        if len(devices := {t.device for t in tensors}) != 1:
            raise RuntimeError(
                f"{program} got tensors on {sorted(map(str, devices))}; pass at least one, and all on one device"
            )
        self.program, self.tensors, self.shapes = program, list(map(plain, tensors)), [tuple(t.shape) for t in tensors]
        self.leading = buckets.shared_leading(self.shapes, program.has_rows, program.row_rank)

    def as_it_is(self) -> Specialization:
        return Specialization(self.program, self.tensors, self.shapes)

    def with_rows(self, rows: int) -> Specialization:
        flat = buckets.flat(self.leading, rows)
        return self.as_it_is()._replace(
            shapes=buckets.with_leading(self.shapes, self.program.has_rows, self.leading, flat)
        )

    def has_extent(self, size: int) -> bool:
        """Whether the program of that bucket is told how many of its rows are real."""
        return self.program.takes_extent and size > (2 if self.program.mixes_rows else _MOST_UNSKIPPED_ROWS)

    def in_bucket(self, size: int) -> Specialization:
        program, samples, shapes = padded = self.with_rows(size)
        if not self.has_extent(size):
            return padded
        return Specialization(program.within_extent, [*samples, self.extent(size, size)], [*shapes, (1,)])

    def extent(self, rows: int, size: int) -> Tensor:
        """That number on the device, with no launch to put it there."""
        return _counting(self.tensors[0].device, size)[size - rows :][:1]


@functools.cache
def _counting(device: torch.device, size: int) -> Tensor:
    """Down to half of `size`. It stays for good, for CUDA graphs' sake; and so is JAX's, outside their memory pools."""
    return to_torch(jax.device_put(np.arange(size, size // 2, -1, dtype=np.int32), jax_device(device)))
