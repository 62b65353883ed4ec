"""The ops under torch's compilers, modes and checks."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import jaxq
import torch_bridge
from tests.bridge.support import assert_same, randn, rmsquant_tensors
from tests.bridge.test_models import mlp
from tests.bridge.test_wrap import Pair

# torch warns of its own deprecated parts while it compiles.
pytestmark = [
    pytest.mark.unoptimized,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::UserWarning:torch"),
]

FLOOR = dataclasses.replace(jaxq.get_format("mxfp8"), rule="floor")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.jaxq.call.default:
            self.arguments.append(args)
        return op(*args, **kwargs or {})


def every_op(x, w, parameters):
    y = torch_bridge.linear(torch_bridge.act_qdq(x), torch_bridge.quantize(w, "fp8"), act_format="fp8_row")
    y = torch_bridge.swiglu_qdq(y, torch_bridge.fake_quantize(y, FLOOR), limit=10.0)
    restored = torch_bridge.dequantize(torch_bridge.quantize(y, "nvfp4"))
    return y, restored, torch_bridge.amax(y), *torch_bridge.rmsquant(y, *parameters)


def inputs(rows, device):
    return (
        randn(64, rows, device=device, seed=rows).T.requires_grad_(),
        randn(256, 64, device=device),
        rmsquant_tensors(1, device, 256)[1:],
    )


def with_gradient(function, x, *rest):
    outputs = function(x, *rest)
    return [each.clone() for each in (*outputs, *torch.autograd.grad(outputs[0].sum(), x))]


def assert_all_same(got, want):
    for a, b in zip(got, want, strict=True):
        assert_same(a, b)


@pytest.mark.slow
def test_opcheck_forward_and_backward_on_transposed_input(device):
    with Calls() as calls:
        with_gradient(every_op, *inputs(4, device))
    assert len(calls.arguments) == 13
    for tensors, program in calls.arguments:
        # The schema test compares inputs with `allclose`, which torch lacks for FP8.
        has_fp8 = any(t.is_floating_point() and t.itemsize == 1 for t in tensors)
        tests = [
            "test_autograd_registration",
            "test_faketensor",
            "test_aot_dispatch_dynamic",
            *["test_schema"] * (not has_fp8),
        ]
        torch.library.opcheck(torch.ops.jaxq.call, ([t.detach() for t in tensors], program), test_utils=tests)


def test_opcheck_with_gradients(device):
    x, g = (randn(4, 6, device=device, dtype=torch.float32, seed=seed).T.requires_grad_() for seed in (0, 1))
    with Calls() as calls:
        y = torch_bridge.wrap(jnp.sin)(x)
        [dx] = torch.autograd.grad(y, x, g)
    assert y.stride() == dx.stride() == (4, 1)
    (_, forward), (_, backward) = calls.arguments
    torch.library.opcheck(torch.ops.jaxq.call, ([x], forward))
    torch.library.opcheck(torch.ops.jaxq.call, ([x, g], backward))


@pytest.mark.slow
def test_fullgraph_compiles_twice_for_any_number_of_rows(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(every_op, fullgraph=True, backend=counter)
    for rows in (4, 8, 16):
        assert_all_same(with_gradient(compiled, *inputs(rows, device)), with_gradient(every_op, *inputs(rows, device)))
    assert counter.frame_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_model_through_inductor(options, device):
    model = torch_bridge.quantize_model(mlp(), "fp8_row", act_format="fp8_row").to(device)
    compiled = torch.compile(lambda x: [model(x)], fullgraph=True, **options)
    for seed in range(4):
        x = randn(8, 64, device=device, dtype=torch.float32, seed=seed).requires_grad_()
        assert_all_same(with_gradient(compiled, x), with_gradient(lambda x: [model(x)], x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] or device == "cpu"


def test_a_compiled_function_notices_new_constants_and_returns_pytrees(device):
    function = torch_bridge.wrap(
        lambda tree, format, n: {"q": jaxq.quantize(tree["b"], format), "pair": Pair(tree["a"].high * n, [None])}
    )
    compiled = torch.compile(
        lambda *args: [function(*args), function(args[0], "nvfp4", 7)], fullgraph=True, backend="eager"
    )
    x = randn(8, 64, device=device)
    for format, n in ((FLOOR, 2), (jaxq.get_format("mxfp8"), 3), (jaxq.get_format("mxfp8_e5m2"), 0.5), ("fp8", 1.5)):
        got, other = compiled({"b": x, "a": Pair(x, -x)}, format, n)
        assert (got["q"].format, other["q"].format.name) == (jaxq.get_format(format), "nvfp4")
        assert_same(got["q"].scales, torch_bridge.quantize(x, format).scales)
        assert_same(got["pair"].low, -x * n)


def test_ordered_results_and_a_qtensors_attributes():
    ordered = torch_bridge.wrap(lambda x: collections.OrderedDict(loss=x + 1, aux=x + 2))

    def function(x):
        q = torch_bridge.quantize(x, "mxfp4").to("cpu")
        return ordered(x)["loss"], q.shape, q.nbytes

    loss, shape, size = torch.compile(function, fullgraph=True, backend="eager")(torch.zeros(2))
    assert (loss.tolist(), shape, size) == ([1, 1], (2,), 2)


def test_what_a_graph_cannot_hold_runs_outside_it():
    applied = torch_bridge.wrap(lambda x, function: function(x))
    partial = torch_bridge.wrap(lambda x: jax.tree_util.Partial(abs, x + 1))
    compiled = torch.compile(lambda x, function: partial(applied(x, function)).args[0], backend="eager")
    assert [compiled(torch.zeros(()), lambda x, n=n: x + n).item() for n in (1, 2)] == [2, 3]
    with pytest.raises(Exception, match="take and return only"):
        torch.compile(lambda x: partial(x), fullgraph=True, backend="eager")(torch.zeros(()))


def test_autocast(device):
    model, x = (
        torch_bridge.quantize_model(mlp()[2:], "fp8").to(device),
        randn(8, 96, device=device, dtype=torch.float32),
    )
    with torch.autocast(device, torch.bfloat16):
        got, rounded = model(x), torch_bridge.act_qdq(x)
    assert_same(got, model(x.bfloat16()))
    assert_same(rounded, torch_bridge.act_qdq(x))


@pytest.mark.slow
def test_inference_mode(device):
    with torch.inference_mode():
        got = every_op(*inputs(4, device))
    assert_all_same(got, every_op(*inputs(4, device)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    x, *rest = inputs(4, device)
    checkpoint(lambda x: every_op(x, *rest)[0], x, use_reentrant=reentrant).sum().backward()
    assert_same(x.grad, with_gradient(every_op, x, *rest)[-1])
