"""Rotated 4-bit layers in torch."""

import pytest
import torch
from torch import nn

import jaxq
import torch_bridge
from tests.bridge.support import assert_same, randn, to_numpy

pytestmark = pytest.mark.unoptimized
WIDTH = 320


def layer_on(device, seed=0):
    weight, bias, gain = (randn(*shape, device=device, seed=1) for shape in ((24, WIDTH), (24,), (WIDTH,)))
    return torch_bridge.RotatedLinear(weight, bias, norm_weight=gain, rms_eps=1e-5, seed=seed)


def test_the_layer_gives_jaxs_bits_whole_or_in_steps(device):
    layer, x = layer_on(device, seed=4), randn(2, 3, WIDTH, device=device)
    q = jaxq.quantize_rotated(to_numpy(randn(24, WIDTH, seed=1)), jaxq.Rotation.from_seed(WIDTH, 4))
    want = jaxq.rotated_linear(
        to_numpy(x), q, to_numpy(layer.bias), norm_weight=to_numpy(layer.norm_weight), rms_eps=1e-5
    )
    close = {"rtol": 0, "atol": 0} if device != "cpu" else {}  # On the CPU, while JAX may be on the GPU.
    torch.testing.assert_close(layer(x), torch_bridge.to_torch(want).to(device), **close)
    w = layer.quantized_weight()
    coded = torch_bridge.quantize_rotated(x, w.rotation, norm_weight=layer.norm_weight, rms_eps=1e-5)
    assert_same(torch_bridge.rotated_linear(coded, w, layer.bias), layer(x))
    assert torch_bridge.rotated_linear(torch_bridge.quantize_rotated(x), w).isnan().all()


def test_gradients_are_those_of_the_decoded_layer(device):
    layer, x = layer_on(device).float(), randn(5, WIDTH, device=device, dtype=torch.float32).requires_grad_()
    plain = nn.functional.linear(nn.functional.rms_norm(x, (WIDTH,), layer.norm_weight, 1e-5), layer.weight, layer.bias)
    got, want = (torch.autograd.grad(y.sum(), (x, *layer.parameters())) for y in (layer(x), plain))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_the_state_holds_the_rotation_and_survives_casts(device):
    saved, other, x = layer_on(device, seed=1), layer_on(device, seed=2), randn(3, WIDTH, device=device)
    assert list(saved.state_dict()) == ["bias", "norm_weight", "codes", "norms", "permutation", "signs"]
    other.load_state_dict(saved.state_dict())
    assert_same(other.float().bfloat16()(x), saved(x))


def test_compile_and_changing_rows(device):
    layer, x = layer_on(device), randn(WIDTH, WIDTH, device=device)
    whole = layer(x)
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), whole)
    for rows in (3, 5, 6, 7, 9):  # The last is padded.
        torch.testing.assert_close(layer(x[:rows]), whole[:rows])


@pytest.mark.parametrize("dynamic", [False, True])
def test_seeded_rotations_compile(device, dynamic):
    def quantize(x):
        rotation = torch_bridge.rotation(x.shape[-1], 3, device=x.device)
        return *torch_bridge.quantize_rotated(x), *torch_bridge.quantize_rotated(x, rotation)

    compiled = torch.compile(quantize, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for width in (WIDTH, 64):
        x = randn(3, width, device=device)
        torch.testing.assert_close(compiled(x), quantize(x), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_holds_the_layer():
    layer, x = layer_on("cuda").requires_grad_(False), randn(4, WIDTH, device="cuda")
    want = layer(-x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        y = layer(x)
    x.neg_()
    graph.replay()
    assert_same(y, want)


def test_rotate_model_converts_all_or_nothing():
    model, x = nn.Sequential(nn.Linear(64, 33), nn.ReLU(), nn.Linear(33, 8)), randn(50, 64, dtype=torch.float32)
    want = model(x)
    with pytest.raises(RuntimeError, match=r"2\.weight: width is 33"):
        torch_bridge.rotate_model(model)
    assert type(model[0]) is nn.Linear
    assert isinstance(torch_bridge.rotate_model(model, skip=["2"])[0], torch_bridge.RotatedLinear)
    assert 0 < (model(x) - want).square().sum() < 0.03 * want.square().sum()


def test_a_weight_crosses_to_jax_and_back():
    layer = layer_on("cpu")
    exported, want = torch_bridge.export(layer), layer.quantized_weight()
    for q in (torch_bridge.to_jax(want), jaxq.RotatedArray(*(exported[field] for field in want._fields))):
        for got, part in zip(torch_bridge.to_torch(q), want, strict=True):
            assert_same(got, part)
    assert torch_bridge.to_torch(jaxq.quantize_rotated(to_numpy(randn(3, 64)))).permutation.dtype == torch.int32


W, (PERMUTATION, SIGNS) = torch.ones(8, 64), torch_bridge.rotation(64)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("x is a list", lambda: torch_bridge.quantize_rotated([1.0, 2.0])),
        (r"x is a tensor \[\]", lambda: torch_bridge.quantize_rotated(W[0, 0])),
        ("permutation holds 64", lambda: torch_bridge.quantize_rotated(W, jaxq.Rotation(PERMUTATION + 1, SIGNS))),
        ("from torch_bridge.rotation", lambda: torch_bridge.quantize_rotated(W, jaxq.Rotation.from_seed(64))),
        ("to rotated_linear", lambda: torch_bridge.linear(W, torch_bridge.quantize_rotated(W))),
        ("rms_eps is None", lambda: torch_bridge.RotatedLinear(W, norm_weight=W[0], rms_eps=None)),
        ("w is a Tensor", lambda: torch_bridge.rotated_linear(W, W)),
        ("bias is a bool", lambda: torch_bridge.RotatedLinear(W, True)),
        (r"bias is a tensor \[64\]", lambda: torch_bridge.RotatedLinear(W, W[0])),
        ("norm_weight is a RMSNorm", lambda: torch_bridge.RotatedLinear(W, norm_weight=nn.RMSNorm(64))),
    ],
)
def test_bad_call(message, call):
    with pytest.raises(RuntimeError, match=message):
        call()
