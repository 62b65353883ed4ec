"""Tiny random transformers models, and what they compute with weights that the oracle has rounded."""

import copy
import functools

import numpy as np
import torch
import transformers

from tests import oracle

TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = TEXT | {"num_experts_per_tok": 2, "num_local_experts": 4}
FINE = TEXT | {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}
LATENT = {
    **{key: value for key, value in FINE.items() if key not in ("head_dim", "num_experts")},
    **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
}
VISION = {
    **{"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"image_size": 8, "patch_size": 4},
}
SPEECH = {
    **{"vocab_size": 96, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 4, "decoder_start_token_id": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None},
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
    },
}
LINEAR_ATTENTION = TEXT | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LINEAR_ATTENTION |= {f"linear_{key}_head_dim": 32 for key in ("key", "value")}
LINEAR_ATTENTION |= {f"linear_num_{key}_heads": 2 for key in ("key", "value")}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_VISION |= {"num_position_embeddings": 4, "patch_size": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}

# Each class, and its config's arguments.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": 96,
            "n_embd": 64,
            "n_inner": 32,
            "n_layer": 1,
            "n_head": 2,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", FINE),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "gelu_mixtral": ("MixtralForCausalLM", EXPERTS | {"hidden_act": "gelu"}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", LATENT),
    "gpt_oss": ("GptOssForCausalLM", EXPERTS),
    "granitemoe": ("GraniteMoeForCausalLM", EXPERTS),
    "llama4": ("Llama4ForCausalLM", EXPERTS | {"intermediate_size_mlp": 32}),
    "afmoe": ("AfmoeForCausalLM", FINE | {"num_dense_layers": 0, "num_shared_experts": 1}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {"text_config": LINEAR_ATTENTION, "vision_config": QWEN_VISION}),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 95,
            "vision_feature_layer": -1,
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 95},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION | {"model_type": "pixtral"}},
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": FINE | {"rope_parameters": MROPE},
            "vision_config": QWEN_VISION | {"deepstack_visual_indexes": []},
        },
    ),
    "vit": ("ViTModel", VISION),
    "bert": ("BertModel", {key: value for key, value in TEXT.items() if key != "head_dim"}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 64, "d_kv": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    ),
    "whisper": ("WhisperForConditionalGeneration", SPEECH),
}
TOKENS = torch.tensor([[5, 9, 7, 3, 11, 40]])
# What must stay wide, of the modules that have a matrix called `weight` and are not embeddings.
_WIDE = ("lm_head", "proj_out", ".gate", ".router")
_FUSED = (
    "q_proj k_proj v_proj",
    "gate_proj up_proj",
    "q_a_proj kv_a_proj_with_mqa",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
)


@functools.cache
def _built(name):
    class_name, arguments = ARCHITECTURES[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(arguments))).eval()
    for key, each in model.named_parameters():  # So large that every layer shows in the result.
        if each.ndim > 1 or key.endswith("bias"):
            torch.nn.init.normal_(each, std=0.15)
    return model


def tiny(name):
    return copy.deepcopy(_built(name))


@torch.no_grad()
def outputs(model):
    kind, inputs, generator = model.config.model_type, {"input_ids": TOKENS}, torch.Generator().manual_seed(0)
    if kind == "whisper":
        inputs = {"input_features": torch.randn(1, 8, 8, generator=generator)}
    if kind == "vit":
        inputs = {"pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}
    if kind in ("llava", "gemma3"):
        inputs = {"input_ids": TOKENS.clone(), "pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}
        inputs["input_ids"][0, 1:5] = 95
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    device = next((each.device for each in model.parameters() if not each.is_meta), "cpu")
    return model(**{key: value.to(device) for key, value in inputs.items()})[0].float().cpu()


def rounded(model, format):
    """A copy, in which each weight that should be packed has the oracle's values."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        matrices = {
            key: _matrix(child) for key, child in module.named_children() if not f"{name}.{key}".endswith(_WIDE)
        }
        matrices = {key: each for key, each in matrices.items() if each is not None}
        groups = [[matrices.pop(key) for key in fused.split() if key in matrices] for fused in _FUSED]
        groups += [[each] for each in matrices.values()]
        if type(module).__name__.endswith("Experts"):
            is_transposed = type(module).__name__.startswith(("GptOss", "Llama4"))
            gate_up, down = (
                each.data.mT if is_transposed else each.data for each in (module.gate_up_proj, module.down_proj)
            )
            is_interleaved = type(module).__name__.startswith("GptOss")
            groups += [[each[::2], each[1::2]] if is_interleaved else each.chunk(2) for each in gate_up]
            groups += [[each] for each in down]
        for group in filter(None, groups):
            _round(group, format)
    return model


def _matrix(module):
    if type(module).__name__ == "Conv1D":
        return module.weight.data.T
    return module.weight.data if type(module) is torch.nn.Linear else None


def _round(group, format):
    """NVFP4's global scale is that of the whole group."""
    for members in [group] if format == "nvfp4" else [[each] for each in group]:
        values = torch.tensor(np.asarray(oracle.quantize(torch.cat(list(members)).numpy(), format).exact))
        for member, own in zip(members, values.split([len(each) for each in members]), strict=True):
            member.copy_(own)
