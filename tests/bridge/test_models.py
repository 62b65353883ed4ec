"""`quantize_model`."""

import copy
import io

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy

pytestmark = pytest.mark.unoptimized


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32, bias=False))


def with_rounded_weights(model, name):
    rounded = copy.deepcopy(model)
    for layer in rounded[::2]:
        layer.weight.data.copy_(torch.tensor(oracle.quantize(to_numpy(layer.weight), name).exact))
    return rounded


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, torch_bridge.QuantizedLinear)]


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4"])
def test_a_model_computes_with_its_rounded_weights(name, device):
    model, x = mlp().to(device), randn(2, 3, 64, device=device, dtype=torch.float32)
    rounded = with_rounded_weights(model, name)
    assert torch_bridge.quantize_model(model, name) is model
    torch.testing.assert_close(model(x), rounded(x))
    assert_same(model[0].weight, rounded[0].weight)


def test_weights_stay_packed():
    state = torch_bridge.quantize_model(mlp(), "mxfp4").state_dict()
    assert sum(tensor.nbytes for tensor in state.values()) < 0.16 * sum(each.nbytes for each in mlp().parameters())


def test_activations_are_quantized_too(device):
    layer, x = mlp()[:1].to(device), randn(5, 64, device=device, dtype=torch.float32)
    want = with_rounded_weights(layer, "fp8_row")(
        torch.tensor(oracle.quantize(to_numpy(x), "fp8_row").exact, device=device)
    )
    got = torch_bridge.quantize_model(layer, "fp8_row", act_format="fp8_row")(x)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * want.abs().max().item())


@pytest.mark.parametrize(
    ("skip", "want"),
    [("lm_head", ["body.0", "body.2", "head"]), (["body", "head"], ["lm_head"]), (["body.2", "*head"], ["body.0"])],
)
def test_skip_matches_whole_parts_of_a_name(skip, want):
    model = nn.ModuleDict({"body": mlp(), "head": nn.Linear(64, 96), "lm_head": nn.Linear(64, 96)})
    assert converted(torch_bridge.quantize_model(model, "fp8", skip=skip)) == want


def test_an_error_names_the_layer_and_changes_nothing():
    model = mlp().append(nn.Linear(33, 8))
    with pytest.raises(RuntimeError, match=r"3\.weight.*even length"):
        torch_bridge.quantize_model(model, "mxfp4")
    assert converted(model) == []
    with pytest.raises(RuntimeError, match="unknown format"):
        torch_bridge.quantize_model(model, "fp8", act_format="int8")
    with pytest.raises(RuntimeError, match=r"no nn\.Linear to convert outside skip=\[\]"):
        torch_bridge.quantize_model(model[0], "fp8", skip=[])
    with pytest.raises(RuntimeError, match="no pattern matches it"), pytest.warns(match="matches no module"):
        torch_bridge.quantize_model(model, {"q_proj": "fp8"})
    for convert in (torch_bridge.plan_model, torch_bridge.quantize_model, torch_bridge.train_model):
        with pytest.raises(TypeError, match="model is a str"):
            convert("a/name", "fp8")


def test_layers_take_names_and_a_scale_of_any_type():
    plain, x = mlp()[0], 300 * torch.eye(2, 64)
    packed = torch_bridge.PackedWeight(torch_bridge.quantize(plain.weight, "fp8"))
    layer = torch_bridge.QuantizedLinear(packed, None, torch.float32, "fp8", torch.tensor(0.5, dtype=torch.bfloat16))
    torch.testing.assert_close(layer(x), 0.5 * 448 * layer.weight.T[:2])  # x saturates.
    assert "act_format=fp8" in repr(layer)
    assert torch_bridge.TrainingLinear(plain.weight, None, "fp8_delayed", False).scaling.shape == (3, 17)


def test_state_dict_round_trip(device):
    saved, loaded = (torch_bridge.quantize_model(mlp(seed), "nvfp4").to(device) for seed in (0, 1))
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    x = randn(2, 64, device=device, dtype=torch.float32)
    assert_same(loaded(x), saved(x))


def test_the_stored_names_and_encoding():
    """Users' files hold these, so they must not change."""
    state = torch_bridge.quantize_model(mlp()[:1], "nvfp4").state_dict()
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in state.items()} == {
        "0.bias": (torch.float32, (96,)),
        "0.packed.codes": (torch.uint8, (96, 32)),
        "0.packed.scales": (torch.uint8, (96, 4)),
        "0.packed.global_scale": (torch.int32, ()),
        "0.packed.encoding": (torch.uint8, (32,)),
    }
    assert bytes(state["0.packed.encoding"].tolist()) == b"float4_e2m1fn 1x16 float8_e4m3fn"


def test_another_formats_state_is_refused_and_changes_nothing():
    model, other = (torch_bridge.quantize_model(mlp(seed), name) for seed, name in enumerate(["fp8", "fp8_e5m2"]))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="saved as 'float8_e5m2"):
        model.load_state_dict(other.state_dict())
    assert all(map(torch.equal, model.state_dict().values(), before.values()))


def test_copies_moves_and_casts(device):
    model, x = torch_bridge.quantize_model(mlp(), "fp8_row"), randn(2, 64, dtype=torch.float32)
    want, file = model(x), io.BytesIO()
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(twin.to(device)(x.to(device)).cpu(), want)
        weight = twin[2].weight
        assert twin.bfloat16()[2].weight.dtype == torch.bfloat16
        assert_same(twin.float()[2].weight, weight)
        twin[2].packed.codes.zero_()
    assert_same(model(x), want)


def test_tied_weights_stay_tied(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    model = copy.deepcopy(torch_bridge.quantize_model(model.append(model[0]), "fp8")).to(device)
    assert model[0].packed is model[1].packed
    assert model[0] is model[2]
    assert model[0].bias is not model[1].bias


def test_generate(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, initializer_range=0.5, **sizes)
    rounded = transformers.LlamaForCausalLM(config).to(device).eval()
    model = torch_bridge.quantize_model(copy.deepcopy(rounded), "mxfp4")
    for name in converted(model):
        rounded.get_submodule(name).weight.data.copy_(model.get_submodule(name).weight)
    prompt = torch.tensor([[5, 9, 7]], device=device)
    got, want = (
        each.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False) for each in (model, rounded)
    )
    assert got.tolist() == want.tolist()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_lora_trains_through_packed_layers(device):
    base = torch_bridge.quantize_model(mlp(), "nvfp4").to(device).requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 96)).to(device)
    x, target = (randn(8, width, device=device, dtype=torch.float32, seed=width) for width in (64, 32))
    optimizer, losses = torch.optim.Adam(adapter.parameters(), 0.03), []
    for _ in range(40):
        losses.append(nn.functional.mse_loss(base[1:](base[0](x) + adapter(x)), target))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.3 * losses[0]
