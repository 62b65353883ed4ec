"""INT4 as files hold it: eight codes to an int32, each as its value plus 8."""

import dataclasses
import functools
import math

import numpy as np

from jaxq.checkpoint import views
from jaxq.checkpoint.entries import Packed
from jaxq.checkpoint.matching import packed
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import INT4, WIDE_DTYPES
from jaxq.formats.format import format_with

_EIGHTS = np.uint8(0x88)  # Adding 8 to a nibble flips its top bit.
_WORD = np.dtype(np.int32)
_WIDEST_GROUP = 128


def as_words(codes: np.ndarray) -> np.ndarray:
    return (codes ^ _EIGHTS).view(_WORD)


def weight(name: str, words: Stored, scales: Stored, group: int | None, *markers: Stored) -> Packed:
    """Of [N, K / 8] words and [N, groups] scales. Without a `group`, their shapes tell it."""
    if words.dtype != _WORD or len(words.shape) != 2:
        raise words.error(f"is {words.dtype} {words.shape}, but INT4 codes are a matrix of int32")
    if scales.dtype not in WIDE_DTYPES or len(scales.shape) != 2 or not scales.size:
        raise scales.error(f"is {scales.dtype} {scales.shape}, but INT4 scales are a floating-point matrix")
    columns, groups = 8 * words.shape[1], scales.shape[1]
    if groups == 1:  # Kernels have no scale for a whole row of nibbles, so it is repeated.
        group = math.gcd(columns, _WIDEST_GROUP) if columns % 32 == 0 else columns
        shape = scales.shape[0], columns // group
        scales = views.rearranged(scales, shape, functools.partial(np.broadcast_to, shape=shape))
    format = format_with(INT4, (1, group or max(1, columns // groups)), scales.dtype)
    codes = views.mapped_bytes(words, functools.partial(np.bitwise_xor, _EIGHTS))
    return dataclasses.replace(packed(name, codes, scales, [format]), markers=markers)
