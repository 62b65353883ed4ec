"""Every kernel compiles for an H100, with the instructions that are meant and no spills. Run `make test-h100`."""

import functools
import re

import jax
import pytest

import jaxq
from jaxq.runtime.kernel import PDL_PREFIX
from tests.gpu.test_tile import in_mosaic
from tests.h100.compiler import compile_for_h100, quantized
from tests.oracle import BF16, E4M3, F16, F32
from tests.support import KERNEL_BACKENDS, rmsquant_inputs

pytest.importorskip("jax_plugins.xla_cuda13")

LARGE, RAGGED = jax.ShapeDtypeStruct((16384, 4096), BF16), jax.ShapeDtypeStruct((3, 133, 204), F16)
every_backend_with_kernels = pytest.mark.parametrize("backend", KERNEL_BACKENDS)


def kernels(function, *shapes):
    """The PTX of a program's kernels, none of which spills."""
    compiled = compile_for_h100(function, *shapes)
    assert compiled.ptx
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
    return "".join(compiled.ptx.values())


@every_backend_with_kernels
@pytest.mark.parametrize(
    ("name", "x"),
    [
        *((name, LARGE) for name in ("fp8", "fp8_row", "fp8_128x128", "nvfp4", "int4_1x32")),
        *((name, RAGGED) for name in ("fp8_32x32", "mxfp8_e5m2", "mxfp4", "mxfp6")),
    ],
)
def test_quantizers(name, x, backend):
    def all_three(x, q):
        ops = functools.partial(jaxq.quantize, x, name), functools.partial(jaxq.fake_quantize, x, name)
        return [op(backend=backend) for op in (*ops, functools.partial(jaxq.dequantize, q))]

    ptx = kernels(all_three, x, quantized(x.shape, name))
    assert all(f"jaxq_{op}_{name}" in ptx for op in ("quantize", "dequantize", "fake_quantize"))
    assert not re.search(r"div\.(full|approx)", ptx)


def test_a_single_byte_of_4_bit_codes():
    assert "jaxq_dequantize_mxfp4" in kernels(jaxq.dequantize, quantized((2,), "mxfp4"))


@pytest.mark.parametrize(
    "op",
    [
        jaxq.amax,
        jaxq.act_qdq,
        lambda x: jaxq.swiglu_qdq(x, -x, x[:, 0], limit=10),
        lambda x: jaxq.fake_quantize(x, "nvfp4", tile=(128, 128)),
        lambda x: jaxq.quantize(x, "mxfp4", key=jax.random.key(0)),
    ],
    ids=["amax", "act_qdq", "swiglu_qdq", "per tile", "stochastic"],
)
def test_memory_bound_kernels_load_16_bytes_at_once(op):
    assert re.search(r"ld\.global(\.nc)?\.v4\.b32", kernels(op, LARGE))


@pytest.mark.parametrize(("backend", "instruction"), [("triton", "mma"), ("mosaic", "ld.shared.v4")])
@pytest.mark.parametrize("shape", [(1, 2048), (16384, 2048), (8, 320), (4096, 4096)], ids=str)
def test_rmsquant(shape, backend, instruction):
    x, rest = jax.ShapeDtypeStruct(shape, BF16), rmsquant_inputs((1, shape[1]))[1:]
    assert instruction in kernels(functools.partial(jaxq.rmsquant, backend=backend), x, *rest)


@pytest.mark.parametrize(("rows", "backend"), [(1, None), (4096, None), (4096, "triton")])
def test_rotated_products_use_the_int8_cores(rows, backend):
    x, w = (jax.ShapeDtypeStruct((each, 2880), F16) for each in (rows, 2112))
    product = functools.partial(jaxq.rotated_linear, backend=backend)
    assert ".s32.s8.s8" in kernels(product, x, jax.eval_shape(jaxq.quantize_rotated, w))


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(
    ("shape", "name", "out_dtype"),
    [
        ((8192, 8192, 8192), "fp8", BF16),
        ((8192, 4096, 14336), "fp8_row", BF16),
        ((4096, 2112, 7168), "fp8", E4M3),
        ((4099, 4100, 1030), "fp8_row", F32),
        ((512, 4096, 4096), "fp8_row", BF16),
        ((70, 144, 256), "fp8_row", BF16),
        ((3000, 1536, 576), "fp8_row", BF16),
        ((64, 24576, 1536), "fp8", BF16),
        ((1, 7168, 2048), "fp8_row", F16),
    ],
    ids=str,
)
def test_hopper_products_use_fp8_wgmma(shape, name, out_dtype, fast_accum):
    m, n, k = shape
    bias = jax.ShapeDtypeStruct((n,), BF16) if name == "fp8_row" else None
    product = functools.partial(jaxq.linear, out_dtype=out_dtype, fast_accum=fast_accum)
    assert re.search(
        r"wgmma\.mma_async\S*\.f32\.e4m3\.e4m3",
        kernels(product, quantized((m, k), name), quantized((n, k), name), bias),
    )


