"""`jaxq convert` and `jaxq inspect`."""

import json

import numpy as np
import pytest
import torch
import transformers

import jaxq
from tests import oracle
from tests.checkpoint import files
from tests.oracle import BF16
from tests.real_layers import MODEL
from tests.support import ROOT, assert_same_bits, assert_same_parts, normal


@pytest.fixture
def source(tmp_path):
    tensors = {
        f"{name}.weight": normal((64, 64), seed=seed) for seed, name in enumerate(["embed", "a", "b", "lm_head"])
    }
    folder = files.write_folder(tmp_path / "source", tensors, sharded=True)
    for name in ("tokenizer.json", "modeling.py"):
        (folder / name).write_text("{}")
    return folder


def test_there_and_back(jaxq_command, source, tmp_path):
    status, printed, _ = jaxq_command("convert", source, tmp_path / "fp4", "--format", "mxfp4:floor", "--skip", "b")
    assert (status, "1 of 4" in printed) == (0, True)
    assert jaxq_command("convert", tmp_path / "fp4", tmp_path / "back", "--format", "bf16")[0] == 0
    original, quantized, back = map(jaxq.load, (source, tmp_path / "fp4", tmp_path / "back"))
    want = oracle.quantize(original["a.weight"], "mxfp4", rule="floor")
    assert_same_parts(quantized["a.weight"], want)
    assert_same_bits(back["a.weight"], want.values(BF16))
    assert_same_bits(back["b.weight"], original["b.weight"])
    assert back.config == {}
    assert (back.folder / "tokenizer.json").exists()
    assert not (back.folder / "modeling.py").exists()


def test_requantizing_starts_from_exact_values_and_drops_the_old_scheme(jaxq_command, tmp_path):
    tensors, settings, values = files.modelopt_nvfp4()
    files.write_folder(tmp_path / "source", tensors, settings)
    assert (
        jaxq_command("convert", tmp_path / "source", tmp_path / "out", "--format", "fp8_128x128", "--dialect", "fp8")[0]
        == 0
    )
    [q] = jaxq.load(tmp_path / "out").values()
    assert_same_parts(q, oracle.quantize(values, "fp8_128x128"))


def test_gpt_oss_is_dequantized_into_the_layout_of_its_bf16_checkpoints(jaxq_command, tmp_path):
    tensors, settings, values = files.gpt_oss("experts.down_proj_")
    files.write_folder(tmp_path / "source", tensors, settings)
    assert jaxq_command("convert", tmp_path / "source", tmp_path / "out", "--format", "bf16")[0] == 0
    assert_same_bits(jaxq.load(tmp_path / "out")["experts.down_proj"], values.swapaxes(1, 2).astype(BF16))


def test_nothing_is_overwritten_without_the_flag(jaxq_command, source, tmp_path):
    out = tmp_path / "out"
    jaxq_command("convert", source, out, "--format", "fp8")
    for arguments, message in [
        ((out, "--format", "mxfp8"), "--force"),
        ((source, "--format", "mxfp8", "--force"), "holds the source"),
        ((out, "--format", "fp8_e5m2", "--force"), "holds only"),
        ((out, "--format", "int4", "--force"), "unknown format"),
        ((out, "--format", "mxfp8", "--force", "--skip", "a,b"), "matches no module"),
        ((out / "config.json", "--format", "fp8"), "names a file"),
    ]:
        status, _, errors = jaxq_command("convert", source, *arguments)
        assert (status, message in errors) == (2, True)
    assert jaxq.load(out).formats == (jaxq.get_format("fp8"),)
    assert jaxq_command("convert", source, out, "--format", "mxfp8", "--force")[0] == 0
    assert jaxq.load(out).formats == (jaxq.get_format("mxfp8"),)


def test_inspect(jaxq_command, tmp_path):
    tensors, settings, _ = files.v4_experts()
    files.write_folder(tmp_path, tensors | {"[red]:smile:\x1b[2J": normal(4)}, settings)
    report = json.loads(jaxq_command("inspect", tmp_path, "--json")[1])
    assert [(each["format"], each["bits_per_weight"]) for each in report["formats"]] == [
        ("mxfp4", 4.25),
        ("bfloat16", 16),
    ]
    printed = jaxq_command("inspect", tmp_path)[1]
    assert "[red]:smile:\\x1b[2J" in printed
    assert "192x320" in printed
    files.write_folder(tmp_path, tensors | {"m.scale": np.full((192, 10), 255, np.uint8)}, settings)
    status, _, errors = jaxq_command("inspect", tmp_path)
    assert (status, "'m.scale' holds 1920 scale" in errors) == (2, True)


@pytest.mark.network
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:transformers")
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_transformers_finds_the_perplexity_that_eval_reports(name, jaxq_command, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert jaxq_command("convert", MODEL, tmp_path, "--format", name)[0] == 0
    [result] = json.loads(jaxq_command("eval", tmp_path, "--tokens", 256, "--json")[1])["results"]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)((ROOT / "jaxq/cli/sample.txt").read_text()[:4000])[
        "input_ids"
    ]
    ids = torch.tensor([ids[:256]])
    decoded = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=decoded
    )
    with torch.no_grad():
        loss = model.float()(ids, labels=ids).loss
    assert (result["format"], result["kl"]) == (name, None)
    # Its FP4 weights are rounded to bf16.
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=5e-3 if name == "nvfp4" else 1e-4)
