"""Checkpoints written byte by byte from each dialect's description, with the values that they stand for."""

import json

import ml_dtypes
import numpy as np

from tests import oracle
from tests.oracle import BF16, E4M3, F32
from tests.support import normal

E8M0 = ml_dtypes.float8_e8m0fnu
CODES = {
    "float32": "F32",
    "bfloat16": "BF16",
    "uint8": "U8",
    "int8": "I8",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}
W = normal((192, 320), F32)


def write_file(path, tensors, packed_fp4=(), metadata=None):
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, value in tensors.items():
        value = np.asarray(value)
        header[name] = {
            "dtype": CODES[value.dtype.name],
            "shape": value.shape,
            "data_offsets": [len(data), len(data) + value.nbytes],
        }
        if name in packed_fp4:
            header[name] |= {"dtype": "F4", "shape": [len(value), 2 * value.shape[1]]}
        data += value.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_folder(folder, tensors, settings=None, *, sharded=False, metadata=None):
    """Sharded, each tensor has a file of its own, apart from its scales."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings} if settings else {}, indent=1))
    files = {name: f"model-{number + 1:05}-of-{len(tensors):05}.safetensors" for number, name in enumerate(tensors)}
    if sharded:
        for name, file in files.items():
            write_file(folder / file, {name: tensors[name]}, metadata=metadata)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        write_file(folder / "model.safetensors", tensors, metadata=metadata)
    return folder


def contents(folder):
    """Every file's bytes, hidden ones too, and None for each folder."""
    return {
        each.relative_to(folder).as_posix(): None if each.is_dir() else each.read_bytes() for each in folder.rglob("*")
    }


