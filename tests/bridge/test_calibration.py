"""`quantize_model` with a calibration, and the measure of damage."""

import copy
import threading

import pytest
import torch
from torch import nn

import jaxq
import torch_bridge
from jaxq.calibration import FallbackWarning
from tests.bridge.architectures import tiny
from tests.bridge.support import assert_same, randn
from tests.support import on_a_gpu_but

pytestmark = [pytest.mark.unoptimized, pytest.mark.slow]


def two_layers(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5), nn.Tanh(), nn.Linear(32, 32)).to(device)


def rows(count, seed=0, device="cpu"):
    options = {"device": device, "dtype": torch.float32}
    return randn(count, 32, seed=seed, **options) @ randn(32, 32, seed=9, **options) / 4


def tokens(seed):
    return torch.randint(3, 90, (16, 32), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def distance(model, original, x):
    got, want = (getattr(y, "logits", y) for y in (model.eval()(x), original.eval()(x)))
    return (got - want).norm().item()


@torch.no_grad()
def test_each_layer_is_fitted_on_what_the_packed_ones_before_it_give(device):
    original, batches, steps = two_layers(device), [rows(200, 1, device), (rows(56, 2, device)[None],)], []
    model = torch_bridge.quantize_model(
        copy.deepcopy(original), "nvfp4", calibration=iter(batches), progress=lambda *step: steps.append(step)
    )
    x = torch.cat([batches[0], batches[1][0][0]])
    for index, inputs in ((0, x), (3, model[0](x).tanh())):
        w, hessian = map(torch_bridge.to_jax, (original[index].weight, inputs.T @ inputs))
        want = torch_bridge.to_torch(jaxq.calibration.fit(w, "nvfp4", hessian=hessian))
        assert (model[index].packed().codes == want.codes).float().mean() > 0.98
    assert steps == [(1, 2), (2, 2)]
    assert all(each.training for each in model.modules())


@pytest.mark.filterwarnings("ignore::jaxq.calibration.FallbackWarning")
@pytest.mark.parametrize(
    "name", on_a_gpu_but(["llama", "gpt2", "qwen3_moe", "gpt_oss", "llama4"], "qwen3_moe", "gpt_oss")
)
def test_gptq_beats_the_search_which_beats_plain_rounding(name):
    batches = [{"input_ids": tokens(seed)} for seed in range(2)]
    models = [torch_bridge.quantize_model(tiny(name), "nvfp4", calibration=each) for each in (batches, "search", None)]
    distances = [distance(each, tiny(name), tokens(0)) for each in models]
    assert distances == sorted(distances)
    scales = [{key: each for key, each in model.state_dict().items() if "global" in key} for model in models]
    torch.testing.assert_close(scales[0], scales[2], rtol=0, atol=0)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.last = nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), nn.Linear(32, 32)

    def forward(self, x, expert):
        return self.last(input=self.experts[expert](x))


def test_batches_meet_again_after_other_ways_and_a_layer_that_none_takes_is_named():
    model, batches = Routed(), [(rows(12, 1), 2), (rows(12, 2), 0), (rows(12, 3), 2)]
    searched = torch_bridge.quantize_model(copy.deepcopy(model), "nvfp4", calibration="search")
    with pytest.warns(FallbackWarning) as caught:
        torch_bridge.quantize_model(model, "nvfp4", calibration=batches)
    said = [str(each.message).partition(",")[0] for each in caught]
    assert said == ["'experts.0.weight': the Hessian is singular", "'experts.1.weight': the weight saw no input"]
    assert_same(model.experts[1].packed.codes, searched.experts[1].packed.codes)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(32, 32)

    def forward(self, x):
        return self.cell(self.cell(0 * x) + x)


@torch.no_grad()
def test_a_layer_that_is_called_twice_sees_both_calls_and_its_scale_loads():
    original, x, formats = Recurrent(), 10 * rows(256), {"format": "fp8", "act_format": "fp8"}
    model = torch_bridge.quantize_model(copy.deepcopy(original), **formats, calibration=[x], static_activations=True)
    assert distance(model, original, x) < 0.06 * original(x).norm()
    other = torch_bridge.quantize_model(Recurrent(), **formats)
    other.load_state_dict(model.state_dict())
    assert_same(other(x / 1000), model(x / 1000))


