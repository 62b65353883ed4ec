"""How each kind of recipe rounds the operands of an expert's three products, and multiplies them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import scales
from jaxq.formats.dtypes import BF16
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul.ragged import api as ragged
from jaxq.ops.matmul.ragged.reference import Formats, Prepared, Step, unchanged
from jaxq.ops.matmul.ragged.rows import BLOCK, Rows
from jaxq.ops.quantize.api import dequantize, quantize_on
from jaxq.ops.quantize.reference import Outers
from jaxq.runtime.dispatch import Target
from jaxq.training import emulated
from jaxq.training.experts import steps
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
        prepare = functools.partial(ragged.prepare, self.target, inputs=inputs, rows=rows, gathers=gathers)
        made = prepare(step, forms=list(map(self._form, uses)), outers=self._outers(prepare, step, uses, rows))
        return made._replace(matrices=[self._finished(*each, rows) for each in zip(made.matrices, uses, strict=True)])

    def weights(self, ws: Sequence[jax.Array], *, are_kept: bool) -> list[Rounded]:
        """Of projections that share an input."""
        return [Rounded(*[self._weight(w)] * 2) for w in ws]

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

    def _weight(self, w: jax.Array) -> Operand:
        return w.astype(BF16)

    def _outers(self, prepare: Callable[..., Prepared], step: Step, uses: Sequence[Use], rows: Rows) -> list[Outers]:
        """The scales that must be known before a tile is cast."""
        return []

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


class Emulated(InRecipe):
    """As in a dense layer, the backward pass multiplies the forward pass's rounded operands in bf16."""

    def forward(self, x: Operand, w: Operand, bias: jax.Array | None, rows: Rows) -> jax.Array:
        return ragged.by_any_expert(self.target, [x], [w], bias, rows, self.dtype)

    def _weight(self, w: jax.Array) -> Operand:
        if not self.recipe.weight.has_outer_scale:
            return self._quantized(w, self.recipe.weight)
        return jax.vmap(functools.partial(emulated.quantized_weight, Layer(self.target, self.recipe, False)))(w)

    def _form(self, use: Use) -> Formats | np.dtype:
        return BF16 if use.is_gradient else self.dtype

    def _finished(self, made: PyTree, use: Use, rows: Rows) -> Rounded:
        x = lax.collapse(made, 0, 2)
        if use.is_gradient or self.recipe.activation is None:
            return Rounded(x, x)
        return Rounded(*[self._quantized(rows.without_padding(x), self.recipe.activation)] * 2)

    def _quantized(self, values: jax.Array, format: Format) -> QArray:
        return quantize_on(self.target.beside_a_product(), format, None, values, None, None)


class Fp8Blocks(InRecipe):
    """A matrix and its transpose are cast in the pass that makes them."""

    def weights(self, ws: Sequence[jax.Array], *, are_kept: bool) -> list[Rounded]:
        format = self.recipe.weight
        forms = [(format, format if are_kept else None)]
        sides = (ragged.prepare(self.target, unchanged, [w], forms).matrices[0] for w in ws)
        return [Rounded(*(parts and QArray(parts[0], parts[1], None, format) for parts in each)) for each in sides]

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


class Fp8Rows(Fp8Blocks):
    """A first pass finds the amaxes. Every block of 128 along a row then repeats that row's scale.

    A row of a transpose has a scale for each expert. Weights that share an input share their transposes' scales, as
    one matrix would, so that its gradient is one sum.
    """

    def weights(self, ws: Sequence[jax.Array], *, are_kept: bool) -> list[Rounded]:
        format, measure = self.recipe.weight, functools.partial(steps.amaxes, step=unchanged)
        found = [ragged.prepare(self.target, measure, [w], []) for w in ws]
        shared = _scales(jnp.concatenate([each.of_columns[0] for each in found], 1).mT, format)
        forms = [(_in_blocks(format), _in_blocks(format) if are_kept else None)]

        def cast(w: jax.Array, found: Prepared) -> Rounded:
            own = _scales(found.of_rows[0], format)
            ((first, second),) = ragged.prepare(self.target, unchanged, [w], forms, outers=[(own, shared)]).matrices
            return Rounded(QArray(first[0], own, None, format), second and QArray(second[0], shared, None, format))

        return list(map(cast, ws, found))

    def _outers(self, prepare: Callable[..., Prepared], step: Step, uses: Sequence[Use], rows: Rows) -> list[Outers]:
        def outers(use: Use, of_rows: jax.Array, of_columns: jax.Array) -> Outers:
            first, second = self._form(use)
            by_column = _scales(rows.amax_by_expert(of_columns).mT, second) if second else None
            return _scales(of_rows, first) if first else None, by_column

        found = prepare(functools.partial(steps.amaxes, step=step), forms=[])
        return list(map(outers, uses, found.of_rows, found.of_columns))

    def _form(self, use: Use) -> Formats:
        first, second = super()._form(use)
        return first and _in_blocks(first), second and _in_blocks(second)


def _scales(amaxes: jax.Array, format: Format) -> jax.Array:
    """From those of the parts of each row."""
    return scales.f32_scale(scales.amax(amaxes, (-1,)), format, PORTABLE)


def _in_blocks(format: Format) -> Format:
    return dataclasses.replace(format, block=(1, BLOCK))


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
