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
    "float8_e8m0fnu": "F8_E8M0",
}
W = normal((192, 320), F32)


def write_file(path, tensors, packed_fp4=()):
    header, data = {}, b""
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


def write_folder(folder, tensors, settings=None, *, sharded=False):
    """Sharded, each tensor has a file of its own, apart from its scales."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings} if settings else {}, indent=1))
    files = {name: f"model-{number + 1:05}-of-{len(tensors):05}.safetensors" for number, name in enumerate(tensors)}
    if sharded:
        for name, file in files.items():
            write_file(folder / file, {name: tensors[name]})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        write_file(folder / "model.safetensors", tensors)
    return folder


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
}
