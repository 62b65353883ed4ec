"""What a checkpoint's names stand for: a plain tensor, a factor, or a weight with its scales."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxq.checkpoint.shards import Span, Stored
from jaxq.formats.dtypes import E8M0, F32, WIDE_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.runtime.device import home_of

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_SMALLEST_DIVISOR = 2.0**-127  # Its reciprocal is finite.


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor as it is stored. `shape`, `dtype`, `format` and `nbytes` need no reading."""

    name: str
    stored: Stored

    @property
    def format(self) -> Format | None:
        return None

    @property
    def parts(self) -> tuple[Stored, ...]:
        return (self.stored,)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def check(self) -> None:
        """Reads its scales, and raises if one is not finite."""

    def abstract(self) -> Any:
        """What `read` returns, as `jax.ShapeDtypeStruct`s."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> Any:
        values = _for_device(self.stored, rows, columns, leading)
        # JAX would narrow 64 bits, unless told otherwise.
        return jax.device_put(values) if jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype else values.copy()


@dataclasses.dataclass(frozen=True)
class Factor(Entry):
    """A scale for a whole tensor. It is read as an f32 scalar that multiplies, even if the file's `divides`."""

    divides: bool = False

    def __post_init__(self) -> None:
        if self.stored.size != 1 or self.stored.dtype not in WIDE_DTYPES:
            raise self.stored.error(
                f"is {self.stored.dtype} {self.stored.shape}, but must be one floating-point number"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> np.dtype[Any]:
        return F32

    def check(self) -> None:
        self.value()

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> jax.Array:
        return jax.device_put(self.value())

    def value(self) -> np.ndarray:
        value = float(self.stored.read().item())
        if not (_SMALLEST_DIVISOR if self.divides else 0) <= value < math.inf:
            raise self.stored.error(
                f"is {value}, but a scale must be finite and {'positive' if self.divides else 'not negative'}"
            )
        return np.asarray(np.float32(1) / np.float32(value) if self.divides else value, F32)


@dataclasses.dataclass(frozen=True)
class Packed(Entry):
    """A weight's codes and scales.

    Attributes:
        stored: The codes, with the shape of a QArray's.
        scales: With the shape of a QArray's.
        encoding: What they mean.
        global_scale: NVFP4's.
        dense_name: What an unquantized checkpoint of the model calls it, if not `name`.
        dense_is_transposed: Whether that one holds it as [..., in, out].
    """

    scales: Stored
    encoding: Format
    global_scale: Factor | None = None
    dense_name: str | None = None
    dense_is_transposed: bool = False

    @property
    def format(self) -> Format:
        return self.encoding

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.stored, self.scales, *(self.global_scale.parts if self.global_scale else ())

    @property
    def shape(self) -> tuple[int, ...]:
        return _values_shape(self.stored, self.format)

    def check(self) -> None:
        self._scales(None, None, ())
        if self.global_scale is not None:
            self.global_scale.check()

    def abstract(self) -> QArray:
        parts: list[Any] = [
            jax.ShapeDtypeStruct(self.stored.shape, self.format.codes_dtype),
            jax.ShapeDtypeStruct(self.scales.shape, self.format.scale_dtype),
            self.global_scale and self.global_scale.abstract(),
        ]
        return QArray(parts[0], parts[1], parts[2], self.format)

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> QArray:
        window = rows, _in_units(columns, self.format.codes_per_byte), leading
        codes = _for_device(self.stored, *window).view(self.format.codes_dtype)
        global_scale = None if self.global_scale is None else self.global_scale.value()
        codes, scales, global_scale = jax.device_put((codes, self._scales(rows, columns, leading), global_scale))
        return QArray(codes, scales, global_scale, self.format)

    def _scales(self, rows: Span | None, columns: Span | None, leading: Sequence[Span]) -> np.ndarray:
        height, width = self.format.block
        scales = self.scales.read(
            _in_units(rows, height), _in_units(columns, width), () if self.format.per_tensor else leading
        )
        scales = (
            scales.astype(F32, copy=False) if self.format.scale_dtype == F32 else scales.view(self.format.scale_dtype)
        )
        if not all_finite(scales):
            spoiled = np.argwhere(~np.isfinite(scales.astype(F32)))
            raise self.scales.error(
                f"holds {len(spoiled)} scale(s) that are NaN or infinite, the first at {spoiled[0].tolist()}"
            )
        return scales


def packed(
    name: str, codes: Stored, scales: Stored, formats: Sequence[Format], global_scale: Factor | None = None
) -> Packed:
    """The weight, in the first of a dialect's formats that its tensors fit."""
    if len(codes.shape) < 2:
        raise codes.error(f"has shape {codes.shape}, but a quantized weight has rows and columns")
    typed = [
        each for each in formats if _has_types(codes, scales, each) and each.two_level == (global_scale is not None)
    ]
    if not typed:
        extra = "with" if global_scale else "without"
        names = ", ".join(each.name for each in formats)
        raise codes.error(
            f"is {codes.dtype}, with {scales.dtype} scales in {scales.name!r} "
            f"and {extra} a global scale, which fits none of: {names}"
        )
    shapes = {each: each.scales_shape(_values_shape(codes, each)) for each in typed}
    for format, shape in shapes.items():
        if scales.shape in _spellings(shape, format):
            return Packed(name, codes, dataclasses.replace(scales, shape=shape), format, global_scale)
    needs = " or ".join(f"{shape} for {format.name}" for format, shape in shapes.items())
    raise scales.error(f"has shape {scales.shape}, but {codes.name!r}, of shape {codes.shape}, needs {needs}")


def partner(tensors: Mapping[str, Stored], of: Stored, name: str) -> Stored:
    if name not in tensors:
        raise of.error(f"cannot be decoded without {name!r}, which is missing")
    return tensors[name]


def all_finite(scales: np.ndarray) -> bool:
    if scales.dtype == F32:
        return bool(np.isfinite(scales).all())
    # Far sooner than ml_dtypes. NaN is 0xFF and, for E4M3, also 0x7F.
    return scales.view(np.uint8).max(initial=0) < 0xFF and (
        scales.dtype == E8M0 or scales.view(np.int8).max(initial=0) < 0x7F
    )


def _for_device(stored: Stored, *window: Any) -> np.ndarray:
    """An accelerator can copy straight from the file's pages. On a CPU, JAX might keep them as the array's own."""
    can_map = not any(window) and stored.size and home_of().platform != "cpu"
    return stored.mapped() if can_map else stored.read(*window)


def _values_shape(codes: Stored, format: Format) -> tuple[int, ...]:
    return (*codes.shape[:-1], codes.shape[-1] * format.codes_per_byte)


def _has_types(codes: Stored, scales: Stored, format: Format) -> bool:
    codes_fit = codes.dtype in _BYTES if format.codes_per_byte == 2 else codes.dtype == format.element
    return codes_fit and scales.dtype in {F32: WIDE_DTYPES, E8M0: (E8M0, np.uint8)}.get(
        format.scale_dtype, (format.scale_dtype,)
    )


def _spellings(shape: tuple[int, ...], format: Format) -> list[tuple[int, ...]]:
    """The shapes in which files hold scales."""
    if format.per_tensor:
        return [shape, (), (1,)]
    return [shape, shape[:-1] if format.block[1] is None else (*shape[:-1], 1, shape[-1], 1)]


def _in_units(span: Span | None, unit: int | None) -> Span | None:
    return None if span is None or unit is None else (span[0] // unit, math.ceil(span[1] / unit))
