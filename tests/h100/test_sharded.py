"""Sharded programs compile for eight H100s, with their kernels and only the collectives that they need."""

import functools

import jax
import pytest
from jax.sharding import AxisType

import jaxq
from tests.h100.compiler import compile_for_h100, h100s
from tests.h100.test_compile import quantized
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


def test_column_and_row_parallel():
    compiled = mlp(eight())
    assert compiled.hlo.count('custom_call_target="mosaic') == 2
    assert collectives(compiled.hlo) == ["all-reduce f32[16,4096]"]


def test_auto_axes_say_that_no_kernel_runs():
    with pytest.warns(UserWarning, match="may gather"), pytest.warns(UserWarning, match="slower XLA back end"):
        compiled = mlp(eight(AxisType.Auto))
    assert collectives(compiled.hlo) == ["all-reduce f32[16,4096]"]


@pytest.mark.parametrize(("e", "i"), [("gpu", None), (None, "gpu")], ids=["expert", "tensor"])
def test_expert_layers(e, i):
    mesh = eight()
    gate_up = on(mesh, quantized((32, 2, 2048, 5120), "mxfp4"), e, None, i)
    experts = jaxq.Experts.tree_unflatten(
        jaxq.get_variant("deepseek_v41"),
        (gate_up, on(mesh, quantized((32, 5120, 2048), "mxfp4"), e, None, i), None, None, None),
    )
    shapes = on(mesh, (4, 5120)), experts, on(mesh, (4, 3), dtype="int32"), on(mesh, (4, 3), dtype=F32)
    compiled = compile_for_h100(jaxq.moe, *shapes, mesh=mesh)
    assert compiled.hlo.count('custom_call_target="mosaic') == 2
    assert collectives(compiled.hlo) == ["all-reduce f32[4,3,5120]"]


def test_data_parallel_training():
    def both_passes(x, w, g):
        return jax.vjp(functools.partial(jaxq.training.linear, recipe="fp8"), x, w)[1](g)

    mesh = eight()
    shapes = on(mesh, (8192, 1024), "gpu"), on(mesh, (2048, 1024)), on(mesh, (8192, 2048), "gpu")
    compiled = compile_for_h100(both_passes, *shapes, mesh=mesh)
    assert compiled.hlo.count('custom_call_target="mosaic') == 2
    assert collectives(compiled.hlo) == ["all-reduce f32[2048,1024]", "all-reduce s32[2]"]  # The amaxes of x and g.
