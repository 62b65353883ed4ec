"""The Markov head."""

from collections.abc import Iterable

import torch
from torch import Tensor

import jaxq
from torch_bridge import ops


class MarkovRowsFP32:
    """The Markov head's rows for the first `rows` tokens of a list, less repeats and those that are out of range.

    Attributes:
        rows: How many tokens it holds.
        slot_of_token: int32 `[V]`: each token's place in `cache`, or -1.
        cache: f32 `[rows, Vr]`, with one row even if it holds no token.
    """

    def __init__(self, w1: Tensor, w2: Tensor, token_list: Iterable[int], rows: int) -> None:
        kept = [token for token in dict.fromkeys(map(int, token_list)) if 0 <= token < len(w1)][: max(rows, 0)]
        self.rows = len(kept)
        self.slot_of_token, self.cache = ops.markov_cache(w1, w2, kept)

    def nbytes(self) -> int:
        """Returns the size of its tensors, in bytes."""
        return self.slot_of_token.nbytes + self.cache.nbytes


def markov_logits_fp32(
    base: Tensor, prev: Tensor, w1: Tensor, w2: Tensor, cache: MarkovRowsFP32 | None = None
) -> Tensor:
    """Computes `base + w1[prev] @ w2.T` in f32, from `[B, Vr]`, `[B]`, and bf16 `[V, 256]` and `[Vr, 256]`."""
    if base.dtype != torch.float32 or base.shape[1:] != w2.shape[:1] or base.stride(1) != 1:
        raise ValueError(
            f"base is {base.dtype} {list(base.shape)}, but must be float32 [B, {len(w2)}] with an inner stride of 1"
        )
    rows = None if cache is None else jaxq.MarkovCache(cache.slot_of_token, cache.cache)
    return ops.markov_logits(base, prev, w1, w2, rows)
