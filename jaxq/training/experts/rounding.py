"""How each kind of recipe rounds the operands of an expert's three products, and multiplies them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import scales
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul.ragged import api as ragged
from jaxq.ops.matmul.ragged.reference import Formats, Prepared, Step, in_blocks, unchanged
from jaxq.ops.matmul.ragged.rows import BLOCK, Rows
from jaxq.ops.quantize import reference as quantizers
from jaxq.ops.quantize.api import dequantize, quantize_on
from jaxq.runtime.dispatch import Target
from jaxq.training import emulated
from jaxq.training.fp8 import saved_formats
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe


class Use(NamedTuple):
    """Which products take a matrix of rows: one that sums along each row, and a weight's gradient."""

    by_row: bool
    by_column: bool
    is_gradient: bool = False


class Rounded(NamedTuple):
    """A matrix as each of those takes it, or None. For a weight, they are the forward product and the gradient in x."""

    by_row: PyTree
    by_column: PyTree


@dataclasses.dataclass(frozen=True)
class InBf16:
    """`dtype` is that of the layer's input, and so of what lies between its products."""

    target: Target
    dtype: np.dtype

    def rounded(
        self, step: Step, inputs: Sequence[jax.Array], uses: Sequence[Use], rows: Rows, *, gathers: bool = False
    ) -> Prepared:
        """Each of the step's matrices is `Rounded` for its use."""
        made = ragged.prepare(self.target, step, inputs, list(map(self._form, uses)), rows, gathers=gathers)
        return made._replace(matrices=[self._finished(*each, rows) for each in zip(made.matrices, uses, strict=True)])

    def weight(self, w: jax.Array, *, is_kept: bool) -> Rounded:
        return Rounded(*[w.astype(BF16)] * 2)

    def forward(self, x: Operand, w: Operand, bias: jax.Array | None, rows: Rows) -> jax.Array:
        return ragged.by_expert(self.target, [x], [w], bias, rows, self.dtype)

    def input_gradient(self, gs: Sequence[Operand], ws: Sequence[Operand], rows: Rows) -> jax.Array:
        """Of projections that share an input."""
        wide = list(map(self.widened, ws))
        return ragged.by_expert(self.target, gs, wide, None, rows, self.dtype, is_transposed=True)

    def weight_gradient(self, g: Operand, x: Operand, rows: Rows, dtype: np.dtype) -> jax.Array:
        return ragged.weight_gradient(self.target, g, self.widened(x), rows, dtype)

    def widened(self, operand: Operand) -> jax.Array:
        backend = self.target.beside_a_product().backend
        return dequantize(operand, BF16, backend=backend) if isinstance(operand, QArray) else operand.astype(BF16)

    @property
    def sent_formats(self) -> Formats:
        """In which tokens, and their gradients, go to other devices."""
        return None, None

    def _form(self, use: Use) -> Formats | np.dtype:
        """In which the step leaves a matrix."""
        return BF16

    def _finished(self, made: PyTree, use: Use, rows: Rows) -> Rounded:
        return Rounded(*[lax.collapse(made, 0, 2)] * 2)


@dataclasses.dataclass(frozen=True)
class InRecipe(InBf16):
    recipe: Recipe

    @property
    def sent_formats(self) -> Formats:
        return (self.recipe.activation, self.recipe.gradient) if self.recipe.on_fp8_cores else (None, None)

    def _quantized(self, values: jax.Array, format: Format) -> QArray:
        return quantize_on(self.target.beside_a_product(), format, None, values, None, None)


class Emulated(InRecipe):
    """As in a dense layer, the backward pass multiplies the forward pass's rounded operands in bf16."""

    def weight(self, w: jax.Array, *, is_kept: bool) -> Rounded:
        if not self.recipe.weight.has_outer_scale:
            return Rounded(*[self._quantized(w, self.recipe.weight)] * 2)
        one_by_one = jax.vmap(functools.partial(emulated.quantized_weight, Layer(self.target, self.recipe, False)))
        return Rounded(*[one_by_one(w)] * 2)

    def forward(self, x: Operand, w: Operand, bias: jax.Array | None, rows: Rows) -> jax.Array:
        return ragged.by_any_expert(self.target, [x], [w], bias, rows, self.dtype)

    def _form(self, use: Use) -> Formats | np.dtype:
        return BF16 if use.is_gradient else self.dtype

    def _finished(self, made: PyTree, use: Use, rows: Rows) -> Rounded:
        x = lax.collapse(made, 0, 2)
        if use.is_gradient or self.recipe.activation is None:
            return Rounded(x, x)
        return Rounded(*[self._quantized(rows.without_padding(x), self.recipe.activation)] * 2)


