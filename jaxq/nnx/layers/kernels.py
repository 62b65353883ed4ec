"""The kernels of Flax's layers, as the matrices that are rounded."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.transform.layout import Layout

FlaxLayer = nnx.Linear | nnx.LinearGeneral | nnx.Einsum
Result = TypeVar("Result")


class KernelAxes(NamedTuple):
    """The role of each axis of one layer's kernel. `nnx.vmap` stacks kernels along further leading axes."""

    shape: tuple[int, ...]
    batch: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    @classmethod
    def of(cls, layer: FlaxLayer) -> Self:
        if isinstance(layer, nnx.Linear):
            return cls(layer.kernel.shape[-2:], (), (1,), (0,))
        if isinstance(layer, nnx.LinearGeneral):
            roles = "b" * len(layer.batch_axis) + "i" * len(layer.in_features) + "o" * len(layer.out_features)
        else:
            x, kernel, result = _subscripts(layer)
            roles = "".join("i" if each not in result else "b" if each in x else "o" for each in kernel)
        batch, outputs, inputs = (tuple(axis for axis, own in enumerate(roles) if own == role) for role in "boi")
        return cls(layer.kernel.shape[-len(roles) :], batch, outputs, inputs)

    @property
    def merged(self) -> tuple[tuple[int, ...], ...]:
        """The axes that make each axis of the matrices: [out, in], or [batch, out, in]."""
        is_batched = any(self.shape[axis] > 1 for axis in self.batch)
        return (self.batch, self.outputs, self.inputs) if is_batched else (self.outputs, self.inputs)

    @property
    def matrices(self) -> tuple[int, ...]:
        """Their shape."""
        return tuple(math.prod(self.shape[axis] for axis in axes) for axes in self.merged)

    @property
    def layout(self) -> Layout:
        """Of the kernel, once it is stored as matrices."""
        return Layout.of([self.shape[axis] for axis in self._order]).transposed(
            map(self._order.index, range(len(self.shape)))
        )

    def as_matrices(self, kernel: jax.Array) -> jax.Array:
        stack = kernel.shape[: -len(self.shape)]
        order = *range(len(stack)), *(len(stack) + axis for axis in self._order)
        return kernel.transpose(order).reshape(*stack, *self.matrices)

    @property
    def _order(self) -> tuple[int, ...]:
        return self.batch + self.outputs + self.inputs


def stack_shape(layer: FlaxLayer) -> tuple[int, ...]:
    return layer.kernel.shape[: -len(KernelAxes.of(layer).shape)]


def matrices_shape(layer: FlaxLayer) -> tuple[int, ...]:
    return *stack_shape(layer), *KernelAxes.of(layer).matrices


def of_each_matrix(function: Callable[..., Result], layer: FlaxLayer, *others: jax.Array | None) -> Result:
    """Each needs its own scales. `others` have the leading axes of the matrices."""
    if isinstance(layer, nnx.Linear):
        _refuse_late_stack(layer)
    matrices = KernelAxes.of(layer).as_matrices(layer.kernel[...])
    return vmapped(function, matrices.ndim - 2)(matrices, *others)


def vmapped(function: Callable[..., Result], times: int) -> Callable[..., Result]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(times), function)


def is_plain_product(layer: FlaxLayer) -> bool:
    """Whether it multiplies in Flax's own way, along axes that its attributes name and that come after any stack's."""
    if isinstance(layer, nnx.LinearGeneral):
        shape = *layer.batch_axis.values(), *layer.in_features, *layer.out_features
        is_flaxs = layer.dot_general in (None, jax.lax.dot_general) and layer.dot_general_cls is None
        return is_flaxs and KernelAxes.of(layer).shape == shape
    if isinstance(layer, nnx.Einsum):
        x, kernel, result = _subscripts(layer)
        is_matrix = len(set(kernel)) == len(kernel) > 1 and "." not in kernel and set(kernel) <= set(x + result)
        axes = KernelAxes.of(layer)
        has_both = bool(axes.outputs and axes.inputs)
        return layer.einsum_op is jnp.einsum and is_matrix and has_both and axes.shape == tuple(layer.kernel_shape)
    return True


def _refuse_late_stack(layer: nnx.Linear) -> None:
    own, shape = (layer.in_features, layer.out_features), layer.kernel.shape
    if shape[-2:] != own and own in itertools.combinations(shape, 2):
        raise ValueError(
            f"an nnx.Linear{own} has a kernel of {shape}, but only leading axes may be a stack's; "
            "build it with out_axes=0, convert it under nnx.vmap, or skip it"
        )


def _subscripts(layer: nnx.Einsum) -> list[str]:
    """Of x, the kernel and the result."""
    return layer.einsum_str.replace("->", ",").split(",")
