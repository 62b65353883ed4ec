"""transformers models with random weights, on the GPU."""

import copy

import torch
import transformers


def llama(layers: int = 32) -> "transformers.PreTrainedModel":
    """Shaped like Llama-3-8B."""
    config = transformers.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=layers, num_key_value_heads=8
    )
    return random_model(config)


def random_model(config: "transformers.PreTrainedConfig") -> "transformers.PreTrainedModel":
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_shared_weights(model: "transformers.PreTrainedModel") -> "transformers.PreTrainedModel":
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})
