"""What a checkpoint's names stand for: a plain tensor, a factor, or a weight with its scales."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxq.checkpoint import views
from jaxq.checkpoint.shards import ALIGNMENT, Span, Stored
from jaxq.formats.dtypes import E8M0, F32, WIDE_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.runtime.device import home_of

Tensor = jax.Array | np.ndarray | QArray

BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_SMALLEST_DIVISOR = 2.0**-127  # Its reciprocal is finite.


class Scheme(NamedTuple):
    """How a module is quantized: its weight, whether its input has a static scale, and that input's format."""

    format: Format
    is_static: bool
    act_format: Format | None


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
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def check(self) -> None:
        """Reads its scales, and raises if one is not finite."""

    def abstract(self) -> jax.ShapeDtypeStruct | QArray:
        """What `read` returns, as `jax.ShapeDtypeStruct`s."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> Tensor:
        values = _for_device(self.stored, rows, columns, leading)
        # JAX would narrow 64 bits, unless told otherwise.
        return jax.device_put(values) if jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype else values.copy()


@dataclasses.dataclass(frozen=True)
class Factor(Entry):
    """A scale for a whole matrix, or one for each of `experts`. It is read as f32, and multiplies.

    Attributes:
        divides: Whether the file holds its reciprocal.
        experts: The length of its stack, if it has one.
    """

    divides: bool = False
    experts: int | None = None

    def __post_init__(self) -> None:
        is_for_each = self.stored.shape[:1] == (self.stored.size,) == (self.experts,)
        if not (self.stored.size == 1 or is_for_each) or self.stored.dtype not in WIDE_DTYPES:
            each = f", or one for each of {self.experts} experts" if self.experts else ""
            raise self.stored.error(
                f"is {self.stored.dtype} {self.stored.shape}, but must be one floating-point number{each}"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.stored.size == 1 else (self.stored.size,)

    @property
    def dtype(self) -> np.dtype:
        return F32

    def check(self) -> None:
        self.value()

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> jax.Array:
        return jax.device_put(self.value(columns))

    def value(self, experts: Span | None = None) -> np.ndarray:
        values = self.stored.read().astype(F32).reshape(self.shape)
        for value in values.ravel().tolist():
            if not (_SMALLEST_DIVISOR if self.divides else 0) <= value < math.inf:
                raise self.stored.error(
                    f"is {value}, but a scale must be finite and {'positive' if self.divides else 'not negative'}"
                )
        values = values[slice(*experts)] if experts and self.shape else values
        return np.asarray(np.float32(1) / values if self.divides else values)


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
        markers: Tensors that only say how this one is encoded.
        has_halves: Whether it is a stack of experts as transformers keeps one: if it fuses gate and up, gate first.
    """

    scales: Stored
    encoding: Format
    global_scale: Factor | None = None
    dense_name: str | None = None
    dense_is_transposed: bool = False
    markers: tuple[Stored, ...] = ()
    has_halves: bool = False

    @property
    def format(self) -> Format:
        return self.encoding

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.stored, self.scales, *(self.global_scale.parts if self.global_scale else ()), *self.markers

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.values_shape(self.stored.shape)

    def check(self) -> None:
        self._scales(None, None, ())
        if self.global_scale is not None:
            self.global_scale.check()

    def abstract(self) -> QArray:
        codes = jax.ShapeDtypeStruct(self.stored.shape, self.format.codes_dtype)
        scales = jax.ShapeDtypeStruct(self.scales.shape, self.format.scale_dtype)
        global_scale = self.global_scale and self.global_scale.abstract()
        return QArray(codes, scales, global_scale, self.format)  # type: ignore[arg-type]

    def halves(self) -> tuple["Packed", "Packed"]:
        """Its first and second half of rows."""
        half, height = self.shape[-2] // 2, self.format.block[0]
        if self.shape[-2] % (2 * (height or 1)):
            raise self.stored.error(f"has {self.shape[-2]} rows, so gate and up do not part between its scale blocks")

        def rows(start: int) -> Packed:
            scales = views.rows(self.scales, start // height, half // height) if height else self.scales
            return dataclasses.replace(self, stored=views.rows(self.stored, start, half), scales=scales)

        return rows(0), rows(half)

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> QArray:
        window = rows, _in_units(columns, int(self.format.codes_per_byte)), leading
        codes = _for_device(self.stored, *window).view(self.format.codes_dtype)
        global_scale = None if self.global_scale is None else self.global_scale.value(next(iter(leading), None))
        codes, scales, global_scale = jax.device_put((codes, self._scales(rows, columns, leading), global_scale))
        return QArray(codes, scales, global_scale, self.format)

    def _scales(self, rows: Span | None, columns: Span | None, leading: Sequence[Span]) -> np.ndarray:
        height, width = self.format.block
        window = _in_units(rows, height), _in_units(columns, width), () if self.scales.size == 1 else leading
        scales = _for_device(self.scales, *window) if self.scales.is_shared else self.scales.read(*window)
        scales = (
            scales.astype(F32, copy=False) if self.format.scale_dtype == F32 else scales.view(self.format.scale_dtype)
        )
        if not all_finite(scales):
            spoiled = np.argwhere(~np.isfinite(scales.astype(F32)))
            raise self.scales.error(
                f"holds {len(spoiled)} scale(s) that are NaN or infinite, the first at {spoiled[0].tolist()}"
            )
        return scales


def all_finite(scales: np.ndarray) -> bool:
    if scales.dtype in WIDE_DTYPES:
        return bool(np.isfinite(scales).all())
    # Far sooner than ml_dtypes. NaN is 0xFF and, for E4M3, also 0x7F.
    return scales.view(np.uint8).max(initial=0) < 0xFF and (
        scales.dtype == E8M0 or scales.view(np.int8).max(initial=0) < 0x7F
    )


def _for_device(stored: Stored, rows: Span | None, columns: Span | None, leading: Sequence[Span]) -> np.ndarray:
    """An accelerator copies straight from the file's pages. On a CPU, JAX keeps aligned ones as the array's own."""
    is_whole = stored.size and not (rows or columns or leading)
    if is_whole and ((stored.is_shared and stored.start % ALIGNMENT == 0) or home_of().platform != "cpu"):
        return stored.mapped()
    return stored.read(rows, columns, leading)


def _in_units(span: Span | None, unit: int | None) -> Span | None:
    return None if span is None or unit is None else (span[0] // unit, math.ceil(span[1] / unit))
