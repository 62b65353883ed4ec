"""Whole transformers models, by each route from wide weights to a running model."""

import functools
import json
import pathlib

import jax
import pytest
import torch
import transformers

import jaxq
import torch_bridge
from tests.bridge.architectures import ARCHITECTURES, FINE, outputs, rounded, tiny
from tests.support import run_python

pytestmark = [
    pytest.mark.unoptimized,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::UserWarning:(transformers|compressed_tensors|accelerate)"
    ),
]

QUICK = [("qwen3_moe", "nvfp4"), ("gpt2", "fp8")]
MIXTURES = [name for name, (_, config) in ARCHITECTURES.items() if "num_experts_per_tok" in config]
# Where transformers' own reader is of no use.
UNREADABLE = dict.fromkeys(("gpt2", "gpt_oss", "granitemoe", "qwen3_vl_moe"), ("fp8", "nvfp4")) | {"llama4": ()}


def assert_close(model, want, tolerance=1e-5):
    assert (outputs(model) - want).norm() < tolerance * want.norm()


def packed_in(model):
    return {name for name, module in model.named_modules() if isinstance(module, torch_bridge.PackedWeight)}


def in_transformers_alone(kind, folder):
    pytest.importorskip("compressed_tensors")
    return kind.from_pretrained(
        folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
    ).float()


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(name, format, marks=() if (name, format) in QUICK else marks)
        for name in ARCHITECTURES
        for format, marks in (("fp8", pytest.mark.gpu), ("nvfp4", pytest.mark.slow))
    ],
)
def test_every_route_gives_the_rounded_weights(name, format, jaxq_command, tmp_path):
    original = tiny(name)
    kind, want = type(original), outputs(rounded(original, format))
    assert (outputs(original) - want).norm() > 5e-3 * want.norm()
    original.save_pretrained(tmp_path / "wide")
    plan, model = torch_bridge.plan_model(original, format), torch_bridge.quantize_model(original, format)
    model.save_pretrained(tmp_path / "saved")
    jaxq.save(torch_bridge.export(model), tmp_path / "exported", config=model.config)
    report = json.loads(
        jaxq_command("convert", tmp_path / "wide", tmp_path / "converted", "--format", format, "--json")[1]
    )
    for each in (
        model,
        kind.from_pretrained(tmp_path / "wide", quantization_config=torch_bridge.JaxqConfig(format)),
        kind.from_pretrained(tmp_path / "saved"),
        kind.from_pretrained(tmp_path / "converted", quantization_config=torch_bridge.JaxqConfig()),
        torch_bridge.load_model(tmp_path / "exported", model_class=kind),
        torch_bridge.load_model(tmp_path / "converted", model_class=kind),
    ):
        assert_close(each, want)
        assert packed_in(each) == packed_in(model)
    weights = [each() for each in model.modules() if isinstance(each, torch_bridge.PackedWeight)]
    assert sum(each.nbytes for each in weights) == sum(plan[each].nbytes for each in plan.formats)

    is_unreadable = format in UNREADABLE.get(name, ("nvfp4",) if name in MIXTURES else ())
    assert any("transformers' own reader" in each for each in report["objections"]) == is_unreadable
    assert any("dtype=torch.bfloat16" in each for each in report["objections"]) == (
        format == "nvfp4" and not is_unreadable
    )
    if is_unreadable:
        assert_close(kind.from_pretrained(tmp_path / "converted"), want)
        with pytest.raises(RuntimeError, match="transformers' own reader"):
            in_transformers_alone(kind, tmp_path / "converted")
    else:
        for folder in ("converted", "saved"):  # It decodes FP4 to bf16.
            assert_close(in_transformers_alone(kind, tmp_path / folder), want, 2e-2 if format == "nvfp4" else 1e-5)
    if format == "fp8":
        jaxq_command("convert", tmp_path / "converted", tmp_path / "decoded", "--format", "bf16")
        wide, decoded = jaxq.load(tmp_path / "wide"), jaxq.load(tmp_path / "decoded")
        assert {key: each.shape for key, each in decoded.entries.items()} == {
            key: each.shape for key, each in wide.entries.items()
        }
        in_bf16 = rounded(tiny(name), format)
        for each in in_bf16.parameters():
            each.data = each.data.bfloat16().float() if each.ndim > 1 else each.data
        assert_close(kind.from_pretrained(tmp_path / "decoded", dtype=torch.float32), outputs(in_bf16), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "gelu_mixtral", "gpt_oss", "llama4"])
def test_experts_run_on_the_gpu(name, tmp_path):
    wide = tiny(name).bfloat16()
    want = outputs(rounded(wide.float(), "nvfp4"))
    model = torch_bridge.quantize_model(wide.to("cuda", torch.bfloat16), "nvfp4")
    model.save_pretrained(tmp_path)
    assert (outputs(model) - want).norm(dim=-1).median() < 0.05 * want.norm(dim=-1).median()  # A token may be rerouted.
    loaded = type(model).from_pretrained(tmp_path, device_map="cuda")
    assert_close(loaded.bfloat16(), outputs(model))  # The cast has rounded that model's rotary frequencies.


