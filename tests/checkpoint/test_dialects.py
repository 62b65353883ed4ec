"""What is particular to one dialect, and what none may guess at."""

import json
import pickle

import jax
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import DIALECTS, W, json_tensor, write_file, write_folder
from tests.oracle import E4M3, F32
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.unoptimized


def assert_values(q, want):
    assert_same_bits(jaxq.dequantize(q, F32), want)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_comfyui_described_in_the_header(prefix, tmp_path):
    tensors, _, want = files.comfyui_nvfp4(128, 64)  # With no padding, ModelOpt's file would have the same shapes.
    tensors = {prefix + name: value for name, value in tensors.items() if name != "m.comfy_quant"}

    def load(layers):
        metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
        return jaxq.load(write_file(tmp_path / "flux.safetensors", tensors, metadata=metadata))

    checkpoint = load({"m": {"format": "nvfp4", "full_precision_matrix_mult": True}})
    assert_values(checkpoint[f"{prefix}m.weight"], want)
    assert_values(
        pickle.loads(pickle.dumps(checkpoint)).window(f"{prefix}m.weight", (30, 99), (16, 48)), want[30:99, 16:48]
    )
    for layers, message in [
        ({"other": {"format": "nvfp4"}}, "description of its layers omits it"),
        ({"m": {"format": "int8_tensorwise"}}, "format 'int8_tensorwise'"),
        ({"m": {"format": "nvfp4", "convrot": True}}, "convrot"),
        (None, "without layers"),
    ]:
        with pytest.raises(jaxq.CheckpointError, match=message):
            load(layers)


