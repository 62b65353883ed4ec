"""Which back end runs, and what importing does."""

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxq
from jaxq.runtime import private_jax
from tests.oracle import BF16
from tests.support import HAS_TRITON, normal, run_python

HAS_PTX = jax.__version_info__ >= (0, 11)


def explain_product(rows, columns, depth, **options):
    w = jax.eval_shape(lambda w: jaxq.quantize(w, "fp8"), jax.ShapeDtypeStruct((columns, depth), BF16))
    return jaxq.explain(jaxq.linear, jax.ShapeDtypeStruct((rows, depth), BF16), w, **options)


def on(device_kind):
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(device_kind, 132, "gpu")))


@pytest.mark.parametrize(
    ("shape", "act_format", "backend", "reason"),
    [
        ((4096, 4096, 4096), "fp8", "mosaic", "linear: mosaic on NVIDIA H200"),
        ((16, 4096, 4100), "fp8", "triton", "mosaic would copy w"),
        ((16, 4096, 4100), None, "triton", "needs K to be a multiple of 64" if HAS_PTX else "needs jax 0.11"),
        ((16, 4096, 4100), "mxfp4", *(("mosaic", "") if HAS_PTX else ("xla", "triton needs 4-bit weights"))),
    ],
)
def test_hopper_gets_the_fastest_product_that_can_run(shape, act_format, backend, reason):
    if backend != "mosaic" and not HAS_TRITON:
        pytest.skip("this jax has no Pallas Triton")
    with on("NVIDIA H200"):
        explanation = explain_product(*shape, act_format=act_format)
    assert explanation.choices[-1].backend == backend
    assert reason in str(explanation)


@pytest.mark.parametrize("rows", [1, 70, 4096])
def test_this_jax_lowers_the_kernels_for_hopper(rows):
    """Lowering needs no CUDA, so unlike a full compile it is checked on every supported jax."""

    def layer(x, w):
        y = jaxq.linear(x, jaxq.quantize(w, "fp8_row"), w[:, 0], act_format="fp8", backend="mosaic")
        return jaxq.fake_quantize(y, "nvfp4")

    with on("NVIDIA H100 80GB HBM3"):
        traced = jax.jit(layer).trace(*(jax.ShapeDtypeStruct((each, 512), BF16) for each in (rows, 4096)))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert ("triton" in text) == (HAS_TRITON and not HAS_PTX)


@pytest.mark.parametrize(
    ("card", "backend"),
    [
        *((card, "mosaic") for card in ("H20", "H20-3e", "H800 PCIe", "GH200 480GB")),
        *((card, "triton") for card in ("L40S", "L4", "GeForce RTX 4090", "RTX 5000 Ada Generation")),
        *((card, "scaled_dot") for card in ("B200", "GB300", "GeForce RTX 5090", "RTX PRO 6000 Blackwell")),
        *((card, "xla") for card in ("A100-SXM4-80GB", "GeForce RTX 3090", "Quadro RTX 5000")),
    ],
)
def test_a_card_is_known_ahead_of_time(card, backend):
    if backend != "scaled_dot" and (jax.__version_info__ < (0, 11) if backend == "mosaic" else not HAS_TRITON):
        pytest.skip("this jax lacks that back end")

    def layer(x):
        return jaxq.linear(x, jaxq.quantize(x, "mxfp8"), act_format="mxfp8")

    x = jax.ShapeDtypeStruct((256, 512), BF16)
    with on(f"NVIDIA {card}"):
        explanation = jaxq.explain(layer, x)
        text = jax.jit(layer).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert explanation.choices[-1].backend == backend
    assert ("never run" in str(explanation)) == ("xla.scaled_dot" in text) == (backend == "scaled_dot")


def test_another_device_gets_the_reference():
    with on("AMD Instinct MI300X"):
        assert "mosaic needs a Hopper GPU" in str(explain_product(8, 8, 8))
        with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
            explain_product(8, 8, 8, backend="triton")


def test_a_cpu_interprets_only_when_asked():
    x = jax.device_put(normal((4, 32)), jax.devices("cpu")[0])
    assert str(jaxq.explain(jaxq.act_qdq, x)).startswith("act_qdq: xla on cpu\n")
    assert str(jaxq.explain(jaxq.act_qdq, x, backend="triton")).startswith("act_qdq: triton on cpu, interpreted")


def test_explain_sees_into_a_function_that_is_already_compiled():
    function = jax.jit(lambda x: jaxq.fake_quantize(jaxq.act_qdq(x), "mxfp4"))
    function(normal((4, 32)))
    assert [choice.op for choice in jaxq.explain(function, normal((4, 32))).choices] == ["act_qdq", "fake_quantize"]


def test_importing_loads_no_torch_starts_no_back_end_and_changes_no_setting():
    program = """
import os, sys, jax
from jax._src import xla_bridge
before = dict(os.environ), dict(jax.config.values)
import jaxq
print("torch" in sys.modules, xla_bridge.backends_are_initialized(), before == (dict(os.environ), jax.config.values))
"""
    assert run_python(program) == "False False True"


def test_ops_work_when_pallas_triton_is_gone():
    program = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import jaxq, numpy as np
x = np.ones(32, np.float32)
print(jaxq.act_qdq(x).sum())
try:
    jaxq.act_qdq(x, backend="triton")
except ValueError as error:
    print(error)
"""
    assert run_python(program, JAXQ_TRITON="on").startswith("32.0\nact_qdq: backend='triton' cannot be imported")


def test_the_switch_hides_triton(monkeypatch):
    monkeypatch.setenv("JAXQ_TRITON", "off")
    with on("NVIDIA H200"):
        assert explain_product(16, 4096, 4100, act_format="fp8").choices[-1].backend == "mosaic"
        with pytest.raises(ValueError, match="is hidden by JAXQ_TRITON=off"):
            explain_product(8, 8, 8, backend="triton")


def test_the_private_names_of_jax_have_not_moved():
    with private_jax.unchecked_varying_axes():
        assert type(private_jax.mosaic_interpreter()).__name__ == "InterpretGPUParams"