@pytest.mark.parametrize("rows", [1, 64, 4096])
@pytest.mark.parametrize("act_format", [None, "fp8_row"])
def test_triton_products(rows, act_format):
    product = functools.partial(jaxq.linear, act_format=act_format, backend="triton")
    assert "mma" in kernels(product, jax.ShapeDtypeStruct((rows, 4096), BF16), quantized((4096, 4096), "fp8"))


@pytest.mark.parametrize(
    ("rows", "backend"), [(1, None), (32, None), (256, None), (4096, None), (16, "triton"), (4096, "triton")]
)
@pytest.mark.parametrize("name", ["fp8_128x128", "fp8_32x32", "mxfp4", "nvfp4"])
def test_packed_weights_are_never_widened_in_memory(name, rows, backend):
    shapes = jax.ShapeDtypeStruct((rows, 2880), BF16), quantized((2112, 2880), name)
    compiled = compile_for_h100(functools.partial(jaxq.linear, backend=backend), *shapes)
    assert list(compiled.spilled_bytes.values()) == [0]
    assert not re.search(r"(bf16|f16|f32)\[(1,)?2112,2880\]", compiled.hlo)
    assert backend or not re.search(r" (fusion|copy)\(", compiled.hlo), "Mosaic's kernel is no longer the only one"


@pytest.mark.parametrize("rows", [1, 32, 64, 4096])
@pytest.mark.parametrize("name", ["fp8_128x128", "mxfp8", "nvfp4"])
def test_f16_rows_stay_in_f16(name, rows):
    assert ".f16.f16" in kernels(jaxq.linear, jax.ShapeDtypeStruct((rows, 4096), F16), quantized((14336, 4096), name))


@pytest.mark.parametrize("rows", [64, 4096])
@pytest.mark.parametrize("name", ["fp8_row", "fp8_128x128", "mxfp8", "nvfp4"])
def test_the_gradient_in_x_widens_no_weight(name, rows):
    def pulled_back(x, w, g):
        return jax.vjp(lambda x: jaxq.linear(x, w), x)[1](g)

    x, g = (jax.ShapeDtypeStruct((rows, width), BF16) for width in (2048, 14336))
    compiled = compile_for_h100(pulled_back, x, quantized((14336, 2048), name), g)
    assert list(compiled.spilled_bytes.values()) == [0]
    assert not re.search(r"(bf16|f16|f32)\[(1,)?14336,2048\]", compiled.hlo)


@pytest.mark.parametrize(
    ("rows", "name", "act_format"),
    [(1, "nvfp4", None), (4096, "mxfp4", None), (3, "fp8_row", "fp8_row"), (12, "nvfp4", "fp8")],
)
def test_a_feed_forward_layer_is_two_kernels(rows, name, act_format):
    def layer(x, gate_up, down):
        hidden = jaxq.swiglu_linear(x, gate_up, act_format=act_format)
        return jaxq.linear(hidden, down, act_format=act_format, residual=x)

    x = jax.ShapeDtypeStruct((rows, 1024), BF16)
    compiled = compile_for_h100(layer, x, quantized((2048, 1024), name), quantized((1024, 1024), name))
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
    assert re.findall(r" (custom-call|fusion|copy)\(", compiled.hlo) == ["custom-call"] * 2


@pytest.mark.parametrize("act_format", [None, "fp8_row"])
def test_a_kernel_that_starts_early_loads_nothing_as_constant(act_format):
    x, w = jax.ShapeDtypeStruct((8, 4096), BF16), quantized((4096, 4096), "fp8_row")
    for name, ptx in compile_for_h100(functools.partial(jaxq.linear, act_format=act_format), x, w).ptx.items():
        assert name.startswith(PDL_PREFIX) == ("matmul" in name)
        assert "matmul" not in name or ("griddepcontrol.wait" in ptx and "ld.global.nc" not in ptx)


@pytest.mark.parametrize("rows", [16, 4096])
def test_block_scaled_products_use_fp8_wgmma(rows):
    assert ".f32.e4m3.e4m3" in kernels(
        jaxq.linear, quantized((rows, 7168), "fp8_1x128"), quantized((4096, 7168), "fp8_128x128")
    )


def test_a_grouped_product_makes_no_second_pass_over_its_result():
    operands = quantized((32768, 2048), "fp8_1x128"), quantized((8, 7168, 2048), "fp8_128x128")
    compiled = compile_for_h100(jaxq.grouped_linear, *operands, jax.ShapeDtypeStruct((8,), "int32"))
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
    assert not re.search(r"\[32768,\S+ (fusion|copy)\(", compiled.hlo)


@pytest.mark.parametrize(
    ("name", "rows"), [("int4_1x32", 1), ("int4_1x32", 32), ("int4_1x32", 4096), ("int4_1x128", 16), ("mxfp6", 16)]
)
def test_other_elements_are_decoded_in_the_kernel(name, rows):
    compiled = compile_for_h100(jaxq.linear, jax.ShapeDtypeStruct((rows, 4096), BF16), quantized((28672, 4096), name))
    assert list(compiled.spilled_bytes.values()) == [0]
    assert not re.search(r" (fusion|copy)\(", compiled.hlo)


