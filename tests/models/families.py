"""Tiny models of each family, which transformers saves and runs."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

VOCABULARY = 96
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
    "pad_token_id": None,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}, "mlp_bias": True},
    "mistral": {"sliding_window": 5, "head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"tie_word_embeddings": True, "max_window_layers": 1, **_WINDOW},
    "qwen3": {"head_dim": 32, "rope_parameters": _YARN, "max_position_embeddings": 128},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 5},
}


def saved(folder, family, **changes):
    """Norms, biases and sinks are random too, and weights large enough for uneven attention and clamped experts."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, each in model.named_parameters():
        each.data.normal_(
            float("norm" in name), 0.3 if each.ndim == 1 else 0.15 * (4 if name.endswith("gate_up_proj") else 1)
        )
    model.save_pretrained(folder)
    return model


def saved_with_tokenizer(folder):
    """Its words hold markup and a control character."""
    words = {f"[é{each}]\x1b": each for each in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[é0]\x1b"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    template = "[é1]\x1b {{ messages[0].content }}{% if add_generation_prompt %} [é2]\x1b{% endif %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    saved(folder, "llama", num_hidden_layers=1)
    return folder


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


@functools.cache
def some_tokens(batch, length):
    return np.random.default_rng(0).integers(VOCABULARY, size=(batch, length), dtype=np.int32)
