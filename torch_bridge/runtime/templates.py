"""Pytrees as nested tuples of constants, in code simple enough for TorchDynamo to trace and guard on."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

import jaxq
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree

LIMITS = (
    "under torch.compile, jaxq's functions take and return only tensors, QTensors, formats, dtypes, numbers, "
    "strings and None, in tuples, named tuples, lists, dicts and OrderedDicts"
)
Template = tuple[PyTree, ...]  # A kind, and its content.
_CONTAINERS: dict[str, Callable[[list[PyTree]], PyTree]] = {
    "tuple": tuple,
    "list": list,
    "dict": dict,
    "ordered": OrderedDict,
}


def hollow(tree: PyTree, tensors: list[PyTree]) -> Template | None:
    """A tree's template, or None if it is beyond `LIMITS`. Its tensors join `tensors`, in the order of JAX's leaves."""
    if isinstance(tree, Tensor) or tree is Tensor:
        tensors.append(tree)
        return "tensor", len(tensors) - 1
    if isinstance(tree, QTensor):
        return _node("qtensor", [tree.codes, tree.scales, tree.global_scale, tree.format, tree.source_dtype], tensors)
    if isinstance(tree, jaxq.Format):
        return _node(
            "format",
            [tree.name, tree.element.name, tree.block, tree.scale_dtype.name, tree.rule, tree.amax_floor],
            tensors,
        )
    if isinstance(tree, dict) and type(tree) is dict:  # TorchDynamo cannot take the type of everything.
        return _node("dict", [(key, tree[key]) for key in sorted(tree)], tensors)
    if isinstance(tree, OrderedDict):
        return _node("ordered", list(tree.items()), tensors)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return _node(type(tree), list(tree), tensors)
    if isinstance(tree, (tuple, list)):
        return _node("tuple" if isinstance(tree, tuple) else "list", tree, tensors)
    if isinstance(tree, (int, float)):
        return "constant", guard_scalar(tree)
    return ("constant", tree) if tree is None or isinstance(tree, (str, torch.dtype)) else None


def fill(template: Template, tensors: list[Tensor] | None) -> PyTree:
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
        return QTensor(*children) if tensors is None else QTensor(*children).detach()
    return _CONTAINERS[kind](children) if isinstance(kind, str) else kind(*children)


def _node(kind: str | type, children: Iterable[PyTree], tensors: list[PyTree]) -> Template | None:
    templates = tuple([hollow(child, tensors) for child in children])
    return None if any(each is None for each in templates) else (kind, templates)


@torch.compiler.assume_constant_result
def _format(fields: Template) -> jaxq.Format:
    name, element, block, scale_dtype, rule, amax_floor = (fill(field, None) for field in fields)
    return jaxq.Format(name, element, block, np.dtype(scale_dtype), rule, amax_floor)
