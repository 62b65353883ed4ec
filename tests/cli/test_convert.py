"""`jaxq convert` and `jaxq inspect`."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxq
from jaxq.cli import console, converter
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import contents
from tests.checkpoint.hub import NAME
from tests.oracle import BF16, F32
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


@pytest.mark.parametrize(("format", "is_needed"), [("nvfp4", True), ("int4_1x32", True), ("fp8", False)])
def test_the_summary_says_when_transformers_must_decode_as_it_loads(format, is_needed, jaxq_command, source, tmp_path):
    (source / "config.json").write_text('{"model_type": "unlisted", "dtype": "bfloat16"}')
    status, printed, _ = jaxq_command("convert", source, tmp_path / "out", "--format", format)
    assert (status, "CompressedTensorsConfig(dequantize=True)" in printed) == (0, is_needed)


@pytest.mark.parametrize("config", [{}, {"torch_dtype": "float16"}, {"dtype": "bfloat16"}])
def test_the_summary_asks_for_bf16_unless_the_config_does(config, jaxq_command, source, tmp_path):
    (source / "config.json").write_text(json.dumps({"model_type": "unlisted", **config}))
    status, printed, _ = jaxq_command("convert", source, tmp_path / "out", "--format", "nvfp4")
    assert (status, "dtype=torch.bfloat16" in printed) == (0, "dtype" not in config)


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


def test_the_summary(jaxq_command, source, tmp_path, monkeypatch):
    files.write_file(
        source / "model-00001-of-00004.safetensors",
        {
            "embed.weight": normal((64, 64)),
            "[red].3.weight": normal((8, 24)),
            "stack": normal((2, 8, 32)),
            "bias": normal(8),
        },
    )
    files.write_file(source / "adapter.safetensors", {"a": normal(4)})
    report = json.loads(jaxq_command("convert", source, tmp_path / "out", "--format", "mxfp4", "--json")[1])
    before, after = (sum(file.stat().st_size for file in each.glob("model*s")) for each in (source, tmp_path / "out"))
    assert (report["tensors"], report["quantized"], report["bytes_before"], report["bytes_after"]) == (
        7,
        2,
        before,
        after,
    )
    assert {each["name"]: (each["bytes"], each["reason"]) for each in report["wide"]} == {
        "embed.weight": (8192, "matches *embed*"),
        "lm_head.weight": (8192, "matches *head"),
        "[red].3.weight": (384, "rows are not whole groups of 32"),
        "stack": (1024, "not a matrix"),
    }
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    _, printed, progress = jaxq_command("convert", source, tmp_path / "out", "--format", "mxfp4", "--force")
    for text in (f"{before / 1e3:.1f} kB before, {after / 1e3:.1f} kB after", "[red].*.weight", "adapter.safetensors"):
        assert text in printed
    assert progress.splitlines()[6:] == ["Converting: 100%"]


@pytest.mark.parametrize(
    ("format", "kept"), [("nvfp4", {"m.input_scale", "k_scale"}), ("fp8", {"k_scale"}), ("bf16", set())]
)
def test_static_scales_stay_where_they_keep_their_meaning(format, kept, jaxq_command, tmp_path):
    tensors, settings, _ = files.modelopt_nvfp4()
    files.write_folder(tmp_path / "source", tensors | {"k_scale": F32(2)}, settings)
    report = json.loads(jaxq_command("convert", tmp_path / "source", tmp_path / "out", "--format", format, "--json")[1])
    assert set(jaxq.load(tmp_path / "out")) == {"m.weight", *kept}
    assert set(report["dropped"]) == {"m.input_scale", "k_scale"} - kept


def test_mistrals_params_no_longer_claim_the_old_format(jaxq_command, tmp_path):
    tensors, _, values = files.DIALECTS["mistral"]()
    files.write_file(tmp_path / "consolidated.safetensors", tensors)
    (tmp_path / "params.json").write_text('{"dim": 320, "quantization": {"qformat_weight": "fp8_e4m3"}}')
    assert jaxq_command("convert", tmp_path, tmp_path / "out", "--format", "bf16")[0] == 0
    out = jaxq.load(tmp_path / "out")
    assert out.read_json("params.json") == {"dim": 320}
    assert_same_bits(out["m.weight"], values.astype(BF16))


def linked(folder, target, names):
    folder.mkdir()
    for name in names:
        (folder / name).symlink_to(target / name)
    return folder


def test_no_spelling_or_link_lets_it_change_its_source(jaxq_command, source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(source)
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    (source / "modules.json").write_text('[{"path": "1_Pooling"}]')
    (tmp_path / "alias").symlink_to(source)
    links = linked(tmp_path / "links", source, os.listdir(source))
    farther = linked(tmp_path / "farther", links, os.listdir(source))
    shares_a_tokenizer = linked(tmp_path / "shares a tokenizer", source, ["tokenizer.json"])
    files.write_folder(shares_a_tokenizer, {"a.weight": normal((8, 32))})
    shares_a_module = linked(tmp_path / "shares a module", source, ["1_Pooling"])
    set_aside = shutil.copytree(source, tmp_path / "killed" / ".replaced-1")
    before = contents(tmp_path)
    for pair in [
        ("~/source", "~/source"),
        (".", "../missing/../source/"),
        ("model.safetensors.index.json", "~/alias"),
        (links, source),
        (farther, links),
        (farther, source),
        (shares_a_tokenizer, source),
        (source, shares_a_module),
        (source, source / "1_Pooling"),
        (set_aside, set_aside.parent),
    ]:
        status, _, errors = jaxq_command("convert", *pair, "--format", "fp8", "--force")
        assert (status, "holds the source" in errors) == (2, True), pair
    assert contents(tmp_path) == before
    before = contents(source)
    (links / "1_Pooling").unlink()
    assert jaxq_command("convert", source, links, "--format", "fp8", "--force")[0] == 0  # Only the links go.
    assert contents(source) == before


@pytest.mark.parametrize("race", ["retargets the link", "fills the folder"])
def test_what_happens_to_the_destination_meanwhile(race, jaxq_command, source, tmp_path, monkeypatch):
    out, link, write, before = tmp_path / "out", tmp_path / "link", converter.write, contents(source)
    link.symlink_to(out)

    def racing(*arguments):
        link.unlink()
        link.symlink_to(source)
        if race == "fills the folder":
            jaxq.save({"theirs": F32(1)}, out)
        return write(*arguments)

    monkeypatch.setattr(converter, "write", racing)
    _, _, errors = jaxq_command("convert", source, link, "--format", "fp8")
    assert contents(source) == before
    assert ("--force" in errors, "theirs" in jaxq.load(out)) == (race == "fills the folder",) * 2


def test_another_models_files_go_and_the_users_stay(jaxq_command, source, tmp_path):
    out = files.write_folder(tmp_path / "out", {"old": F32(1)})
    (out / "2_Dense").mkdir()
    (out / "modules.json").write_text('[{"path": "2_Dense"}]')
    stale = ["chat_template.jinja", "tokenizer.model", "2_Dense/model.safetensors"]
    for name in (*stale, "tokenizer.json", "notes.txt", "results.json"):
        (out / name).write_text("old")
    report = json.loads(jaxq_command("convert", source, out, "--format", "fp8", "--force", "--json")[1])
    assert set(report["removed_files"]) == {*stale, "modules.json"}
    others = {name: data for name, data in contents(out).items() if not name.startswith(("model", "config"))}
    assert others == {"tokenizer.json": b"{}", "notes.txt": b"old", "results.json": b"old"}


def test_the_folders_of_a_sentence_transformer_come_along(jaxq_command, source, tmp_path):
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Dense"}, {"path": "2_Normalize"}]')
    dense = contents(files.write_folder(source / "1_Dense", {"linear.weight": normal((8, 64))}))
    (source / "1_Dense/layer.py").write_text("")
    assert jaxq_command("convert", source, tmp_path / "out", "--format", "fp8")[0] == 0
    assert contents(tmp_path / "out/1_Dense") == dense
    (source / "modules.json").write_text('[{"path": "../out"}]')
    assert "outside its folder" in jaxq_command("convert", source, tmp_path / "other", "--format", "fp8")[2]


def test_a_rerun_after_a_kill_at_any_step(jaxq_command, source, tmp_path, monkeypatch):
    out, replace, killed = tmp_path / "out", os.replace, []

    def copying(*paths):
        killed.append(shutil.copytree(out, tmp_path / f"killed {len(killed)}"))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        jaxq_command("convert", source, out, "--format", "fp8")
    (killed[0] / ".saving-of-release-0.1").mkdir()
    assert len(killed) > 8
    for folder in killed:
        assert jaxq_command("convert", source, folder, "--format", "fp8")[0] == 0
        assert contents(folder) == contents(out)


def test_bad_paths_and_a_lack_of_memory_get_a_message(jaxq_command, source, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for path, message in [
        ("~no-such-user/x", "unknown user"),
        (tmp_path / ("x" * 300), "too long"),
        (tmp_path / "loop", "symbolic links"),
        (source / "config.json" / "x", "config.json/x"),
    ]:
        for arguments in [("inspect", path), ("convert", source, path, "--format", "fp8")]:
            status, _, errors = jaxq_command(*arguments)
            assert (status, message in errors) == (2, True)
    # A GPU's compiler would refuse this size before anything is allocated.
    for allocate in (np.empty, jax.numpy.zeros):
        monkeypatch.setattr(jaxq.Checkpoint, "dense", lambda *_, allocate=allocate: np.asarray(allocate(2**58, "u1")))
        with jax.default_device(jax.devices("cpu")[0]):
            status, _, errors = jaxq_command("convert", source, tmp_path / "out", "--format", "fp8")
        assert (status, "out of memory" in errors, (tmp_path / "out").exists()) == (2, True, False)


def test_every_command_takes_a_revision_and_a_token(jaxq_command, hub, source, tmp_path):
    hub.token, hub.revisions["v2"] = "hf_mock", source
    options = "--revision", "v2", "--token", "hf_mock"
    assert "accept the licence" in jaxq_command("inspect", NAME, *options[:2])[2]
    assert jaxq_command("inspect", NAME, *options)[0] == 0
    assert jaxq_command("convert", NAME, tmp_path / "out", "--format", "fp8", *options)[0] == 0
    hub.revisions["v3"] = tmp_path / "out"
    errors = jaxq_command("eval", NAME, *options, "--reference", NAME, "--reference-revision", "v3")[2]
    assert "is not the original" in errors


def test_the_version(jaxq_command):
    assert jaxq_command("--version") == (0, f"jaxq {jaxq.__version__}\n", "")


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
def test_transformers_finds_the_perplexity_that_eval_reports(name, jaxq_command, real_model, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert jaxq_command("convert", real_model, tmp_path, "--format", name)[0] == 0
    [result] = json.loads(jaxq_command("eval", tmp_path, "--tokens", 256, "--json")[1])["results"]
    text = (ROOT / "jaxq/cli/sample.txt").read_text("utf-8")[:4000]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"]
    ids = torch.tensor([ids[:256]])
    decoded = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=decoded
    )
    with torch.no_grad():
        loss = model.float()(ids, labels=ids).loss
    assert (result["format"], result["kl"]) == (name, None)
    # Its FP4 weights are rounded to bf16.
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=5e-3 if name == "nvfp4" else 1e-4)
