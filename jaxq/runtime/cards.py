"""NVIDIA's cards by name, which is all that is known of one when compiling ahead of time."""

import contextlib
import dataclasses
import re
from typing import NamedTuple

import jax


class Generation(NamedTuple):
    """`example` is one of these cards that Pallas knows."""

    capability: tuple[int, int]
    names: str
    example: str


_GENERATIONS = (
    Generation((8, 0), "A(30|100|800)", "NVIDIA A100"),
    Generation((8, 9), r"L(4|20|40S?)|RTX 40[5-9]0|Ada Generation", "NVIDIA L40"),
    Generation((9, 0), "H(20|100|200|800)|GH200", "NVIDIA H100 80GB HBM3"),
    Generation((10, 0), "B100|G?B200", "NVIDIA B200"),
    Generation((10, 3), "G?B300", "NVIDIA B300"),
    Generation((12, 0), r"RTX 50[5-9]0|RTX PRO \d+", "NVIDIA RTX PRO 6000"),
    Generation((12, 1), "GB10", "NVIDIA GB10"),
)


def generation_of(device_kind: str) -> Generation | None:
    return next((each for each in _GENERATIONS if re.search(rf"\b({each.names})\b", device_kind)), None)


def known_to_pallas() -> contextlib.AbstractContextManager[object]:
    """Pallas Triton refuses to lower ahead of time for a card that is not on its own, shorter list."""
    mesh = jax.sharding.get_abstract_mesh()
    card = mesh.abstract_device
    if card is None or card.device_kind == jax.devices()[0].device_kind:
        return contextlib.nullcontext()
    if (generation := generation_of(card.device_kind)) is None:
        return contextlib.nullcontext()
    example = dataclasses.replace(card, device_kind=generation.example)
    return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=example))
