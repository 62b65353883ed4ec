"""Models by their names on the Hub."""

import json

import huggingface_hub
import pytest

import jaxq
from tests.checkpoint import files
from tests.checkpoint.files import write_file, write_folder
from tests.checkpoint.hub import NAME, sha1
from tests.oracle import F32


def test_only_one_copy_of_the_weights_is_fetched_and_no_code(hub, tmp_path):
    folder = hub.revisions["main"] = write_folder(tmp_path / "main", {"a": F32(1), "b": F32(2)}, sharded=True)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    for name in ("1_Pooling/config.json", "1_Pooling/pool.py", "onnx/config.json", "consolidated.safetensors", "a.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(name))
    assert dict(jaxq.load(NAME)) == {"a": 1, "b": 2}
    assert set(hub.downloads) == {each.name for each in folder.glob("model*")} | {
        "config.json",
        "modules.json",
        "1_Pooling/config.json",
    }
    hub.revisions["single"] = write_file(folder / "model.safetensors", {"c": F32(3)}).parent
    assert dict(jaxq.load(NAME, revision="single")) == {"c": 3}


def test_a_token_and_the_hubs_reasons(hub, tmp_path, monkeypatch):
    hub.token = "hf_mock"
    hub.revisions = {name: write_folder(tmp_path / name, {name: F32(1)}) for name in ("main", "v2", "v3")}
    for name, options, reason in [
        (NAME, {}, "gated repo.*accept the licence"),
        ("someone/mistyped", {}, "Repository Not Found"),
        (NAME, {"revision": "v9"}, "Invalid rev id: v9"),
    ]:
        with pytest.raises(jaxq.CheckpointError, match=f"{name} is not on disk.*{reason}"):
            jaxq.load(name, **options)
    assert list(jaxq.load(NAME, revision="v2", token="hf_mock")) == ["v2"]
    monkeypatch.setenv("HF_TOKEN", "hf_mock")
    assert list(jaxq.load(NAME, revision="v3")) == ["v3"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("config.json", {"text_config": {"quantization_config": files.quark("int8", "per_tensor")}}, "int8"),
        ("config.json", {"compression_config": {"quant_method": "gptq", "bits": 8}}, "8 bits"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}}, "W4A16_AWQ"),
    ],
)
def test_an_integer_dialect_is_refused_before_its_weights_are_fetched(file, content, message, hub, tmp_path):
    hub.revisions["main"] = write_folder(tmp_path / "main", {"m.qweight": F32(1)})
    (tmp_path / "main" / file).write_text(json.dumps(content))
    with pytest.raises(jaxq.CheckpointError, match=message):
        jaxq.load(NAME)
    assert set(hub.downloads) == {"config.json", file}


@pytest.mark.parametrize(("sharded", "revision"), [(False, None), (True, None), (False, sha1(b"main"))])
def test_offline_weights_and_a_config_are_enough(sharded, revision, hub, tmp_path, monkeypatch):
    hub.revisions["main"] = write_folder(tmp_path / "main", {"a": F32(1), "b": F32(2)}, sharded=sharded)
    (tmp_path / "main" / "LICENSE").write_text("free")
    huggingface_hub.snapshot_download(NAME, ignore_patterns="LICENSE")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    checkpoint = jaxq.load(NAME, revision=revision)
    assert dict(checkpoint) == {"a": 1, "b": 2}
    (checkpoint.folder / "config.json").unlink()
    with pytest.raises(jaxq.CheckpointError, match="cannot be fetched"):
        jaxq.load(NAME, revision=revision)
