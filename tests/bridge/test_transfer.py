"""`to_jax` and `to_torch`."""

import jax.numpy as jnp
import pytest
import torch

import jaxq
import torch_bridge
from tests.bridge.support import assert_same, randn
from tests.support import normal, run_python


@pytest.mark.parametrize(
    "name",
    [
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "uint8",
        "int8",
        "int32",
        "bool",
    ],
)
def test_round_trip_without_a_copy(name, device):
    t = randn(4, 6, dtype=torch.float32).abs().to(getattr(torch, name)).to(device)
    a = torch_bridge.to_jax(t)
    assert_same(t, a)
    back = torch_bridge.to_torch(a)
    assert (back.data_ptr(), back.dtype, back.shape, back.device) == (t.data_ptr(), t.dtype, t.shape, t.device)


def test_packed_fp4_arrives_as_bytes(device):
    t = torch.arange(8, dtype=torch.uint8, device=device)
    assert_same(t, torch_bridge.to_jax(t.view(torch.float4_e2m1fn_x2)))


def test_a_qarray_crosses_as_a_qtensor():
    q = jaxq.quantize(normal((4, 32), jnp.float16), "nvfp4")
    t = torch_bridge.to_torch(q)
    assert (t.shape, t.format, t.nbytes, t.source_dtype) == ((4, 32), q.format, 64 + 8 + 4, torch.float16)
    assert_same(torch_bridge.dequantize(t), jaxq.dequantize(q))
    assert_same(jaxq.dequantize(torch_bridge.to_jax(t)), jaxq.dequantize(q))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.tensor([2**40]), "would narrow"),
        (torch.ones(2, device="meta"), "on meta"),
        (torch.ones(2).to_sparse(), "to_dense"),
    ],
)
def test_refusals(tensor, message):
    with pytest.raises(RuntimeError, match=message):
        torch_bridge.to_jax(tensor)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["keep_the_gil()", "steps_at_exit.append(keep_the_gil)"], ids=["before", "during"])
def test_python_exits_cleanly_when_xla_is_the_last_to_hold_a_tensor(ending, device):
    """XLA's thread lets go of it before or during the `atexit` hooks, and is not given the GIL in passing."""
    program = f"""
import atexit, sys, time
steps_at_exit = []
atexit.register(lambda: [step() for step in steps_at_exit])  # The first to register runs last.
import jax, torch, torch_bridge

def keep_the_gil():
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        pass

sys.setswitchinterval(1000)
power = jax.jit(lambda x: jax.lax.fori_loop(0, 500, lambda _, y: y @ x, x))
power(torch_bridge.to_jax(torch.eye(256, device="{device}")))
{ending}
"""
    assert run_python(program) == ""
