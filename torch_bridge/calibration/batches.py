"""The inputs on which a model is calibrated."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import torch
from torch import Tensor, nn
from torch.backends import mha

from torch_bridge.nn import offloading
from torch_bridge.runtime.typing import PyTree

Batch = Tensor | Sequence[PyTree] | Mapping[str, PyTree]
Progress = Callable[[int, int], None]  # Is told how many steps are done, and of how many.

MOST_BATCHES = 256  # Each takes a thread.
_SEQUENCES_IN_A_BATCH = 8
_PLAIN_SAMPLING = {
    "do_sample": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "pad_token_id": 0,  # No sequence ends early, but transformers warns without it.
    "return_dict_in_generate": False,
    "use_cache": True,
}


def listed(batches: Iterable[Batch]) -> list[Batch]:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise RuntimeError(f"the batches are a {type(batches).__name__}; pass a list of the model's inputs")
    taken = list(itertools.islice(batches, MOST_BATCHES + 1))
    if not 0 < len(taken) <= MOST_BATCHES:
        raise RuntimeError(f"there are {'too many' if taken else 'no'} batches; pass from 1 to {MOST_BATCHES}")
    for batch in taken:
        if not any(
            isinstance(each, Tensor) for each in jax.tree.leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        ):
            raise RuntimeError(f"a batch is a {type(batch).__name__} with no tensor; pass, say, a tokenizer's result")
    return taken


def call(model: nn.Module, batch: Batch) -> PyTree:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch) if isinstance(batch, Tensor) else model(*batch)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without torch's fused encoder, which would read the layers' weights and never call them."""
    modes, was_fused = {module: module.training for module in model.modules()}, mha.get_fastpath_enabled()
    try:
        mha.set_fastpath_enabled(False)
        model.eval()
        yield
    finally:
        mha.set_fastpath_enabled(was_fused)
        for module, mode in modes.items():
            module.training = mode


def sample_batches(
    model: nn.Module, *, sequences: int = 64, length: int = 256, seed: int = 0, progress: Progress | None = None
) -> list[dict[str, PyTree]]:
    """Has a language model write text of its own, as batches for a calibration that needs no data.

    Each sequence starts from a random token.

    Args:
        model: One of transformers' causal language models. Its temperature, top-k and the like are ignored, so that
            the text is as varied as its predictions.
        sequences: How many. They are written side by side.
        length: Of each, in tokens, if the model takes so many.
        seed: The same one gives the same text on the same machine.
        progress: Is called with the number of tokens that each has so far, and `length`.

    Returns:
        The model's keywords for each batch, with `input_ids` of `[8 or fewer, length]`.

    Example:
        ```py
        model = torch_bridge.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        batches = torch_bridge.sample_batches(model, sequences=16)
        torch_bridge.quantize_model(model, "nvfp4", calibration=batches)
        ```
    """
    config: PyTree = getattr(model, "config", None)
    if not getattr(model, "can_generate", bool)() or config.is_encoder_decoder:
        raise RuntimeError(f"a {type(model).__name__} is no causal language model, so pass batches of its inputs")
    if sequences < 1 or length < 2:
        raise RuntimeError(f"sequences is {sequences} and length {length}; ask for at least 1 of 2 tokens")
    length = min(length, getattr(config.get_text_config(), "max_position_embeddings", None) or length)
    embedding: nn.Embedding = model.get_input_embeddings()  # type: ignore[operator]
    device = offloading.execution_device(embedding) or embedding.weight.device

    def report(tokens: Tensor, scores: Tensor) -> Tensor:
        if progress:
            progress(tokens.shape[1] + 1, length)
        return scores

    with evaluating(model), torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        first = torch.randint(embedding.num_embeddings, (sequences, 1), device="cpu").to(device)
        tokens = model.generate(  # type: ignore[operator]
            first,
            attention_mask=torch.ones_like(first),
            min_new_tokens=length - 1,
            max_new_tokens=length - 1,
            logits_processor=[report],
            **_PLAIN_SAMPLING,
        )
    return [{"input_ids": each, "use_cache": False} for each in tokens.split(_SEQUENCES_IN_A_BATCH)]
