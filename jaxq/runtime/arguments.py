"""Checks that several ops share. A message gives the value seen, the rule and the fix."""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.dtypes import BF16, F32, FP8_DTYPES, WIDE_DTYPES, largest
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.formats.rotation import RotatedArray

_SMALLEST_F32 = 2.0**-149


def array(name: str, value: object, dtypes: Sequence[DTypeLike] = WIDE_DTYPES, *, min_ndim: int = 1) -> jax.Array:
    """A JAX or NumPy array of one of these types. Nothing is narrowed on the way in."""
    value = _require_array(name, value)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} is {value.dtype}, but must be {_either(dtypes)}; convert it first")
    if value.ndim < min_ndim:
        raise ValueError(f"{name} has shape {value.shape}, but needs at least {min_ndim} axis; reshape it")
    return jnp.asarray(value, value.dtype)


def integers(name: str, value: object, least: int, most: int) -> jax.Array:
    """Any integer type. The range is checked if it `is_visible`."""
    value = _require_array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} is {value.dtype}, but must hold integers; convert it first")
    if is_visible(value) and value.size:
        seen: np.ndarray = np.asarray(value)
        if (outside := seen[(seen < least) | (seen > most)]).size:
            raise ValueError(f"{name} holds {outside[0]}, but its values must be from {least} to {most}")
    return jnp.asarray(value)


def is_visible(value: object) -> bool:
    """Whether this process can read the values: they are not traced, and no part is only on another's devices."""
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or value.is_fully_addressable or value.is_fully_replicated


def row_local(name: str, format: Format) -> Format:
    """For activations among which there is padding, which must not reach a real row's scale."""
    height, width = format.block
    if (
        height != 1
        or width not in (32, 64, 128)
        or format.two_level
        or (format.has_wide_scales and (format.scale_dtype != F32 or format.element not in FP8_DTYPES))
        or format.codes.bits == 6
    ):
        raise ValueError(
            f"{name} is {format.name}, but must scale short runs of one row; use fp8_1x128, mxfp8 or mxfp4"
        )
    return format


def shaped(name: str, value: jax.Array, shape: tuple[int, ...], meaning: str) -> jax.Array:
    if value.shape != shape:
        raise ValueError(f"{name} has shape {value.shape}, but must have shape {shape}: {meaning}")
    return value


def for_each_sequence(name: str, value: ArrayLike | None, batch: int, least: int, most: int) -> jax.Array | None:
    """One integer for each sequence of a batch, which may be given as a list."""
    if value is None:
        return None
    value = np.asarray(value) if isinstance(value, list | tuple) else value
    return shaped(name, integers(name, value, least, most), (batch,), "one for each sequence")


def dtype(name: str, value: DTypeLike, dtypes: Sequence[DTypeLike] = WIDE_DTYPES) -> np.dtype:
    resolved = jnp.dtype(value)
    if resolved not in dtypes:
        raise TypeError(f"{name} is {resolved}; use {_either(dtypes)}")
    return resolved


def qarray(name: str, value: object) -> QArray:
    if not isinstance(value, QArray):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a QArray, from jaxq.quantize or QArray.from_parts")
    value.check()
    return jax.tree.map(jnp.asarray, value)


def operand(name: str, value: object) -> jax.Array | QArray:
    return qarray(name, value) if isinstance(value, QArray) else array(name, value)


def weight_for(x: jax.Array | QArray | RotatedArray, w: jax.Array | QArray | RotatedArray) -> None:
    if len(w.shape) != 2 or w.shape[1] != x.shape[-1]:
        raise ValueError(
            f"x has shape {x.shape} and w {w.shape}, but w must be [N, K] = [out, in] with K = {x.shape[-1]}"
        )


def bias_for(bias: ArrayLike | None, w: jax.Array | QArray | RotatedArray) -> jax.Array | None:
    return None if bias is None else shaped("bias", array("bias", bias), w.shape[:-1], "one value for each row of w")


def out_dtype_for(
    value: DTypeLike | None, x: jax.Array | QArray | RotatedArray, dtypes: Sequence[DTypeLike] = WIDE_DTYPES
) -> np.dtype:
    """A product's. By default x's type, or bf16 if x is quantized."""
    default = BF16 if isinstance(x, QArray | RotatedArray) else x.dtype
    return dtype("out_dtype", default if value is None else value, dtypes)


def quantizable(x: object, format: Format, name: str = "x") -> jax.Array:
    x = array(name, x)
    if objection := format.cannot_pack(x.shape[-1]):
        raise ValueError(f"{name} has shape {x.shape}, but {objection}")
    return x


def whole_blocks(name: str, x: jax.Array, width: int) -> jax.Array:
    if x.shape[-1] % width:
        raise ValueError(
            f"{name} has shape {x.shape}, but its last axis must be a multiple of {width}; pad it with zeros"
        )
    return x


def scale(name: str, value: ArrayLike | None, format: Format) -> jax.Array | None:
    """A fixed scale for the whole tensor, as an f32 scalar."""
    if value is None:
        return None
    if not format.has_outer_scale:
        raise ValueError(
            f"{name} fixes one scale for the whole tensor, which {format.name} does not have; leave it out"
        )
    if isinstance(value, numbers.Real):
        if not _SMALLEST_F32 <= float(value) <= largest(F32):
            raise ValueError(f"{name} is {value}, but must be positive and finite in float32")
        return jnp.asarray(value, F32)
    value = array(name, value, min_ndim=0)
    if value.size != 1:
        raise ValueError(f"{name} has shape {value.shape}, but must be one number for the whole tensor")
    return lax.stop_gradient(value).astype(F32).reshape(())


def positive(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}, but must be a positive, finite Python number")
    return float(value)


def for_each_column(name: str, value: object, width: int, dtypes: Sequence[DTypeLike] = WIDE_DTYPES) -> jax.Array:
    return shaped(name, array(name, value, dtypes), (width,), "one value for each column")


def _require_array(name: str, value: object) -> jax.Array | np.ndarray | np.generic:
    if isinstance(value, RotatedArray):
        raise TypeError(f"{name} is a RotatedArray; pass it to rotated_linear, or dequantize_rotated it first")
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        cure = ", such as its `.values`" if isinstance(getattr(value, "values", None), jax.Array) else ""
        raise TypeError(f"{name} is a {type(value).__name__}; pass a JAX or NumPy array{cure}")
    return value


def _either(dtypes: Sequence[DTypeLike]) -> str:
    *others, last = ("BF16 (bfloat16)" if jnp.dtype(each) == jnp.bfloat16 else jnp.dtype(each).name for each in dtypes)
    return f"{', '.join(others)} or {last}" if others else last