class Fp8Blocks(InRecipe):
    """A matrix and its transpose are cast in the pass that makes them."""

    def weight(self, w: jax.Array, *, is_kept: bool) -> Rounded:
        format = self.recipe.weight
        (sides,) = ragged.prepare(self.target, unchanged, [w], [(format, format if is_kept else None)]).matrices
        return Rounded(*(parts and QArray(parts[0], parts[1], None, format) for parts in sides))

    def input_gradient(self, gs: Sequence[Operand], ws: Sequence[Operand], rows: Rows) -> jax.Array:
        return ragged.by_expert(self.target, gs, ws, None, rows, self.dtype)

    def weight_gradient(self, g: Operand, x: Operand, rows: Rows, dtype: np.dtype) -> jax.Array:
        return ragged.weight_gradient(self.target, g, x, rows, dtype)

    def _form(self, use: Use) -> Formats:
        recipe = self.recipe
        first, second = (recipe.gradient,) * 2 if use.is_gradient else (recipe.activation, saved_formats(recipe)[0])
        return first if use.by_row else None, second if use.by_column else None

    def _finished(self, made: PyTree, use: Use, rows: Rows) -> Rounded:
        sides = jax.tree.map(lambda blocks: lax.collapse(blocks, 0, 2), made[0]), made[1]
        pairs = zip(sides, self._form(use), strict=True)
        return Rounded(*(format and QArray(parts[0], parts[1], None, format) for parts, format in pairs))


class Fp8Rows(InRecipe):
    """A row of a transpose has a scale for each expert."""

    def weight(self, w: jax.Array, *, is_kept: bool) -> Rounded:
        format = self.recipe.weight
        return Rounded(self._quantized(w, format), self._quantized(w.mT, format) if is_kept else None)

    def forward(self, x: Operand, w: Operand, bias: jax.Array | None, rows: Rows) -> jax.Array:
        return ragged.by_any_expert(self.target, [x], [w], bias, rows, self.dtype)

    def input_gradient(self, gs: Sequence[Operand], ws: Sequence[Operand], rows: Rows) -> jax.Array:
        return ragged.by_any_expert(self.target, gs, ws, None, rows, self.dtype)

    def weight_gradient(self, g: Operand, x: Operand, rows: Rows, dtype: np.dtype) -> jax.Array:
        assert isinstance(x, QArray)
        format = dataclasses.replace(x.format, block=(BLOCK, BLOCK))
        unscaled = QArray(x.codes, jnp.ones_like(x.scales, shape=format.scales_shape(x.shape)), None, format)
        sums = ragged.weight_gradient(self.target, g, unscaled, rows, F32)
        return (sums * x.scales[rows.bounds[:-1]].mT).astype(dtype)

    def _form(self, use: Use) -> Formats | np.dtype:
        return self.dtype

    def _finished(self, made: PyTree, use: Use, rows: Rows) -> Rounded:
        format = self.recipe.gradient if use.is_gradient else self.recipe.activation
        assert format
        x = rows.without_padding(lax.collapse(made, 0, 2))
        by_column = self._by_expert(in_blocks(x).mT, format, rows) if use.by_column else None
        return Rounded(self._quantized(x, format) if use.by_row else None, by_column)

    def _by_expert(self, blocks: jax.Array, format: Format, rows: Rows) -> QArray:
        """Each block repeats its expert's scales."""
        amaxes, format = scales.amax(PORTABLE.widen(blocks), (2,)), dataclasses.replace(format, block=(1, BLOCK))
        amaxes = jnp.zeros_like(amaxes, shape=(len(rows.bounds) - 1, *amaxes.shape[1:])).at[rows.owners].max(amaxes)
        outer = scales.f32_scale(amaxes, format, PORTABLE)[rows.owners]
        codes, _ = self.target.beside_a_product().run(quantizers.quantize, blocks, outer, None, format=format)
        return QArray(codes, outer, None, format)


def rounding_for(target: Target, dtype: np.dtype, recipe: Recipe | None) -> InBf16:
    if recipe is None:
        return InBf16(target, dtype)
    if (kind := _kind_of(recipe)) is None:
        raise ValueError(cannot_round(recipe))
    return kind(target, dtype, recipe)


def cannot_round(recipe: Recipe) -> str | None:
    if _kind_of(recipe):
        return None
    return (
        f"experts have no recipe with weights in {recipe.weight.name} and gradients in "
        f"{recipe.gradient.name if recipe.gradient else 'bf16'}; use fp8_block, fp8_row, or one that leaves "
        "gradients unrounded, such as nvfp4"
    )


def _kind_of(recipe: Recipe) -> type[InRecipe] | None:
    if not recipe.on_fp8_cores:
        return Emulated if recipe.gradient is None and not recipe.weight.per_tensor else None
    blocks = [each and each.block for each in (recipe.activation, recipe.weight, recipe.gradient)]
    if blocks == [(1, BLOCK), (BLOCK, BLOCK), (1, BLOCK)]:
        return Fp8Blocks
    return Fp8Rows if blocks == [(1, None)] * 3 else None
