"""The table of formats."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxq.formats.dtypes import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, INT4, WIDE_DTYPES
from jaxq.formats.elements import ELEMENTS, Element, ElementType, element_of, element_type
from jaxq.formats.small_float import SmallFloat

RULES = {**dict.fromkeys(WIDE_DTYPES, ("amax",)), E4M3: ("two_level",), E8M0: ("floor", "ceil", "rceil", "even")}


@dataclasses.dataclass(frozen=True)
class Format:
    """Describes how values are stored in few bits: `value = code * (scale * global_scale)`.

    Wherever jaxq takes a format's name, it also takes a `Format`. This is a frozen dataclass, so `dataclasses.replace`
    makes a variant of one from `get_format`.

    Attributes:
        name: What messages and tables call it.
        element: The type of the codes: E4M3, E5M2, E2M3, E3M2, E2M1 or int4 from `ml_dtypes`, or a `SmallFloat`.
        block: The rows and columns that share a scale. `(1, None)` is a whole row, and `(None, None)` the tensor.
        scale_dtype: The type of the scales: f32, bf16, f16, E8M0, or E4M3 under an f32 global scale.
        rule: How a block's largest magnitude becomes its scale. It is "amax" for f32, bf16 and f16 scales,
            "two_level" for E4M3, and "floor", "ceil", "rceil" or "even" for E8M0.
        amax_floor: A block's largest magnitude counts as at least this.

    Example:
        ```python
        fp8_1x64 = jaxq.Format("fp8_1x64", jnp.float8_e4m3fn, (1, 64), jnp.float32, "amax")
        assert jaxq.quantize(jnp.ones((4, 128)), fp8_1x64).scales.shape == (4, 2)
        ```
    """

    name: str
    element: ElementType
    block: tuple[int | None, int | None]
    scale_dtype: np.dtype
    rule: str
    amax_floor: float = 0.0

    def __post_init__(self) -> None:
        # A format is a static argument of jit, so equal formats must hash alike.
        object.__setattr__(self, "element", element_type(self.element))
        object.__setattr__(self, "scale_dtype", np.dtype(self.scale_dtype))
        object.__setattr__(self, "block", tuple(self.block))
        if not isinstance(self.element, SmallFloat) and self.element not in ELEMENTS:
            raise ValueError(f"element is {self.element}; use {', '.join(map(str, ELEMENTS))} or a jaxq.SmallFloat")
        if self.scale_dtype not in RULES:
            raise ValueError(f"scale_dtype is {self.scale_dtype}; use one of: {', '.join(map(str, RULES))}")
        if self.rule not in RULES[self.scale_dtype]:
            choices = ", ".join(RULES[self.scale_dtype])
            raise ValueError(
                f"rule {self.rule!r} does not make the {self.scale_dtype} scales of {self.name}; use one of: {choices}"
            )
        sized = len(self.block) == 2 and all(isinstance(size, int) and size > 0 for size in self.block)
        if not sized and not (self.block in ((1, None), (None, None)) and self.scale_dtype == F32):
            raise ValueError(
                f"block is {self.block}; use two positive integers or, with f32 scales, (1, None) or (None, None)"
            )
        if self.codes_per_byte > 1 and not sized:
            raise ValueError(
                f"block is {self.block}; {self.codes.bits}-bit codes need a block of two positive integers"
            )
        if not 0 <= self.amax_floor < math.inf:
            raise ValueError(f"amax_floor is {self.amax_floor}; use a finite number, 0 or more")

    def __hash__(self) -> int:
        return hash(self.name)  # Each warm call of a torch layer takes it.

    @property
    def codes(self) -> Element:
        """What is known of the element type, such as its `bits` and its `largest` value."""
        return element_of(self.element)

    @property
    def codes_per_byte(self) -> int | Fraction:
        """How many codes a byte holds: 1, 2, or 4/3 for 6 bits. A row's length is a multiple of the numerator."""
        return Fraction(8, self.codes.bits) if 8 % self.codes.bits else 8 // self.codes.bits

    @property
    def codes_dtype(self) -> np.dtype:
        """The type of a `QArray`'s codes: an FP8 type, or else `uint8`."""
        return self.codes.codes_dtype

    @property
    def per_tensor(self) -> bool:
        """Whether the whole tensor has a single scale."""
        return self.block == (None, None)

    @property
    def two_level(self) -> bool:
        """Whether the blocks' scales lie under a global scale, as NVFP4's do."""
        return self.rule == "two_level"

    @property
    def has_wide_scales(self) -> bool:
        """Whether the scales are f32, bf16 or f16. A code times such a scale may have too many bits for bf16."""
        return self.scale_dtype in WIDE_DTYPES

    @property
    def has_outer_scale(self) -> bool:
        """Whether one f32 covers the whole tensor, as its only scale or as its global scale."""
        return self.per_tensor or self.two_level

    def values_shape(self, codes_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the values that packed codes of this shape hold."""
        return *codes_shape[:-1], codes_shape[-1] * 8 // self.codes.bits

    def cannot_pack(self, length: int) -> str | None:
        """Returns the reason why a row of this length does not fill whole bytes, or None if it does."""
        codes, size = self.codes_per_byte.as_integer_ratio()
        if length % codes == 0:
            return None
        if size == 1:
            return f"{self.name} packs two codes to a byte; pad the last axis to an even length"
        return f"{self.name} packs {codes} codes to {size} bytes; pad the last axis to a multiple of {codes}"

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the scales for values of this shape: one for each block, partial ones included."""
        if self.per_tensor:
            return (1,) * len(shape)
        block = ((1,) * len(shape) + self.block)[-len(shape) :]
        return tuple(1 if size is None else -(-length // size) for length, size in zip(shape, block, strict=True))


FORMATS = {
    row.name: row
    for row in (
        Format("fp8", E4M3, (None, None), F32, "amax"),
        Format("fp8_e5m2", E5M2, (None, None), F32, "amax"),
        Format("fp8_row", E4M3, (1, None), F32, "amax"),
        Format("fp8_1x128", E4M3, (1, 128), F32, "amax"),
        Format("fp8_128x128", E4M3, (128, 128), F32, "amax"),
        Format("fp8_32x32", E4M3, (32, 32), E8M0, "rceil"),
        Format("mxfp8", E4M3, (1, 32), E8M0, "rceil"),
        Format("mxfp8_e5m2", E5M2, (1, 32), E8M0, "rceil"),
        Format("mxfp4", E2M1, (1, 32), E8M0, "even"),
        Format("nvfp4", E2M1, (1, 16), E4M3, "two_level"),
        Format("nvfp4_16x16", E2M1, (16, 16), E4M3, "two_level"),
        Format("mxfp6", E2M3, (1, 32), E8M0, "even"),
        Format("mxfp6_e3m2", E3M2, (1, 32), E8M0, "even"),
        Format("int4_1x32", INT4, (1, 32), BF16, "amax"),
        Format("int4_1x128", INT4, (1, 128), BF16, "amax"),
    )
}

# DeepSeek V4.1's activations.
ACTIVATION_FORMAT = dataclasses.replace(FORMATS["mxfp8"], name="act_qdq", amax_floor=1e-4)


def format_names() -> tuple[str, ...]:
    """Lists the names of the built-in formats.

    Example:
        ```python
        assert "nvfp4" in jaxq.format_names()
        ```
    """
    return tuple(FORMATS)


def format_with(element: ElementType, block: Sequence[int | None], scale_dtype: np.dtype) -> Format:
    """The table's format that stores values this way, or else one named for its block and scales."""
    storage = element, (block[0], block[1]), scale_dtype
    known = next((each for each in FORMATS.values() if (each.element, each.block, each.scale_dtype) == storage), None)
    suffix = {F32: "f32", BF16: "bf16", F16: "f16", E8M0: "e8m0", E4M3: "e4m3"}[scale_dtype]
    kind = element.name if element == INT4 or isinstance(element, SmallFloat) else f"fp{ELEMENTS[element].bits}"
    name = f"{kind}_{block[0]}x{block[1]}_{suffix}"
    return known or Format(name, *storage, "rceil" if scale_dtype == E8M0 else RULES[scale_dtype][0])


def get_format(name: str | Format) -> Format:
    """Looks up a built-in format by its name.

    Args:
        name: One of `format_names()`. A `Format` is returned as it is.

    Raises:
        ValueError: If no format has that name.

    Example:
        ```python
        assert jaxq.get_format("nvfp4").block == (1, 16)
        ```
    """
    if isinstance(name, Format):
        return name
    if not isinstance(name, str):
        raise TypeError(f"format is {name!r}; pass a name such as 'mxfp8', or a jaxq.Format")
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; use one of: {', '.join(FORMATS)}")
    return FORMATS[name]
