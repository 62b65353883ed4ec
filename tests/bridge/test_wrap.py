"""`wrap`, and what holds for every op because it is built on it."""

import collections
import concurrent.futures
import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import jaxq
import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from tests.support import run_python
from torch_bridge import wrap

pytestmark = pytest.mark.unoptimized

Pair = collections.namedtuple("Pair", "low high")


def floats(*shape, device, seed=0):
    return randn(*shape, device=device, dtype=torch.float32, seed=seed)


def test_pytrees_constants_and_qtensors(device):
    @wrap
    def function(tree, *, power, dtype):
        x = tree["x"][0]
        return {
            "pair": Pair(x.min(), x.max()),
            "q": jaxq.quantize(x**power, "mxfp4"),
            "w": jaxq.dequantize(tree["w"], dtype),
        }

    x = floats(4, 32, device=device)
    w = torch_bridge.quantize(x, "fp8")
    for power in (1, 2):
        got = function({"x": [x, None], "w": w}, power=power, dtype=torch.float16)
        assert got["pair"] == Pair(x.min(), x.max())
        assert_same(got["q"].codes, oracle.quantize(to_numpy(x**power), "mxfp4").codes)
        assert_same(got["w"], oracle.quantize(to_numpy(x), "fp8").values(oracle.F16))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(dtype, device):
    function = wrap(lambda a, b, index: (jnp.sin(a) * b[index], a.sum(), index + 1))
    torch.manual_seed(0)
    a, b = (torch.randn(3, dtype=dtype, device=device, requires_grad=True) for _ in range(2))
    inputs = a, b, torch.tensor([2, 0, 1], device=device)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_each_call_gets_its_own_structure():
    by_size = wrap(lambda x: {"big" if x.size > 2 else "small": x})
    for dtype, size in ((torch.float32, 2), (torch.float16, 5), (torch.float32, 2)):
        x = torch.ones(size, dtype=dtype)
        for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
            with mode:
                assert list(by_size(x)) == ["big" if size > 2 else "small"]
                assert torch_bridge.quantize(x, "fp8").source_dtype == dtype


def test_unused_outputs_and_qtensors_add_nothing_to_a_gradient():
    x = torch.zeros(2, requires_grad=True)
    doubled, _, q = wrap(lambda x: (2 * x, jnp.linalg.norm(x), jaxq.quantize(x, "fp8")))(x)
    doubled.sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert not q.codes.requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        torch_bridge.act_qdq(forward_ad.make_dual(torch.ones(32), torch.ones(32)))


def test_nothing_is_narrowed(device):
    add = wrap(lambda x: x + 1)
    assert add(torch.tensor([2**40], device=device)).tolist() == [2**40 + 1]
    assert add(torch.tensor([2.0**-40], dtype=torch.float64, device=device)).tolist() == [1 + 2.0**-40]
    assert wrap(jnp.astype)(torch.tensor([2.0**40], device=device), torch.int64).tolist() == [2**40]
    assert not jax.enable_x64.value


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2", "bool"])
def test_strided_one_byte_types(name, device):
    raw = (torch.arange(24, dtype=torch.uint8, device=device) % (2 if name == "bool" else 24)).view(4, 6)
    got = wrap(jnp.flip)(raw.view(getattr(torch, name))[:, 1:].T)
    assert got.view(torch.uint8).tolist() == raw[:, 1:].T.flip(0, 1).tolist()


def test_outputs_alias_nothing(device):
    x = floats(8, device=device)
    first, second, zeros, constant, empty = wrap(lambda a, b: (a, a, jnp.zeros_like(b), jnp.arange(3), a[:0]))(x, x)
    want = x.tolist()
    x.zero_()
    assert first.tolist() == want
    first.zero_()
    assert (second.tolist(), zeros.tolist(), constant.tolist(), empty.shape) == (want, [0] * 8, [0, 1, 2], (0,))


def test_inputs_that_were_one_tensor_may_later_be_two(device):
    subtract, a, b = wrap(jnp.subtract), floats(64, device=device), floats(64, device=device, seed=1)
    assert not subtract(a, a).any()
    assert_same(subtract(a, b), a - b)


def test_an_input_may_be_overwritten_at_once(device):
    total, slow = wrap(jnp.sum), jax.jit(lambda m: jnp.linalg.matrix_power(m, 16))
    matrix = torch_bridge.to_jax(torch.eye(512, device=device))
    for side_stream in [False] * 5 + [device == "cuda"] * 5:
        with torch.cuda.stream(torch.cuda.Stream()) if side_stream else contextlib.nullcontext():
            slow(matrix)
            ones = torch.ones(64, device=device)
            got = total(ones)
            ones.zero_()
            assert got.item() == 64


def test_threads(device):
    def work(seed):
        x = randn(8 << seed % 2, 128, device=device, seed=seed)
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" and seed % 3 else contextlib.nullcontext():
            for got in [torch_bridge.fake_quantize(x, "nvfp4", dtype=torch.float16) for _ in range(50)]:
                assert_same(got, oracle.quantize(to_numpy(x), "nvfp4").values(oracle.F16))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize("kind", [float, np.float32])
def test_a_constant_keeps_the_sign_of_its_zero(kind):
    reciprocal = wrap(lambda x, s: 1 / (x * s))
    assert [reciprocal(torch.ones(()), kind(s)).item() for s in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]


def test_a_constant_must_be_hashable():
    with pytest.raises(RuntimeError, match="hashable constants"):
        wrap(jnp.add)(torch.ones(2), jnp.ones(2))


@pytest.mark.slow
def test_importing_starts_no_back_end_and_a_forked_loader_still_works(device):
    program = f"""
import os, torch, torch_bridge
from jax._src import xla_bridge
print(xla_bridge.backends_are_initialized(), torch.cuda.is_initialized())
os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE")
torch_bridge.act_qdq(torch.ones(32, device="{device}"))
print(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
print(sum(torch.utils.data.DataLoader(range(10), num_workers=2, multiprocessing_context="fork", timeout=60)).item())
try:
    list(torch.utils.data.DataLoader([torch.ones(1)], None, collate_fn=torch_bridge.amax, num_workers=1, timeout=60))
except RuntimeError as error:
    print("spawn" in str(error))
"""
    assert run_python(program).split() == ["False", "False", "false", "45", "True"]


@pytest.mark.slow
def test_a_worker_forked_after_jax_alone_was_used_is_told_to_spawn():
    program = """
import jax, torch, torch_bridge
jax.numpy.ones(4).block_until_ready()
try:
    list(torch.utils.data.DataLoader([torch.ones(1)], None, collate_fn=torch_bridge.amax, num_workers=1, timeout=60))
except RuntimeError as error:
    print(error)
"""
    assert "spawn" in run_python(program)


@pytest.mark.slow
def test_the_persistent_cache_spares_a_second_process_its_compile(device, tmp_path):
    program = f"""
import jax, torch, torch_bridge
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
torch_bridge.act_qdq(torch.ones(32, device="{device}"))
print(events.count("cache_misses"), events.count("cache_hits"))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert [run_python(program, **settings) for _ in range(2)] == ["1 0", "0 1"]
