"""Which labels belong to which array."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import PyTree

Arguments = dict[str, tuple[PyTree, PyTree]]  # Each one's value and labels, by its name.


class Labelled(NamedTuple):
    name: str
    array: Operand
    labels: str


def labelled(arguments: Arguments) -> Iterator[Labelled]:
    """Each array and QArray."""
    for name, (value, labels) in arguments.items():
        spread = jax.tree.leaves(jax.tree.broadcast(labels, jax.tree.map(lambda _: 0, value, is_leaf=_is_qarray)))
        for (path, array), own in zip(jax.tree.leaves_with_path(value, _is_qarray), spread, strict=True):
            yield Labelled(name + jax.tree_util.keystr(path), array, own or "_" * array.ndim)


def rank_of_rows(arrays: Sequence[Labelled]) -> int:
    return next((array.ndim - len(own) + 1 for _, array, own in arrays if "*" in own), 0)


def _is_qarray(node: object) -> bool:
    return isinstance(node, QArray)