def test_torchs_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 1).eval()
    batch = {"src": rows(256).view(8, 32, 32), "src_key_padding_mask": torch.arange(32) > torch.arange(24, 32)[:, None]}
    with torch.inference_mode():
        torch_bridge.quantize_model(encoder, "nvfp4", calibration=[batch])  # A fall back would warn, and so raise.
    assert isinstance(encoder.layers[0].linear2, torch_bridge.QuantizedLinear)
    assert torch.backends.mha.get_fastpath_enabled()


def test_experts_refuse_static_scales():
    with pytest.raises(RuntimeError, match="take no static scales"):
        torch_bridge.quantize_model(
            tiny("mixtral"), "fp8", act_format="fp8", calibration=[tokens(0)], static_activations=True
        )


def test_a_batch_that_fails_changes_nothing_and_leaves_no_thread():
    model, threads = two_layers(), threading.active_count()
    with pytest.raises(RuntimeError, match=r"0\.weight: it takes rows of 32"):
        torch_bridge.quantize_model(model, "nvfp4", calibration=[rows(64), rows(64)[:, :16]])
    assert threading.active_count() == threads
    assert all(type(each).__module__.startswith("torch.") and "forward" not in vars(each) for each in model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "no batches"),
        ({"calibration": iter(lambda: torch.ones(1), None)}, "too many"),
        ({"calibration": torch.ones(4, 32)}, "pass a list"),
        ({"calibration": [["some text"]]}, "a tokenizer's result"),
        ({"calibration": "awq"}, "'search' or 'gptq'"),
        ({"calibration": "gptq"}, "no causal language model"),
        ({"calibration": "search", "act_format": "fp8", "static_activations": True}, "needs batches"),
    ],
)
def test_bad_calibrations(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch_bridge.quantize_model(two_layers(), "nvfp4", **options)


@pytest.mark.parametrize(("name", "top"), [("fp8", 448), ("nvfp4", 2688)])
def test_static_scales_come_from_the_largest_input(name, top):
    batches = [rows(64), 3 * rows(64, 1)]
    model = torch_bridge.quantize_model(
        two_layers(), name, act_format=name, calibration=batches, static_activations=True
    )
    assert torch_bridge.export(model)["0.input_scale"] == (batches[1].abs().max() / top).item()


def test_an_offloaded_model_gets_the_same_codes():
    accelerate, batches = pytest.importorskip("accelerate"), [tokens(0)]
    whole, offloaded = tiny("llama"), accelerate.cpu_offload(tiny("llama"), torch.device("cpu"))
    for model in (whole, offloaded):
        torch_bridge.quantize_model(model, "nvfp4", calibration=batches)
    assert distance(offloaded, whole, tokens(1)) == 0


def test_sampled_text_depends_on_its_seed_alone():
    model, state = tiny("gpt2"), torch.random.get_rng_state()
    model.generation_config.update(do_sample=True, top_k=1)
    first, again, other = (torch_bridge.sample_batches(model, sequences=9, length=6, seed=seed) for seed in (1, 1, 2))
    assert [each["input_ids"].shape for each in first] == [(8, 6), (1, 6)]
    assert torch.equal(first[0]["input_ids"], again[0]["input_ids"])
    assert not torch.equal(first[0]["input_ids"], other[0]["input_ids"])
    assert torch.equal(state, torch.random.get_rng_state())


def test_damage_is_near_the_divergence_with_one_layer_rounded():
    original, x = two_layers().eval(), rows(4096)
    quantized = torch_bridge.quantize_model(copy.deepcopy(original), "mxfp4")
    for name, estimate in torch_bridge.measure_damage(original, quantized, [x]).items():
        mixed = copy.deepcopy(original)
        mixed.set_submodule(name, quantized.get_submodule(name))
        want, got = (each(x).log_softmax(-1) for each in (original, mixed))
        assert estimate == pytest.approx((want.exp() * (want - got)).sum(-1).mean().item(), rel=0.15)
    assert all(each.grad is None for each in original.parameters())
    with pytest.raises(RuntimeError, match="works in place"):
        torch_bridge.measure_damage(quantized, quantized, [x])
