"""Rotary position embeddings. A scaling slows down the pairs of values that turn least within the trained context."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.checkpoint.location import Json


class Angles(NamedTuple):
    """[batch, tokens, 1, width / 2] in f32."""

    cos: jax.Array
    sin: jax.Array

    def rotate(self, x: jax.Array) -> jax.Array:
        """Each value of a head's first half is paired with the same one of its second."""
        first, second = jnp.split(x.astype(np.float32), 2, -1)
        turned = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(turned, -1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Each pair's radians for a token, and what multiplies the queries and the keys."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    gain: float

    @classmethod
    def of(cls, settings: Json, width: int) -> Self:
        """From transformers' `rope_parameters`."""
        if (kind := settings["rope_type"]) not in _SLOWED_SHARES:
            raise ValueError(f"its RoPE scaling is {kind!r}, and the decoder has only {', '.join(_SLOWED_SHARES)}")
        frequencies = settings["rope_theta"] ** -(np.arange(0, width, 2) / width)
        share = _SLOWED_SHARES[kind](settings, frequencies)
        frequencies *= 1 - share + share / (1 if kind == "default" else settings["factor"])
        return cls(tuple(frequencies.tolist()), _yarn_gain(settings) if kind == "yarn" else 1.0)

    def from_start(self, x: jax.Array) -> Angles:
        """For [batch, tokens, ...] that follow no others."""
        return self.at(jnp.arange(x.shape[1], dtype=np.int32)[None])

    def at(self, positions: jax.Array) -> Angles:
        angles = positions[:, :, None, None].astype(np.float32) * np.array([[[self.frequencies]]], np.float32)
        return Angles(self.gain * jnp.cos(angles), self.gain * jnp.sin(angles))


def _llama3_share(settings: Json, frequencies: np.ndarray) -> np.ndarray:
    turns = frequencies * settings["original_max_position_embeddings"] / math.tau
    return np.interp(turns, (settings["low_freq_factor"], settings["high_freq_factor"]), (1, 0))


def _yarn_share(settings: Json, frequencies: np.ndarray) -> np.ndarray:
    pairs, radians = len(frequencies), settings["original_max_position_embeddings"] / math.tau
    turns = settings.get("beta_fast") or 32, settings.get("beta_slow") or 1
    first, last = (pairs * math.log(radians / each, settings["rope_theta"]) for each in turns)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


def _yarn_gain(settings: Json) -> float:
    if (given := settings.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(settings["factor"], 1))
    own, shared = settings.get("mscale"), settings.get("mscale_all_dim")
    return (1 + own * growth) / (1 + shared * growth) if own and shared else 1 + growth


# For each pair, how far it is slowed by the scaling's `factor`: from 0, not at all, to 1.
_SLOWED_SHARES: dict[str, Callable[[Json, np.ndarray], np.ndarray | float]] = {
    "default": lambda *_: 0.0,
    "linear": lambda *_: 1.0,
    "llama3": _llama3_share,
    "yarn": _yarn_share,
}
