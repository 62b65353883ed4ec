"""The model that `eval` measures and `convert` calibrates: jaxq's decoder where that can run it, else transformers'."""

import math
from importlib.util import find_spec

import jax

import jaxq
from jaxq.cli.console import UsageError
from jaxq.cli.language_model.in_jax import DecoderModel
from jaxq.cli.language_model.protocol import MOST_OF_A_GPU, LanguageModel, size_in_f32

__all__ = ["LanguageModel", "load"]


def load(*checkpoints: jaxq.Checkpoint) -> list[LanguageModel]:
    """In f32, and all of one kind. Only torch can keep a model that outgrows the GPU in the host's memory."""
    missing = [name for name in ("torch", "transformers", "accelerate") if not find_spec(name)]
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    try:
        if missing or size_in_f32(checkpoints[0]) <= MOST_OF_A_GPU * memory:
            return [DecoderModel.load(each) for each in checkpoints]
    except jaxq.CheckpointError as error:
        if missing:
            raise UsageError(
                f"{error}. transformers may run it, but needs {missing[0]}; install jaxq with its `models` extra"
            ) from error
    from jaxq.cli.language_model.in_torch import TorchModel

    return [TorchModel.load(each) for each in checkpoints]