def fp8_blocks(side, scale_dtype):
    """Codes, scales that are powers of two, and their product."""
    exponents = np.random.default_rng(0).integers(-12, -5, (-(-192 // side), -(-320 // side)))
    codes, scales = W.astype(E4M3), np.exp2(exponents).astype(F32)
    stored = (
        (exponents + 127).astype(np.uint8).view(scale_dtype)
        if np.dtype(scale_dtype).itemsize == 1
        else scales.astype(scale_dtype)
    )
    return codes, stored, codes.astype(F32) * np.kron(scales, np.ones((side, side), F32))[:192, :320]


def block_fp8(side=128, scale_name="weight_scale_inv", scale_dtype=F32):
    codes, scales, values = fp8_blocks(side, scale_dtype)
    return (
        {"m.weight": codes, f"m.{scale_name}": scales},
        {"quant_method": "fp8", "weight_block_size": [side, side]},
        values,
    )


def v4_experts():
    q = oracle.quantize(W, "mxfp4")
    return {"m.weight": q.codes.view(np.int8), "m.scale": q.scales}, block_fp8(32)[1] | {"expert_dtype": "fp4"}, q.exact


def gpt_oss(stem):
    q = oracle.quantize(W.reshape(2, 96, 320), "mxfp4")
    tensors = {f"{stem}blocks": q.codes.reshape(2, 96, 10, 16), f"{stem}scales": q.scales.view(np.uint8)}
    return tensors, {"quant_method": "mxfp4"}, q.exact


def modelopt_nvfp4():
    q = oracle.quantize(W, "nvfp4")
    tensors = {
        "m.weight": q.codes,
        "m.weight_scale": q.scales,
        "m.weight_scale_2": q.global_scale,
        "m.input_scale": F32(0.25),
    }
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, q.exact


def modelopt_blocks():
    codes, scales, values = fp8_blocks(128, F32)
    return (
        {"m.weight": codes, "m.weight_scale": scales[:, None, :, None]},
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        values,
    )


def compressed_nvfp4():
    q = oracle.quantize(W, "nvfp4", scale=2.0**-9)
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    tensors = {
        "m.weight_packed": q.codes,
        "m.weight_scale": q.scales,
        "m.weight_global_scale": F32([512]),
        "m.input_global_scale": F32([4]),
    }
    return tensors, {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}, q.exact


def per_tensor():
    return (
        {"m.weight": W.astype(E4M3), "m.weight_scale": F32(0.5), "m.input_scale": np.array([0.25], BF16)},
        {"quant_method": "fp8"},
        W.astype(E4M3).astype(F32) / 2,
    )


def named(format, scale_name, settings, reshape=np.asarray, **others):
    q = oracle.quantize(W, format)
    scales = q.scales.view(np.uint8) if q.scales.dtype == E8M0 else q.scales
    tensors = {"m.weight": q.codes, f"m.{scale_name}": reshape(scales)}
    return tensors | {f"m.{name}": value for name, value in others.items()}, settings, q.exact


def quark(dtype, qscheme, **weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": dtype, "qscheme": qscheme, **weight}}}


def tiled(scales):
    rows, columns = scales.shape
    down, across = -(-rows // 128), -(-columns // 4)
    flat = np.zeros(512 * down * across, scales.dtype)
    r, c = np.indices(scales.shape)
    flat[512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return flat.reshape(128 * down, 4 * across)


def json_tensor(content):
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def comfyui_nvfp4(rows=192, columns=304):
    q = oracle.quantize(np.resize(W, (rows, columns)), "nvfp4")
    tensors = {
        "m.weight": (q.codes % 16) * 16 + q.codes // 16,
        "m.weight_scale": tiled(q.scales),
        "m.weight_scale_2": q.global_scale,
        "m.input_scale": F32(0.25),
        "m.comfy_quant": json_tensor({"format": "nvfp4"}),
    }
    return tensors, None, q.exact


def comfyui_old():
    tensors, _, values = named("fp8", "scale_weight", None, np.squeeze, scale_input=F32(0.25))
    return tensors | {"scaled_fp8": np.zeros(2, E4M3)}, None, values


QUARK_MXFP4 = quark("fp4", "per_group", group_size=32, ch_axis=-1, scale_format="e8m0")
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}

# Each gives (tensors, quantization_config, the values of "m.weight").
DIALECTS = {
    "deepseek v3": block_fp8,
    "bf16 scales": lambda: block_fp8(scale_dtype=BF16),
    "uint8 exponents": lambda: block_fp8(scale_dtype=np.uint8),
    "deepseek v4": lambda: block_fp8(128, "scale", E8M0),
    "deepseek v4.1": lambda: block_fp8(32, "scale", E8M0),
    "deepseek v4 experts": v4_experts,
    "fp8 per tensor": per_tensor,
    "gpt-oss, hub": lambda: gpt_oss("m_"),
    "gpt-oss, openai": lambda: gpt_oss("m_weight."),
    "modelopt nvfp4": modelopt_nvfp4,
    "modelopt blocks": modelopt_blocks,
    "compressed nvfp4": compressed_nvfp4,
    "comfyui nvfp4": comfyui_nvfp4,
    "comfyui mxfp8": lambda: named("mxfp8", "weight_scale", None, tiled, comfy_quant=json_tensor({"format": "mxfp8"})),
    "comfyui e5m2": lambda: named(
        "fp8_e5m2", "weight_scale", None, np.squeeze, comfy_quant=json_tensor({"format": "float8_e5m2"})
    ),
    "comfyui scale_weight": comfyui_old,
    "mistral": lambda: named("fp8", "qscale_weight", None, np.ravel, qscale_act=np.array([0.25], BF16)),
    "mistral for transformers": lambda: named(
        "fp8", "weight_scale_inv", {"quant_method": "fp8"}, np.squeeze, activation_scale=F32(0.25)
    ),
    "mxfp8": lambda: named("mxfp8", "weight_scale_inv", {"quant_method": "mxfp8"}),
    "mxfp8 as modelopt": lambda: named("mxfp8", "weight_scale_inv", MIXED),
    "fbgemm": lambda: named("fp8_row", "weight_scale", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "quark fp8": lambda: named("fp8", "weight_scale", quark("fp8_e4m3", "per_tensor"), np.squeeze),
    "quark rows": lambda: named("fp8_row", "weight_scale", quark("fp8_e4m3", "per_channel", ch_axis=0), np.ravel),
    "quark blocks": lambda: named("fp8_128x128", "weight_scale", quark("fp8_e4m3", "per_block", block_size=[128, 128])),
    "quark mxfp4": lambda: named("mxfp4", "weight_scale", QUARK_MXFP4),
}
