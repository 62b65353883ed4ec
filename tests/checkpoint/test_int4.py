"""compressed-tensors' INT4 and GPTQ, in files that are packed here from their descriptions."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxq
from jaxq.checkpoint.opening import open_checkpoint
from tests.oracle import BF16, F16, F32
from tests.support import assert_same_bits

pytestmark = pytest.mark.unoptimized

N, K = 16, 256
CODES = np.random.default_rng(0).integers(-8, 8, (N, K))


def words(nibbles):
    return (nibbles.reshape(len(nibbles), -1, 8) << np.arange(0, 32, 4)).sum(-1).astype(np.uint32).view(np.int32)


def scales_for(group, dtype):
    return np.random.default_rng(1).uniform(0.01, 0.1, (N, K // group)).astype(dtype)


def compressed(group, dtype=BF16, **changes):
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": group} | changes
    parts = {"packed": words(CODES + 8), "scale": scales_for(group, dtype), "shape": np.array([N, K])}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    return {f"proj.weight_{name}": each for name, each in parts.items()}, settings


def gptq(group, zero=7, order=None, **changes):
    parts = {
        "qweight": words(CODES + 8).T,
        "scales": scales_for(group, F16).T,
        "qzeros": words(np.full((K // group, N), zero)),
        "g_idx": np.int32(np.arange(K) // group if order is None else order),
    }
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False} | changes
    return {f"proj.{name}": np.ascontiguousarray(each) for name, each in parts.items()}, settings


def written(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"text_config": {"quantization_config": settings}}))
    return folder


@pytest.mark.parametrize(
    ("file", "group", "dtype", "name"),
    [
        (compressed(32), 32, BF16, "int4_1x32"),
        (compressed(128, F16, actorder="weight"), 128, F16, "int4_1x128_f16"),
        (compressed(K, strategy="channel", group_size=None), K, BF16, "int4_1x128"),
        ((compressed(128)[0], None), 128, BF16, "int4_1x128"),
        (gptq(128), 128, F16, "int4_1x128_f16"),
        (gptq(32, 8, checkpoint_format="gptq_v2"), 32, F16, "int4_1x32_f16"),
        (gptq(K, group_size=-1, desc_act=True), K, F16, "int4_1x128_f16"),
    ],
)
def test_reading_and_writing_again(file, group, dtype, name, tmp_path):
    want = (CODES * scales_for(group, dtype).astype(F32).repeat(group, 1)).astype(F32)
    folder = written(tmp_path, *file)
    [q] = (tensors := dict(pickle.loads(pickle.dumps(jaxq.load(folder))))).values()
    assert (list(tensors), q.format.name) == (["proj.weight"], name)
    assert_same_bits(jaxq.dequantize(q, F32), want)
    window = open_checkpoint(folder).entries["proj.weight"].read((4, 9), (128, 256))
    assert_same_bits(jaxq.dequantize(window, F32), want[4:9, 128:])
    jaxq.save(tensors, tmp_path / "again")
    assert_same_bits(load_file(tmp_path / "again/model.safetensors")["proj.weight_packed"], words(CODES + 8))
    assert_same_bits(jaxq.dequantize(jaxq.load(tmp_path / "again")["proj.weight"], F32), want)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (compressed(32, symmetric=False), "zero points"),
        (compressed(32, actorder="group"), "column order"),
        (compressed(32, num_bits=8), "8-bit int"),
        ((compressed(32)[0] | {"proj.weight_shape": np.array([N, K // 2])}, None), "weight_shape"),
        ((compressed(32)[0] | {"proj.weight_zero_point": words(np.ones((2, 64), int))}, None), "weight_zero_point"),
        (gptq(32, sym=False), "zero points"),
        (gptq(32, zero=8), "zero points"),
        (gptq(32, desc_act=True), "column order"),
        (gptq(32, order=np.arange(K) % 8), "column order"),
        (gptq(32, bits=3), "3 bits"),
    ],
)
def test_what_is_refused_is_named(file, cause, tmp_path):
    with pytest.raises(jaxq.CheckpointError, match=cause):
        dict(jaxq.load(written(tmp_path, *file)))


def test_converting_an_old_gptq_folder_keeps_its_codes(jaxq_command, tmp_path):
    (source := tmp_path / "source").mkdir()
    tensors, settings = gptq(32)
    del settings["quant_method"]
    (written(source, tensors, None) / "quantize_config.json").write_text(json.dumps(settings))
    assert jaxq_command("convert", source, tmp_path / "out", "--format", "int4_1x32")[0] == 0
    again = load_file(tmp_path / "out/model.safetensors")
    assert_same_bits(again["proj.weight_packed"], words(CODES + 8))
    assert_same_bits(again["proj.weight_scale"], scales_for(32, F16))
    assert not (tmp_path / "out/quantize_config.json").exists()
