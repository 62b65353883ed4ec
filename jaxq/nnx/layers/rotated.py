"""A norm and a linear layer, fused in 4 bits."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.formats.dtypes import WIDE_DTYPES
from jaxq.formats.rotation import RotatedArray, Rotation
from jaxq.nnx.layers.calls import Sharding, output_of
from jaxq.nnx.layers.packed import Packed
from jaxq.nnx.layers.trained import Linear
from jaxq.ops.rotated import quantize_rotated, rotated_linear
from jaxq.runtime import arguments


class RotatedLinear(nnx.Module):
    """An RMSNorm and the linear layer after it as one layer, whose weights and activations are both in 4 bits.

    It shares the bias and the norm's scale with the layers that it is made of, and gradients reach those two. It keeps
    the linear layer's `in_features`, `out_features`, `dtype`, `param_dtype` and `preferred_element_type`.

    Args:
        layer: The `nnx.Linear`, whose kernel is rotated and packed.
        norm: The `nnx.RMSNorm` before it, if there is one.
        seed: Chooses the rotation, which the layer's state holds.

    Attributes:
        codes: That field of the weight's `RotatedArray`, as a `Packed` variable.
        norms: Likewise.
        permutation: Likewise.
        signs: Likewise.
        bias: The linear layer's, `[out]`, or None.
        scale: The norm's, `[in]`, or None.
        epsilon: The norm's `epsilon`.
        norm_dtype: The norm's `dtype`.

    Example:
        ```python
        from flax import nnx

        rngs = nnx.Rngs(0)
        layer = jaxq.nnx.RotatedLinear(nnx.Linear(32, 16, rngs=rngs), nnx.RMSNorm(32, rngs=rngs))
        y = layer(jnp.ones((8, 32)))  # [8, 16]
        ```
    """

    def __init__(self, layer: nnx.Linear, norm: nnx.RMSNorm | None = None, *, seed: int = 0) -> None:
        if type(layer) not in (nnx.Linear, Linear):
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

    def __call__(self, inputs: jax.Array, out_sharding: Sharding = None) -> jax.Array:
        """Applies the norm and the layer: from `[..., in]` to `[..., out]`."""
        scale, bias = (None if each is None else each[...] for each in (self.scale, self.bias))
        normed = inputs.dtype if scale is None else self.norm_dtype or jnp.promote_types(inputs.dtype, scale.dtype)
        dtype = self.dtype or jnp.promote_types(normed, self.param_dtype)
        # The layer's type may be too narrow for values that have yet to be normed.
        x = inputs if inputs.dtype in WIDE_DTYPES else jnp.asarray(inputs, dtype)
        y = rotated_linear(x, self.quantized_weight(), bias, norm_weight=scale, rms_eps=self.epsilon, out_dtype=dtype)
        return output_of(self, y, out_sharding)

    def quantized_weight(self) -> RotatedArray:
        """Returns the packed weight, `[out, in]`."""
        return RotatedArray(self.codes[...], self.norms[...], self.permutation[...], self.signs[...])


def _check_fusable(norm: nnx.Module, width: int) -> None:
    if type(norm) is not nnx.RMSNorm or norm.scale is None:
        raise TypeError(f"norm is a {type(norm).__name__}, but must be an nnx.RMSNorm with use_scale=True")
    if jax.tree.leaves((norm.reduction_axes, norm.feature_axes, norm.axis_name)) != [-1, -1]:
        raise ValueError(
            f"norm has reduction_axes={norm.reduction_axes}, feature_axes={norm.feature_axes} and "
            f"axis_name={norm.axis_name!r}, but only -1, -1 and None can be fused; call it before the layer"
        )
    arguments.for_each_column("norm.scale", norm.scale[...], width)
