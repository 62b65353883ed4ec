"""Sharded programs compile for eight H100s, with their kernels and only the collectives that they need."""

import functools
import json
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxq
from tests.h100.compiler import compile_for_h100, h100s, quantized
from tests.oracle import BF16, F32
from tests.support import collectives

pytest.importorskip("jax_plugins.xla_cuda13")


def eight(kind=AxisType.Explicit):
    return jax.sharding.Mesh(h100s(8), ("gpu",), axis_types=(kind,))


def on(mesh, shape, *spec, dtype=BF16):
    array = jax.ShapeDtypeStruct(shape, dtype) if isinstance(shape, tuple) else shape
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        array,
        jaxq.shardings_of(array, jax.NamedSharding(mesh, jax.P(*spec))),
    )


def mlp(mesh):
    up, down = quantized((16384, 4096), "nvfp4"), quantized((4096, 16384), "nvfp4")
    shapes = on(mesh, (16, 4096)), on(mesh, up, "gpu"), on(mesh, down, None, "gpu")
    return compile_for_h100(lambda x, up, down: jaxq.linear(jaxq.linear(x, up), down), *shapes, mesh=mesh)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_column_and_row_parallel(kind):
    compiled = mlp(eight(kind))
    assert compiled.products == 2
    assert collectives(compiled.hlo) == ["all-reduce f32[16,4096]"]


def test_column_and_row_parallel_gradients_have_their_kernel():
    def pulled_back(x, up, down):
        return jax.vjp(lambda x: jaxq.linear(jaxq.linear(x, up), down), x)[1](x)

    mesh, up, down = eight(), quantized((2048, 1024), "nvfp4"), quantized((1024, 2048), "nvfp4")
    shapes = on(mesh, (16, 1024)), on(mesh, up, "gpu"), on(mesh, down, None, "gpu")
    assert compile_for_h100(pulled_back, *shapes, mesh=mesh).products == 2


@pytest.mark.parametrize(
    ("e", "i", "kind"),
    [("gpu", None, AxisType.Explicit), (None, "gpu", AxisType.Explicit), ("gpu", None, AxisType.Auto)],
    ids=["expert", "tensor", "auto"],
)
def test_expert_layers(e, i, kind):
    mesh = eight(kind)
    gate_up = on(mesh, quantized((32, 2, 2048, 5120), "mxfp4"), e, None, i)
    experts = jaxq.Experts.tree_unflatten(
        jaxq.get_variant("deepseek_v41"),
        (gate_up, on(mesh, quantized((32, 5120, 2048), "mxfp4"), e, None, i), None, None, None),
    )
    shapes = on(mesh, (4, 5120)), experts, on(mesh, (4, 3), dtype="int32"), on(mesh, (4, 3), dtype=F32)
    compiled = compile_for_h100(jaxq.moe, *shapes, mesh=mesh)
    assert compiled.products == 2
    assert collectives(compiled.hlo) == ["all-reduce f32[4,3,5120]"]


def test_data_parallel_training():
    def both_passes(x, w, g):
        return jax.vjp(functools.partial(jaxq.training.linear, recipe="fp8"), x, w)[1](g)

    mesh = eight()
    shapes = on(mesh, (8192, 1024), "gpu"), on(mesh, (2048, 1024)), on(mesh, (8192, 2048), "gpu")
    compiled = compile_for_h100(both_passes, *shapes, mesh=mesh)
    assert compiled.products == 2
    assert collectives(compiled.hlo) == ["all-reduce f32[2048,1024]", "all-reduce s32[2]"]  # The amaxes of x and g.


def training_step(mesh, recipe, up, down):
    """Of an MLP whose weights are [in, out], and split like that."""
    layer = functools.partial(jaxq.training.linear, recipe=recipe, transposed=True)

    def step(x, weights):
        y, pull_back = jax.vjp(lambda x, up, down: layer(jax.nn.relu(layer(x, up)), down), x, *weights)
        return pull_back(y)

    weights = on(mesh, (1024, 4096), *up, dtype=F32), on(mesh, (4096, 1024), *down, dtype=F32)
    compiled = compile_for_h100(step, on(mesh, (8, 1024, 1024), "data"), weights, mesh=mesh)
    assert compiled.products == 6
    return [
        (kind, dtype, math.prod(json.loads(shape))) for kind, dtype, shape in map(_parts, collectives(compiled.hlo))
    ]


def _parts(collective):
    return re.fullmatch(r"(\S+) (\w+)(.*)", collective).groups()


def test_fsdp_gathers_fp8_and_scatters_gradients():
    mesh = jax.sharding.Mesh(h100s(8), ("data",), axis_types=(AxisType.Explicit,))
    sent = training_step(mesh, "fp8_block", ["data"], [None, "data"])
    size = 1024 * 4096
    large = [each for each in sent if each[2] > size // 128**2]  # The others are amaxes and scales.
    assert large == [("all-gather", "u8", size)] * 4 + [("reduce-scatter", "f32", size // 8)] * 2


def test_fsdp_with_tensor_parallelism():
    mesh = jax.sharding.Mesh(np.reshape(h100s(8), (2, 4)), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    sent, size = training_step(mesh, "fp8", ["data", "model"], ["model", "data"]), 1024 * 4096
    assert [each for each in sent if each[1] != "s32"] == [
        *[("all-gather", "u8", size // 4)] * 4,
        *[("all-reduce", "f32", 4096 * 1024)] * 2,  # The result, and x's gradient.
        *[("reduce-scatter", "f32", size // 8)] * 2,
    ]


def test_attention_sends_nothing():
    x = on(mesh := eight(), (1, 1024, 8, 64), None, None, "gpu")
    compiled = compile_for_h100(functools.partial(jaxq.attention, format=None), x, x, x, mesh=mesh)
    assert compiled.launches("pdl_attention") == 1
    assert not collectives(compiled.hlo)


def test_expert_parallel_training_sends_tokens_in_fp8():
    def both_passes(x, w, ids, weights):
        y, pull_back = jax.vjp(lambda x, down: jaxq.training.moe(x, w, w, down, ids, weights), x, w)
        return pull_back(y)

    mesh = eight()
    slots = (on(mesh, (1024, 2), "gpu", dtype=dtype) for dtype in (np.int32, F32))
    shapes = on(mesh, (1024, 256), "gpu"), on(mesh, (16, 256, 256), "gpu"), *slots
    compiled = compile_for_h100(both_passes, *shapes, mesh=mesh)
    sent = collectives(compiled.hlo)
    assert all(each.startswith("all-to-all") for each in sent)
    assert [each.split()[1] for each in sent if each.endswith(",256]")] == ["bf16[8,128,256]"] * 2 + [
        "u8[8,128,256]"
    ] * 2
    assert compiled.launches("pdl_matmul_weight_gradient") == 1
    assert not any(compiled.spilled_bytes.values()), compiled.spilled_bytes
