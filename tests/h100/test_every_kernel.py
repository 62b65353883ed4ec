"""Each Mosaic kernel once, for the newest jax. Its CUDA plugin, which compiles the PTX, may lag behind it."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests.gpu.test_tile import in_mosaic
from tests.h100.compiler import H100, compile_for_h100, quantized
from tests.oracle import BF16, F32
from tests.runtime.test_dispatch import on
from tests.runtime.test_padding import within_extent
from tests.support import rmsquant_inputs


def wide(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def pulled_back(x, w):
    return jax.vjp(lambda x: jaxq.linear(x, w), x)[1](x)


def expert_layer(x, w, ids):
    return jaxq.moe(x, jaxq.Experts(w, w, w), ids, x[:, :2])


def weight_gradient(x, w, sizes):
    return jax.vjp(lambda w: jaxq.training.grouped_linear(x, w, sizes), w)[1](x)


def gated_gradient(x, w):
    return jax.vjp(lambda x: jaxq.training.swiglu(x, w, w).values, x)[1](x)


def attention_gradient(x):
    return jax.vjp(functools.partial(jaxq.attention, format=None, is_causal=True), x, x, x)[1](x)


def decoding_step(cache, x):
    cache = cache.append(x, x)
    return cache, jaxq.cached_attention(x, cache)


def users_kernel(x):
    rounded = functools.partial(jaxq.tile.fake_quantize, format="fp8", layout="wgmma")
    return jaxq.amax(in_mosaic(rounded, x, BF16, layout="wgmma", interpret=False))


def padded_step(x, w):
    _, saved = within_extent(jaxq.training.forward)(x[0, :1], x, x)
    dw = within_extent(functools.partial(jaxq.training.backward, w_dtype=BF16))(x[0, :1], saved, x)[1]
    return dw, within_extent(jaxq.linear)(x[0, :1], x, w)


X, FEW, SIZES = wide(1024, 1024), wide(3, 1024), wide(2, dtype=np.int32)
HEADS = wide(1, 300, 2, 64)
# A function, its arguments, and the kernels that it has.
CASES = {
    "quantizers": (lambda x: jaxq.dequantize(jaxq.quantize(x, "nvfp4")), [X], "amax quantize dequantize"),
    "activations": (lambda x: jaxq.act_qdq(jaxq.swiglu_qdq(x, x)), [X], "swiglu_qdq fake_quantize"),
    "training": (functools.partial(jaxq.training.forward, recipe="fp8_row"), [X, X], "maxima cast pdl_matmul_hopper"),
    "fused casts": (gated_gradient, [X, X], "cast pdl_matmul_hopper"),
    "markov": (jaxq.markov_logits, [wide(2, 99, dtype=F32), SIZES, wide(99, 64), wide(99, 64)], "markov_logits"),
    "experts": (expert_layer, [FEW, wide(2, 1024, 1024), wide(3, 2, dtype=np.int32)], "sort_slots activate combine"),
    "cast": (functools.partial(jaxq.linear, act_format="fp8"), [FEW, quantized(X.shape, "nvfp4")], "pdl_matmul"),
    "gradient": (pulled_back, [X, quantized(X.shape, "mxfp4")], "pdl_matmul"),
    "many rows": (jaxq.swiglu_linear, [X, quantized(X.shape, "int4_1x32")], "pdl_matmul"),
    "blocks": (
        jaxq.grouped_linear,
        [quantized(X.shape, "fp8_1x128"), quantized((2, *X.shape), "fp8_128x128"), SIZES],
        "pdl_matmul clear_rows",
    ),
    "weight gradient": (weight_gradient, [X, wide(2, *X.shape), SIZES], "prepare pdl_matmul"),
    "padded": (padded_step, [X, quantized(X.shape, "nvfp4")], "cast_within pdl_matmul_hopper pdl_matmul_nvfp4_within"),
    "rmsquant": (jaxq.rmsquant, [FEW, *rmsquant_inputs(FEW.shape)[1:]], "rmsquant"),
    "rotated": (jaxq.rotated_linear, [jax.eval_shape(jaxq.quantize_rotated, X)] * 2, "pdl_matmul_codebook"),
    "attention": (lambda x: jaxq.attention(x, x, x, is_causal=True), [HEADS], "attention_cast pdl_attention_fp8"),
    "attention's gradient": (attention_gradient, [HEADS], "pdl_attention_16_bits pdl_attention_dq pdl_attention_dk_dv"),
    "cache": (
        decoding_step,
        [jax.eval_shape(lambda: jaxq.KVCache.empty(2, 4096, 8, 128, "nvfp4")), wide(2, 1, 8, 128)],
        "pdl_append pdl_attend_cache pdl_combine_splits",
    ),
    "a user's": (users_kernel, [wide(128, 128)], "amax"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_lowers(name):
    function, shapes, kernels = CASES[name]
    with on(H100):
        text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") >= len(kernels.split())


@pytest.mark.parametrize("name", CASES)
def test_it_compiles_without_spills(name):
    pytest.importorskip("jax_plugins.xla_cuda13")
    function, shapes, kernels = CASES[name]
    compiled = compile_for_h100(function, *shapes)
    assert all(any(f"jaxq_{each}" in own for own in compiled.ptx) for each in kernels.split()), list(compiled.ptx)
    assert all("mosaic" in each for each in compiled.ptx)
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
