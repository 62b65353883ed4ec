"""A packed layer's warm calls go straight to their plan, and still follow every change to the layer."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import torch_bridge
from tests.bridge.support import assert_same, randn
from torch_bridge import ops

pytestmark = pytest.mark.unoptimized


class Doubled(torch_bridge.PackedWeight):
    def forward(self):
        q = super().forward()
        return dataclasses.replace(q, global_scale=2 * q.global_scale)


def packed(format, device, *, bias=True, seed=0, **options):
    torch.manual_seed(seed)
    return torch_bridge.quantize_model(nn.Sequential(nn.Linear(64, 32, bias)).to(device), format, **options)[0]


@torch.no_grad()
def assert_as_the_op(layer, x):
    want = torch_bridge.linear(x, layer.packed(), layer.bias, act_format=layer.act_format)
    for _ in range(2):
        assert_same(layer(x), want)


@torch.no_grad()
def test_a_warm_call_skips_the_op_in_every_layer_of_its_shape(device, monkeypatch):
    first, second = (packed("nvfp4", device, seed=seed) for seed in (0, 1))
    x = randn(4, 64, device=device)
    want = torch_bridge.linear(x, second.packed(), second.bias)
    first(x)
    monkeypatch.setattr(ops, "linear", None)
    assert_same(second(x), want)
    monkeypatch.undo()
    for other in (x.T.contiguous().T, torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)):
        assert_same(second(other), want)


def test_layers_whose_buffers_look_alike_are_told_apart(device):
    x = randn(4, 64, device=device)
    for format, act_format in (("fp8", None), ("fp8_e5m2", None), ("fp8", "fp8_row")):
        assert_as_the_op(packed(format, device, act_format=act_format), x)


def test_changes_to_a_warm_layer_take_effect(device):
    layer, other, x = packed("nvfp4", device), packed("nvfp4", device, seed=1), randn(4, 64, device=device)
    assert_as_the_op(packed("nvfp4", device, bias=False), x)
    changes = [
        lambda: None,
        lambda: layer.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
        lambda: layer.packed.codes.bitwise_not_(),
        lambda: layer.packed.register_forward_hook(lambda *_: other.packed()),
        lambda: setattr(layer, "packed", Doubled(other.packed())),
        lambda: setattr(layer, "packed", other.packed),
        lambda: parametrize.register_parametrization(layer, "bias", nn.Softplus()),
    ]
    for change in changes:
        change()
        assert_as_the_op(layer, x)


def test_torch_still_sees_the_calls_that_it_must(device):
    layer, x = packed("nvfp4", device), randn(4, 64, device=device, dtype=torch.float32)
    assert_as_the_op(layer, x)
    assert layer(x).grad_fn is not None
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    one_each = {torch.ops.jaxq.call: lambda *_, **__: 1}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=one_each) as mode:
        layer(x)
    assert mode.get_total_flops() == 1
