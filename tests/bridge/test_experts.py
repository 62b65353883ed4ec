"""Expert layers on torch tensors."""

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import jaxq
import torch_bridge
from tests.bridge.support import assert_same, randn

pytestmark = pytest.mark.unoptimized


def layer(device, format="mxfp4", count=4, **options):
    shapes = (count, 64, 128), (count, 64, 128), (count, 128, 64)
    weights = [randn(*shape, device=device, seed=seed) / 8 for seed, shape in enumerate(shapes)]
    packed = [torch_bridge.quantize(w, format) for w in weights]
    return torch_bridge.Experts(*packed, **options), [torch_bridge.dequantize(q, torch.float32) for q in packed]


def test_a_routed_layer_and_its_gradients(device):
    (experts, (gate, up, down)), router = layer(device), randn(4, 128, device=device, dtype=torch.float32) / 8
    x = randn(2, 3, 128, device=device, dtype=torch.float32).requires_grad_()
    ids, weights = torch_bridge.route(x, router, top_k=2)
    got = experts(x, ids.long(), weights)
    inputs = [torch.einsum("bth,btkih->btki", x, w[ids]) for w in (gate, up)]
    hidden, chosen = torch.nn.functional.silu(inputs[0]) * inputs[1], (x @ router.T).topk(2).values.softmax(-1)
    want = torch.einsum("btki,btkhi,btk->bth", hidden, down[ids], chosen)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_layer_compiles_and_keeps_its_state(device):
    experts, _ = layer(device, variant="deepseek_v41", shared=layer(device, "fp8_32x32", 1)[0])
    inputs = (
        randn(3, 128, device=device),
        torch.tensor([[0], [-1], [3]], device=device),
        torch.ones(3, 1, device=device),
    )
    want = experts(*inputs)
    experts.load_state_dict({name: value.clone() for name, value in experts.state_dict().items()})
    assert_same(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), want)
    with pytest.raises(RuntimeError, match="were saved as"):
        layer(device, "mxfp8")[0].load_state_dict(experts.state_dict())
    with pytest.raises(RuntimeError, match="'0' is packed outside a linear layer"):
        torch_bridge.export(torch.nn.Sequential(experts.down))


def test_an_exported_layer_loads_again(tmp_path):
    experts = layer("cpu")[0]
    jaxq.save(torch_bridge.export(torch.nn.ModuleDict({"experts": experts})), tmp_path)
    loaded = torch_bridge.Experts.from_jax(jaxq.load_experts(jaxq.load(tmp_path), "experts"))
    torch.testing.assert_close(loaded.cpu().state_dict(), experts.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 3000])
def test_a_captured_layer_follows_new_ids(tokens):
    (experts, _), x = layer("cuda", count=32), randn(tokens, 128, device="cuda")
    weights, ids = torch.rand(tokens, 32, device="cuda").topk(4)
    experts(x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        got = experts(x, ids, weights)
    ids.copy_(ids.flip(0) - 1)
    ids[0, 0] = 2**32 + 1  # It must not be narrowed to expert 1.
    graph.replay()
    assert_same(got, experts(x, ids.masked_fill(ids > 31, -1).int(), weights))


@pytest.mark.parametrize(("activation", "is_fused"), [("silu", True), ("gelu", False)])
def test_packed_experts_take_the_ids_that_transformers_does(activation, is_fused, device):
    """It marks a slot that has no expert with the number of experts."""
    plain = Qwen3MoeExperts(
        Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=64, num_experts=4, hidden_act=activation)
    )
    for seed, parameter in enumerate(plain.parameters()):
        parameter.data = randn(*parameter.shape, device=device, dtype=torch.float32, seed=seed) / 8
    packed = torch_bridge.quantize_model(torch.nn.ModuleDict({"experts": plain}), "fp8_row").experts
    assert packed.is_fused == is_fused
    x, weights = randn(3, 64, device=device, dtype=torch.float32), torch.full((3, 2), 0.5, device=device)
    ids = torch.tensor([[0, 4], [4, 4], [3, 1]], device=device)
    want = packed.decoded()(x, ids % 4, weights * (ids < 4))
    for own in (ids.int(), ids.int().masked_fill(ids == 4, -1)):
        torch.testing.assert_close(packed(x, own, weights), want, atol=1e-4, rtol=0)
    assert packed(x[:0], ids[:0], weights[:0]).shape == (0, 64)


def test_grouped_linear(device):
    x, w = randn(5, 64, device=device), randn(2, 8, 64, device=device, seed=1)
    got = torch_bridge.grouped_linear(x, w, torch.tensor([3, 1], device=device), out_dtype=torch.float32)
    want = torch.cat([x[:3].float() @ w[0].float().T, x[3:4].float() @ w[1].float().T, x.new_zeros(1, 8)])
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def test_what_the_cpu_can_see_is_checked():
    x, w = randn(2, 128), randn(2, 8, 128)
    with pytest.raises(RuntimeError, match="ids holds 4"):
        layer("cpu")[0](x, torch.tensor([[0], [4]]), torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="sum of group_sizes holds 3"):
        torch_bridge.grouped_linear(x, w, torch.tensor([2, 1]))
