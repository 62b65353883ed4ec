"""Loads a Hugging Face causal model and tokenizes a text for it."""

from pathlib import Path
from typing import Any

import torch
import transformers

import torch_bridge
from jaxq.cli.console import UsageError


def load(name: str, text: str, tokens: int, window: int) -> tuple[Any, list[torch.Tensor]]:
    """The model in its stored type, on the GPU if both frameworks have one, and the text as windows of token ids."""
    if (name.startswith((".", "/")) and not Path(name).exists()) or Path(name).is_file():
        raise UsageError(f"{name} is not a folder; pass the folder that holds config.json, or a model's name")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, safetensors and each kind of tokenizer have errors of their own.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load {name} as a causal language model: {reason}") from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}"
        )

    ids = tokenizer(text, add_special_tokens=False)["input_ids"][:tokens]
    if len(ids) < 2:
        raise UsageError(f"the tokenizer of {name} finds {len(ids)} token(s) in the text, and a prediction needs 2")
    device = _device()
    window = min(window, getattr(model.config, "max_position_embeddings", None) or window)
    return model.to(device), [each for each in torch.tensor(ids, device=device).split(window) if len(each) > 1]


def _device() -> str:
    try:
        torch_bridge.to_jax(torch.zeros(1, device="cuda" if torch.cuda.is_available() else "meta"))
    except RuntimeError:
        return "cpu"
    return "cuda"
