"""What both passes know of a layer, on one device."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import Names, units_of
from jaxq.formats.typing import PyTree
from jaxq.runtime.dispatch import Target
from jaxq.runtime.padding import Extent
from jaxq.runtime.partitioning import Axes
from jaxq.training.recipes import ROTATED, Recipe


@dataclasses.dataclass(frozen=True)
class Layer:
    """Matrices are labelled for `over_shards`: x is "#k", the result and its gradient "#n", and w "NK".

    So w may be split over mesh axes of its own, which is tensor parallelism, and over the rows', which is FSDP.

    Attributes:
        transposed: Whether w and its gradient are "KN".
        outer: The axes of the caller's `shard_map` over which the rows are split.
    """

    target: Target
    recipe: Recipe
    transposed: bool
    outer: Names = ()
    axes: Axes = dataclasses.field(default_factory=Axes, compare=False)

    def on(self, axes: Axes) -> "Layer":
        return dataclasses.replace(self, axes=axes)

    @property
    def w_labels(self) -> str:
        return "KN" if self.transposed else "NK"

    @property
    def options(self) -> dict[str, PyTree]:
        """As the public functions take them."""
        names = {"axis_name": self.outer, "backend": self.target.backend}
        return {"recipe": self.recipe, "transposed": self.transposed, **names}

    def split(self, labels: str) -> Names:
        """The mesh axes over which those are split, and so over which their amaxes are shared."""
        return (self.outer if "#" in labels else ()) + self.axes(labels)

    def extent(self, labels: str) -> Extent | None:
        """That of the rows of a matrix with those labels, if they are padded."""
        return self.target.extent if labels[0] == "#" else None

    def gathered(self, w: QArray, labels: str) -> QArray:
        """From the parts that FSDP stores, which are cast first so that fewer bytes are sent."""
        codes, scales = self.axes.gather(w.codes, labels), self.axes.gather(w.scales, scales_labels(w.format, labels))
        return dataclasses.replace(w, codes=codes, scales=scales)

    def partial_dtype(self, summed: str, dtype: np.dtype) -> np.dtype:
        """That of a shard's product along the `summed` label."""
        return F32 if self.axes(summed) else dtype

    def total(self, product: jax.Array, summed: str, dtype: np.dtype) -> jax.Array:
        """The sum of the shards' products, rounded once."""
        if not self.axes(summed):
            return product
        # Without the barrier, XLA would hand a consumer that widens the result its unrounded value.
        return jax.lax.optimization_barrier(self.axes.sum(product, summed).astype(dtype))

    def keep_blocks(self, name: str, shape: Sequence[int], labels: str) -> None:
        """Raises unless a shard of this shape has whole blocks, for all three products."""
        if labels.startswith("*"):
            self.axes.keep_rows(name, shape, self._unit("#"))
        self.axes.keep_blocks(name, shape, labels, [self._unit(label) for label in labels.lstrip("*")])

    def _unit(self, label: str) -> int:
        """How many values along that axis must stay together."""
        recipe = self.recipe
        (x_height, x_width), (n, k), g = map(units_of, (recipe.activation, recipe.weight, recipe.gradient))
        along_a_sum = math.lcm(*g, ROTATED if recipe.hadamard else 1)  # Of the backward pass's products.
        if recipe.on_fp8_cores:  # The transposes of x and w have the weight's blocks.
            n = k = math.lcm(n, k)
            along_a_sum = math.lcm(along_a_sum, k)
        units = {"#": (x_height, along_a_sum), "n": (along_a_sum,), "k": (x_width, g[0], k), "N": (n,), "K": (k,)}
        return math.lcm(*units[label])


def scales_labels(format: Format, labels: str) -> str:
    """Of a matrix with those labels. A scale that is the same all along an axis is on every device."""
    return "".join(label if side else "_" for label, side in zip(labels, format.block, strict=True))
