"""What can be worked out about a recording without a GPU: whether to try, the order of steps, and their pointers."""

import graphlib
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

Node = TypeVar("Node", bound=Hashable)

# Custom calls that do nothing but launch kernels. Any other might do work on the host, which a replay would leave out.
_LAUNCHERS = re.compile(r"triton|mosaic_gpu|cublas|cudnn|cub[$_]|TopK|threefry|AllocateBuffer|jaxq_marker")


class Unrecordable(Exception):
    """The program does something that a replay might not repeat."""


class Buffer(NamedTuple):
    address: int
    size: int


class Slot(NamedTuple):
    """The 8-byte word `word` of a step's arguments points `offset` bytes into buffer number `buffer`."""

    word: int
    buffer: int
    offset: int


def check_program(hlo: str) -> None:
    """Raises unless this compiled program launches the same steps whatever its inputs hold."""
    for line in hlo.splitlines():
        if re.search(r"\sconditional\(", line) or (re.search(r"\swhile\(", line) and "known_trip_count" not in line):
            raise Unrecordable("its control flow depends on its data")
        if (target := re.search(r'custom_call_target="([^"]+)"', line)) and not _LAUNCHERS.search(target[1]):
            raise Unrecordable(f"it calls {target[1]}")


def in_order(nodes: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> list[Node]:
    """A sequence in which each edge's first node comes before its second."""
    sorter: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter(dict.fromkeys(nodes, ()))
    for before, after in edges:
        sorter.add(after, before)
    return list(sorter.static_order())


def find_slots(words: Iterable[int], buffers: Sequence[Buffer]) -> list[Slot]:
    """The words that point into a buffer, or just past one. Any other, such as a constant's address, stays as it is."""
    slots = []
    for index, word in enumerate(words):
        offsets = [(number, word - address, size) for number, (address, size) in enumerate(buffers) if size]
        inside = [Slot(index, number, offset) for number, offset, size in offsets if 0 <= offset < size]
        past = [Slot(index, number, offset) for number, offset, size in offsets if offset == size]
        if len(inside) > 1:
            raise Unrecordable("two of its buffers overlap")
        slots += inside or past
    return slots