@pytest.mark.parametrize("rows", [16, 4096])
def test_wide_experts_have_a_kernel(rows):
    x, w = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((rows, 2048), (8, 4096, 2048)))
    assert "wgmma" in kernels(jaxq.grouped_linear, x, w, jax.ShapeDtypeStruct((8,), "int32"))


@pytest.mark.parametrize("layout", ["strided", "wgmma"])
def test_a_users_mosaic_kernel_quantizes_a_tile(layout):
    def round_trip(tile):
        return jaxq.tile.dequantize(jaxq.tile.quantize(tile, "mxfp8", layout=layout), layout=layout)

    kernel = functools.partial(in_mosaic, round_trip, dtype=BF16, layout=layout, interpret=False)
    assert "e4m3x2" in compile_for_h100(kernel, jax.ShapeDtypeStruct((128, 128), BF16)).all_ptx


def test_xla_deletes_a_plain_round_trip():
    """The control for the next test."""
    hlo = compile_for_h100(lambda x: x.astype(BF16).astype(F32), jax.ShapeDtypeStruct((64, 256), F32)).hlo
    assert not re.search(r"bf16\[\S+ convert\(", hlo)


@pytest.mark.parametrize("name", ["fp8", "fp8_1x128", "mxfp4", "nvfp4", "int4_1x32"])
def test_the_references_rounding_survives(name):
    """The input reaches integers through its own type, and is rounded there, where XLA deletes nothing."""
    x = jax.ShapeDtypeStruct((64, 256), F32)
    hlo = compile_for_h100(lambda x: jaxq.fake_quantize(x.astype(BF16), name, backend="xla").astype(F32), x).hlo
    assert re.search(r"bf16\[\S+ convert\(", hlo), "the input is no longer rounded to its own type"
    assert re.search(r"u16\[\S+ bitcast(-convert)?\(", hlo)
    assert "shift-right-arithmetic" in hlo


@pytest.mark.parametrize("tokens", [1, 32, 8192])
@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        ((128, 3, 5120, 2304), "mxfp4", {"variant": "deepseek_v41"}),
        ((32, 4, 2880, 2880), "fp8_128x128", {"variant": "gpt_oss", "act_format": "fp8_1x128"}),
    ],
    ids=["deepseek_v41", "gpt_oss"],
)
def test_an_expert_layer_is_five_kernels_and_little_memory(shape, name, options, tokens):
    count, k, hidden, width = shape
    gate, down = quantized((count, width, hidden), name), quantized((count, hidden, width), name)
    experts = jax.eval_shape(functools.partial(jaxq.Experts, **options), gate, gate, down)
    x, ids, weights = (
        jax.ShapeDtypeStruct((tokens, n), dtype) for n, dtype in ((hidden, BF16), (k, "int32"), (k, F32))
    )
    compiled = compile_for_h100(jaxq.moe, x, experts, ids, weights)
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
    assert compiled.temporary_bytes <= 2 * tokens * k * (hidden + 3 * width) + 2**20
    if tokens <= 32:
        assert re.findall(r" (custom-call|fusion|copy)\(", compiled.hlo) == ["custom-call"] * 5


def test_a_training_step_compiles_for_ragged_rows():
    x, w = (jax.ShapeDtypeStruct((rows, 134), BF16) for rows in (4, 132))
    assert compile_for_h100(jaxq.training.forward, x, w).launches("cast") == 2


def test_markov_logits_use_the_tensor_cores():
    w, base = jax.ShapeDtypeStruct((129280, 256), BF16), jax.ShapeDtypeStruct((5, 129280), F32)
    cache = jaxq.MarkovCache(jax.ShapeDtypeStruct((129280,), "int32"), base)
    assert "mma" in kernels(jaxq.markov_logits, base, jax.ShapeDtypeStruct((5,), "int32"), w, w, cache)


@pytest.mark.parametrize(
    ("recipe", "transposed"),
    [*((name, False) for name in ["fp8", "fp8_delayed", "fp8_row", "fp8_block"]), ("fp8_delayed", True)],
)
def test_training_runs_three_products_on_the_fp8_cores(recipe, transposed):
    def both_passes(x, w, g, scales):
        options = {"recipe": recipe, "transposed": transposed, "scales": scales if recipe == "fp8_delayed" else None}
        y, saved = jaxq.training.forward(x, w, **options)
        return y, jaxq.training.backward(saved, g, w_dtype=BF16, **options)[:2]

    w = (4096, 14336) if transposed else (14336, 4096)
    shapes = [jax.ShapeDtypeStruct(shape, BF16) for shape in ((8192, 4096), w, (8192, 14336))]
    compiled = compile_for_h100(both_passes, *shapes, jax.ShapeDtypeStruct((3,), F32))
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
    assert compiled.products == 3
    assert not re.search(r"\[\d{4,},\d{4,}\]\S* (fusion|copy|transpose)\(", compiled.hlo), "XLA makes a pass of its own"
