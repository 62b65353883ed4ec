"""The modules in which transformers stacks a layer's experts."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn import offloading

STACKS = GATE_UP, DOWN = "gate_up_proj", "down_proj"
BIASES = tuple(f"{name}_bias" for name in STACKS)


def stacking_of(module: nn.Module) -> jaxq.plan.Stacking | None:
    """None unless `PackedExperts` can stand in for it. The flags are those of transformers' experts interface."""
    state = {name: each.ndim for name, each in (*module.named_parameters(), *module.named_buffers())}
    if {name: ndim for name, ndim in state.items() if name not in BIASES} != dict.fromkeys(STACKS, 3):
        return None
    if takes_every_token(module):
        return jaxq.plan.Stacking(is_transposed=True)
    if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", False):
        return None
    return jaxq.plan.Stacking(bool(module.is_transposed), not getattr(module, "is_concatenated", True))


def takes_every_token(module: nn.Module) -> bool:
    """Llama 4 gives each expert every token, multiplied by its routing weight, which is zero for most."""
    return type(module).__name__.endswith("Llama4TextExperts")


def of_every_token(
    moe: Callable[[Tensor, Tensor, Tensor], Tensor], rows: Tensor, experts: int, top_k: int | None
) -> Tensor:
    """Of [E * T, H], in which at most `top_k` rows of a token are not zero. Only those are multiplied."""
    by_expert = rows.view(experts, -1, rows.shape[-1])
    ids = (by_expert != 0).any(-1).float().topk(top_k or experts, 0).indices
    index = ids[..., None].expand(-1, -1, rows.shape[-1])
    slots = by_expert.gather(0, index).flatten(0, 1)
    results = moe(slots, ids.reshape(-1, 1), slots.new_ones(len(slots), 1))
    return torch.zeros_like(by_expert).scatter_(0, index, results.view_as(index)).view_as(rows)


def top_k_of(model: nn.Module, name: str) -> int | None:
    """As the parent of the experts of that name has it."""
    return getattr(model.get_submodule(name.rpartition(".")[0]), "top_k", None)


def members_of(stack: Tensor, name: str, stacking: jaxq.plan.Stacking) -> Tensor:
    """A view of a stack as [E, members, out, in], or of its bias as [E, members, out]. Gate and up are members."""
    rows = stack.mT if stacking.is_transposed and stack.ndim == 3 else stack
    count = 2 if name.startswith(GATE_UP) else 1
    return rows.unflatten(1, (-1, count)).transpose(1, 2) if stacking.is_interleaved else rows.unflatten(1, (count, -1))


def gated(module: nn.Module, members: Tensor) -> Tensor:
    """The module's own activation, of [rows, 2, I]."""
    if takes_every_token(module):
        return module.get_submodule("act_fn")(members[:, 0]) * members[:, 1]
    is_interleaved = not getattr(module, "is_concatenated", True)
    return module._apply_gate((members.mT if is_interleaved else members).flatten(1))  # type: ignore[operator]


def variant_of(module: nn.Module) -> jaxq.ExpertVariant | None:
    """The one that agrees with the module's activation on a grid of values, if there is one."""
    magnitudes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    members = torch.cartesian_prod(values, values).reshape(len(values), -1, 2).mT
    want = gated(module, members.clone())
    limits = {None, *(getattr(module, name, None) for name in ("limit", "swiglu_limit"))}
    slopes = {1.0, *(getattr(module, name, None) or 1.0 for name in ("alpha", "swiglu_alpha"))}
    for limit, slope, offset in ((a, b, c) for a in limits for b in slopes for c in (0.0, 1.0)):
        gate, up = members.unbind(1)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if torch.allclose(gate * torch.sigmoid(slope * gate) * (up + offset), want, 1e-5, 1e-6):
            return jaxq.ExpertVariant(limit and float(limit), float(slope), offset)
    return None


def emptied(module: nn.Module, device: torch.device | str = "meta", dtype: torch.dtype | None = None) -> nn.Module:
    """A copy whose parameters hold nothing yet."""
    shell = copy.copy(module)
    for name in offloading.ATTRIBUTES:
        vars(shell).pop(name, None)
    shell._parameters = {
        name: None if each is None else nn.Parameter(torch.empty(each.shape, device=device, dtype=dtype or each.dtype))
        for name, each in module._parameters.items()
    }
    return shell
