"""Banks of MXFP4 experts, each with one rank's share of their channels."""

import dataclasses
import time
from collections.abc import Iterable

import torch
from torch import Tensor

import jaxq
from torch_bridge import ops
from torch_bridge.compat.dspark.official import LoadStats, OfficialShards, refuse_extreme_scales
from torch_bridge.ops.experts import Stacked, moe_slots
from torch_bridge.runtime.qtensor import QTensor

_FORMAT, _VARIANT = jaxq.get_format("mxfp4"), jaxq.get_variant("deepseek_v41")
_BLOCK = 32


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertBank:
    """One rank's share of the channels of E experts in MXFP4. In `w13` and `s13`, the gate comes before up.

    Attributes:
        kind: "packed" or "expanded".
        w13: uint8 `[E, 2, I, H / 2]`, or expanded, bf16 `[E, 2, I, H]`.
        w2: uint8 `[E, H, I / 2]`, or expanded, bf16 `[E, H, I]`.
        s13: uint8 `[E, 2, I, H / 32]`, or None.
        s2: uint8 `[E, H, I / 32]`, or None.
    """

    kind: str
    w13: Tensor
    w2: Tensor
    s13: Tensor | None = None
    s2: Tensor | None = None

    def forward_slots(
        self, xq: Tensor, ids: Tensor, rw: Tensor, h: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Maps rounded bf16 `[T, H]`, with ids and weights `[T, k]`, to each slot's weighted result, f32 `[T, k, H]`.

        `h` gets the hidden values, bf16 `[T * k, I]`.
        """
        width, hidden = self.w13.shape[2], self.w2.shape[1]
        if xq.dtype != torch.bfloat16 or ids.ndim != 2 or xq.shape != (len(ids), hidden) or rw.shape != ids.shape:
            raise ValueError(
                f"xq is {xq.dtype} {list(xq.shape)}, ids {list(ids.shape)} and rw {list(rw.shape)}, "
                f"but they must be bfloat16 [T, {hidden}] and [T, k] twice"
            )
        wanted = ("h", h, torch.bfloat16, (ids.numel(), width)), ("out", out, torch.float32, (*ids.shape, hidden))
        for name, buffer, dtype, shape in wanted:
            if buffer is not None and (buffer.dtype, buffer.shape, buffer.stride(-1)) != (dtype, shape, 1):
                raise ValueError(
                    f"{name} is {buffer.dtype} {list(buffer.shape)}, "
                    f"but must be {dtype} {list(shape)} with an inner stride of 1"
                )
        layer = Stacked(_weight(self.w13, self.s13), _weight(self.w2, self.s2), None, None, None, _VARIANT)
        values, parts = moe_slots(xq, layer, ids, rw)
        if h is not None:
            h.copy_(values.flatten(0, 1))
        return parts if out is None else out.copy_(parts)


def moe_combine_official(parts: Tensor, shared: Tensor, ids: Tensor) -> Tensor:
    """Adds f32 `[T, k, H]` by ascending id, and then `[T, H]`, to bf16 `[T, H]`."""
    return ops.moe_combine(parts, shared, ids)


def load_expert_banks(
    shards: OfficialShards,
    stage: int,
    ranks: Iterable[tuple[int, torch.device | str]],
    tp: int,
    kind: str,
    stats: LoadStats,
    verify_sample: int = 4,
    n_experts: int = 128,
) -> dict[int, ExpertBank]:
    """Loads a stage's first `n_experts`, as a bank for each `(rank, device)` of `tp`, and reads them back to check."""
    start, ranks, stem = time.perf_counter(), list(ranks), f"mtp.{stage}.ffn.experts"
    channels = shards.info(f"{stem}.0.w1.weight")["shape"][0]
    if kind not in ("packed", "expanded") or n_experts < 1:
        raise ValueError(f"kind is {kind!r} and n_experts {n_experts}; use 'packed' or 'expanded', and 1 or more")
    if tp < 1 or channels % (tp * 64) or not all(0 <= rank < tp for rank, _ in ranks):
        raise ValueError(f"tp is {tp}, but must split {channels} channels into multiples of 64, and exceed every rank")
    sample = set(torch.linspace(0, n_experts - 1, min(verify_sample, n_experts)).round().int().tolist())
    banks: dict[int, list[Tensor]] = {}
    for number in range(n_experts):
        whole = _read(shards, f"{stem}.{number}", stats)
        for rank, device in ranks:
            # Axis 1 is the rows of w13 and the columns of w2.
            share = [each.chunk(tp, 1)[rank] for each in whole]
            values = [each.to(device) for each in share] if kind == "packed" else _expanded(share, device)
            if number == 0:
                banks[rank] = [each.new_empty(n_experts, *each.shape) for each in values]
            for bank, each in zip(banks[rank], values, strict=True):
                bank[number] = each
            stored = [bank[number] for bank in banks[rank]]
            if kind == "packed" or number in sample:
                _verify(f"{stem}.{number}", stored, share if kind == "packed" else _expanded(share, "cpu"), stats)
            if kind == "expanded" and not all(each.isfinite().all() for each in stored):
                raise RuntimeError(f"{stem}.{number} has values that are not finite in bfloat16")
    stats.finish(start, [device for _, device in ranks])
    return {rank: ExpertBank(kind, *tensors) for rank, tensors in banks.items()}


def _read(shards: OfficialShards, expert: str, stats: LoadStats) -> list[Tensor]:
    """In the order of `ExpertBank`'s attributes."""
    tensors = {}
    for name in ("w1", "w3", "w2"):
        for part in ("weight", "scale"):
            shards.verify(f"{expert}.{name}.{part}")
            tensors[name, part] = shards.get(f"{expert}.{name}.{part}")
        codes, scales = tensors[name, "weight"], tensors[name, "scale"]
        if codes.ndim != 2 or (len(codes), 2 * codes.shape[1]) != (len(scales), _BLOCK * scales.shape[-1]):
            raise ValueError(
                f"{expert}.{name}: the weight has shape {list(codes.shape)} and its scale {list(scales.shape)}, "
                "which are not 4-bit blocks of 32"
            )
        refuse_extreme_scales(f"{expert}.{name}", scales)
        stats.tensors += 2
        stats.bytes_read += codes.nbytes + scales.nbytes
    return [
        each
        for part in ("weight", "scale")
        for each in (torch.stack([tensors["w1", part], tensors["w3", part]]), tensors["w2", part])
    ]


def _expanded(share: list[Tensor], device: torch.device | str) -> list[Tensor]:
    return [ops.dequantize(_packed(*pair).to(device)) for pair in zip(share[:2], share[2:], strict=True)]


def _verify(expert: str, stored: list[Tensor], wanted: list[Tensor], stats: LoadStats) -> None:
    if not all(torch.equal(each.cpu(), want) for each, want in zip(stored, wanted, strict=True)):
        raise RuntimeError(f"{expert} reads back from {stored[0].device} other than it was written")
    is_packed = stored[0].dtype == torch.uint8
    stats.verified_full += is_packed
    stats.verified_sample += not is_packed


def _weight(values: Tensor, scales: Tensor | None) -> Tensor | QTensor:
    return values if scales is None else _packed(values, scales)


def _packed(codes: Tensor, scales: Tensor) -> QTensor:
    return QTensor(codes, scales.view(torch.float8_e8m0fnu), None, _FORMAT)
