"""The cache in Mosaic GPU. A decoding step has three kernels: it appends, attends in splits, and combines those."""

import math

import jax

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import simt
from jaxq.ops.attention.cache import reference
from jaxq.ops.attention.cache.mosaic import append, attend
from jaxq.runtime.kernel import Kernel


def _cannot_append(keys: reference.Parts, *_args: object, format: Format | None, **_options: object) -> str | None:
    *leading, width = format.values_shape(keys[0].shape) if format else keys[0].shape
    if keys[0].dtype == F32:
        return "multiplies in 16 bits, which would round a cache of f32"
    if width not in (64, 128, 256):
        return f"needs a width of 64, 128 or 256, not {width}"
    return None if math.prod(leading) < 2**30 else "needs fewer than 2**30 tokens, over all heads"


def _cannot_attend(
    _q: jax.Array, keys: reference.Parts, *_args: object, format: Format | None, **_options: object
) -> str | None:
    return _cannot_append(keys, format=format)


KERNELS = simt.on_any_card(
    {reference.append: Kernel(append.append, _cannot_append), reference.attend: Kernel(attend.attend, _cannot_attend)}
)
