"""What the commands ask of a causal language model."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np

import jaxq
from jaxq.plan import Plan, Weight

MOST_OF_A_GPU = 0.6  # The rest is for a packed copy, Hessians and activations.

Batches = Sequence[np.ndarray]  # Of tokens, each [sequences, length].
Method = Batches | str | None  # GPTQ on those, "search", or to nearest.


class Rounding(NamedTuple):
    """Of a module's weights: how many, their packed bytes, and the sums of their squares and their errors'."""

    values: int
    nbytes: int
    signal: float
    noise: float


class LanguageModel(Protocol):
    """No method changes it, but for `fitted`."""

    @property
    def device(self) -> str: ...

    @property
    def context(self) -> int | None: ...

    def logits(self, tokens: np.ndarray) -> jax.Array:
        """[tokens, vocabulary], of one sequence."""

    def sample(self, sequences: int, length: int, seed: int) -> np.ndarray:
        """Its own text, each sequence from a random first token."""

    def quantized(self, formats: jaxq.Format | Plan, method: Method = None) -> Self: ...

    def rotated(self) -> Self: ...

    def with_cache(self, format: str) -> Self: ...

    def with_attention(self, format: str) -> Self: ...

    def fitted(self, plan: Plan, batches: Batches, is_static: bool) -> Mapping[str, object]:
        """Its packed weights after GPTQ and, if `is_static`, the FP8 `input_scale` of each."""

    def damage(self, quantized: Self, batches: Batches) -> dict[str, float]:
        """For each converted module, the KL divergence that rounding it alone would cause."""

    def roundings(self, quantized: Self) -> dict[str, Rounding]: ...


def size_in_f32(checkpoint: jaxq.Checkpoint) -> int:
    return 4 * sum(math.prod(entry.shape) for entry in checkpoint.entries.values())


def module_of(weight: Weight) -> str:
    """Its name in a model, which stacks its experts."""
    return re.sub(r"(?<=\.experts)\.\d+(?=\.\w+$)", "", (*weight.aliases, weight.module)[0])
