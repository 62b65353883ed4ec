"""The formats and fused ops in NumPy and ml_dtypes, sharing no code with jaxq."""

import dataclasses
import math

import ml_dtypes
import numpy as np

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
E2M3, E3M2, INT4 = ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.int4
BITS = {E2M1: 4, INT4: 4, E2M3: 6, E3M2: 6}  # Of the elements that are packed.

# Element, block and rule.
FORMATS = {
    "fp8": (E4M3, (None, None), "amax"),
    "fp8_e5m2": (E5M2, (None, None), "amax"),
    "fp8_row": (E4M3, (1, None), "amax"),
    "fp8_1x128": (E4M3, (1, 128), "amax"),
    "fp8_128x128": (E4M3, (128, 128), "amax"),
    "fp8_32x32": (E4M3, (32, 32), "rceil"),
    "mxfp8": (E4M3, (1, 32), "rceil"),
    "mxfp8_e5m2": (E5M2, (1, 32), "rceil"),
    "mxfp4": (E2M1, (1, 32), "even"),
    "nvfp4": (E2M1, (1, 16), "two_level"),
    "nvfp4_16x16": (E2M1, (16, 16), "two_level"),
    "mxfp6": (E2M3, (1, 32), "even"),
    "mxfp6_e3m2": (E3M2, (1, 32), "even"),
    "int4_1x32": (INT4, (1, 32), "amax"),
    "int4_1x128": (INT4, (1, 128), "amax"),
}
SMALLEST_SCALE = F32(2.0**-126)


@dataclasses.dataclass
class Quantized:
    codes: np.ndarray
    scales: np.ndarray
    global_scale: np.float32 | None
    exact: np.ndarray  # The decoded values in f32, before saturation.

    def values(self, dtype):
        return cast(self.exact, dtype)


@np.errstate(all="ignore")
def cast(x, dtype):
    """Nearest even and saturating. A NaN becomes all ones but the sign."""
    if dtype == INT4:
        return np.where(np.isnan(x), 7, np.clip(np.rint(x), -8, 7)).astype(np.int8).astype(INT4)
    info = ml_dtypes.finfo(dtype)
    rounded = np.clip(x, -F32(info.max), F32(info.max)).astype(dtype)
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    return np.where(np.isnan(x), unsigned.type(2 ** (info.bits - 1) - 1), rounded.view(unsigned)).view(dtype)


def pack(codes, bits=4):
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits), axis=-1, bitorder="little")


