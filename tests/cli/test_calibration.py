"""`--method`, `--bits` and `--activations static`."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import jaxq
import torch_bridge
from jaxq.cli import calibration, language_model
from jaxq.cli.language_model import in_torch
from tests.bridge.architectures import tiny
from tests.support import on_a_gpu_but

pytestmark = [pytest.mark.unoptimized, pytest.mark.slow]

TOKENS = torch.arange(3, 93).view(6, 15)


@pytest.fixture(autouse=True)
def _less_text(monkeypatch):
    monkeypatch.setattr(calibration, "_LENGTH", 16)


def saved(name, folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"é{each}": each for each in range(96)}, "é0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny(name).save_pretrained(folder)
    return folder


@torch.no_grad()
def distance(name, folder):
    return (torch_bridge.load_model(folder, dtype=torch.float32)(TOKENS).logits - tiny(name)(TOKENS).logits).norm()


@pytest.mark.parametrize("name", on_a_gpu_but(["gpt2", "mixtral", "gpt_oss"], "gpt2", "gpt_oss"))
def test_each_method_beats_the_last_in_files_of_the_same_form(name, jaxq_command, tmp_path):
    source, methods = saved(name, tmp_path / "source"), ("gptq", "search", "nearest")
    for method in methods:
        status, _, errors = jaxq_command("convert", source, tmp_path / method, "--format", "nvfp4", "--method", method)
        assert (status, "not the language model's" in errors) == (0, False)
    distances = [distance(name, tmp_path / method) for method in methods]
    assert distances == sorted(distances)
    for file, measure in (("config.json", bytes), ("model.safetensors", len)):
        assert len({measure((tmp_path / method / file).read_bytes()) for method in methods}) == 1


def test_a_budget_with_static_activations_from_a_text_saved_on_windows(jaxq_command, tmp_path):
    source, words = saved("llama", tmp_path / "source"), np.random.default_rng(0).integers(0, 96, 2000)
    text = " ".join(f"é{each}" + " \n" * int(each == 7) for each in words)
    for name, saving in (("clean", {"encoding": "utf-8"}), ("windows", {"encoding": "utf-8-sig", "newline": "\r\n"})):
        (file := tmp_path / f"{name}.txt").write_text(text, **saving)
        options = "--format", "nvfp4", "--method", "gptq", "--bits", 6, "--activations", "static", "--calibration", file
        assert jaxq_command("convert", source, tmp_path / name, *options)[0] == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("clean", "windows")}) == 1
    model = torch_bridge.load_model(tmp_path / "clean", dtype=torch.float32)
    layers = [each for each in model.modules() if isinstance(each, torch_bridge.QuantizedLinear)]
    assert {(each.packed.format.name, each.act_format.name) for each in layers} == {("nvfp4",) * 2, ("fp8_row", "fp8")}
    assert 5 < 8 * sum(each.packed().nbytes for each in layers) / sum(each.weight.numel() for each in layers) <= 6
    first, inner = model.model.layers[0].self_attn.q_proj, tiny("llama").model
    largest = inner.layers[0].input_layernorm(inner.embed_tokens.weight).abs().max().item()
    top = {"nvfp4": 2688, "fp8": 448}[first.act_format.name]
    assert first.act_scale.view(torch.float32).item() == pytest.approx(largest / top)


def test_eval_takes_a_method_and_ranks_layers_by_their_damage(jaxq_command, tmp_path):
    source, text = saved("llama", tmp_path / "source"), tmp_path / "text"
    text.write_text(" ".join(f"é{each}" for each in range(96)), "utf-8")
    nearest, gptq = (
        json.loads(jaxq_command("eval", source, "--formats", "nvfp4", "--text", text, "--method", each, "--json")[1])
        for each in ("nearest", "gptq")
    )
    assert gptq["results"][1]["kl"] < nearest["results"][1]["kl"]
    damage = [each["kl"] for each in gptq["results"][1]["worst_layers"]]
    assert damage == sorted(damage, reverse=True)
    assert "flatter" in jaxq_command("eval", source, "--text", text, "--calibration", text, "--method", "gptq")[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format bf16 --method search", "for quantizing"),
        ("--format nvfp4 --bits 4", "already take 4.5"),
        ("--format nvfp4 --calibration text", "is for --method gptq"),
        ("--format nvfp4 --activations static", "pass --method gptq"),
        ("--format mxfp4 --method gptq --activations static", "fp8, fp8_row or nvfp4"),
        ("--format nvfp4 --method gptq --calibration absent", "cannot read absent"),
    ],
)
def test_bad_options_write_nothing(options, message, jaxq_command, tmp_path):
    jaxq.save({"up.weight": np.ones((32, 64), np.float32)}, tmp_path / "source")
    status, _, errors = jaxq_command("convert", tmp_path / "source", tmp_path / "out", *options.split())
    assert (status, message in errors, (tmp_path / "out").exists()) == (2, True, False), errors


def on_the_cpu(checkpoint):
    return in_torch.TorchModel(torch_bridge.load_model(checkpoint.folder, dtype=torch.float32, device="cpu"))


def test_a_model_that_is_too_large_for_the_gpu_is_fitted_layer_by_layer(jaxq_command, tmp_path, monkeypatch):
    source, options = saved("llama", tmp_path / "source"), ("--format", "nvfp4", "--method", "gptq")
    device = in_torch.fastest_device()
    monkeypatch.setattr(language_model, "load", lambda checkpoint: [on_the_cpu(checkpoint)])
    monkeypatch.setattr(in_torch, "fastest_device", lambda: "cpu")
    assert jaxq_command("convert", source, tmp_path / "whole", *options)[0] == 0
    monkeypatch.setattr(in_torch, "fastest_device", lambda: torch.device(device))  # Unlike any name, even on a CPU.
    status, _, errors = jaxq_command("convert", source, tmp_path / "offloaded", *options)
    assert (status, "not the language model's" in errors) == (0, False)
    assert 0.9 < distance("llama", tmp_path / "offloaded") / distance("llama", tmp_path / "whole") < 1.1


@pytest.mark.parametrize("format", ["nvfp4", "int4_1x32"])
@pytest.mark.filterwarnings("ignore")  # transformers' and compressed-tensors' own.
@torch.no_grad()
def test_transformers_reads_the_result_by_itself(format, jaxq_command, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = saved("llama", tmp_path / "source")
    assert jaxq_command("convert", source, tmp_path / "out", "--format", format, "--method", "gptq")[0] == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert not any(isinstance(each, torch_bridge.QuantizedLinear) for each in theirs.modules())
    want = torch_bridge.load_model(tmp_path / "out", dtype=torch.float32)(TOKENS).logits
    assert (theirs(TOKENS).logits - want).norm() < 0.3 * distance("llama", tmp_path / "out")
