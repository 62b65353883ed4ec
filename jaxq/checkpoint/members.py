"""Files hold only matrices, so a stack in an export is stored as "<module>.0.weight", "<module>.1.weight" and so on."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxq.checkpoint.entries import Tensor
from jaxq.checkpoint.notes import notes_of
from jaxq.formats.qarray import QArray


def members_of(module: str, stack: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The module that each matrix is stored as, and its index."""
    return {".".join([module, *map(str, index)]): index for index in np.ndindex(stack)}


def with_stacks_parted(tensors: Mapping[str, Tensor | np.generic]) -> Mapping[str, Tensor | np.generic]:
    notes = notes_of(tensors)
    if not isinstance(tensors, dict) or not notes.is_trained:
        return tensors
    parted, act_formats = dict(tensors), dict(notes.act_formats)
    for name, q in tensors.items():
        if isinstance(q, QArray) and q.ndim > 2 and (module := name.removesuffix(".weight")) != name:
            members = members_of(module, parted.pop(name).shape[:-2])
            parted |= {f"{member}.weight": q[index] for member, index in members.items()}
            if module in act_formats:
                act_formats |= dict.fromkeys(members, act_formats.pop(module))
    return dataclasses.replace(notes, act_formats=act_formats).on(parted)
