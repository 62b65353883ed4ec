"""Loads a Hugging Face causal model and tokenizes a text for it."""

import math

import torch
import transformers

import jaxq
import torch_bridge
from jaxq.cli.console import UsageError

_MOST_OF_A_GPU = 0.6  # The rest is for a packed copy, Hessians and activations.


def load(checkpoint: jaxq.Checkpoint) -> transformers.PreTrainedModel:
    """In f32, and on the GPU if both frameworks have one and it has the room."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    size = torch.float32.itemsize * sum(math.prod(entry.shape) for entry in checkpoint.entries.values())
    fits = (device := fastest_device()) == "cpu" or size <= _MOST_OF_A_GPU * torch.cuda.mem_get_info()[0]
    model = torch_bridge.load_model(checkpoint.folder, dtype=torch.float32, device=device if fits else "cpu")
    if model.config.is_encoder_decoder or not model.can_generate():
        raise UsageError(f"{checkpoint.folder} holds a {type(model).__name__}, which is not a causal language model")
    return model


def windows(
    checkpoint: jaxq.Checkpoint, model: transformers.PreTrainedModel, text: str, tokens: int, window: int
) -> list[torch.Tensor]:
    """The text's first tokens, in windows that the model can take."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, config=model.config, trust_remote_code=False
        )
    except Exception as error:  # Each kind of tokenizer has errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the tokenizer in {checkpoint.folder}: {reason}") from error
    ids = tokenizer(text, add_special_tokens=False)["input_ids"][:tokens]
    if len(ids) < 2:
        raise UsageError(
            f"the tokenizer in {checkpoint.folder} finds {len(ids)} token(s) in the text, and a prediction needs 2"
        )
    window = min(window, getattr(model.config, "max_position_embeddings", None) or window)
    return [each for each in torch.tensor(ids, device=model.device).split(window) if len(each) > 1]


def fastest_device() -> str:
    try:
        torch_bridge.to_jax(torch.zeros(1, device="cuda" if torch.cuda.is_available() else "meta"))
    except RuntimeError:
        return "cpu"
    return "cuda"
