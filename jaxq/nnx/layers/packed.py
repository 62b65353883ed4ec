"""Layers whose weight is packed."""

import jax
from flax import nnx

from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.typing import PyTree
from jaxq.nnx.layers.annotations import annotate
from jaxq.nnx.layers.calls import Sharding, as_flax, inputs_of, output_of
from jaxq.nnx.layers.kernels import FlaxLayer, KernelAxes
from jaxq.ops.matmul import linear
from jaxq.transform import PackedParam
from jaxq.transform.autocast import Products


class Packed(nnx.Variable[jax.Array]):
    """The kind of variable that holds a part of a packed weight. It is no `nnx.Param`, so optimizers leave it alone."""


class PackedLayer(nnx.Module):
    """Gradients reach its input and its bias."""

    def __init__(self, layer: FlaxLayer, weight: QArray, act_format: Format | None) -> None:
        self.codes, self.scales = Packed(weight.codes), Packed(weight.scales)
        self.global_scale = nnx.data(None if weight.global_scale is None else Packed(weight.global_scale))
        annotate((self.codes, self.scales, self.global_scale), layer, weight)
        self.bias, self.format, self.act_format = nnx.data(layer.bias), weight.format, act_format
        self.dtype, self.param_dtype = layer.dtype, layer.kernel.dtype
        self.preferred_element_type = layer.preferred_element_type

    def quantized_weight(self) -> QArray:
        """Returns the packed weight, `[out, in]`, after the axes of any stack or batch."""
        global_scale = None if self.global_scale is None else self.global_scale[...]
        return QArray(self.codes[...], self.scales[...], global_scale, self.format, self.param_dtype)


class PackedLinear(PackedLayer):
    """A linear layer with a packed weight, which `quantize_model` and `load` make of an `nnx.Linear`.

    Gradients reach its input and its bias. It keeps that layer's `in_features`, `out_features`, `dtype`, `param_dtype`
    and `preferred_element_type`.

    Attributes:
        codes: The weight's codes, as a `Packed` variable.
        scales: Its scales, likewise.
        global_scale: Its global scale, likewise, or None.
        bias: The layer's own `nnx.Param`, `[out]`, or None.
        format: The weight's format.
        act_format: The format to which the input is rounded, or None if it is not.
    """

    def __init__(self, layer: nnx.Linear, weight: QArray, act_format: Format | None) -> None:
        super().__init__(layer, weight, act_format)
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def __call__(self, inputs: jax.Array, out_sharding: Sharding = None) -> jax.Array:
        """Applies the layer: from `[..., in]` to `[..., out]`."""
        x, bias = inputs_of(self, inputs, self.param_dtype)
        return output_of(self, linear(x, self.quantized_weight(), bias, act_format=self.act_format), out_sharding)


class PackedGeneral(PackedLayer):
    """A layer with a packed weight, which `quantize_model` and `load` make of an `nnx.LinearGeneral` or `nnx.Einsum`.

    It has that layer's settings, and the variables and formats that a `PackedLinear` has. If it is given a `kernel`, as
    by `nnx.update` with a state in which it was wide, it turns back into Flax's layer.

    Attributes:
        flax_class: The class that it was made of.
        layout: Where the kernel's own axes lie in the packed matrices.
    """

    def __init__(self, layer: nnx.LinearGeneral | nnx.Einsum, weight: QArray, act_format: Format | None) -> None:
        super().__init__(layer, weight, act_format)
        self.flax_class = nnx.Einsum if isinstance(layer, nnx.Einsum) else nnx.LinearGeneral
        self.layout = KernelAxes.of(layer).layout
        for name in vars(layer).keys() - vars(self).keys() - {"kernel", "recipe", "scaling", "rngs"}:
            setattr(self, name, getattr(layer, name))

    def __call__(self, inputs: jax.Array, *args: PyTree, **kwargs: PyTree) -> jax.Array:
        """Applies the layer, with the arguments that Flax's own takes."""
        kernel = PackedParam(self.quantized_weight(), self.layout, self.act_format)
        return as_flax(self, self.flax_class, kernel, Products(None, None))(inputs, *args, **kwargs)

    def __setattr__(self, name: str, value: PyTree) -> None:
        if name == "kernel":
            self._widen(value if isinstance(value, nnx.Variable) else nnx.Param(value))
        else:
            super().__setattr__(name, value)

    def _widen(self, kernel: nnx.Variable[jax.Array]) -> None:
        flax_class = self.flax_class
        for each in ("codes", "scales", "global_scale", "format", "act_format", "layout", "flax_class"):
            delattr(self, each)
        self.__class__ = flax_class  # type: ignore[assignment]
        nnx.update(self, {"kernel": kernel})
