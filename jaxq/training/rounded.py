"""Operands that are cast before they reach a layer."""

import dataclasses
from typing import Self

import jax
import numpy as np

from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.typing import PyTree
from jaxq.runtime.shapes import as_rows
from jaxq.training.layer import scales_labels
from jaxq.training.recipes import Recipe
from jaxq.training.saved import from_parts, labels_of_parts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounded:
    """An input or a gradient in FP8, both ways round.

    Attributes:
        codes: In its own shape.
        scales: Of its rows, flattened.
        transpose: None, or as in a `Saved`.
        formats: Of it, and of its transpose.
        dtype: Its type before.
    """

    codes: PyTree
    scales: PyTree
    transpose: PyTree
    formats: tuple[Format, Format] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def labels(cls, columns: str, formats: tuple[Format, Format], dtype: np.dtype) -> Self:
        """For `over_shards`."""
        transpose = labels_of_parts(formats[1], f"{columns}#")
        return cls(f"*{columns}", scales_labels(formats[0], f"#{columns}"), transpose, formats, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def matrices(self) -> tuple[QArray, QArray | None]:
        rows = QArray(as_rows(self.codes), self.scales, None, self.formats[0])
        return rows, from_parts(self.transpose, self.formats[1])


def labelled(operand: jax.Array | Rounded, columns: str) -> tuple[PyTree, PyTree]:
    """As an argument of `over_shards`."""
    if not isinstance(operand, Rounded):
        return operand, f"*{columns}"
    labels = Rounded.labels(columns, operand.formats, operand.dtype)
    return operand, labels if operand.transpose else dataclasses.replace(labels, transpose="")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedInput:
    """An input that is rounded already, which any number of calls of `training.linear` take in place of an array.

    `share`, `rms_norm` and `swiglu` make one.

    Attributes:
        values: The wide array, through which gradients flow. Under `jit` it is made only if your own code reads it.
        rounded: What the products read. None for a recipe that multiplies in bf16, whose layers round `values`.
        recipe: The one that it was rounded for, which its layers must have too.
    """

    values: jax.Array
    rounded: Rounded | None
    recipe: Recipe = dataclasses.field(metadata={"static": True})
