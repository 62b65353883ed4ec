"""`quantize_model`."""

import copy

import pytest
import torch
from torch import nn

import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy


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
    with pytest.raises(RuntimeError, match=r"no nn\.Linear"):
        torch_bridge.quantize_model(model[0], "fp8")
