"""Pytrees as nested tuples of constants, in code simple enough for TorchDynamo to trace and guard on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

import jaxq
from torch_bridge.qtensor import QTensor


def hollow(tree: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """A tree's template. Its tensors are appended to `tensors`, in the order of JAX's own flattening."""
    if isinstance(tree, Tensor) or tree is Tensor:
        tensors.append(tree)
        return "tensor", len(tensors) - 1
    if isinstance(tree, QTensor):
        return "qtensor", _each([tree.codes, tree.scales, tree.global_scale, tree.format, tree.source_dtype], tensors)
    if isinstance(tree, jaxq.Format):
        return "format", _each(
            [tree.name, tree.element.name, tree.block, tree.scale_dtype.name, tree.rule, tree.amax_floor], tensors
        )
    if isinstance(tree, dict):
        return "dict", _each([(key, tree[key]) for key in sorted(tree)], tensors)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return "namedtuple", _each([type(tree), *tree], tensors)
    if isinstance(tree, (tuple, list)):
        return "tuple" if isinstance(tree, tuple) else "list", _each(tree, tensors)
    return "constant", guard_scalar(tree) if isinstance(tree, (int, float)) else tree


def fill(template: tuple[Any, ...], tensors: list[Tensor] | None) -> Any:
    """The tree again. Without tensors, the class `Tensor` takes their places."""
    kind, content = template
    if kind == "tensor":
        return Tensor if tensors is None else tensors[content]
    if kind == "constant":
        return content
    if kind == "format":
        return _format(content)
    children = [fill(child, tensors) for child in content]
    if kind == "qtensor":
        return QTensor(*children)
    if kind == "namedtuple":
        return children[0](*children[1:])
    return dict(children) if kind == "dict" else tuple(children) if kind == "tuple" else children


def _each(children: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple([hollow(child, tensors) for child in children])


@torch.compiler.assume_constant_result
def _format(fields: tuple[Any, ...]) -> jaxq.Format:
    name, element, block, scale_dtype, rule, amax_floor = (fill(field, None) for field in fields)
    return jaxq.Format(name, np.dtype(element), block, np.dtype(scale_dtype), rule, amax_floor)
