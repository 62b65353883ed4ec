"""`jaxq.load`."""

import json
import os
import pathlib

import jax
import numpy as np
import pytest

import jaxq
from tests.checkpoint import files
from tests.checkpoint.files import DIALECTS, E8M0, write_file, write_folder
from tests.oracle import BF16, E4M3, F32
from tests.support import assert_same_bits, normal, run_python


def values(q):
    return jaxq.dequantize(q, F32)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_as_a_file_a_folder_and_shards(dialect, tmp_path):
    tensors, settings, want = DIALECTS[dialect]()
    tensors |= {"norm.weight": normal(8), "norm.scale": normal(8), "m.k_scale": F32(2)}
    paths = [
        write_file(tmp_path / "lone.safetensors", tensors),
        write_folder(tmp_path / "one", tensors, settings),
        write_folder(tmp_path / "many", tensors, settings, sharded=True),
    ]
    for checkpoint in map(jaxq.load, paths):
        assert set(checkpoint) - {"m.input_scale"} == {"m.weight", "norm.weight", "norm.scale", "m.k_scale"}
        assert checkpoint.entries["m.weight"].shape == want.shape
        assert_same_bits(values(checkpoint["m.weight"]), want)
        assert_same_bits(checkpoint["norm.scale"], tensors["norm.scale"])
        if any("input" in name or "act" in name for name in tensors):
            assert_same_bits(checkpoint["m.input_scale"], F32(0.25))


def test_plain_tensors_keep_their_bytes_in_a_process_without_torch(tmp_path):
    raw = np.arange(8, dtype=np.uint8).reshape(2, 4)
    tensors = {"e4m3": raw.view(E4M3), "empty": raw[:0], "e8m0": raw.view(E8M0), "fp4": raw, "ids": np.array([2**40])}
    program = f"""
import sys, jaxq, numpy as np
for name, value in jaxq.load({str(write_file(tmp_path / "a.safetensors", tensors, ["fp4"]))!r}).items():
    print(name, value.dtype, value.shape, np.asarray(value).tobytes().hex())
print("torch" in sys.modules)
"""
    lines = run_python(program).splitlines()
    assert sorted(lines[:-1]) == sorted(
        f"{name} {each.dtype} {each.shape} {each.tobytes().hex()}" for name, each in tensors.items()
    )
    assert lines[-1] == "False"


def test_fp4_experts_stored_as_f4(tmp_path):
    tensors, _, want = files.v4_experts()
    assert_same_bits(values(jaxq.load(write_file(tmp_path / "a.safetensors", tensors, ["m.weight"]))["m.weight"]), want)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, open_file = [], pathlib.Path.open

    def counting(path, *args, **kwargs):
        file = open_file(path, *args, **kwargs)
        if kwargs.get("buffering") == 0:
            readinto = file.readinto
            file.readinto = lambda buffer: counts.append(readinto(buffer)) or counts[-1]
        return file

    monkeypatch.setattr(pathlib.Path, "open", counting)
    return counts


@pytest.mark.parametrize(
    "dialect",
    ["deepseek v3", "deepseek v4 experts", "fp8 per tensor", "gpt-oss, hub", "modelopt nvfp4", "modelopt blocks"],
)
def test_a_window_reads_only_its_bytes(dialect, tmp_path, bytes_read):
    tensors, settings, want = DIALECTS[dialect]()
    checkpoint = jaxq.load(write_folder(tmp_path, tensors, settings))
    assert "m.weight" in checkpoint
    assert not bytes_read
    rows = slice(32, 64) if want.ndim == 3 else slice(128, None)
    for window in ((rows, slice(None)), (slice(None), slice(128, 256)), (rows, slice(256, 320))):
        bytes_read.clear()
        q = checkpoint.window("m.weight", *window)
        assert sum(bytes_read) == q.nbytes
        assert_same_bits(values(q), want[(..., *window)])


def test_a_tensor_large_enough_for_several_threads(tmp_path):
    large = normal((2, 1031, 4543))
    checkpoint = jaxq.load(write_folder(tmp_path, {"before": normal(3), "large": large}))
    assert_same_bits(checkpoint["large"], large)
    assert_same_bits(jaxq.Shards(tmp_path)["large"].mapped(), large)
    assert_same_bits(checkpoint.window("large", rows=(7, 1000)), large[:, 7:1000])


def test_windows_of_plain_tensors_and_bad_windows(tmp_path):
    tensors = {
        "m.weight": np.ones((384, 128), E4M3),
        "m.weight_scale_inv": F32([[1], [2], [4]]),
        "bias": normal(9),
        "table": normal((5, 7)),
    }
    checkpoint = jaxq.load(write_folder(tmp_path, tensors))
    assert_same_bits(checkpoint.window("table", (1, 3), (2, 7)), tensors["table"][1:3, 2:])
    assert_same_bits(checkpoint.window("bias", columns=(2, 4)), tensors["bias"][2:4])
    with pytest.raises(ValueError, match=r"multiples of 128.*equal shards: 1, 3$"):
        checkpoint.window("m.weight", rows=(192, 384))
    with pytest.raises(ValueError, match="within the 384"):
        checkpoint.window("m.weight", rows=(0, 512))
    with pytest.raises(ValueError, match="no rows"):
        checkpoint.window("bias", rows=(0, 1))


