"""`load_experts`."""

import warnings
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxq.checkpoint import placement
from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.reader import Checkpoint
from jaxq.checkpoint.shards import Span
from jaxq.formats.format import Format, get_format
from jaxq.formats.sharding import names_of, spec_of
from jaxq.ops.experts.variants import VARIANTS, ExpertVariant, with_act_format
from jaxq.ops.experts.weights import Experts, stack

_INTERLEAVED = (("gate_up_proj", "down_proj"), ("mlp1", "mlp2"))
_SEPARATE = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))  # Gate, up and down.
_PLAIN_SWIGLU = {"swiglu_limit": 0, "hidden_act": "silu", "scoring_func": "softmax", "routed_scaling_factor": 1}


def load_experts(
    checkpoint: Checkpoint,
    module: str,
    *,
    variant: str | ExpertVariant | None = None,
    act_format: str | Format | None = None,
    sharding: NamedSharding | None = None,
) -> Experts:
    """Reads one expert layer, with the `shared_experts` beside it if there are any. Its weights stay packed.

    Args:
        checkpoint: From `jaxq.load`.
        module: Such as "model.layers.0.mlp.experts", "mtp.0.ffn.experts" or "block.0.mlp".
        variant: By default "gpt_oss" for gpt-oss's names, "deepseek_v41" for a file with FP8 in 32x32 blocks, and
            "swiglu" for any other whose config agrees with that.
        act_format: As for `Experts`.
        sharding: That of the gate, [E, I, H], with H whole. The rest follows it, and each process reads only its own.
    """
    for names in _INTERLEAVED:
        if f"{module}.{names[0]}.weight" in checkpoint:
            gpt_oss = VARIANTS["gpt_oss"]._replace(
                limit=checkpoint.config.get("swiglu_limit", VARIANTS["gpt_oss"].limit)
            )
            return _interleaved(checkpoint, module, names, with_act_format(variant or gpt_oss, act_format), sharding)
    projections = next((names for names in _SEPARATE if f"{module}.0.{names[0]}.weight" in checkpoint), None)
    if projections is None:
        wanted = [f"{names[0]}.weight" for names in _INTERLEAVED] + [f"0.{names[0]}.weight" for names in _SEPARATE]
        raise CheckpointError(f"{checkpoint.folder} has no experts under {module!r}: none of {', '.join(wanted)}")
    resolved = with_act_format(variant or _default_variant(checkpoint), act_format)

    def read(modules: list[str], e: str, shared: Experts | None) -> Experts:
        def stacks(kind: str, labels: tuple[str, ...]) -> list[Any]:
            return [
                _stacked(checkpoint, [f"{each}.{name}.{kind}" for each in modules], _follow(sharding, e + own))
                for name, own in zip(projections, labels, strict=True)
            ]

        gate, up, down = stacks("weight", ("ih", "ih", "hi"))
        biases: Any = None
        if any(f"{modules[0]}.{name}.bias" in checkpoint for name in projections):
            biases = stacks("bias", ("i", "i", "h"))
        return Experts(gate, up, down, variant=resolved, biases=biases, shared=shared)

    numbers = (
        name.removeprefix(f"{module}.").partition(".")[0] for name in checkpoint if name.startswith(f"{module}.")
    )
    count = 1 + max(int(number) for number in numbers if number.isdecimal())
    beside = "".join(module.rpartition(".")[:2]) + "shared_expert"
    shared = read([f"{beside}s"], "_", None) if f"{beside}s.{projections[0]}.weight" in checkpoint else None
    if f"{beside}.{projections[0]}.weight" in checkpoint:
        warnings.warn(f"{beside} is left out, since it has a gate of its own; add its result yourself", stacklevel=2)
    return read([f"{module}.{number}" for number in range(min(count, len(checkpoint)))], "e", shared)


def _default_variant(checkpoint: Checkpoint) -> str:
    if get_format("fp8_32x32") in checkpoint.formats:
        return "deepseek_v41"
    for key, plain in _PLAIN_SWIGLU.items():
        if (value := checkpoint.config.get(key)) not in (None, plain):
            raise CheckpointError(f"{checkpoint.folder} has a {key} of {value!r}, unlike 'swiglu'; pass a variant")
    return "swiglu"


def _interleaved(
    checkpoint: Checkpoint, module: str, names: tuple[str, str], variant: ExpertVariant, sharding: NamedSharding | None
) -> Experts:
    """Even rows are the gate's. MXFP4 has a scale for each row, so they part with their scales."""
    gate_up, gate_up_bias, down, down_bias = (
        checkpoint.read(_entry(checkpoint, f"{module}.{name}{part}").name, _follow(sharding, own))
        for name, labels in zip(names, ("eih", "ehi"), strict=True)
        for part, own in ((".weight", labels), ("_bias", labels[:2]))
    )
    if gate_up.ndim != 3 or gate_up.shape[1] % 2 or gate_up_bias.shape != gate_up.shape[:2]:
        raise CheckpointError(
            f"{checkpoint.folder}: {module}.{names[0]} has shape {gate_up.shape} and its bias {gate_up_bias.shape}, "
            "but they must be [E, 2 * I, H] and [E, 2 * I]"
        )
    gate_up, gate_up_bias = jax.tree.map(
        lambda rows: rows.reshape(len(rows), -1, 2, *rows.shape[2:]).swapaxes(1, 2), (gate_up, gate_up_bias)
    )
    return Experts.from_stacked(gate_up, down, gate_up_bias, down_bias, None, variant)


def _follow(sharding: NamedSharding | None, labels: str) -> NamedSharding | None:
    """That of an array with some of the gate's axes, "eih". Any other label's axis is whole."""
    if sharding is None:
        return None
    if not isinstance(sharding, NamedSharding) or any(sharding.spec[2:]):
        raise ValueError(f"sharding is {sharding}, but must be a NamedSharding of [E, I, H] that leaves H whole")
    names = dict(zip("ei", names_of(sharding.spec, 2), strict=False))
    return sharding.update(spec=spec_of([names.get(label, ()) for label in labels]))


def _stacked(checkpoint: Checkpoint, names: list[str], sharding: NamedSharding | None) -> Any:
    entries = [_entry(checkpoint, name) for name in names]
    if sharding is None:
        return stack({each.name: each.read() for each in entries}, 0)

    def read(spans: list[Span]) -> Any:
        return stack({each.name: placement.read_part(each, spans[1:]) for each in entries[slice(*spans[0])]}, 0)

    whole = jax.eval_shape(lambda members: stack(members, 0), {each.name: each.abstract() for each in entries})
    return placement.place(f"the stack from {names[0]}", whole, sharding, read)


def _entry(checkpoint: Checkpoint, name: str) -> Entry:
    if name not in checkpoint:
        raise CheckpointError(f"{checkpoint.folder} lacks {name!r}, which its expert layer needs")
    return checkpoint.entries[name]
