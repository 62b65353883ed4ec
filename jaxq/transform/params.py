"""A function's parameters, packed or not."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import WIDE_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.typing import PyTree
from jaxq.runtime import arguments
from jaxq.transform.layout import Layout
from jaxq.transform.views import PackedView, View, WideView


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedParam:
    """A weight that `quantize_params` has packed. It is a pytree, which stands in for the weight under `autocast`.

    Attributes:
        matrices: The packed values, `[out, in]`, or for stacked layers `[layers, out, in]`.
        layout: Where the weight's own axes lie in those.
        act_format: The format to which its products round their activation, or None if they do not.
    """

    matrices: QArray
    layout: Layout = dataclasses.field(metadata={"static": True})
    act_format: Format | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the weight had before it was packed."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        """The type that the weight had before it was packed."""
        return self.matrices.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and all scales take."""
        return self.matrices.nbytes

    def dequantize(self) -> jax.Array:
        """Returns the rounded weight, in its own shape and type."""
        return view_of("", self).values()


def split_packed(params: PyTree) -> tuple[PyTree, PyTree]:
    """Splits params into what can be trained and the packed weights, which an optimizer must not see.

    Returns:
        Two pytrees like `params`, the wide part and the packed one. Each has None in the other's places.

    Example:
        ```python
        params = {"w": jaxq.quantize(jnp.ones((16, 32)), "nvfp4"), "bias": jnp.zeros(16)}
        wide, packed = jaxq.split_packed(params)
        assert wide["w"] is None and packed["bias"] is None
        ```
    """
    return (
        jax.tree.map(lambda node: None if is_packed(node) else node, params, is_leaf=is_packed),
        jax.tree.map(lambda node: node if is_packed(node) else None, params, is_leaf=is_packed),
    )


def merge_packed(wide: PyTree, packed: PyTree) -> PyTree:
    """Joins the two parts from `split_packed` into whole params again.

    Example:
        ```python
        wide, packed = jaxq.split_packed({"w": jaxq.quantize(jnp.ones((16, 32)), "nvfp4"), "bias": jnp.zeros(16)})
        params = jaxq.merge_packed(jax.tree.map(lambda each: each + 1, wide), packed)
        ```
    """
    return jax.tree.map(lambda own, other: other if own is None else own, wide, packed, is_leaf=lambda x: x is None)


def is_packed(node: object) -> bool:
    return isinstance(node, PackedParam | QArray)


def is_weight(leaf: PyTree) -> bool:
    """Whether a product could take it."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | QArray | PackedParam)
    return is_array and leaf.dtype in WIDE_DTYPES and len(leaf.shape) > 1 and math.prod(leaf.shape) > 0


def named_leaves(params: PyTree) -> Iterator[tuple[str, PyTree]]:
    """Under dotted names, which are made distinct."""
    taken: set[str] = set()
    for path, leaf in jax.tree.leaves_with_path(params, is_packed):
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value") or "params"  # NNX's.
        while name in taken:
            name += "'"
        taken.add(name)
        yield name, leaf


def with_leaves(params: PyTree, leaves: dict[str, PyTree]) -> PyTree:
    """With these in place of the leaves of their names."""
    structure = jax.tree.structure(params, is_packed)
    return jax.tree.unflatten(structure, [leaves.get(name, leaf) for name, leaf in named_leaves(params)])


def view_of(name: str, weight: jax.Array | QArray | PackedParam) -> View:
    if isinstance(weight, QArray):
        weight = PackedParam(_as_one_stack(arguments.qarray(name, weight)), Layout.of(weight.shape))
    if not isinstance(weight, PackedParam):
        return WideView.of(name, jnp.asarray(weight))
    q = arguments.qarray(name, weight.matrices)
    if math.prod(q.shape) != math.prod(weight.shape):
        raise ValueError(
            f"{name} was packed with shape {weight.shape}, but now holds {q.shape}; "
            "slice, scan or shard it inside the function that autocast wraps"
        )
    return PackedView(name, weight.layout, (), q, (math.prod(q.shape[-2:]), q.shape[-1]), None, weight.act_format)


def _as_one_stack(q: QArray) -> QArray:
    if q.ndim <= 3:
        return q
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[q.ndim - 2 :]), q.per_member(q.ndim - 2))