def test_the_block_size_comes_from_the_config(tmp_path):
    tensors, settings, want = files.block_fp8(96)
    assert_same_bits(values(jaxq.load(write_folder(tmp_path, tensors, settings))["m.weight"]), want)
    with pytest.raises(jaxq.CheckpointError, match="has shape"):
        jaxq.load(write_folder(tmp_path, tensors, settings | {"weight_block_size": [128, 128]}))


def test_json_as_people_save_it(tmp_path):
    tensors, settings, want = files.block_fp8()
    write_folder(tmp_path, tensors, settings | {"comment": "é"}, sharded=True)
    for encoding in ("utf-8-sig", "utf-16"):
        for file in tmp_path.glob("*.json"):
            text = json.dumps(json.loads(file.read_bytes()) | {"extra": 1}, indent=1, ensure_ascii=False)
            file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert_same_bits(values(jaxq.load(tmp_path)["m.weight"]), want)


def test_modelopts_own_config_file(tmp_path):
    write_folder(tmp_path, files.modelopt_nvfp4()[0])
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(jaxq.CheckpointError, match=r"hf_quant_config\.json.*W4A8_AWQ"):
        jaxq.load(tmp_path)


def spoiled(value, byte):
    value = np.array(value)
    value.reshape(-1).view(np.uint8)[: value.itemsize] = byte
    return value


@pytest.mark.parametrize(
    ("dialect", "name", "change", "message"),
    [
        ("deepseek v3", "m.weight_scale_inv", None, "'m.weight' holds .* scale is missing"),
        ("deepseek v3", "m.weight", None, "'m.weight_scale_inv' is part of"),
        ("deepseek v3", "m.weight_scale_inv", np.transpose, r"'m.weight_scale_inv' has shape \(3, 2\)"),
        ("deepseek v3", "m.weight_scale_inv", lambda s: spoiled(s, 0xFF), "'m.weight_scale_inv' holds 1 scale.* NaN"),
        ("deepseek v3", "m.weight", lambda w: w.astype(BF16), "'m.weight_scale_inv' is part of"),
        ("deepseek v4.1", "m.scale", lambda s: spoiled(s, 0xFF), "'m.scale' holds 1 scale"),
        ("deepseek v4.1", "m.weight", None, "'m.scale' is part of"),
        ("deepseek v4 experts", "m.scale", None, "'m.weight' holds int8 codes"),
        ("deepseek v4 experts", "m.scale", lambda s: s.astype(F32), "'m.weight' is int8, with float32 scales"),
        ("gpt-oss, hub", "m_scales", None, "without 'm_scales'"),
        ("gpt-oss, openai", "m_weight.blocks", None, "'m_weight.scales' is part of"),
        ("modelopt nvfp4", "m.weight_scale_2", None, "without 'm.weight_scale_2'"),
        ("modelopt nvfp4", "m.weight_scale_2", lambda s: F32(np.nan), "'m.weight_scale_2' is nan"),
        ("modelopt nvfp4", "m.weight_scale", lambda s: spoiled(s, 0x7F), "'m.weight_scale' holds 1 scale"),
        ("modelopt nvfp4", "m.input_scale", lambda s: F32([1, 2]), "'m.input_scale' is float32"),
        ("compressed nvfp4", "m.weight_global_scale", np.zeros_like, "'m.weight_global_scale' is 0"),
        ("compressed nvfp4", "m.weight_scale", None, "without 'm.weight_scale'"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(dialect, name, change, message, tmp_path):
    tensors, settings, _ = DIALECTS[dialect]()
    value = tensors.pop(name)
    write_folder(tmp_path, tensors | ({name: change(value)} if change else {}), settings)
    with pytest.raises(jaxq.CheckpointError, match=rf"model\.safetensors: .*{message}"):
        dict(jaxq.load(tmp_path))


INT8 = {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 8}}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "unknown quantization method 'awq'"),
        ({"bits": 4}, "unknown quantization method None"),
        ({"quant_method": "compressed-tensors", **INT8}, "8-bit int"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotated"),
        ({"quant_method": "fp8", "weight_block_size": "large"}, "malformed"),
        ({"quant_method": "fp8", "moe_quant_algo": "INT8"}, "moe_quant_algo 'INT8'"),
        (files.MIXED | {"quantized_layers": {"m": {"quant_algo": "W4A16_AWQ"}}}, "W4A16_AWQ"),
        (files.quark("uint4", "per_group", group_size=128), "uint4 weights"),
        (files.quark("fp4", "per_group", group_size=16, scale_format="e5m3"), "e5m3 scales"),
        (files.quark("fp8_e4m3", "per_channel", ch_axis=1), "along axis 1"),
        (files.QUARK_MXFP4 | {"layer_quant_config": {"*": {"weight": [{}, {}]}}}, "two stages"),
        (files.QUARK_MXFP4 | {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "Int4WeightOnlyConfig"}}}, "Int4Weight"),
        ("fp8", "malformed"),
    ],
)
def test_a_bad_config_is_named(settings, message, tmp_path):
    with pytest.raises(jaxq.CheckpointError, match=rf"config\.json.*{message}"):
        jaxq.load(write_folder(tmp_path, files.block_fp8()[0], settings))


