"""Dense layers with FP8 weights in 32x32 blocks."""

import dataclasses
import time

import numpy as np
import torch
from torch import Tensor

import jaxq
from torch_bridge import ops
from torch_bridge.compat.dspark.official import LoadStats, OfficialShards, refuse_extreme_scales
from torch_bridge.runtime.qtensor import QTensor

_FORMAT = jaxq.get_format("fp8_32x32")
_BLOCK = 32


class NativeDense:
    """A dense layer that computes `xq @ w.T`, for activations that are already rounded.

    Args:
        name: For messages.
        kind: "fp8" for E4M3 codes as uint8, or "bf16" for their exact values.
        w: `[N, K]`, with K a multiple of 128.
        sc: For "fp8", f32 scales `[N / 32, K / 32]`.
        backend: "triton" for jaxq's own product or, for "bf16" only, "cublas", which is its default on CUDA. While
            torch lets cuBLAS sum in bf16, a named "cublas" raises, and the default runs jaxq's product.
    """

    _is_named = False  # For pickles without it.

    def __init__(self, name: str, kind: str, w: Tensor, sc: Tensor | None, backend: str | None = None) -> None:
        if kind not in ("fp8", "bf16"):
            raise ValueError(f"{name}: kind is {kind!r}; use 'fp8' or 'bf16'")
        self._is_named = bool(backend)
        backend = backend or ("cublas" if kind == "bf16" and w.is_cuda else "triton")
        if backend != "triton" and (backend, kind) != ("cublas", "bf16"):
            raise ValueError(f"{name}: backend is {backend!r}; use 'triton' or, for bf16, 'cublas'")
        if w.ndim != 2 or w.shape[1] % 128:
            raise ValueError(f"{name}: w has shape {list(w.shape)}, but must be [N, K] with K a multiple of 128")
        wanted = (torch.uint8, torch.float32) if kind == "fp8" else (torch.bfloat16, None)
        if (seen := (w.dtype, None if sc is None else sc.dtype)) != wanted:
            raise TypeError(f"{name}: w and sc are {seen}, but for {kind} must be {wanted}")
        self.name, self.kind, self.w, self.sc, self.backend = name, kind, w, sc, backend
        self._weight = w if sc is None else _packed(name, w, sc)

    def __call__(self, xq: Tensor, out_f32: bool = False, out: Tensor | None = None) -> Tensor:
        """Maps bf16 `[M, K]` to `[M, N]`, summed in f32."""
        if xq.dtype != torch.bfloat16 or xq.shape[1:] != self.w.shape[1:] or xq.stride(1) != 1:
            raise ValueError(
                f"{self.name}: xq is {xq.dtype} {list(xq.shape)}, "
                f"but must be bfloat16 [M, {self.w.shape[1]}] with an inner stride of 1"
            )
        dtype, shape = torch.float32 if out_f32 else torch.bfloat16, (len(xq), len(self.w))
        if out is not None and (out.dtype, out.shape) != (dtype, shape):
            raise ValueError(f"{self.name}: out is {out.dtype} {list(out.shape)}, but must be {dtype} {list(shape)}")
        on_cublas = self.backend == "cublas" and not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        if self.backend == "cublas" and self._is_named and not on_cublas:
            raise RuntimeError(
                f"{self.name}: cuBLAS may sum in bf16; "
                "set torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False"
            )
        y = xq @ self.w.T if on_cublas and not out_f32 else ops.linear(xq, self._weight, out_dtype=dtype)
        return y if out is None else out.copy_(y)


def load_dense(
    shards: OfficialShards,
    name: str,
    device: torch.device | str,
    kind: str,
    stats: LoadStats,
    rows: tuple[int, int] | None = None,
    cols: tuple[int, int] | None = None,
) -> NativeDense:
    """Loads the layer of `<name>.weight` and `<name>.scale`, or a half-open window of it on whole blocks."""
    start = time.perf_counter()
    shape, scales_shape = (tuple(shards.info(f"{name}.{part}")["shape"]) for part in ("weight", "scale"))
    if len(shape) != 2 or scales_shape != _FORMAT.scales_shape(shape):
        raise ValueError(
            f"{name}: the weight has shape {shape} and its scale {scales_shape}, which are not 32x32 blocks"
        )
    for window, length in zip((rows, cols), shape, strict=True):
        if window is not None and (
            window[0] % _BLOCK or window[1] % _BLOCK or not 0 <= window[0] < window[1] <= length
        ):
            raise ValueError(f"{name}: the window {window} must lie within {length}, on multiples of {_BLOCK}")
    for part in ("weight", "scale"):
        shards.verify(f"{name}.{part}")
    codes = shards.get(f"{name}.weight", rows, cols).to(device)
    scales = shards.get(
        f"{name}.scale", *(window and (window[0] // _BLOCK, window[1] // _BLOCK) for window in (rows, cols))
    ).to(device)
    refuse_extreme_scales(name, scales)
    if ((codes & 0x7F) == 0x7F).any():
        raise (RuntimeError if kind == "fp8" else ValueError)(f"{name}.weight holds a NaN code")
    sc = (scales.int() << 23).view(torch.float32)
    dense = (
        NativeDense(name, kind, codes, sc)
        if kind == "fp8"
        else NativeDense(name, kind, ops.dequantize(_packed(name, codes, sc)), None)
    )
    stats.tensors += 2
    stats.bytes_read += codes.nbytes + scales.nbytes
    stats.finish(start, [device])
    return dense


def _packed(name: str, w: Tensor, sc: Tensor) -> QTensor:
    if sc.shape != _FORMAT.scales_shape(tuple(w.shape)):
        raise ValueError(
            f"{name}: sc has shape {list(sc.shape)}, but w, of {list(w.shape)}, has one scale for each 32x32"
        )
    exponents = sc.to(torch.float8_e8m0fnu)
    is_power_of_two = torch.equal(exponents.float(), sc)
    format = _FORMAT if is_power_of_two else dataclasses.replace(_FORMAT, scale_dtype=np.dtype(np.float32), rule="amax")
    return QTensor(w.view(torch.float8_e4m3fn), exponents if is_power_of_two else sc, None, format)
