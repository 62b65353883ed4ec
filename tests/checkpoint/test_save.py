"""`jaxq.save` and `jaxq.quantize_weights`."""

import dataclasses
import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jaxq
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import contents
from tests.oracle import E4M3, F32
from tests.support import assert_same_bits, assert_same_parts, normal

W = normal((160, 256))


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        *(
            (name, "compressed-tensors")
            for name in ("fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
        ),
        *((name, "fp8") for name in ("fp8_128x128", "fp8_32x32")),
    ],
)
def test_round_trip(name, dialect, tmp_path):
    q = jaxq.quantize(W, name)
    tensors = {"m.input_scale": F32(0.25), "m.weight": q, "embed.weight": W.T, "step": np.int32(3)}
    jaxq.save(tensors, tmp_path, dialect=dialect, config={"model_type": "x", "quantization_config": {"old": 1}})
    loaded = jaxq.load(tmp_path)
    assert (loaded.dialect, loaded.model_config, set(loaded)) == (dialect, {"model_type": "x"}, set(tensors))
    assert_same_bits(loaded["m.weight"].codes, q.codes)
    np.testing.assert_allclose(jaxq.dequantize(loaded["m.weight"], F32), oracle.decode(q), rtol=3e-7)
    for plain in ("m.input_scale", "embed.weight", "step"):
        assert_same_bits(loaded[plain], tensors[plain])


def test_shards_and_their_index(tmp_path):
    tensors = {f"{index}.weight": jaxq.quantize(W, "mxfp4" if index else "fp8") for index in range(5)}
    jaxq.save(tensors, tmp_path, max_shard_bytes=50_000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(q.nbytes for q in tensors.values())
    assert sorted(set(index["weight_map"].values())) == [
        f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)
    ]
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    for name, q in jaxq.load(tmp_path).items():
        assert_same_parts(q, tensors[name])


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    jaxq.save({"a": W, "b": W}, tmp_path, config={"model_type": "x"}, max_shard_bytes=1)
    (tmp_path / "notes.txt").write_text("mine")
    jaxq.save(jaxq.load(tmp_path), tmp_path)
    assert set(contents(tmp_path)) == {"config.json", "model.safetensors", "notes.txt"}
    assert jaxq.load(tmp_path).config == {"model_type": "x"}
    assert_same_bits(jaxq.load(tmp_path)["b"], W)


def test_the_safetensors_library_reads_every_type_and_layout(tmp_path):
    grid = np.arange(24).reshape(4, 6)
    tensors = {
        **{name: grid[:1, :3].astype(name) for name in ("?", "u1", "i2", "f2", "u4", "f4", "i8", "f8", "c8")},
        **{"columns": grid.T, "strided": grid[::2, ::3], "empty": grid[:0], "é\n": np.array(1.5, F32)},
    }
    jaxq.save(tensors | {"big-endian": grid.astype(">i4")}, tmp_path)
    loaded = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    jax.tree.map(assert_same_bits, loaded, tensors | {"big-endian": grid.astype("<i4")})
    assert all(each.start % each.dtype.itemsize == 0 for each in jaxq.Shards(tmp_path).values())


@pytest.mark.parametrize("dialect", ["modelopt nvfp4", "compressed nvfp4", "mistral", "mistral for transformers"])
def test_static_scales_outlast_a_load_and_a_save(dialect, tmp_path):
    tensors, settings, values = files.DIALECTS[dialect]()
    cache = {"attention.k_proj.k_scale": F32(2), "attention.v_proj.v_scale": F32(3)}
    first = jaxq.load(files.write_folder(tmp_path / "first", tensors | cache, settings))
    jaxq.save(first, tmp_path / "second", config=first.config)
    second = jaxq.load(tmp_path / "second")
    np.testing.assert_allclose(jaxq.dequantize(second["m.weight"], F32), values, rtol=3e-7)
    scales = {"m.input_scale": 0.25, "attention.k_scale": 2, "attention.v_scale": 3} | cache
    assert {name: value.item() for name, value in second.items() if name != "m.weight"} == scales
    written = second.config["quantization_config"]
    assert written["config_groups"]["group_0"]["input_activations"]["dynamic"] in (False, "local")
    jaxq.save(second, tmp_path / "third", config={})
    assert jaxq.load(tmp_path / "third").config["quantization_config"] == written
    assert written["kv_cache_scheme"].items() >= {"type": "float", "num_bits": 8, "strategy": "tensor"}.items()


def test_a_cache_keeps_its_own_scheme_even_without_quantized_weights(tmp_path):
    scheme = {"type": "int", "num_bits": 8, "strategy": "attn_head", "symmetric": True, "dynamic": False}
    tensors = {"m.weight": W, "attention.k_scale": normal((4, 1, 1)), "attention.v_scale": normal((4, 1, 1))}
    jaxq.save(tensors, tmp_path, config={"quantization_config": {"kv_cache_scheme": scheme}})
    assert jaxq.load(tmp_path).config["quantization_config"]["kv_cache_scheme"] == scheme
    jaxq.save(tensors, tmp_path, config={})  # Some models have parameters of those names.
    assert jaxq.load(tmp_path).config == {}