FIRST, INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"


def dangle(file):
    file.unlink()
    file.symlink_to(file.with_name("gone"))


def point_at(file):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"m.weight": file}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: (folder / FIRST).write_bytes((folder / FIRST).read_bytes()[:-1]),
            f"{FIRST} is truncated.*within 'm.weight'",
        ),
        (lambda folder: (folder / FIRST).write_text("version https://git-lfs"), f"{FIRST} is truncated, or is not"),
        (lambda folder: (folder / FIRST).unlink(), f"{FIRST} is missing.*'m.weight'"),
        (lambda folder: (folder / INDEX).unlink(), "may be incomplete"),
        (lambda folder: (folder / INDEX).write_text("{"), f"{INDEX} as JSON"),
        (lambda folder: dangle(folder / "config.json"), "config.json is a link to .*gone, which is missing"),
        (lambda folder: dangle(folder / FIRST), f"{FIRST} is a link"),
        (point_at("model-00002-of-00002.safetensors"), "00002.safetensors lacks 'm.weight'"),
        (point_at(f"../{FIRST}"), "'m.weight'.*outside its folder"),
        (point_at(f"/{FIRST}"), "'m.weight'.*outside its folder"),
        (lambda folder: [file.rename(file.with_suffix(".bin")) for file in list(folder.glob("model*"))], "never read"),
    ],
)
def test_a_damaged_folder(damage, message, tmp_path):
    damage(write_folder(tmp_path, *files.block_fp8()[:2], sharded=True))
    with pytest.raises(jaxq.CheckpointError, match=message):
        jaxq.load(tmp_path)


def test_what_the_index_omits_is_kept(tmp_path):
    tensors = {name: normal(4, seed=seed) for seed, name in enumerate("abc")}
    write_file(tmp_path / FIRST, {"a": tensors["a"], "b": tensors["b"]})
    second = write_file(tmp_path / "model-00002-of-00002.safetensors", {"c": tensors["c"], "a": normal(9)})
    write_file(tmp_path / "model-00001-of-00007.safetensors", {"of another save": normal(4)})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": FIRST}}))
    jax.tree.map(assert_same_bits, dict(jaxq.load(tmp_path)), tensors)
    write_file(second, {"b": normal(9)})
    with pytest.raises(jaxq.CheckpointError, match=f"'b' is in {FIRST} too"):
        jaxq.load(tmp_path)


def test_an_index_that_adds_a_file_to_the_single_one(tmp_path):
    write_file(write_folder(tmp_path, {"a": normal(4)}) / "mtp.safetensors", {"b": normal(4)})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "model.safetensors", "b": "mtp.safetensors"}}))
    assert list(jaxq.load(tmp_path)) == ["a", "b"]


def test_mapped_arrays_use_the_files_pages_and_outlive_a_save(tmp_path):
    tensors = {"odd": normal(3), "m.weight": jaxq.quantize(files.W, "nvfp4"), **{str(n): normal(64) for n in range(50)}}
    jaxq.save(tensors, tmp_path)
    checkpoint, descriptors = jaxq.load(tmp_path, mmap=True), len(os.listdir("/dev/fd"))
    with jax.default_device("cpu"):
        mapped, copied = dict(checkpoint), jaxq.load(tmp_path)["m.weight"]
    pages = jaxq.Shards(tmp_path)["m.weight_packed"].mapped().ctypes.data
    assert mapped["m.weight"].codes.unsafe_buffer_pointer() == pages != copied.codes.unsafe_buffer_pointer()
    assert len(os.listdir("/dev/fd")) <= descriptors + 1
    jaxq.save({"other": normal(4)}, tmp_path)
    assert_same_bits(mapped["m.weight"].codes, tensors["m.weight"].codes)
    assert_same_bits(mapped["odd"], tensors["odd"])


def test_a_file_that_changes_after_it_was_opened(tmp_path):
    checkpoint = jaxq.load(write_folder(tmp_path, {"a": normal(4), "b": normal(4)}))
    write_folder(tmp_path, {"b": normal(40), "a": normal(4)})
    with pytest.raises(jaxq.CheckpointError, match="has changed"):
        checkpoint["a"]