@pytest.mark.parametrize(
    ("name", "model_class"),
    [("bert", "BertModel"), ("whisper", "WhisperForConditionalGeneration"), ("qwen3_5", "Qwen3_5ForCausalLM")],
)
@pytest.mark.slow
def test_the_class_that_load_model_picks(name, model_class, tmp_path):
    torch_bridge.quantize_model(tiny(name), "fp8").save_pretrained(tmp_path)
    assert type(torch_bridge.load_model(tmp_path)).__name__ == model_class


def test_nvfp4_saves_two_thirds_of_a_mixture():
    sizes = {"num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 2, "vocab_size": 1024}
    config = transformers.Qwen3MoeConfig(hidden_size=256, moe_intermediate_size=128, num_attention_heads=4, **sizes)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    before = {name: each.nbytes for name, each in model.state_dict().items()}
    assert 0.8 < sum(size for name, size in before.items() if "experts" in name) / sum(before.values()) < 0.86
    after = torch_bridge.quantize_model(model, "nvfp4").state_dict()
    assert sum(each.nbytes for each in after.values()) < 0.35 * sum(before.values())


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize(("name", "skip"), [("llava", ["--skip", "vision_tower"]), ("whisper", [])])
@pytest.mark.slow
def test_transformers_is_told_what_stays_wide(name, skip, has_transformers, jaxq_command, monkeypatch, tmp_path):
    (model := tiny(name)).save_pretrained(tmp_path / "wide")
    if not has_transformers:
        monkeypatch.setattr("jaxq.cli.convert.find_spec", lambda _: None)
    assert jaxq_command("convert", tmp_path / "wide", tmp_path / "out", "--format", "fp8", *skip)[0] == 0
    want = outputs(torch_bridge.quantize_model(model, {**dict.fromkeys(skip[1:]), "*": "fp8"}))
    assert_close(in_transformers_alone(type(model), tmp_path / "out"), want)


@pytest.mark.parametrize(
    ("name", "format", "act_format", "strategy"),
    [
        ("qwen3_moe", "fp8_row", "fp8_row", "token"),
        pytest.param("gpt_oss", "mxfp4", "mxfp8", "group", marks=pytest.mark.slow),
        pytest.param("llama", "nvfp4", "nvfp4", None, marks=pytest.mark.slow),
    ],
)
def test_the_activations_format_is_kept(name, format, act_format, strategy, tmp_path):
    model = torch_bridge.quantize_model(tiny(name), format, act_format=act_format)
    weight_only = outputs(rounded(tiny(name), format))
    assert 5e-3 < (outputs(model) - weight_only).norm() / weight_only.norm() < 0.6
    model.save_pretrained(tmp_path / "saved")
    jaxq.save({**torch_bridge.export(model)}, tmp_path / "exported", config=model.config)
    jaxq.save(jaxq.load(tmp_path / "exported"), tmp_path / "copied", config=model.config)
    for folder in (tmp_path / "saved", tmp_path / "copied"):
        [group] = jaxq.load(folder).config["quantization_config"]["config_groups"].values()
        assert (group["input_activations"] or {}).get("strategy") == strategy
        assert_close(torch_bridge.load_model(folder), outputs(model), 1e-3)


@pytest.mark.slow
def test_a_trained_model_keeps_its_activations_and_its_scales(tmp_path):
    model = torch_bridge.train_model(tiny("llama"), "nvfp4")
    jaxq.save(torch_bridge.export(model), tmp_path, config=model.config)
    assert_close(torch_bridge.load_model(tmp_path), outputs(model), 1e-3)


@pytest.mark.parametrize(("name", "format"), [("gpt_oss", "fp8_e5m2"), ("gpt2", "fp8_1x128")])
@pytest.mark.slow
def test_what_no_dialect_holds_is_saved_rounded(name, format, tmp_path):
    model = torch_bridge.quantize_model(tiny(name), format)
    with pytest.warns(UserWarning, match="saved wide"):
        model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path), outputs(model))


@pytest.mark.slow
def test_formats_may_differ_within_a_model(jaxq_command, tmp_path):
    (wide := tiny("mixtral")).save_pretrained(tmp_path / "wide")
    formats = {"lm_head": "fp8", "down_proj": "fp8_row", "o_proj": None, "*": "fp8"}
    model, text = torch_bridge.quantize_model(wide, formats), "lm_head=fp8,down_proj=fp8_row,o_proj=none,fp8"
    assert model.model.layers[0].mlp.experts.down.format.name == "fp8_row"
    jaxq_command("convert", tmp_path / "wide", tmp_path / "out", "--format", text)
    loaded = torch_bridge.load_model(tmp_path / "out")
    assert packed_in(loaded) == packed_in(model)
    assert_close(loaded, outputs(model))
    assert_close(in_transformers_alone(type(model), tmp_path / "out"), outputs(model))