def unpack(packed, bits=4):
    stream = np.unpackbits(packed, axis=-1, bitorder="little")
    stream = stream.reshape(*packed.shape[:-1], stream.shape[-1] // bits, bits)
    return np.packbits(stream, axis=-1, bitorder="little")[..., 0]


@np.errstate(all="ignore")
def quantize(x, name, *, scale=None, rule=None, amax_floor=0.0):
    element, block, default_rule = FORMATS[name]
    rule = rule or default_rule
    x = np.asarray(x).astype(F32)
    top = F32(7.5 if element == INT4 else ml_dtypes.finfo(element).max)
    amax = np.maximum(_block_amax(x, block), F32(amax_floor))
    spoiled = ~np.isfinite(amax)
    global_scale = None
    if rule == "two_level":
        whole = np.abs(x).max(where=np.isfinite(x), initial=0)
        global_scale = np.maximum(whole / F32(2688), SMALLEST_SCALE) if scale is None else F32(scale)
        ideal = amax / (F32(6) * global_scale)
        scales = cast(np.where(spoiled, np.nan, np.where(ideal == 0, 1, np.maximum(ideal, F32(2.0**-9)))), E4M3)
        multipliers = scales.astype(F32) * global_scale
    elif scale is not None:
        x = np.where(np.isfinite(x), x, np.nan)
        scales = multipliers = np.full(amax.shape, scale, F32)
    elif rule == "amax":
        ideal = np.where(spoiled, np.nan, np.maximum(amax / top, SMALLEST_SCALE))
        scales = cast(ideal, BF16 if element == INT4 else F32)
        multipliers = scales.astype(F32)
    else:
        byte = np.where(spoiled, 255, _e8m0_exponent(amax, element, rule) + 127)
        scales = byte.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
        multipliers = scales.astype(F32)
    multipliers = _spread(multipliers, block, x.shape)
    codes = cast(x / multipliers, element)
    exact = codes.astype(F32) * multipliers
    return Quantized(
        pack(codes.view(np.uint8), BITS[element]) if element in BITS else codes, scales, global_scale, exact
    )


def decode(q):
    """A QArray's values in float64."""
    element, block, _ = FORMATS[q.format.name]
    codes = np.asarray(q.codes)
    if element in BITS:
        codes = unpack(codes, BITS[element]).view(element)
    scales = np.asarray(q.scales).astype(np.float64)
    if q.global_scale is not None:
        global_scale = np.asarray(q.global_scale)
        scales = scales * global_scale.reshape(global_scale.shape + (1,) * (scales.ndim - global_scale.ndim))
    return codes.astype(np.float64) * _spread(scales, block, q.shape)


def act_qdq(x):
    return quantize(x, "mxfp8", amax_floor=1e-4).values(x.dtype)


@np.errstate(all="ignore")
def swiglu_qdq(gate, up, route_weight=None, limit=None):
    gate, up = (np.asarray(each).astype(BF16).astype(F32) for each in (gate, up))
    if limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    hidden = gate / (1 + np.exp(-gate)) * up
    return act_qdq((hidden if route_weight is None else route_weight[..., None] * hidden).astype(BF16))


def expert(x, gate, up, down, weight, variant, biases=(0, 0, 0), act_format=None):
    """One token through one expert, in float64, rounded to x's type where a model rounds."""
    limit, slope, offset = {"swiglu": (np.inf, 1, 0), "deepseek_v41": (10, 1, 0), "gpt_oss": (7, 1.702, 1)}[variant]
    is_deepseek = variant == "deepseek_v41"

    def product(values, w, bias):
        values = (
            act_qdq(values[None]) if is_deepseek else quantize(values[None], act_format).exact if act_format else values
        )
        return (
            (w.astype(np.float64) @ values.astype(np.float64).ravel() + np.float64(bias))
            .astype(x.dtype)
            .astype(np.float64)
        )

    g, u = np.minimum(product(x, gate, biases[0]), limit), np.clip(product(x, up, biases[1]), -limit, limit)
    hidden = g / (1 + np.exp(-slope * g)) * (u + offset) * (weight if is_deepseek else 1)
    return product(hidden.astype(x.dtype), down, biases[2]) * (1 if is_deepseek else weight)


def rmsquant(x, weight, permutation, signs, bounds, rms_eps=1e-6):
    """In float64."""
    x = x.astype(np.float64)
    if weight is not None:
        x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + rms_eps) * weight.astype(np.float64)
    norms = np.linalg.norm(x, axis=-1)
    unit = x / (norms[..., None] + (1e-12 if weight is None else 1e-8))
    return pack(np.searchsorted(bounds, hadamard(unit[..., permutation] * signs))), norms


def hadamard(x):
    """Of each block, with the matrix written out; a large one as the Kronecker product of two."""
    block = math.gcd(x.shape[-1], 2**30)
    sides = [np.arange(size) for size in (max(1, block // 256), min(block, 256))]
    left, right = ((-1.0) ** np.bitwise_count(index[:, None] & index) for index in sides)
    return (left @ x.reshape(-1, len(left), len(right)) @ right).reshape(x.shape) / np.sqrt(block)


def decode_rotated(q, codebook):
    codes = np.asarray(q.codes)
    levels = codebook.levels[np.stack([codes % 16, codes // 16], -1).reshape(q.shape)].astype(np.float64)
    values = np.empty(q.shape)
    values[..., np.asarray(q.permutation)] = hadamard(levels) * np.asarray(q.signs)
    return values * np.asarray(q.norms, np.float64)[..., None] * float(codebook.step)


def _block_amax(x, block):
    if block == (None, None):
        return np.abs(x).max(keepdims=True)
    amax = np.maximum.reduceat(np.abs(x), range(0, x.shape[-1], block[1] or x.shape[-1]), axis=-1)
    return amax if x.ndim == 1 else np.maximum.reduceat(amax, range(0, x.shape[-2], block[0]), axis=-2)


def _spread(scales, block, shape):
    for axis, size in list(zip((-2, -1), block, strict=True))[-len(shape) :]:
        if size is not None:
            scales = scales.take(np.arange(shape[axis]) // size, axis)
    return scales


def _e8m0_exponent(amax, element, rule):
    info = ml_dtypes.finfo(element)
    fraction, exponent = np.frexp(amax.astype(np.float64))
    top_fraction, top_exponent = np.frexp(float(info.max))
    up = {
        "floor": False,
        "ceil": fraction > 0.5,
        "rceil": fraction > top_fraction,
        "even": 2 * fraction >= 2 - 2.0 ** -(info.nmant + 1),
    }[rule]
    return np.where(amax == 0, -127, np.clip(exponent - top_exponent + up, -127, 127))
