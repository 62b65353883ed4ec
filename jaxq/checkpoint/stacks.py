"""Experts that are stored as one tensor for each projection, such as `experts.gate_up_proj`, with no `.weight`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxq.checkpoint import views
from jaxq.checkpoint.entries import BYTES, Entry, Factor
from jaxq.checkpoint.matching import packed, partner
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E4M3
from jaxq.formats.format import FORMATS, Format


def entries(
    tensors: Mapping[str, Stored],
    formats: Sequence[Format],
    *,
    scale: str,
    input_scale: str,
    global_scale: str | None = None,
    usually_transposed: bool = False,
) -> Iterator[Entry]:
    """Each stack as "<name>.weight", [E, out, in], and its "<name>.input_scale". The strings are suffixes."""
    for name, codes in tensors.items():
        if len(codes.shape) != 3 or codes.dtype.itemsize > 1 or name.endswith(".weight") or name + scale not in tensors:
            continue
        scales, experts, factor = tensors[name + scale], codes.shape[0], None
        if global_scale and scales.dtype == E4M3:
            factor = Factor(name, partner(tensors, codes, name + global_scale), experts=experts)
        if is_transposed := _is_transposed(tensors, name, usually_transposed):
            codes, scales = views.transposed(codes), views.transposed(scales) if len(scales.shape) == 3 else scales
        if FORMATS["fp8"] in formats and scales.shape in ((experts,), (experts, 1, 1)):
            first = packed(f"{name}.weight", codes, dataclasses.replace(scales, shape=()), [FORMATS["fp8"]])
            entry = dataclasses.replace(first, scales=views.reshaped(scales, (experts, 1, 1)))
        elif FORMATS["fp8"] in formats and scales.shape == (experts, 2, 1) and name.endswith("gate_up_proj"):
            entry = packed(f"{name}.weight", codes, _for_each_row(scales, codes.shape[1]), [FORMATS["fp8_row"]])
        else:
            entry = packed(f"{name}.weight", codes, scales, formats, factor)
        yield dataclasses.replace(entry, dense_name=name, dense_is_transposed=is_transposed, has_halves=True)
        if name + input_scale in tensors:
            yield Factor(f"{name}.input_scale", tensors[name + input_scale], experts=experts)


def _is_transposed(tensors: Mapping[str, Stored], name: str, usually: bool) -> bool:
    """Whether a layer is stored as [E, in, out]. Only one way can gate and up be [2 * I, H] while down is [H, I]."""
    module = "".join(name.rpartition(".")[:2])
    gate_up, down = (tensors.get(module + each) for each in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None or len(gate_up.shape) != 3 or len(down.shape) != 3:
        return usually
    for is_transposed in (False, True):
        (both, hidden), (down_hidden, inner) = (_out_and_in(each, is_transposed) for each in (gate_up, down))
        if (both, hidden) == (2 * inner, down_hidden):
            return is_transposed
    raise gate_up.error(f"has shape {gate_up.shape}, which does not fit {down.name!r}, of shape {down.shape}")


def _out_and_in(stack: Stored, is_transposed: bool) -> tuple[int, int]:
    rows, columns = stack.shape[:0:-1] if is_transposed else stack.shape[1:]
    return rows, columns * (2 if stack.dtype in BYTES else 1)


def _for_each_row(scales: Stored, rows: int) -> Stored:
    """From one scale for the gate's rows and one for up's."""
    repeat = functools.partial(np.repeat, repeats=rows // 2, axis=1)
    return views.rearranged(scales, (scales.shape[0], rows // 2 * 2, 1), repeat)