def test_quantize_weights_shares_global_scales_and_leaves_what_it_should():
    names = [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.gate",
        "embed_tokens",
        "lm_head",
    ]
    tensors = {f"0.{name}.weight": normal((8, 32), F32, seed) * (seed + 1) for seed, name in enumerate(names)}
    quantized = jaxq.quantize_weights(tensors | {"ragged.weight": normal((8, 24)), "norm.weight": normal(32)}, "nvfp4")
    assert [name for name, value in quantized.items() if isinstance(value, jaxq.QArray)] == list(tensors)[:6]
    for group in (list(tensors)[:3], list(tensors)[3:4], list(tensors)[4:6]):
        shared = oracle.quantize(np.concatenate([tensors[name] for name in group]), "nvfp4").global_scale
        for name in group:
            assert_same_parts(quantized[name], oracle.quantize(tensors[name], "nvfp4", scale=shared))


def test_fused_projections_get_one_global_scale_without_changing(tmp_path):
    gate = jaxq.quantize(W, "nvfp4", scale=1.0)
    tensors = {
        "gate_proj.weight": gate,
        "up_proj.weight": dataclasses.replace(gate, global_scale=2 * gate.global_scale),
    }
    jaxq.save(tensors, tmp_path)
    gate, up = jaxq.load(tmp_path).values()
    assert gate.global_scale == up.global_scale
    assert_same_bits(jaxq.dequantize(up), jaxq.dequantize(tensors["up_proj.weight"]))
    assert_same_bits(jaxq.dequantize(up), 2 * jaxq.dequantize(gate))


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (lambda: {"m.weight": jaxq.quantize(W, "fp8_e5m2")}, {}, "m.weight is fp8_e5m2.*holds only"),
        (lambda: {"m.weight": jaxq.quantize(W, "mxfp4")}, {"dialect": "fp8"}, "square blocks"),
        (lambda: {"m.weight": jaxq.quantize(W[:, :40], "mxfp4")}, {}, "whole groups of 32"),
        (lambda: {"m": jaxq.quantize(W, "fp8")}, {}, "<module>.weight"),
        (lambda: {"m.weight": jaxq.quantize(W * np.nan, "fp8")}, {}, "not finite"),
        (lambda: {"m.weight": jaxq.quantize(W, "fp8"), "m.weight_scale": F32(1)}, {}, "stored as m.weight_scale"),
        (lambda: {"m.weight": jaxq.quantize(W, "fp8"), "n.weight": W.astype(E4M3)}, {}, "without a scale"),
        (
            lambda: {
                f"{name}_proj.weight": jaxq.quantize(W, "nvfp4", scale=s) for name, s in (("q", 0.01), ("k", 0.013))
            },
            {},
            "quantize_weights",
        ),
        (lambda: {"m": [1.0]}, {}, "m is a list"),
        (lambda: [W], {}, "tensors is a list"),
        (dict, {"dialect": "gptq"}, "unknown dialect"),
        (lambda: {"m": W.astype(ml_dtypes.float8_e4m3fnuz)}, {}, "m is float8_e4m3fnuz"),
        (lambda: {"m": W.astype(ml_dtypes.float4_e2m1fn)}, {}, "m is float4_e2m1fn"),
        (lambda: {"m": np.array(["text"])}, {}, "m is <U4"),
        (lambda: {"__metadata__": W}, {}, "cannot be called __metadata__"),
        (lambda: {0: W}, {}, "names must be strings"),
        (lambda: {"m.weight": W, "m.weight_scale": F32(1)}, {}, "would not load again: model.safetensors: 'm.weight"),
        (lambda: {"m.weight": jaxq.quantize(W, "fp8"), "n.input_scale": W}, {}, "not load again.*'n.input_scale'"),
        (dict, {"max_shard_bytes": "5GB"}, "pass a number of bytes"),
        (dict, {"config": "config.json"}, "config is a str"),
        (dict, {"companions": ["old/model.safetensors"]}, "taken for the new weights"),
    ],
)
def test_a_refused_save_leaves_nothing(tensors, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxq.save(tensors(), tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_format_of_ones_own_for_activations_comes_back(tmp_path):
    own = jaxq.Format("mx_e3m0", jaxq.SmallFloat(3, 0), (1, 32), ml_dtypes.float8_e8m0fnu, "rceil")
    jaxq.save(jaxq.quantize_weights({"m.weight": W}, "fp8", act_format=own), tmp_path)
    assert jaxq.load(tmp_path).notes.act_formats == {"m": own}


def test_encode_gives_what_save_writes_for_an_exported_stack(tmp_path):
    tensors = jaxq.Notes(is_trained=True).on({"m.weight": jaxq.quantize(W.reshape(2, 80, 256), "mxfp4")})
    jaxq.save(tensors, tmp_path)
    (stored, settings), shards = jaxq.encode(tensors), jaxq.Shards(tmp_path)
    assert (set(stored), settings) == (set(shards), jaxq.load(tmp_path).config["quantization_config"])
    assert_same_bits(stored["m.1.weight_packed"], shards["m.1.weight_packed"].read())


def test_can_save_takes_a_name():
    assert [jaxq.can_save("nvfp4", (8, 32)), jaxq.can_save("nvfp4", (8, 24))] == [True, False]


def test_quantize_weights_takes_jax_arrays():
    q = jaxq.quantize_weights({"m.weight": jax.numpy.asarray(W)}, "fp8")["m.weight"]
    assert_same_parts(q, jaxq.quantize(W, "fp8"))
