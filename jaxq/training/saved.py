"""What the forward pass keeps for the backward pass."""

import functools
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import AnyArray, PyTree
from jaxq.training.layer import scales_labels

SAVED_NAMES = ("jaxq_x", "jaxq_w", "jaxq_amaxes")
"""The names of a `Saved`'s fields under `jax.checkpoint`. A policy that keeps them spares a second rounding."""


class Saved(NamedTuple):
    """What `forward` keeps for `backward`. It holds arrays alone, so that any framework can store it.

    Attributes:
        x: The codes, scales and global scale of x, or with an FP8 recipe of its transpose. An x that the recipe does
            not round stands in for its codes. It is None if w's gradient is not wanted.
        w: The same for w, which x's gradient needs.
        amaxes: If scales were given, the largest magnitudes in x and w, f32 `[2]`; otherwise None.
    """

    x: PyTree
    w: PyTree
    amaxes: AnyArray


def named(saved: Saved) -> Saved:
    namers = (functools.partial(checkpoint_name, name=name) for name in SAVED_NAMES)
    return Saved(*map(jax.tree.map, namers, saved))


def parts_of(operand: Operand | None) -> PyTree:
    if isinstance(operand, QArray):
        return operand.codes, operand.scales, operand.global_scale
    return None if operand is None else (operand, None, None)


def from_parts(parts: PyTree, format: Format | None) -> QArray | None:
    return QArray(parts[0], parts[1], parts[2], format) if parts and format else None


def labels_of_parts(format: Format | None, labels: str) -> tuple[str, str, str]:
    return labels, scales_labels(format, labels) if format else "", ""
