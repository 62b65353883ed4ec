"""GPTQ, if it is symmetric and keeps its columns in order: `qweight` and `scales`, both transposed."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from jaxq.checkpoint import int4, views
from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import partner
from jaxq.checkpoint.shards import Stored

_ZEROS = {"gptq": 0x77, "gptq_v2": 0x88}  # Two zero points of 8. The first version stores them one too small.


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    bits, group = settings.get("bits"), settings.get("group_size", -1)
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if bits != 4 or settings.get("dynamic"):
        raise NotImplementedError(f"GPTQ of {'several sizes' if bits == 4 else f'{bits!r} bits'}; it reads 4 bits")
    if version not in _ZEROS or settings.get("is_marlin_format"):
        raise NotImplementedError(f"GPTQ in the layout {version!r} or Marlin's; it reads {' and '.join(_ZEROS)}")
    if not settings.get("sym", True):
        raise NotImplementedError("GPTQ with zero points (sym is false); it reads symmetric weights")
    if settings.get("desc_act") and not settings.get("static_groups") and group != -1:
        raise NotImplementedError("GPTQ with a column order (desc_act); it reads weights whose groups are runs")
    for name, words in tensors.items():
        if name.rpartition(".")[2] == "qweight":
            yield _weight(tensors, words, None if group == -1 else group, _ZEROS[version])


def _weight(tensors: Mapping[str, Stored], words: Stored, group: int | None, zero: int) -> Entry:
    stem = words.name.removesuffix("qweight")
    scales, zeros = (partner(tensors, words, stem + each) for each in ("scales", "qzeros"))
    order = tensors.get(f"{stem}g_idx")
    if {len(words.shape), len(scales.shape)} != {2}:
        raise words.error(f"has shape {words.shape} and its scales {scales.shape}, but both must be matrices")
    checked = functools.partial(_checked, zeros, zero, order, 8 * words.shape[0], group)
    scales = views.rearranged(scales, scales.shape[::-1], checked)
    return int4.weight(f"{stem}weight", views.transposed(words), scales, group, zeros, *filter(None, [order]))


def _checked(
    zeros: Stored, zero: int, order: Stored | None, columns: int, group: int | None, scales: np.ndarray
) -> np.ndarray:
    """The scales as [N, groups]. A config may claim what its tensors do not keep."""
    if (zeros.read().view(np.uint8) != zero).any():
        raise zeros.error("holds zero points other than 8, but jaxq reads only symmetric weights")
    if order and not np.array_equal(order.read(), np.arange(columns) // (group or columns)):
        raise order.error("holds a column order, but jaxq reads only weights whose groups are runs")
    return scales.T
