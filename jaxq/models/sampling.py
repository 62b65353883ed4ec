"""From logits to tokens."""

import dataclasses
import math
import numbers
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """What is off is None. Another temperature or `top_p` compiles nothing."""

    temperature: np.float32 | None
    top_k: int | None = dataclasses.field(metadata={"static": True})
    top_p: np.float32 | None

    @classmethod
    def of(cls, temperature: float, top_k: int | None, top_p: float | None) -> Self:
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature!r}, but must be a number of 0 or more; 0 is greedy")
        if top_k is not None and (not isinstance(top_k, numbers.Integral) or top_k < 1):
            raise ValueError(f"top_k is {top_k!r}, but must be an integer of 1 or more, or None")
        if top_p is not None and (not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1):
            raise ValueError(f"top_p is {top_p!r}, but must be above 0 and at most 1, or None")
        if temperature < np.finfo(np.float32).eps:
            return cls(None, None, None)
        return cls(np.float32(temperature), top_k, None if top_p in (None, 1) else np.float32(top_p))

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        """A token for each row. `top_p` counts among those that `top_k` leaves."""
        if self.temperature is None:
            return logits.argmax(-1).astype(np.int32)
        logits /= self.temperature
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits).astype(np.int32)
        best, tokens = lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            shares = jax.nn.softmax(best)
            best = jnp.where(shares.cumsum(-1) - shares < self.top_p, best, -np.inf)
        return jnp.take_along_axis(tokens, jax.random.categorical(key, best)[:, None], -1)[:, 0]
