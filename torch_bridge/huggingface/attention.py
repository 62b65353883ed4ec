"""jaxq's attention as an `attn_implementation`. Importing this registers it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from torch_bridge.huggingface.masks import OTHER_IMPLEMENTATION, Mask, make_mask
from torch_bridge.ops import KVCache, attention, cached_attention

# The format of each implementation.
IMPLEMENTATIONS = {"jaxq": "fp8", "jaxq_wide": None} | {
    f"jaxq_{each}": each for each in ("fp8", "mxfp8", "mxfp4", "nvfp4")
}


class ToAppend(NamedTuple):
    """New keys or values, which a `PackedCache` leaves for `attend` to append, since only that knows the padding."""

    tokens: Tensor
    append: Callable[[Tensor, Tensor, Tensor | None], KVCache]


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor | ToAppend,
    value: Tensor | ToAppend,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    format: str | None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """For `AttentionInterface`: from [batch, heads, tokens, width] to [batch, tokens, heads, width]."""
    lacking = {
        "dropout": dropout or None,
        **{name: others.get(name) for name in ("softcap", "position_bias")},
        "mask tensors": None if isinstance(attention_mask, Mask) else attention_mask,
    }
    for name, given in lacking.items():
        if given is not None:
            raise RuntimeError(
                f"{type(module).__name__} uses {name}, which jaxq's attention lacks; {OTHER_IMPLEMENTATION}"
            )
    q, k, v = ((each.tokens if isinstance(each, ToAppend) else each).transpose(1, 2) for each in (query, key, value))
    if not isinstance(mask := attention_mask, Mask):
        is_causal = bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal
        mask = Mask(is_causal, None if sliding_window is None else sliding_window - 1, k.shape[1])
    queries = mask.queries and mask.queries.counts
    q = mask.queries.pack(q) if mask.queries else q
    if isinstance(key, ToAppend):
        if not mask.is_causal:
            raise RuntimeError(f"{type(module).__name__} is not causal, as a PackedCache needs; {OTHER_IMPLEMENTATION}")
        k, v = (mask.queries.pack(each) if mask.queries else each for each in (k, v))
        cache = key.append(k, v, queries)
        out = cached_attention(
            q, cache, scale=scaling, local_window_size=mask.window, query_seq_lengths=queries, sinks=s_aux
        )
    else:
        k, v = (mask.keys.pack(each) if mask.keys else each for each in (k[:, : mask.length], v[:, : mask.length]))
        out = attention(
            q,
            k,
            v,
            format=format,
            is_causal=mask.is_causal,
            scale=scaling,
            local_window_size=mask.window,
            query_seq_lengths=queries,
            key_value_seq_lengths=mask.keys and mask.keys.counts,
            query_offsets=_offsets(mask, q),
            sinks=s_aux,
        )
    return (mask.queries.unpack(out) if mask.queries else out.contiguous()), None


def _offsets(mask: Mask, q: Tensor) -> Tensor | None:
    if not mask.is_causal or mask.length == q.shape[1]:
        return None
    if mask.keys and mask.queries:
        return mask.keys.counts - mask.queries.counts
    return q.new_full((len(q),), mask.length - q.shape[1], dtype=torch.int32)


for _name, _format in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, functools.partial(attend, format=_format))
    AttentionMaskInterface.register(_name, make_mask)
