"""Converted layers among the code that handles models: peft, accelerate, and torch's own."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import torch_bridge
from tests.bridge.architectures import TOKENS, outputs, tiny
from tests.bridge.support import assert_same
from tests.bridge.test_routes import assert_close, packed_in, pytestmark  # noqa: F401

CONVERSIONS = {
    "packed": lambda model: torch_bridge.quantize_model(model, "fp8"),
    "training": lambda model: torch_bridge.train_model(model, "fp8_delayed"),
}


def layer(convert=CONVERSIONS["packed"]):
    torch.manual_seed(0)
    return convert(nn.Sequential(nn.Linear(64, 64)))[0]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("conversion", ["packed", pytest.param("training", marks=pytest.mark.slow)])
def test_lora_is_added_trained_saved_and_merged(name, conversion, tmp_path):
    peft, convert = pytest.importorskip("peft"), CONVERSIONS[conversion]
    before = outputs(convert(tiny(name)))
    model = peft.get_peft_model(convert(tiny(name)), peft.LoraConfig(r=4, target_modules="all-linear"))
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.3)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    for each in model.modules():  # The history would change the rounding.
        if getattr(each, "recipe", None):
            each.scaling.zero_()
    want = outputs(model.eval())
    change = ((want - before).norm() / want.norm()).item()
    assert change > 0.05
    model.save_pretrained(tmp_path / "adapter")
    assert_close(peft.PeftModel.from_pretrained(convert(tiny(name)), tmp_path / "adapter"), want)
    merged = model.merge_and_unload()
    assert_close(merged, want, 1e-4 if conversion == "packed" else change / 2)
    if conversion == "packed":
        merged.save_pretrained(tmp_path / "merged")
        assert_close(type(merged).from_pretrained(tmp_path / "merged"), want, 1e-4)
        assert packed_in(convert(merged)) == packed_in(convert(tiny(name)))


@pytest.mark.parametrize("family", ["roberta", "distilbert", "bart", "funnel", "xlnet"])
@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering"])
def test_a_tasks_head_stays_wide_so_that_it_can_be_trained(family, task):
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{task}").from_config(transformers.AutoConfig.for_model(family))
    packed = {name.partition(".")[0] for name in torch_bridge.plan_model(model, "fp8").formats}
    assert packed - {"sequence_summary"} == {model.base_model_prefix}  # That is XLNet's pooler.


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.zero_(),
        lambda w: nn.init.zeros_(w),
        lambda w: w.T[:].mul_(0),
        lambda w: w.__setitem__(slice(None), 0),
        lambda w: setattr(w, "data", torch.zeros(64, 64)),
        torch.inference_mode()(lambda w: torch.mul(w, 0, out=w)),
    ],
)
def test_a_write_to_a_packed_weight_takes_effect(write):
    write((packed := layer()).weight)
    assert_same(packed(torch.ones(1, 64))[0].detach(), packed.bias.detach())


def test_reading_a_weight_leaves_it_packed_and_its_facts_need_no_decoding(monkeypatch):
    packed, x = layer(), torch.randn(2, 64, requires_grad=True)
    torch.testing.assert_close(nn.functional.linear(x, packed.weight, packed.bias), packed(x))
    torch.testing.assert_close(torch_bridge.linear(x, packed.weight, packed.bias), packed(x))
    (x @ packed.weight.T).sum().backward()
    packed.weight.clone().zero_()
    assert_same(pickle.loads(pickle.dumps(packed.weight)), copy.deepcopy(packed.weight))
    monkeypatch.setattr(torch_bridge.ops, "dequantize", None)
    weight = packed.weight
    assert (weight.dtype, weight.shape, weight.size(0), weight.device.type) == (torch.float32, (64, 64), 64, "cpu")
    assert isinstance(packed, torch_bridge.QuantizedLinear)


@pytest.mark.parametrize("convert", [*CONVERSIONS.values(), torch_bridge.rotate_model])
def test_type_spares_the_bits(convert):
    states = (each.state_dict().values() for each in (layer(convert).type(torch.bfloat16), layer(convert).bfloat16()))
    for got, want in zip(*states, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_model_is_converted_on_the_meta_device(conversion, assign):
    convert = CONVERSIONS[conversion]
    want = convert(tiny("qwen3_moe")).model.layers[0]
    empty = convert(tiny("qwen3_moe").to("meta")).model.layers[0]
    if not assign:
        empty.to_empty(device="cpu")
        assert not any(each.any() for name, each in empty.named_buffers() if name.endswith("scaling"))
    empty.load_state_dict(want.state_dict(), assign=assign)
    x = torch.randn(1, 6, 64)
    for part in ("mlp", "self_attn.o_proj"):
        assert_same(empty.to("cpu").get_submodule(part)(x).detach(), want.get_submodule(part)(x).detach())


def test_reset_parameters():
    trained = layer(CONVERSIONS["training"])
    trained.scaling.fill_(7)
    torch.manual_seed(0)
    trained.reset_parameters()
    assert not trained.scaling.any()
    assert_same(trained.weight.detach(), layer(lambda model: model).weight.detach())


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("order", ["offloaded first", "converted first"])
def test_offloading(conversion, order, device, tmp_path):
    accelerate, convert = pytest.importorskip("accelerate"), CONVERSIONS[conversion]
    want = convert(tiny("qwen3_moe"))
    if order == "offloaded first":
        model = convert(accelerate.cpu_offload(tiny("qwen3_moe"), device))
    else:
        model = accelerate.cpu_offload(convert(tiny("qwen3_moe")), device, offload_buffers=conversion == "packed")
    assert_close(model, outputs(want), 1e-5 if device == "cpu" else 0.1)
    assert all(each.is_meta for name, each in model.state_dict().items() if name.endswith(("codes", "proj.weight")))
    assert torch_bridge.export(model).keys() == torch_bridge.export(want).keys()


@pytest.mark.parametrize("source", ["wide", "packed"])
@pytest.mark.slow
def test_loading_with_a_layer_on_disk(source, tmp_path):
    pytest.importorskip("accelerate")
    (model := tiny("gpt_oss")).save_pretrained(tmp_path / "wide")
    torch_bridge.quantize_model(model, "fp8").save_pretrained(tmp_path / "packed")
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    loaded = type(model).from_pretrained(
        tmp_path / source,
        quantization_config=torch_bridge.JaxqConfig("fp8" if source == "wide" else None),
        device_map=places | {"model.layers": "disk"},
        offload_folder=tmp_path / "offload",
    )
    assert packed_in(loaded) == packed_in(model)
    assert_close(loaded, outputs(model))
    loaded.save_pretrained(tmp_path / "again")
    assert_close(torch_bridge.load_model(tmp_path / "again"), outputs(model))


def test_an_adapter_names_the_checkpoint_that_was_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    torch_bridge.quantize_model(tiny("llama"), "fp8").save_pretrained(tmp_path)
    model = peft.get_peft_model(torch_bridge.load_model(tmp_path), peft.LoraConfig(target_modules=["q_proj"]))
    assert model.active_peft_config.base_model_name_or_path == model.config.name_or_path == str(tmp_path)


def test_a_packed_mixture_is_pickled_and_generates():
    model = torch_bridge.quantize_model(tiny("qwen3_moe"), "fp8")
    twin = pickle.loads(pickle.dumps(model))
    assert_close(twin, outputs(model))
    assert twin.generate(TOKENS, max_new_tokens=1)[0, -1] == outputs(model)[0, -1].argmax()
