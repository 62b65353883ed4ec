"""Checkpoints against other people's writers and readers, and `load_model`."""

import hashlib
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxq
import torch_bridge
from tests.bridge.support import assert_same, from_numpy, to_numpy
from tests.checkpoint import files
from tests.oracle import F32
from tests.support import normal, run_python
from torch_bridge.compat import dspark

pytestmark = [
    pytest.mark.unoptimized,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::UserWarning:(modelopt|transformers|compressed_tensors)"
    ),
]

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 96,
}
PROMPT = torch.tensor([[5, 9, 7, 1]])


def llama(**options):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options)).eval()


def save_quantized(model, folder, name, **options):
    tensors = {key: to_numpy(value) for key, value in model.named_parameters()}
    quantized = dict(jaxq.quantize_weights(tensors, name))
    jaxq.save(quantized, folder, config=model.config, **options)
    return quantized


@pytest.mark.parametrize("name", ["fp8_row", "mxfp4"])
def test_a_packed_model_is_exported(name, tmp_path):
    model = torch_bridge.quantize_model(llama(), name)
    jaxq.save(torch_bridge.export(model), tmp_path, config=model.config)
    torch.testing.assert_close(torch_bridge.load_model(tmp_path)(PROMPT).logits, model(PROMPT).logits)