def written_both_ways(model_type, formats, jaxq_command, tmp_path):
    """The packed model, and what `convert` printed."""
    config = transformers.AutoConfig.for_model(model_type, **FINE)
    (model := transformers.AutoModelForCausalLM.from_config(config).eval()).save_pretrained(tmp_path / "wide")
    torch_bridge.quantize_model(model, formats).save_pretrained(tmp_path / "saved")
    text = ",".join(f"{pattern}={format or 'none'}" for pattern, format in formats.items())
    return model, jaxq_command("convert", tmp_path / "wide", tmp_path / "converted", "--format", text)[1]


@pytest.mark.slow
def test_a_head_that_transformers_renames_is_packed(jaxq_command, tmp_path):
    model, _ = written_both_ways("gpt_neox", {"lm_head": "fp8", "*": "fp8"}, jaxq_command, tmp_path)
    for folder in ("saved", "converted"):
        assert_close(in_transformers_alone(type(model), tmp_path / folder), outputs(model))


@pytest.mark.slow
def test_wide_experts_beside_4_bit_weights_go_to_jaxq(jaxq_command, caplog, tmp_path):
    model, printed = written_both_ways("olmoe", {"experts": None, "*": "nvfp4"}, jaxq_command, tmp_path)
    assert all("every expert for a 4-bit one" in each for each in (printed, caplog.text))
    for folder in ("saved", "converted"):
        assert_close(type(model).from_pretrained(tmp_path / folder), outputs(model))


def test_a_config_may_hold_infinity(tmp_path):
    (model := tiny("qwen3_moe")).config.limit = float("inf")
    model.save_pretrained(tmp_path)
    assert torch_bridge.load_model(tmp_path).config.limit == float("inf")


@pytest.mark.parametrize("how", ["export", "as_held"])
def test_gpt2_files_without_notes(how, tmp_path):
    """As the first release wrote them."""
    model = torch_bridge.quantize_model(tiny("gpt2"), "fp8")
    wide = {name: each.detach().numpy() for name, each in tiny("gpt2").named_parameters()}
    tensors = torch_bridge.export(model) if how == "export" else jaxq.quantize_weights(wide, "fp8")
    jaxq.save(jax.tree.map(lambda leaf: leaf, dict(tensors)), tmp_path, config=model.config)
    with pytest.warns(UserWarning, match="are decoded") if how == "as_held" else torch.no_grad():
        assert_close(torch_bridge.load_model(tmp_path), outputs(model))


def test_a_config_that_does_not_fit_the_files_is_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "wide")
    torch_bridge.quantize_model(tiny("llama"), "fp8").save_pretrained(tmp_path / "packed")
    load = transformers.AutoModelForCausalLM.from_pretrained
    for folder, format, message in (("wide", None, "not quantized"), ("packed", "nvfp4", "quantized already")):
        with pytest.raises(RuntimeError, match=message):
            load(tmp_path / folder, quantization_config=torch_bridge.JaxqConfig(format))
    with pytest.raises(RuntimeError, match="unknown format"):
        torch_bridge.JaxqConfig({"*": "int3"})


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch_bridge, transformers", "transformers.modeling_utils, torch_bridge"])
def test_the_order_of_imports_does_not_matter(imports, tmp_path):
    torch_bridge.quantize_model(tiny("llama"), "fp8").save_pretrained(tmp_path)
    program = (
        f"import {imports}; print(transformers.AutoModel.from_pretrained({str(tmp_path)!r}).layers[0].mlp.up_proj)"
    )
    assert run_python(program).startswith("QuantizedLinear")


@pytest.mark.parametrize("name", ["afmoe_packed", "afmoe_trained", "afmoe_loaded"])
@pytest.mark.parametrize("release", ["bf41fc1", "0.2.0"])
@pytest.mark.slow
def test_states_from_each_release_load_whole(name, release, tmp_path):
    """The first converted routers, and left experts wide."""
    state, want = torch.load(pathlib.Path(__file__).parents[1] / "releases" / release / "mixture.pt")[name]
    convert = {
        "afmoe_packed": functools.partial(torch_bridge.quantize_model, format="nvfp4"),
        "afmoe_trained": functools.partial(torch_bridge.train_model, recipe="fp8_delayed"),
        "afmoe_loaded": lambda model: (
            torch_bridge.quantize_model(model, "fp8").save_pretrained(tmp_path) or torch_bridge.load_model(tmp_path)
        ),
    }[name]
    model = convert(tiny("afmoe"))
    model.load_state_dict(state)
    assert model.state_dict().keys() == state.keys()
    assert_close(model, want)
