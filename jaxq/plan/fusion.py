"""Projections that engines fuse into one product. They keep one NVFP4 global scale for it, so weights share one."""

from collections.abc import Container, Iterable

import numpy as np

from jaxq.formats.dtypes import E4M3, largest
from jaxq.formats.format import Format, get_format
from jaxq.plan.architectures import FUSED


def fused_with(name: str, names: Container[str]) -> list[str]:
    """The weights among `names` that are fused with this tensor, itself included."""
    projection = name.removesuffix(".weight").rpartition(".")[2]
    parent = name.removesuffix(f"{projection}.weight")
    group = next((each for each in FUSED if projection in each and parent != name), ())
    return [each for each in (f"{parent}{member}.weight" for member in group) if each in names] or [name]


def shared_global_scale(amaxes: Iterable[float], format: str | Format) -> float | None:
    """The `scale` for fused weights, given their largest magnitudes. None leaves it to `quantize`."""
    scale = np.float32(max(amaxes)) / np.float32(get_format(format).codes.largest * largest(E4M3))
    return float(scale) if 0 < scale < np.inf else None
