"""A custom call that tells Python, from inside a running executable, its stream and where its temporary lies.

`jax.experimental.buffer_callback` would do, but JAX keeps programs with callbacks out of its persistent cache. The
structures are the beginnings of those in XLA's `ffi/api/c_api.h`, whose layout is stable.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_void_p

import jax
import numpy as np

from torch_bridge.runtime.typing import CStruct

_TARGET = "jaxq_marker"
_METADATA_EXTENSION = 1
_HEADER = [("struct_size", c_size_t), ("extension", c_void_p)]


def _struct(*fields: tuple[str, type]) -> CStruct:
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


_Version = _struct(*_HEADER, ("major", c_int), ("minor", c_int))
_Metadata = _struct(("struct_size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))
_Extension = _struct(("struct_size", c_size_t), ("kind", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))
_Buffer = _struct(*_HEADER, ("dtype", c_int), ("data", c_void_p))
_Buffers = _struct(*_HEADER, ("count", c_int64), ("kinds", c_void_p), ("buffers", POINTER(POINTER(_Buffer))))
_StreamQuery = _struct(*_HEADER, ("context", c_void_p), ("stream", c_void_p))
_GetStream = CFUNCTYPE(c_void_p, POINTER(_StreamQuery))
_Api = _struct(*_HEADER, ("version", _Version), ("unused", c_void_p * 5), ("get_stream", _GetStream))
_Frame = _struct(
    *_HEADER,
    ("api", POINTER(_Api)),
    ("context", c_void_p),
    ("stage", c_int),
    ("arguments", _Buffers),
    ("results", _Buffers),
)

# Called with the stream, 0 on a CPU, and an address inside the temporary buffer.
Listener = Callable[[int, int], None]
_listeners: list[Listener] = []


def mark(outputs: Sequence[jax.Array], platform: str = "CUDA") -> list[jax.Array]:
    """The same arrays, in place, once they are computed and the listener has been called."""
    register(platform)
    # Every output is alive here, so XLA can put this unused result only in its temporary buffer.
    results = [
        *(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs),
        jax.ShapeDtypeStruct((1,), np.uint8),
    ]
    aliases = {index: index for index in range(len(outputs))}
    return list(jax.ffi.ffi_call(_TARGET, results, input_output_aliases=aliases)(*outputs)[:-1])


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The listener runs on a thread of XLA's, and must not raise."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@CFUNCTYPE(c_void_p, POINTER(_Frame))
def _handler(pointer: CStruct) -> None:
    frame = pointer.contents
    api = frame.api.contents
    if frame.extension and (extension := _Extension.from_address(frame.extension)).kind == _METADATA_EXTENSION:
        metadata = extension.metadata.contents
        metadata.version, metadata.traits = api.version, 0
    elif _listeners:
        query = _StreamQuery(ctypes.sizeof(_StreamQuery), None, frame.context)
        api.get_stream(ctypes.byref(query))
        _listeners[-1](query.stream or 0, frame.results.buffers[frame.results.count - 1].contents.data)


@functools.cache
def register(platform: str) -> None:
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=platform)
