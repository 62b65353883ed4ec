"""DeepSeek V4.1's fused ops."""

from collections.abc import Iterable

import torch

import jaxq
from torch_bridge.ops.arguments import refuse_out_of_range
from torch_bridge.runtime.wrapper import define_op, wrap

_act_qdq = define_op("act_qdq", jaxq.act_qdq, row_arguments=1, by_row=True, takes_extent=True)
_swiglu_qdq = define_op("swiglu_qdq", jaxq.swiglu_qdq, row_arguments=3, by_row=True)
_moe_combine = define_op("moe_combine", jaxq.moe_combine, row_arguments=3, row_rank=2)
_markov_logits = define_op("markov_logits", jaxq.markov_logits, row_arguments=2)


def act_qdq(x: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """Rounds activations as DeepSeek V4.1 does: [`jaxq.act_qdq`][] for tensors."""
    return _act_qdq(x, backend=backend)


def swiglu_qdq(
    gate: torch.Tensor,
    up: torch.Tensor,
    route_weight: torch.Tensor | None = None,
    *,
    limit: float | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Applies DeepSeek V4.1's expert activation, and rounds it: [`jaxq.swiglu_qdq`][] for tensors."""
    return _swiglu_qdq(gate, up, route_weight, limit=limit, backend=backend)


def moe_combine(
    parts: torch.Tensor, shared: torch.Tensor | None, ids: torch.Tensor, *, backend: str | None = None
) -> torch.Tensor:
    """Adds up each token's results from its experts: [`jaxq.moe_combine`][] for tensors. Ids are checked on the CPU."""
    refuse_out_of_range("ids", ids, -1, 2**31 - 1)
    return _moe_combine(parts, shared, ids, backend=backend)


def markov_logits(
    base: torch.Tensor,
    prev: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    cache: jaxq.MarkovCache | None = None,
    *,
    backend: str | None = None,
) -> torch.Tensor:
    """Applies DeepSeek V4.1's Markov head: [`jaxq.markov_logits`][] for tensors.

    The tokens are checked on the CPU. On a GPU, one that is out of range adds nothing.
    """
    refuse_out_of_range("prev", prev, 0, len(w1) - 1)
    return _markov_logits(base, prev, w1, w2, cache, backend=backend)


def markov_cache(
    w1: torch.Tensor, w2: torch.Tensor, tokens: Iterable[int], *, backend: str | None = None
) -> jaxq.MarkovCache:
    """Computes ahead what `markov_logits` adds: [`jaxq.markov_cache`][] for tensors, which its result holds too."""
    listed = list(tokens)
    return wrap(lambda w1, w2: jaxq.markov_cache(w1, w2, listed, backend=backend))(w1.detach(), w2.detach())
