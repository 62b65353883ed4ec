"""How each kind of recipe rounds the operands of an expert's three products."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxq.formats import scales
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import FORMATS, Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul import reference as matmul
from jaxq.ops.matmul.reference import RAGGED_BLOCK
from jaxq.ops.quantize import reference as quantizers
from jaxq.ops.quantize.api import dequantize, quantize_on
from jaxq.runtime.dispatch import Target
from jaxq.training import emulated
from jaxq.training.casts import cast
from jaxq.training.experts.rows import Rows
from jaxq.training.fp8 import saved_formats
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe


@dataclasses.dataclass(frozen=True)
class InBf16:
    """A method that gives a pair gives the operand of the next product, and what the backward pass needs of it."""

    target: Target

    def input(self, x: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        return (x.astype(BF16),) * 2

    def weight(self, w: jax.Array) -> tuple[Operand, Operand]:
        return (w.astype(BF16),) * 2

    def gradient(self, g: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        """For the gradients of x and of w."""
        return (g.astype(BF16),) * 2

    def transposed_weight(self, saved: Operand) -> Operand:
        return self._widened(saved).mT

    def weight_gradient(self, g: Operand, x: Operand, rows: Rows) -> jax.Array:
        return self._ragged(self._widened(g).T, self._widened(x).T, rows)

    def _ragged(self, left: Operand, right: Operand, rows: Rows) -> jax.Array:
        """Triton has no kernel for it."""
        target = dataclasses.replace(self.target, backend="xla") if self.target.backend == "triton" else self.target
        return target.run(matmul.ragged_linear, left, right, rows.bounds)

    def _widened(self, operand: Operand) -> jax.Array:
        backend = self.target.beside_a_product().backend
        return dequantize(operand, BF16, backend=backend) if isinstance(operand, QArray) else operand

    def _quantized(self, values: jax.Array, format: Format) -> QArray:
        return quantize_on(self.target.beside_a_product(), format, None, values, None, None)


@dataclasses.dataclass(frozen=True)
class Emulated(InBf16):
    """As in a dense layer, the backward pass multiplies the rounded operands in bf16."""

    recipe: Recipe

    def input(self, x: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        return (self._quantized(x, self.recipe.activation) if self.recipe.activation else x,) * 2

    def weight(self, w: jax.Array) -> tuple[Operand, Operand]:
        if not self.recipe.weight.has_outer_scale:
            return (self._quantized(w, self.recipe.weight),) * 2
        return (jax.vmap(functools.partial(emulated.quantized_weight, Layer(self.target, self.recipe, False)))(w),) * 2


@dataclasses.dataclass(frozen=True)
class Fp8Blocks(Emulated):
    """A matrix and its transpose are cast from one read, and square blocks let one weight serve both passes."""

    def input(self, x: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        return self._cast(x, self.recipe.activation, saved_formats(self.recipe)[0])

    def gradient(self, g: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        return self._cast(g, self.recipe.gradient, self.recipe.gradient)

    def transposed_weight(self, saved: Operand) -> Operand:
        return jax.tree.map(jnp.matrix_transpose, saved)

    def weight_gradient(self, g: Operand, x: Operand, rows: Rows) -> jax.Array:
        return self._ragged(g, x, rows)

    def _cast(self, values: jax.Array, *formats: Format | None) -> tuple[Operand, Operand]:
        first, second, _ = cast(Layer(self.target, self.recipe, False), values, "#k", (formats[0], formats[1]), None)
        assert first
        assert second
        return first, second


@dataclasses.dataclass(frozen=True)
class Fp8Rows(Emulated):
    """A row of a transpose has a scale for each expert."""

    def input(self, x: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        return self._both(x, self.recipe.activation, rows)

    def weight(self, w: jax.Array) -> tuple[Operand, Operand]:
        return self._quantized(w, self.recipe.weight), self._quantized(w.mT, self.recipe.weight)

    def gradient(self, g: jax.Array, rows: Rows) -> tuple[Operand, Operand]:
        return self._both(g, self.recipe.gradient, rows)

    def transposed_weight(self, saved: Operand) -> Operand:
        return saved

    def weight_gradient(self, g: Operand, x: Operand, rows: Rows) -> jax.Array:
        assert isinstance(g, QArray)
        assert isinstance(x, QArray)
        unit = jnp.ones((1, 1), F32)
        g_codes, x_codes = (
            QArray(q.codes, unit, None, dataclasses.replace(FORMATS["fp8"], element=q.format.element)) for q in (g, x)
        )
        g_scales, x_scales = (q.scales[:, rows.bounds[:-1]].T for q in (g, x))
        return self._ragged(g_codes, x_codes, rows) * (g_scales[:, :, None] * x_scales[:, None, :])

    def _both(self, values: jax.Array, format: Format | None, rows: Rows) -> tuple[Operand, Operand]:
        assert format
        owners, in_blocks = rows.expert_of_blocks, dataclasses.replace(format, block=(1, RAGGED_BLOCK))
        amaxes = scales.amax(PORTABLE.widen(values).reshape(len(owners), RAGGED_BLOCK, -1), (1,))[:, 0]
        amaxes = jnp.zeros((len(rows.bounds) - 1, values.shape[1]), jnp.int32).at[owners].max(amaxes)
        outer = scales.f32_scale(amaxes, format, PORTABLE)[owners].T
        codes, _ = self.target.beside_a_product().run(quantizers.quantize, values.T, outer, None, format=in_blocks)
        return self._quantized(values, format), QArray(codes, outer, None, in_blocks)


def rounding_for(target: Target, recipe: Recipe | None) -> InBf16:
    if recipe is None:
        return InBf16(target)
    blocks = [each and each.block for each in (recipe.activation, recipe.weight, recipe.gradient)]
    if not recipe.on_fp8_cores and recipe.gradient is None and not recipe.weight.per_tensor:
        return Emulated(target, recipe)
    if recipe.on_fp8_cores and blocks == [(1, RAGGED_BLOCK), (RAGGED_BLOCK, RAGGED_BLOCK), (1, RAGGED_BLOCK)]:
        return Fp8Blocks(target, recipe)
    if recipe.on_fp8_cores and blocks == [(1, None)] * 3:
        return Fp8Rows(target, recipe)
    raise ValueError(
        f"experts have no recipe with weights in {recipe.weight.name} and gradients in "
        f"{recipe.gradient.name if recipe.gradient else 'bf16'}; use fp8_block, fp8_row, None, or one that leaves "
        "gradients unrounded, such as nvfp4"
    )
