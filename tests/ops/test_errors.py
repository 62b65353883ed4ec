"""A bad call raises before any kernel runs, and names its cause."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxq
from tests.oracle import E4M3, F32
from tests.support import normal, rmsquant_inputs

X = normal((4, 64))
CODES = X.astype(E4M3)
RMS = rmsquant_inputs((2, 256))


def fp8(x=X):
    return jaxq.quantize(x, "fp8")


BAD_CALLS = [
    (ValueError, "unknown format 'fp6'.*mxfp4", lambda: jaxq.quantize(X, "fp6")),
    (TypeError, "format is 8", lambda: jaxq.quantize(X, 8)),
    (ValueError, "rule 'up'.*rceil", lambda: dataclasses.replace(jaxq.get_format("mxfp8"), rule="up")),
    (ValueError, r"block is \(0, 32\)", lambda: dataclasses.replace(jaxq.get_format("mxfp8"), block=(0, 32))),
    (TypeError, "x is int32", lambda: jaxq.quantize(X.astype(np.int32), "fp8")),
    (TypeError, "x is float64", lambda: jaxq.quantize(X.astype(np.float64), "fp8")),
    (TypeError, "x is a list", lambda: jaxq.quantize([1.0], "fp8")),
    (ValueError, r"shape \(\)", lambda: jaxq.quantize(F32(1), "fp8")),
    (ValueError, "even length", lambda: jaxq.quantize(X[:, :63], "mxfp4")),
    (ValueError, "scale is 0", lambda: jaxq.quantize(X, "fp8", scale=0)),
    (ValueError, "scale is 1e\\+60", lambda: jaxq.quantize(X, "fp8", scale=1e60)),
    (ValueError, "mxfp8 does not have", lambda: jaxq.quantize(X, "mxfp8", scale=1.0)),
    (ValueError, "one number", lambda: jaxq.quantize(X, "fp8", scale=np.ones(2, F32))),
    (ValueError, "unknown backend 'cuda'", lambda: jaxq.quantize(X, "fp8", backend="cuda")),
    (ValueError, "has no kernel for this op", lambda: jaxq.quantize(X, "fp8", backend="scaled_dot")),
    (ValueError, r"tile is \(4, 24\)", lambda: jaxq.fake_quantize(X, "nvfp4", tile=(4, 24))),
    (ValueError, "mxfp4 does not have", lambda: jaxq.fake_quantize(X, "mxfp4", tile=(4, 32))),
    (TypeError, "pass a QArray", lambda: jaxq.dequantize(X)),
    (TypeError, "dtype is int8", lambda: jaxq.dequantize(fp8(), np.int8)),
    (TypeError, "codes are bfloat16", lambda: jaxq.QArray.from_parts(X, 1.0, "fp8")),
    (TypeError, "scales are float32", lambda: jaxq.QArray.from_parts(CODES, np.ones((4, 2), F32), "mxfp8")),
    (ValueError, r"need \(4, 2\)", lambda: jaxq.QArray.from_parts(CODES, np.ones((2, 4), np.uint8), "mxfp8")),
    (TypeError, "scales is float64", lambda: jaxq.QArray.from_parts(CODES, np.ones((4, 1)), "fp8_row")),
    (ValueError, "no global scale", lambda: jaxq.QArray.from_parts(CODES, 1.0, "fp8", global_scale=2.0)),
    (ValueError, "K = 64", lambda: jaxq.linear(X, X.T)),
    (ValueError, r"bias has shape \(64,\)", lambda: jaxq.linear(X, X, X[0])),
    (ValueError, "pass act_format", lambda: jaxq.linear(X, X, act_scale=1.0)),
    (TypeError, "already quantized", lambda: jaxq.linear(fp8(), X, act_format="fp8")),
    (ValueError, "needs quantized weights", lambda: jaxq.linear(X, X, backend="mosaic")),
    (ValueError, "biases has 2 members", lambda: jaxq.Experts(X, X, X, biases=(X, X))),
    (ValueError, "multiple of 32", lambda: jaxq.act_qdq(X[:, :48])),
    (ValueError, "up has shape", lambda: jaxq.swiglu_qdq(X, X[:2])),
    (ValueError, "route_weight has shape", lambda: jaxq.swiglu_qdq(X, X, X[0])),
    (TypeError, "BF16", lambda: jaxq.rmsquant(RMS[0].astype(F32), *RMS[1:])),
    (ValueError, "two codes share a byte", lambda: jaxq.rmsquant(RMS[0][:, :99], *RMS[1:])),
    (ValueError, "positive", lambda: jaxq.rmsquant(*RMS, rms_eps=0)),
    (ValueError, "bounds has shape", lambda: jaxq.rmsquant(*RMS[:4], RMS[4][:7])),
    (TypeError, "one-byte", lambda: jaxq.swizzle_scales(X)),
    (ValueError, "512 bytes", lambda: jaxq.unswizzle_scales(np.zeros(100, np.uint8), 4, 4)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[message for _, message, _ in BAD_CALLS])
def test_bad_call(error, message, call):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
