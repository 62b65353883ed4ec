"""Attention against cuDNN's, both through JAX."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Row, randn, require
from jaxq.formats.dtypes import E4M3, F32
from jaxq.formats.typing import PyTree
from jaxq.ops.attention.keys import centre_and_least_scale
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.mosaic import casts, fp8
from jaxq.ops.attention.mosaic.problem import padded
from jaxq.ops.attention.reference import Operands
from jaxq.ops.attention.rounding import ROUNDINGS
from jaxq.runtime import private_jax
from jaxq.runtime.device import device_for

FP8, KERNEL = "attention in FP8, casts included", "attention in FP8, the kernel alone"
TRAINING, OTHERS = "attention in NVFP4, forward and backward", "attention in other formats and shapes"
HEADS, WIDTH = 32, 128
_TOLERANCES = {None: 0.01, "fp8": 0.08, "nvfp4": 0.3}  # From bf16, as a root mean square on random inputs.

Shape = tuple[int, int, int, int, int]  # Sequences, tokens, heads, KV heads and width.
LONG, LONGER = (2, 8192, HEADS, HEADS, WIDTH), (1, 16384, HEADS, HEADS, WIDTH)


def measure() -> Iterator[Row]:
    for shape, is_causal in ((LONG, True), (LONGER, False)):
        yield against_bf16(FP8, shape, "fp8", is_causal=is_causal)
        yield kernel_alone(shape, is_causal=is_causal)
    yield against_bf16(TRAINING, LONG, "nvfp4", trains=True)
    yield against_bf16(OTHERS, LONG, None)
    yield against_bf16(OTHERS, LONG, None, trains=True)
    for shape in ((8, 2000, 32, 8, 128), (1, 8192, 64, 8, 64), (2, 8192, 16, 8, 256)):
        yield against_bf16(OTHERS, shape, "fp8")


def against_bf16(group: str, shape: Shape, format: str | None, *, is_causal: bool = True, trains: bool = False) -> Row:
    def jitted(attend: Callable[..., jax.Array]) -> Callable[..., PyTree]:
        def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array) -> PyTree:
            out, pull_back = jax.vjp(attend, q, k, v)
            return out, *pull_back(cotangent)

        return functools.partial(jax.jit(both_passes if trains else attend), *arrays[: 3 + trains])

    arrays = _inputs(shape)
    work = f"{format or 'bf16'}, {_name(shape, is_causal)}{', forward and backward' * trains}"
    ours = jitted(functools.partial(jaxq.attention, format=format, is_causal=is_causal))
    peer = jitted(functools.partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn"))
    _require_near(ours(), peer(), _TOLERANCES[format], work)
    times = race({"ours": ours, "peer": peer}, ROUNDS)
    return Row(group, work, times["ours"], "cuDNN's bf16", times["peer"])


def kernel_alone(shape: Shape, *, is_causal: bool) -> Row:
    """Both sides are given operands that are already cast."""
    (q, k, v, _), rounding, work = _inputs(shape), ROUNDINGS["fp8"], _name(shape, is_causal)
    cudnn = private_jax.cudnn_attention()
    lengths = jnp.full(len(q), q.shape[1], jnp.int32)
    mask = Mask(lengths, lengths, 0 * lengths, None, 0 if is_causal else None)
    problem, operands = padded(
        Operands(q, k, v, *centre_and_least_scale(k, lengths)), mask, rounding, WIDTH**-0.5, device_for(q)
    )
    codes = jax.jit(lambda operands: casts.to_fp8(operands, rounding, problem.device))(operands)
    ours = functools.partial(jax.jit(lambda codes: fp8.attend(problem, codes, None)), codes)

    @jax.jit
    def in_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, scales: PyTree) -> jax.Array:
        kind = cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK
        return cudnn.dot_product_attention(q, k, v, fp8_params=scales, scale=WIDTH**-0.5, mask_type=kind, use_fp8=True)[
            0
        ]

    factors = dict.fromkeys(cudnn.fp8_params_keys, 1.0) | {"scale_s": 256, "descale_s": 1 / 256, "scale_o": 64}
    scales = {name: jnp.full((1, 1, 1, 1), factor, F32) for name, factor in factors.items()}
    peer = functools.partial(in_cudnn, *(each.astype(E4M3) for each in (q, k, v)), scales)
    _require_near(ours().reshape(q.shape), peer().astype(F32) / factors["scale_o"], 2 * _TOLERANCES["fp8"], work)
    times = race({"ours": ours, "peer": peer}, ROUNDS)
    return Row(KERNEL, work, times["ours"], "cuDNN's FP8", times["peer"])


def _inputs(shape: Shape) -> list[jax.Array]:
    """q, k, v and a cotangent."""
    batch, tokens, heads, kv_heads, width = shape
    return [torch_bridge.to_jax(randn(batch, tokens, each, width)) for each in (heads, kv_heads, kv_heads, heads)]


def _name(shape: Shape, is_causal: bool) -> str:
    return "{}x{} {kind}, {} heads on {}, {} wide".format(*shape, kind="causal" if is_causal else "full")


def _require_near(got: PyTree, want: PyTree, tolerance: float, work: str) -> None:
    @jax.jit
    def error(got: jax.Array, want: jax.Array) -> jax.Array:
        return jnp.linalg.norm((got.astype(F32) - want.astype(F32)).ravel()) / jnp.linalg.norm(want.astype(F32).ravel())

    for each in jax.tree.leaves(jax.tree.map(error, got, want)):
        require(each <= tolerance, f"{work}, which is off by {each:.3f},")
