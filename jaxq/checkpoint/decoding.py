"""Gives stored tensors their meaning: the dialects claim theirs, and what is left must be understood as it is."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxq.checkpoint.config import Quantization
from jaxq.checkpoint.dialects import READERS, readers_for
from jaxq.checkpoint.entries import BYTES, Entry, Factor, Packed
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E8M0, FP8_DTYPES

# The last parts of the names of static scales, which belong to activations and not to a weight.
INPUT_SCALES = ("input_scale", "input_scale_ub")
CACHE_SCALES = ("k_scale", "v_scale", "kv_scale")

_OTHER_INPUT_SCALES = ("activation_scale", "qscale_act", "scale_input")
_ONLY_IN_QUANTIZED_WEIGHTS = (
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_packed",
    "weight_g_idx",
    "qweight",
)
_UNDERSTOOD = (
    "weight",
    "weight_shape",
    "bias",
    "pre_quant_scale",
    "output_scale",
    "q_scale",
    *INPUT_SCALES,
    *CACHE_SCALES,
)
_MAY_CHANGE_CODES = re.compile("weight|scale|zero|quant|rotation", re.IGNORECASE)


class Decoded(NamedTuple):
    """`doubts` has, for each weight that lies beside a tensor that is not understood, the message that says so."""

    entries: dict[str, Entry]
    doubts: dict[str, str]


def refuse_unreadable(quantization: Quantization) -> None:
    """Raises if the settings alone show that the weights cannot be read."""
    decode({}, quantization)


def decode(stored: Mapping[str, Stored], quantization: Quantization) -> Decoded:
    tensors = dict(stored)
    claimed = _claim(tensors, quantization)
    is_quantized = bool(quantization.settings or claimed)
    weights = {entry.name for entry in claimed if entry.format}
    left = [_leftover(each, is_quantized, weights, tensors) for each in tensors.values()]

    position = {name: index for index, name in enumerate(stored)}
    entries: dict[str, Entry] = {}
    for entry in sorted([*claimed, *left], key=lambda entry: position[entry.stored.name]):
        if (other := entries.setdefault(entry.name, entry)) is not entry:
            raise entry.stored.error(f"and {other.stored.name!r} are both {entry.name!r}")
    return Decoded(entries, dict(_doubts(entries)))


def _claim(tensors: dict[str, Stored], quantization: Quantization) -> list[Entry]:
    """Takes the parts of the entries out of `tensors`."""
    source, settings = quantization
    if settings and str(quantization.method) not in READERS:
        raise CheckpointError(
            f"{source} has the unknown quantization method {quantization.method!r}; "
            f"jaxq reads the FP8, FP4 and INT4 of: {', '.join(READERS)}"
        )
    entries: list[Entry] = []
    try:
        for read, own_settings in readers_for(settings):
            found = list(read(tensors, own_settings))
            entries += found
            for part in (part for entry in found for part in entry.parts):
                tensors.pop(part.name, None)
    except CheckpointError:
        raise
    except NotImplementedError as error:
        raise CheckpointError(f"{source}: jaxq cannot read {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{source} has a malformed quantization config ({type(error).__name__}: {error})"
        ) from error
    return entries


def _leftover(stored: Stored, is_quantized: bool, weights: set[str], others: Mapping[str, Stored]) -> Entry:
    """A tensor that no weight has claimed. Codes or scales among these would be misread as values."""
    module, _, last = stored.name.rpartition(".")
    is_bytes = stored.dtype.itemsize == 1 and last.endswith(("weight", "scale", "scales"))
    if last in _ONLY_IN_QUANTIZED_WEIGHTS or (
        is_quantized and (stored.dtype == E8M0 or (is_bytes and last != "weight"))
    ):
        raise stored.error(
            "is part of a quantized weight whose codes or other parts are missing, or of an unknown kind"
        )
    if is_quantized and len(stored.shape) > 1 and (is_bytes or stored.dtype in FP8_DTYPES):
        raise stored.error(f"holds {stored.dtype} codes, but its scale is missing{_beside(stored, others)}")
    is_input_scale = last in ("input_scale", "input_global_scale") or (
        last in _OTHER_INPUT_SCALES
        and stored.size == 1
        and f"{module}.weight" in weights
        and f"{module}.input_scale" not in others
    )
    if is_quantized and is_input_scale:
        return Factor(f"{module}.input_scale", stored, divides=last == "input_global_scale")
    return Entry(stored.name, stored)


def _beside(stored: Stored, others: Mapping[str, Stored]) -> str:
    stem = stored.name.removesuffix("weight")
    unknown = [name for name in others if name.startswith(stem) and name != stored.name and not name.endswith("bias")]
    return f", and {unknown[0]!r} is not understood" if unknown else ""


def _doubts(entries: Mapping[str, Entry]) -> Iterator[tuple[str, str]]:
    for name, entry in entries.items():
        for owner, part in _possible_owners(name):
            if (weight := entries.get(owner)) is None or part in _UNDERSTOOD or len(weight.shape) < 2:
                continue
            if isinstance(weight, Packed):
                is_doubtful = bool(_MAY_CHANGE_CODES.search(part))
            else:
                is_doubtful = weight.dtype in (*FP8_DTYPES, *BYTES) or part in ("scale_weight", "qscale_weight")
            if is_doubtful and weight is not entry:
                problem = f"is not understood, and may change the meaning of {weight.stored.name!r}"
                yield owner, f"{entry.stored.error(problem)}; jaxq.Shards gives both as they are stored"


def _possible_owners(name: str) -> Iterator[tuple[str, str]]:
    """The weights that a tensor of this name could be a part of, each with the name of that part."""
    module, dot, last = name.rpartition(".")
    yield f"{module}{dot}weight", last
    yield f"{module}{dot}_weight_qdata", last
    if ".weight." in name:
        outer, _, inner = name.partition(".weight.")
        yield f"{outer}.weight", f"weight.{inner}"
    if "_proj_" in last:
        stack, _, part = name.rpartition("_proj_")
        yield from ((f"{stack}_proj{suffix}", part) for suffix in ("", ".weight"))