def test_mistrals_own_files_follow_params_json(tmp_path):
    tensors, _, want = files.block_fp8(96, "qscale_weight")
    tensors["attention.k_fake_quantizer.qscale_act"] = F32([2])
    write_file(tmp_path / "consolidated-00001-of-00001.safetensors", tensors)
    index = {"weight_map": dict.fromkeys(tensors, "consolidated-00001-of-00001.safetensors")}
    (tmp_path / "consolidated.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "block_size_out": 96, "block_size_in": 96}
    (tmp_path / "params.json").write_text(json.dumps({"quantization": settings}))
    checkpoint = jaxq.load(tmp_path)
    assert (checkpoint.dialect, checkpoint["attention.k_scale"]) == ("mistral", 2)
    assert_values(checkpoint["m.weight"], want)
    (tmp_path / "params.json").write_text('{"quantization": {"qformat_weight": "int4"}}')
    with pytest.raises(jaxq.CheckpointError, match=r"params\.json.*'int4'"):
        jaxq.load(tmp_path)


@pytest.mark.parametrize(
    ("dense", "routed", "extra"),
    [
        ("deepseek v4", "modelopt nvfp4", {}),
        ("mxfp8", "compressed nvfp4", {"moe_quant_format": "nvfp4-pack-quantized"}),
    ],
)
def test_nvfp4_experts_in_an_fp8_model(dense, routed, extra, tmp_path):
    (tensors, settings, want), (experts, _, want_expert) = DIALECTS[dense](), DIALECTS[routed]()
    tensors |= {f"experts.0.{name}": value for name, value in experts.items()}
    checkpoint = jaxq.load(write_folder(tmp_path, tensors, settings | {"moe_quant_algo": "NVFP4", **extra}))
    assert_values(checkpoint["m.weight"], want)
    assert_values(checkpoint["experts.0.m.weight"], want_expert)
    assert checkpoint["experts.0.m.input_scale"] == 0.25


def test_quark_overrides_a_scheme_by_glob(tmp_path):
    (fp4, settings, want), (fp8, override, want_fp8) = DIALECTS["quark mxfp4"](), DIALECTS["quark rows"]()
    fp8 = {name.replace("m.", "attn.k_proj."): value for name, value in (fp8 | {"m.output_scale": F32(2)}).items()}
    settings = settings | {"layer_quant_config": {"*k_proj": override["global_quant_config"]}}
    checkpoint = jaxq.load(write_folder(tmp_path, fp4 | fp8, settings))
    assert_values(checkpoint["m.weight"], want)
    assert_values(checkpoint["attn.k_proj.weight"], want_fp8)
    assert checkpoint["attn.k_scale"] == 2


@pytest.mark.parametrize(("name", "block"), [("fp8", W.shape), ("fp8_row", (1, 320)), ("fp8_128x128", (128, 128))])
def test_torchao(name, block, tmp_path):
    q = oracle.quantize(W, name)

    def load(kind):
        description = json.dumps({"_type": kind, "_data": {"block_size": block}})
        metadata = {"tensor_names": '["m.weight"]', "m.weight": description}
        tensors = {"m._weight_qdata": q.codes, "m._weight_scale": q.scales}
        return jaxq.load(write_file(tmp_path / "a.safetensors", tensors, metadata=metadata))

    assert load("Float8Tensor").formats == (jaxq.get_format(name),)
    assert_values(load("Float8Tensor")["m.weight"], q.exact)
    with pytest.raises(jaxq.CheckpointError, match=r"'m\._weight_qdata' is part of torchao's MXTensor"):
        load("MXTensor")


def stacked_layer(format, suffixes, transposed, inner=128):
    """Three experts, each quantized alone: their tensors, and the values of gate_up and down."""
    tensors, values = {}, []
    for name, shape in (("gate_up_proj", (2 * inner, 384)), ("down_proj", (384, inner))):
        experts = [oracle.quantize(normal(shape, F32, seed) * (seed + 1), format) for seed in range(3)]
        for suffix, part in zip(("", *suffixes[1:]), ("codes", "scales", "global_scale"), strict=False):
            stack = np.stack([getattr(each, part) for each in experts])
            tensors[f"mlp.experts.{name}{suffix}"] = stack.swapaxes(1, 2) if transposed and stack.ndim == 3 else stack
        tensors[f"mlp.experts.{name}{suffixes[0]}"] = F32([1, 2, 4])
        values.append(np.stack([each.exact for each in experts]))
    return tensors, values


TRANSFORMERS, MODELOPT = ("_activation_scale", "_scale_inv"), ("_input_scale", "_weight_scale", "_weight_scale_2")
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("format", "suffixes", "transposed", "settings"),
    [
        ("fp8_128x128", TRANSFORMERS, False, BLOCKS),
        ("fp8_128x128", TRANSFORMERS, True, BLOCKS),
        ("fp8", TRANSFORMERS, False, {"quant_method": "fp8"}),
        ("fp8", MODELOPT[:2], True, {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("nvfp4", MODELOPT, True, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ],
)
def test_stacked_experts(format, suffixes, transposed, settings, tmp_path):
    tensors, (gate_up, down) = stacked_layer(format, suffixes, transposed)
    checkpoint = jaxq.load(write_folder(tmp_path, tensors, settings))
    assert_same_bits(checkpoint["mlp.experts.down_proj.input_scale"], F32([1, 2, 4]))
    name, dense = checkpoint.dense("mlp.experts.gate_up_proj.weight", F32)
    assert name == "mlp.experts.gate_up_proj"
    assert_same_bits(dense, gate_up.swapaxes(1, 2) if transposed else gate_up)
    window = checkpoint.window("mlp.experts.gate_up_proj.weight", (128, 256), (256, 384))
    np.testing.assert_allclose(oracle.decode(window), gate_up[:, 128:, 256:], rtol=2e-7)

    by_expert = jax.NamedSharding(jax.make_mesh((3,), ("experts",), devices=jax.devices("cpu")), jax.P("experts"))
    for sharding in (None, by_expert):
        experts = jax.device_get(jaxq.load_experts(checkpoint, "mlp.experts", sharding=sharding))
        for got, want in zip((experts.gate, experts.up, experts.down), (*np.split(gate_up, 2, 1), down), strict=True):
            np.testing.assert_allclose(oracle.decode(got), want, rtol=2e-7)


def test_a_stack_with_one_scale_for_the_gate_and_one_for_up(tmp_path):
    codes, scales = normal((2, 6, 4), E4M3), F32([[[1], [2]], [[4], [8]]])
    tensors = {"experts.gate_up_proj": codes, "experts.gate_up_proj_scale_inv": scales}
    checkpoint = jaxq.load(write_folder(tmp_path, tensors, {"quant_method": "fp8"}))
    assert_values(checkpoint["experts.gate_up_proj.weight"], codes.astype(F32) * scales[:, [0, 0, 0, 1, 1, 1]])


def test_the_model_type_says_how_a_stack_runs(tmp_path):
    tensors, (gate_up, _) = stacked_layer("nvfp4", MODELOPT, True)
    biases = {"mlp.experts.gate_up_proj_bias": normal((3, 256)), "mlp.experts.down_proj_bias": normal((3, 384))}

    def load(model_type, tensors):
        (write_folder(tmp_path, tensors) / "config.json").write_text(json.dumps({"model_type": model_type}))
        return jaxq.load_experts(jaxq.load(tmp_path), "mlp.experts")

    np.testing.assert_allclose(oracle.decode(load("gpt_oss", tensors | biases).up), gate_up[:, 1::2], rtol=2e-7)
    with pytest.raises(jaxq.CheckpointError, match="does not say that it is gpt-oss"):
        load("other", tensors | biases)
    with pytest.raises(jaxq.CheckpointError, match="weights its experts' inputs"):
        load("llama4_text", tensors)


def test_gate_and_up_that_share_a_block_are_not_parted(tmp_path):
    checkpoint = jaxq.load(write_folder(tmp_path, stacked_layer("fp8_128x128", TRANSFORMERS, False, 96)[0], BLOCKS))
    with pytest.raises(jaxq.CheckpointError, match="192 rows, so gate and up do not part"):
        jaxq.load_experts(checkpoint, "mlp.experts")


CODES = W.astype(E4M3)


@pytest.mark.parametrize(
    ("tensors", "settings", "stranger"),
    [
        ({"m.weight": CODES}, None, "m.alpha"),
        ({"m.weight": CODES}, {"quant_method": "fp8"}, "m.w_scale"),
        ({"m.weight": CODES.view(np.uint8)}, None, "m.weight.absmax"),
        ({"m.weight": W}, None, "m.scale_weight"),
        ({"m._weight_qdata": CODES}, None, "m._weight_scale"),
        ({"experts.down_proj": CODES[None]}, None, "experts.down_proj_scale"),
        (*files.block_fp8()[:2], "m.weight_zero_point"),
        (*DIALECTS["quark fp8"]()[:2], "m.input_rotation"),
        (*files.per_tensor()[:2], "m.activation_scale"),
    ],
)
def test_codes_beside_a_tensor_that_is_not_understood(tensors, settings, stranger, tmp_path):
    with pytest.raises(jaxq.CheckpointError, match=f"'{stranger}' is not understood"):
        jaxq.load(write_folder(tmp_path, tensors | {stranger: F32(2)}, settings))


def test_fp8_values_with_no_scale_and_parts_of_ones_own_naming_stay_as_they_are(tmp_path):
    tensors = {"m.weight": CODES, "m.bias": normal(192), "q.codes": CODES, "q.scales": F32([2]), "note": json_tensor(1)}
    jax.tree.map(assert_same_bits, dict(jaxq.load(write_folder(tmp_path, tensors))), tensors)


def test_a_stranger_that_save_was_given_comes_back_with_a_warning_and_is_not_decoded(tmp_path):
    tensors = {"m.weight": CODES, "m.alpha": F32(2)}
    write_file(tmp_path / "model.safetensors", tensors, metadata={"format": "pt"})  # As release 0.1 wrote it.
    (tmp_path / "config.json").write_text("{}\n")
    with pytest.warns(UserWarning, match=r"'m\.alpha' is not understood"):
        checkpoint = jaxq.load(tmp_path)
    jax.tree.map(assert_same_bits, dict(checkpoint), tensors)
    with pytest.raises(jaxq.CheckpointError, match=r"'m\.alpha' is not understood"):
        checkpoint.dense("m.weight")
    jaxq.save(checkpoint, tmp_path / "again")
    assert set(jaxq.Shards(tmp_path / "again")) == set(tensors)
