"""What a transformers model's mask means, in `jaxq.attention`'s terms: a window, and a length for each sequence."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from transformers import masking_utils

OTHER_IMPLEMENTATION = "load the model with attn_implementation='sdpa' or 'eager'"
_OWN_ATTENTION = f"this model computes its attention by itself, so jaxq cannot replace it; {OTHER_IMPLEMENTATION}"


class Packing(NamedTuple):
    """Moves each sequence's real tokens to its front, where jaxq has them, wherever its padding was."""

    order: Tensor
    counts: Tensor

    @classmethod
    def of(cls, is_real: Tensor) -> Self:
        return cls(torch.argsort(~is_real, dim=1, stable=True), is_real.sum(1, dtype=torch.int32))

    def pack(self, x: Tensor) -> Tensor:
        return x.gather(1, self.order[:, :, None, None].expand_as(x))

    def unpack(self, x: Tensor) -> Tensor:
        return torch.empty_like(x).scatter(1, self.order[:, :, None, None].expand_as(x), x)


class Mask(NamedTuple):
    """What the model hands its attention layers in place of a tensor.

    Attributes:
        is_causal: If so, the queries are the last of the keys.
        window: How many keys a query sees before its own, or None.
        length: How many keys there are. A static cache hands over more.
        queries: None if there is no padding.
        keys: The same.
        ndim: transformers asks, when `generate` has made the mask ahead of the model.
    """

    is_causal: bool
    window: int | None
    length: int
    queries: Packing | None = None
    keys: Packing | None = None
    ndim: int = 4

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_OWN_ATTENTION} (it asks the mask for {name!r})")

    def __radd__(self, _scores: Tensor) -> NoReturn:
        raise RuntimeError(_OWN_ATTENTION)


@torch.compiler.disable
def make_mask(
    *,
    batch_size: int,
    kv_length: int,
    q_length: int = 0,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    cache_position: Tensor | None = None,
    **_others: object,
) -> Mask:
    """For `AttentionMaskInterface`. It refuses any pattern but a full or causal one, and a causal sliding window."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if cache_position is not None and not q_length:  # As early releases of transformers 5 say it.
        q_offset, q_length = cache_position[0], len(cache_position)
    is_causal = mask_function is not masking_utils.bidirectional_mask_function
    end = int(q_offset) + q_length if is_causal else kv_offset + kv_length
    window = None if local_size is None else local_size - 1
    if is_causal and mask_function is not masking_utils.causal_mask_function:
        queries = torch.arange(end - q_length, end, device=device)
        if use_vmap or not _is_causal(mask_function, batch_size, queries, window):
            raise RuntimeError(
                "this mask is neither full, causal nor a causal sliding window, as for packed sequences, chunks or "
                f"images, and jaxq's attention has no other; {OTHER_IMPLEMENTATION}"
            )
    mask = Mask(is_causal, window, end - kv_offset)
    if attention_mask is None:
        return mask
    if attention_mask.shape[1] < end:
        raise RuntimeError(f"attention_mask has {attention_mask.shape[1]} columns, but needs {end}: the cache's too")
    if (is_real := attention_mask[:, kv_offset:end].bool()).all():
        return mask
    if window is not None and window < mask.length - 1 and _has_gaps(is_real):
        raise RuntimeError(
            f"a sliding window would count padding between tokens; pad only the ends, or {OTHER_IMPLEMENTATION}"
        )
    return mask._replace(queries=Packing.of(is_real[:, -q_length:]) if is_causal else None, keys=Packing.of(is_real))


def _is_causal(sees: Callable[..., Tensor], batch: int, queries: Tensor, window: int | None) -> bool:
    """Tries the keys on both sides of each end of a query's range. The whole mask would be quadratic."""
    first = torch.zeros_like(queries) if window is None else queries - window
    keys = torch.stack([first - 1, first, queries, queries + 1]).clamp(min=0).minimum(queries[-1])
    sequences = torch.arange(batch, device=queries.device)[:, None, None]
    seen = sees(sequences, torch.zeros_like(sequences), queries[None, None], keys[None])
    return bool((seen == ((first <= keys) & (keys <= queries))).all())


def _has_gaps(is_real: Tensor) -> bool:
    starts = is_real[:, 0] + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
    return bool((starts > 1).any())
