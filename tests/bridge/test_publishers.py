"""The dialects that jaxq only reads, against their publishers' code."""

import inspect
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxq
import torch_bridge
from tests.bridge import test_checkpoints
from tests.bridge.support import to_numpy
from tests.bridge.test_checkpoints import PROMPT, SIZES, assert_same_weights, in_transformers, llama, save_quantized
from tests.checkpoint import files
from tests.checkpoint.hub import NAME
from tests.oracle import BF16, F32

pytestmark = test_checkpoints.pytestmark


def assert_values(q, want):
    np.testing.assert_array_equal(jaxq.dequantize(q, F32), want.detach().float())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_llama_4_written_by_modelopt(name, tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    torch.manual_seed(0)
    sizes = SIZES | {"intermediate_size": 64, "intermediate_size_mlp": 64, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.Llama4TextConfig(**sizes, num_local_experts=4, architectures=["Llama4ForCausalLM"])
    model = transformers.Llama4ForCausalLM(config).bfloat16()
    originals = {key: to_numpy(value.float()) for key, value in model.state_dict().items() if key.endswith("_proj")}
    mtq.quantize(model, getattr(mtq, f"{name.upper()}_DEFAULT_CFG"), lambda model: model(PROMPT))
    export_hf_checkpoint(model, export_dir=tmp_path)

    checkpoint = jaxq.load(tmp_path)
    loaded = torch_bridge.load_model(tmp_path, dtype=torch.float32)
    assert len(originals) == 2
    for key, original in originals.items():  # gate_up_proj is square, so its shape cannot show a missed transpose.
        assert checkpoint[f"{key}.input_scale"] > 0
        module, _, stack = key.rpartition(".")
        values = to_numpy(getattr(loaded.get_submodule(module).decoded(), stack))
        error = np.linalg.norm(values - original) / np.linalg.norm(original)
        assert error < {"fp8": 0.03, "nvfp4": 0.1}[name]


@pytest.mark.slow
def test_modelopts_cache_scales_reach_transformers_through_a_save(tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = llama(architectures=["LlamaForCausalLM"]).bfloat16()
    recipe = mtq.utils.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
    mtq.quantize(model, recipe, lambda model: model(PROMPT))
    export_hf_checkpoint(model, export_dir=tmp_path / "first")
    first = jaxq.load(tmp_path / "first")
    jaxq.save(first, tmp_path / "second", config=first.config)
    read = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second", dtype=torch.float32)
    attention, prefix = read.model.layers[0].self_attn, "model.layers.0.self_attn"
    assert attention.k_scale.item() == first[f"{prefix}.k_proj.k_scale"]
    assert attention.v_scale.item() == first[f"{prefix}.v_proj.v_scale"]
    assert attention.q_proj.input_scale.item() == first[f"{prefix}.q_proj.input_scale"]
    torch.testing.assert_close(read(PROMPT).logits, llama()(PROMPT).logits, atol=0.1, rtol=0)


@pytest.mark.parametrize("granularity", ["PerTensor", "PerRow"])
def test_written_by_torchao(granularity, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    llama().save_pretrained(tmp_path / "wide")
    scheme = torchao.Float8WeightOnlyConfig(granularity=getattr(torchao, granularity)())
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "wide", quantization_config=transformers.TorchAoConfig(scheme)
    )
    model.save_pretrained(tmp_path / "fp8", max_shard_size=10**5)
    checkpoint = jaxq.load(tmp_path / "fp8")
    assert set(checkpoint) == set(model.state_dict())
    weights = [name for name, entry in checkpoint.entries.items() if entry.format]
    assert len(weights) == 7
    for name in weights:
        assert_values(checkpoint[name], model.get_parameter(name).dequantize())


@pytest.mark.parametrize(("method", "name"), [("fp8", "fp8_128x128"), ("mxfp8", "mxfp8")])
def test_stacked_experts_as_transformers_keeps_and_decodes_them(method, name, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, FP8Experts

    block = jaxq.get_format(name).block
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    tensors = FP8Experts(config, block, "static", "ue8m0" if method == "mxfp8" else "float").state_dict()
    for key, value in tensors.items():
        value.copy_(2.0 ** torch.randint(-9, 0, value.shape) if "scale" in key else torch.randn(value.shape))
    settings = {"quant_method": method, "weight_block_size": block}
    stored = {f"experts.{key}": value for key, value in tensors.items()}
    safetensors.torch.save_file(stored, files.write_folder(tmp_path, {}, settings) / "model.safetensors")
    experts = jaxq.load_experts(jaxq.load(tmp_path), "experts")
    gate_up, down = (
        Fp8Dequantize(None)._dequantize_one(tensors[key], tensors[f"{key}_scale_inv"], torch.float32)
        for key in ("gate_up_proj", "down_proj")
    )
    for got, want in zip((experts.gate, experts.up, experts.down), (*gate_up.chunk(2, 1), down), strict=True):
        assert_values(got, want)


@pytest.mark.parametrize("scale", ["scale", "qscale_weight"])
def test_deepseek_v4s_and_mistrals_scale_names_as_transformers_reads_them(scale, tmp_path):
    pytest.importorskip("accelerate")
    if scale not in inspect.getsource(pytest.importorskip("transformers.quantizers.quantizer_finegrained_fp8")):
        pytest.skip("this transformers does not know the name")
    save_quantized(llama(), tmp_path, "fp8_128x128", dialect="fp8")
    stored = safetensors.torch.load((file := tmp_path / "model.safetensors").read_bytes())
    safetensors.torch.save_file({key.replace("weight_scale_inv", scale): each for key, each in stored.items()}, file)
    read = in_transformers(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))
    assert_same_weights(jaxq.load(tmp_path), read)


def test_fbgemm_as_transformers_keeps_it(tmp_path):
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear

    tensors = FbgemmFp8Linear(64, 64, bias=True).state_dict(prefix="m.")
    for value in tensors.values():
        value.copy_(torch.rand(value.shape))
    folder = files.write_folder(tmp_path, {}, transformers.FbgemmFp8Config().to_dict())
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    checkpoint = jaxq.load(folder)
    assert set(checkpoint) == {"m.weight", "m.bias"}
    assert_values(checkpoint["m.weight"], tensors["m.weight"].float() * tensors["m.weight_scale"])


def test_mistrals_activation_scale_from_a_gated_revision(hub, tmp_path):
    model, name, tensors = llama(), "model.layers.0.mlp.up_proj", {}
    for key, value in save_quantized(model, folder := tmp_path / "v2", "fp8").items():
        is_packed = isinstance(value, jaxq.QArray)
        tensors |= {key: value.codes, f"{key}_scale_inv": value.scales.squeeze()} if is_packed else {key: value}
    files.write_file(folder / "model.safetensors", tensors | {f"{name}.activation_scale": np.array(2**-9, BF16)})
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    hub.token, hub.revisions["v2"] = "hf_mock", folder
    layer = torch_bridge.load_model(NAME, act_format="fp8", revision="v2", token="hf_mock").get_submodule(name)
    want = torch.full((1, 128), 448 * 2**-9) @ layer.weight.T  # Every input is clipped.
    torch.testing.assert_close(layer(torch.ones(1, 128)), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "format"),
    [("TensorCoreNVFP4Layout", "nvfp4"), ("TensorCoreMXFP8Layout", "mxfp8"), ("TensorCoreFP8Layout", "float8_e4m3fn")],
)
def test_written_by_comfyuis_kernels(layout, format, tmp_path):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    weight = kitchen.QuantizedTensor.from_float(torch.from_numpy(files.W[:160, :288].copy()), layout)
    metadata = {"_quantization_metadata": json.dumps({"layers": {"m": {"format": format}}})}
    safetensors.torch.save_file(weight.state_dict("m.weight"), tmp_path / "a.safetensors", metadata)
    assert_values(jaxq.load(tmp_path)["m.weight"], weight.dequantize())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8", "mxfp4"])
def test_written_by_quark(scheme, tmp_path):
    quark = pytest.importorskip("quark.torch")
    quantizer = quark.ModelQuantizer(quark.LLMTemplate.get("llama").get_config(scheme, kv_cache_scheme="fp8"))
    model = quantizer.freeze(quantizer.quantize_model(llama(), torch.utils.data.DataLoader(PROMPT)))
    rounded = {key: value.clone() for key, value in model.state_dict().items() if key.endswith("proj.weight")}
    quark.export_safetensors(model, tmp_path)
    checkpoint = jaxq.load(tmp_path)
    assert (len(rounded), checkpoint["model.layers.0.self_attn.k_scale"] > 0) == (7, True)
    for name, want in rounded.items():
        assert_values(checkpoint[name], want)
    if scheme == "fp8":  # Its scalar cache scales, as compressed-tensors reads them.
        jaxq.save(checkpoint, tmp_path / "saved", config=checkpoint.config)
        read = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float32)
        assert read.model.layers[0].self_attn.k_scale.item() == checkpoint["model.layers.0.self_attn.k_scale"]