def in_transformers(folder, config=None):
    config = config or transformers.CompressedTensorsConfig(dequantize=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def assert_same_weights(tensors, model):
    weights = {name: q for name, q in tensors.items() if isinstance(q, jaxq.QArray)}
    assert len(weights) == 7
    for name, q in weights.items():
        dtype = files.BF16 if q.format.codes_per_byte == 2 else F32  # compressed-tensors decodes FP4 to bf16.
        np.testing.assert_array_equal(
            np.asarray(jaxq.dequantize(q, dtype)).astype(F32), to_numpy(model.get_parameter(name).float())
        )


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4A16", "MXFP8A16", "W4A16"]
)
def test_files_written_by_compressed_tensors(preset, tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama().bfloat16() if preset == "W4A16" else llama()  # Its reader casts the scales to bf16.
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        arguments, weight = layer.quantization_scheme.weights, layer.weight.data
        down, across = (*layer.weight_scale.shape, 1)[:2]
        amax = weight.abs().view(down, len(weight) // down, across, -1).amax((1, 3)).view(layer.weight_scale.shape)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        layer.weight_scale.data = calculate_qparams(
            -amax, amax, arguments, getattr(layer, "weight_global_scale", None)
        )[0]
        for name, value in (("input_scale", 0.25), ("input_global_scale", 4)):
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    checkpoint = jaxq.load(tmp_path)
    assert_same_weights(checkpoint, in_transformers(tmp_path))
    assert checkpoint.get("model.layers.0.mlp.up_proj.input_scale") == (0.25 if preset in ("FP8", "NVFP4") else None)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_files_written_by_modelopt(name, tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = llama(architectures=["LlamaForCausalLM"]).bfloat16()
    mtq.quantize(model, getattr(mtq, f"{name.upper()}_DEFAULT_CFG"), lambda model: model(PROMPT))
    export_hf_checkpoint(model, export_dir=tmp_path)
    stored, checkpoint = safetensors.torch.load_file(tmp_path / "model.safetensors"), jaxq.load(tmp_path)
    assert (checkpoint.dialect, checkpoint.formats) == ("modelopt", (jaxq.get_format(name),))
    for module in (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")):
        q, codes, scales = checkpoint[f"{module}.weight"], stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
        if name == "fp8":
            want = codes.float() * scales
        else:
            factors = {"scale": scales, "double_scale": stored[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
            want = NVFP4QTensor(torch.Size(q.shape), torch.float32, codes).dequantize(torch.float32, **factors)
        np.testing.assert_array_equal(jaxq.dequantize(q, F32), want)
        assert_same(checkpoint[f"{module}.input_scale"], stored[f"{module}.input_scale"])


@pytest.mark.parametrize("name", ["fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.slow
def test_transformers_reads_our_compressed_tensors(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = llama(tie_word_embeddings=True, intermediate_size=192 if name == "fp8_128x128" else 256)
    saved = save_quantized(model, tmp_path, name, max_shard_bytes=10**5)
    assert_same_weights(saved, in_transformers(tmp_path))


@pytest.mark.parametrize("name", ["fp8_128x128", "fp8_32x32"])
def test_transformers_reads_our_block_fp8(name, tmp_path):
    pytest.importorskip("accelerate")
    saved = save_quantized(llama(), tmp_path, name, dialect="fp8")
    assert_same_weights(saved, in_transformers(tmp_path, transformers.FineGrainedFP8Config(dequantize=True)))


@pytest.mark.parametrize("name", ["fp8_row", "nvfp4"])
def test_load_model_keeps_weights_packed(name, device, tmp_path):
    model = llama(tie_word_embeddings=True, attention_bias=True)
    model.model.layers[0].self_attn.o_proj.bias.data.fill_(0.1)
    for key, q in save_quantized(model, tmp_path, name).items():
        if isinstance(q, jaxq.QArray):
            model.get_parameter(key).data = from_numpy(np.asarray(jaxq.dequantize(q)), "cpu")
    (tmp_path / "generation_config.json").write_text('\ufeff{"max_new_tokens": 3, "min_new_tokens": 3}')
    loaded = torch_bridge.load_model(tmp_path, device=device)
    assert sum(isinstance(each, torch_bridge.QuantizedLinear) for each in loaded.modules()) == 7
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded(PROMPT.to(device)).logits.cpu(), model(PROMPT).logits)
    assert loaded.generate(PROMPT.to(device)).shape == (1, 7)


def test_load_model_uses_static_activation_scales(device, tmp_path):
    model, name = llama().bfloat16(), "model.layers.0.mlp.up_proj"
    saved = save_quantized(model, tmp_path, "fp8")
    jaxq.save(saved | {f"{name}.input_scale": F32(2**-9)}, tmp_path)
    layer = torch_bridge.load_model(tmp_path, device=device, act_format="fp8").get_submodule(name)
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=device)
    assert_same(layer(x), layer(100 * x))  # Both saturate.
    exported = torch_bridge.export(layer)
    assert (set(exported), exported["input_scale"]) == ({"weight", "input_scale"}, 2**-9)


def test_gpt_oss_runs_packed_and_agrees_with_transformers(tmp_path, device):
    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        **SIZES, num_local_experts=4, num_experts_per_tok=2, num_key_value_heads=1, head_dim=16
    )
    tensors = {
        name: to_numpy(value) for name, value in transformers.GptOssForCausalLM(config).bfloat16().state_dict().items()
    }
    for name in [each for each in tensors if each.endswith("_proj")]:
        q = jaxq.quantize(16 * tensors.pop(name).swapaxes(1, 2), "mxfp4")  # So large that the clamps matter.
        tensors[f"{name}_bias"] = normal(q.shape[:2])
        tensors |= {f"{name}_blocks": q.codes.reshape(*q.scales.shape, 16), f"{name}_scales": q.scales.view(np.uint8)}
    files.write_file(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(
        json.dumps(config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    loaded = torch_bridge.load_model(tmp_path, dtype=torch.float32, device=device)
    assert loaded.model.layers[0].mlp.experts.gate_up.codes.dtype == torch.uint8
    want, tokens = in_transformers(tmp_path, transformers.Mxfp4Config(dequantize=True)).float(), torch.arange(9)[None]
    torch.testing.assert_close(loaded(tokens.to(device)).logits.cpu(), want(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 2}, r"lacks 'model\.layers\.1"),
        ({"intermediate_size": 64}, r"down_proj\.weight' has shape \(128, 256\)"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "never run"),
    ],
)
def test_load_model_refuses_a_config_that_does_not_fit(change, message, tmp_path):
    saved = save_quantized(model := llama(), tmp_path, "fp8")
    jaxq.save(saved, tmp_path, config=model.config.to_dict() | change)
    with pytest.raises(jaxq.CheckpointError, match=message):
        torch_bridge.load_model(tmp_path)


def test_what_torch_wrote_loads_in_a_process_without_torch(tmp_path):
    raw, path = torch.arange(8, dtype=torch.uint8).view(2, 4), tmp_path / "a.safetensors"
    dtypes = {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2}
    safetensors.torch.save_file({name: raw.clone().view(dtype) for name, dtype in dtypes.items()}, path)
    with safetensors.safe_open(path, "pt") as file:
        assert [file.get_slice(name).get_dtype() for name in dtypes] == list(dtypes)
        assert file.get_slice("F4").get_shape() == [2, 8]
    program = f"""
import sys
sys.modules["torch"] = None
import jaxq, numpy as np
for name, value in sorted(jaxq.load({str(path)!r}).items()):
    print(name, value.dtype, value.shape, np.asarray(value).tobytes().hex())
"""
    assert run_python(program, JAX_PLATFORMS="cpu").splitlines() == [
        "F4 uint8 (2, 4) 0001020304050607",
        "F8_E4M3 float8_e4m3fn (2, 4) 0001020304050607",
        "F8_E8M0 float8_e8m0fnu (2, 4) 0001020304050607",
    ]


def test_official_shards(tmp_path):
    tensors = files.v4_experts()[0] | {
        "gate": files.W.astype(files.BF16),
        "one": F32(1),
        "ids": np.arange(3),
        "absent": F32([1]),
    }
    files.write_folder(tmp_path, tensors, sharded=True)
    (tmp_path / "model-00006-of-00006.safetensors").unlink()
    digest = hashlib.sha256(tensors["gate"].tobytes()).hexdigest()
    shards = dspark.OfficialShards(
        tmp_path, {"tensors": [{"name": name, "sha256": digest} for name in ("gate", "m.scale")]}
    )
    for name in ("m.weight", "m.scale", "gate", "one"):
        assert_same(shards.get(name), tensors[name].view(np.uint8) if name.startswith("m.") else tensors[name])
    assert shards.info("m.weight") == {"dtype": "I8", "shape": [192, 160], "data_offsets": [0, 192 * 160]}
    assert shards.raw("m.scale") == tensors["m.scale"].tobytes()
    shards.verify("gate")
    dspark.OfficialShards(tmp_path).verify("m.scale")
    for call, name, error in (
        (shards.verify, "m.scale", RuntimeError),
        (shards.get, "ids", ValueError),
        (shards.get, "other", KeyError),
    ):
        with pytest.raises(error, match=name):
            call(name)
    assert (dspark.LoadStats().bytes_read, dspark.LoadStats().peak_alloc) == (0, {})
