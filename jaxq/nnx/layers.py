"""Flax NNX layers."""

import functools
from collections.abc import Callable
from typing import TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxq import training
from jaxq.formats.dtypes import WIDE_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.rotation import RotatedArray, Rotation
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul import linear
from jaxq.ops.rotated import quantize_rotated, rotated_linear
from jaxq.runtime import arguments
from jaxq.training import Recipe


class Linear(nnx.Linear):
    """`nnx.Linear`, with its arguments and its [in, out] kernel, trained in a recipe.

    The kernel is rounded from its own type, whatever `dtype` is.

    Attributes:
        scaling: None, or for a recipe with a history, its state.
        rngs: None, or for a recipe that rounds stochastically, its own stream.
    """

    def __init__(self, *args: PyTree, recipe: str | Recipe = "fp8", rngs: nnx.Rngs, **options: PyTree) -> None:
        super().__init__(*args, rngs=rngs, **options)
        recipe = training.get_recipe(recipe)
        self._adopt(recipe, rngs.params() if recipe.stochastic else None)

    def __call__(self, inputs: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None) -> jax.Array:
        x, bias = _inputs(self, inputs, self.kernel.dtype)
        key = None if self.rngs is None else self.rngs()
        y = training.linear(x, self.kernel[...], bias, recipe=self.recipe, transposed=True, state=self.scaling, key=key)
        return _output(self, y, out_sharding)

    def quantized_weight(self) -> QArray:
        """What the next call multiplies by, as [out, in]."""
        scales = None if self.scaling is None else training.scales_of(self.scaling[...], self.recipe)
        return of_each_kernel(functools.partial(training.quantized_weight, recipe=self.recipe, scales=scales), self)

    def _adopt(self, recipe: Recipe, key: jax.Array | None) -> None:
        self.recipe = recipe
        self.scaling = nnx.data(training.new_state(recipe) if recipe.history else None)
        self.rngs = nnx.data(nnx.Rngs(key) if recipe.stochastic else None)


class Packed(nnx.Variable[jax.Array]):
    """A part of a packed weight. It is no `nnx.Param`, so optimizers leave it alone."""


class PackedLinear(nnx.Module):
    """What `quantize_model` makes of an `nnx.Linear`. Gradients reach its input and its bias."""

    def __init__(self, layer: nnx.Linear, weight: QArray, act_format: Format | None) -> None:
        self.codes, self.scales = Packed(weight.codes), Packed(weight.scales)
        self.global_scale = nnx.data(None if weight.global_scale is None else Packed(weight.global_scale))
        self.bias, self.format, self.act_format = nnx.data(layer.bias), weight.format, act_format
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.dtype, self.param_dtype = layer.dtype, layer.kernel.dtype
        self.preferred_element_type = layer.preferred_element_type

    def __call__(self, inputs: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None) -> jax.Array:
        x, bias = _inputs(self, inputs, self.param_dtype)
        return _output(self, linear(x, self.quantized_weight(), bias, act_format=self.act_format), out_sharding)

    def quantized_weight(self) -> QArray:
        global_scale = None if self.global_scale is None else self.global_scale[...]
        return QArray(self.codes[...], self.scales[...], global_scale, self.format, self.param_dtype)


class RotatedLinear(nnx.Module):
    """An `nnx.RMSNorm`, if one is given, and then an `nnx.Linear`, with weights and activations in 4 bits.

    It shares their bias and scale, which gradients reach. `seed` is the rotation's, and the state holds the rotation.
    """

    def __init__(self, layer: nnx.Linear, norm: nnx.RMSNorm | None = None, *, seed: int = 0) -> None:
        if not is_convertible(layer):
            raise TypeError(
                f"layer is a {type(layer).__name__}; pass an nnx.Linear, and no subclass, which may do more"
            )
        if layer.kernel.ndim > 2:
            raise ValueError(f"layer is a stack, with a kernel of {layer.kernel.shape}; convert it under nnx.vmap")
        if norm is not None:
            _check_fusable(norm, layer.in_features)
        weight = quantize_rotated(layer.kernel[...].T, Rotation.from_seed(layer.in_features, seed))
        self.codes, self.norms, self.permutation, self.signs = map(Packed, weight)
        self.bias, self.scale = nnx.data(layer.bias), nnx.data(None if norm is None else norm.scale)
        self.epsilon, self.norm_dtype = (1e-6, None) if norm is None else (norm.epsilon, norm.dtype)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.dtype, self.param_dtype = layer.dtype, layer.kernel.dtype
        self.preferred_element_type = layer.preferred_element_type

    def __call__(self, inputs: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None) -> jax.Array:
        scale, bias = (None if each is None else each[...] for each in (self.scale, self.bias))
        normed = inputs.dtype if scale is None else self.norm_dtype or jnp.promote_types(inputs.dtype, scale.dtype)
        dtype = self.dtype or jnp.promote_types(normed, self.param_dtype)
        # The layer's type may be too narrow for values that have yet to be normed.
        x = inputs if inputs.dtype in WIDE_DTYPES else jnp.asarray(inputs, dtype)
        y = rotated_linear(x, self.quantized_weight(), bias, norm_weight=scale, rms_eps=self.epsilon, out_dtype=dtype)
        return _output(self, y, out_sharding)

    def quantized_weight(self) -> RotatedArray:
        return RotatedArray(self.codes[...], self.norms[...], self.permutation[...], self.signs[...])


def is_convertible(module: object) -> TypeGuard[nnx.Linear]:
    return type(module) in (nnx.Linear, Linear)


def _check_fusable(norm: nnx.Module, width: int) -> None:
    if type(norm) is not nnx.RMSNorm or norm.scale is None:
        raise TypeError(f"norm is a {type(norm).__name__}, but must be an nnx.RMSNorm with use_scale=True")
    if jax.tree.leaves((norm.reduction_axes, norm.feature_axes, norm.axis_name)) != [-1, -1]:
        raise ValueError(
            f"norm has reduction_axes={norm.reduction_axes}, feature_axes={norm.feature_axes} and "
            f"axis_name={norm.axis_name!r}, but only -1, -1 and None can be fused; call it before the layer"
        )
    arguments.for_each_column("norm.scale", norm.scale[...], width)


def of_each_kernel(function: Callable[[jax.Array], QArray], layer: nnx.Linear) -> QArray:
    """`nnx.vmap` and `nnx.scan` stack kernels, and each needs its own scales."""
    for _ in range(layer.kernel.ndim - 2):
        function = jax.vmap(function)
    return function(layer.kernel[...].mT)


def _inputs(
    layer: nnx.Linear | PackedLinear, inputs: jax.Array, kernel_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array | None]:
    dtype = layer.dtype or jnp.promote_types(inputs.dtype, kernel_dtype)
    return jnp.asarray(inputs, dtype), None if layer.bias is None else layer.bias[...]


def _output(
    layer: nnx.Linear | PackedLinear | RotatedLinear, y: jax.Array, sharding: NamedSharding | PartitionSpec | None
) -> jax.Array:
    y = y.astype(layer.preferred_element_type or y.dtype)
    return y if sharding is None else jax.sharding.reshard(y, sharding)
