"""`load_experts`."""

import warnings
from typing import cast

import jax
from jax.sharding import NamedSharding

from jaxq.checkpoint import placement
from jaxq.checkpoint.entries import Entry, Packed, Tensor
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.reader import Checkpoint
from jaxq.checkpoint.shards import Span
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import names_of, spec_of
from jaxq.ops.experts.variants import VARIANTS, ExpertVariant, with_act_format
from jaxq.ops.experts.weights import Biases, Experts, stack

_INTERLEAVED = (("gate_up_proj", "down_proj"), ("mlp1", "mlp2"))
_SEPARATE = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))  # Gate, up and down.
_PLAIN_SWIGLU = {"swiglu_limit": 0, "hidden_act": "silu", "scoring_func": "softmax", "routed_scaling_factor": 1}
_WEIGHTS_THE_INPUT = ("llama4", "llama4_text")  # Model types that scale what enters an expert, not what leaves it.


def load_experts(
    checkpoint: Checkpoint,
    module: str,
    *,
    variant: str | ExpertVariant | None = None,
    act_format: str | Format | None = None,
    sharding: NamedSharding | None = None,
    shared: bool = True,
) -> Experts:
    """Reads one layer's experts from a checkpoint, for `moe`. Their weights stay packed.

    It also reads the `shared_experts` beside them, if there are any.

    Args:
        checkpoint: From `jaxq.load`.
        module: The experts' name, such as "model.layers.0.mlp.experts", "mtp.0.ffn.experts" or "block.0.mlp".
        variant: By default "gpt_oss" for gpt-oss's names, "deepseek_v41" for a file with FP8 in 32x32 blocks, and
            "swiglu" for any other whose config agrees with that.
        act_format: As for `Experts`.
        sharding: That of the gate, `[E, I, H]`, with H whole. The rest follows it, and each process reads only its own.
        shared: False reads the routed experts alone.

    Raises:
        CheckpointError: If a tensor is missing, or the config shows experts that no default variant computes.

    Example:
        ```python
        w = jaxq.quantize(jnp.ones((32, 32)), "mxfp4")
        jaxq.save({f"experts.{e}.{name}_proj.weight": w for e in range(2) for name in ("gate", "up", "down")}, "moe")
        assert len(jaxq.load_experts(jaxq.load("moe"), "experts")) == 2
        ```
    """
    fused = checkpoint.entries.get(f"{module}.gate_up_proj.weight")
    if isinstance(fused, Packed) and fused.has_halves and checkpoint.config.get("model_type") != "gpt_oss":
        resolved = with_act_format(variant or _default_variant(checkpoint), act_format)
        return _halved(checkpoint, module, fused, resolved, sharding, shared)
    for names in _INTERLEAVED:
        if f"{module}.{names[0]}.weight" in checkpoint:
            resolved = with_act_format(variant or _gpt_oss_variant(checkpoint), act_format)
            return _interleaved(checkpoint, module, names, resolved, sharding)
    projections = next((names for names in _SEPARATE if f"{module}.0.{names[0]}.weight" in checkpoint), None)
    if projections is None:
        wanted = [f"{names[0]}.weight" for names in _INTERLEAVED] + [f"0.{names[0]}.weight" for names in _SEPARATE]
        raise CheckpointError(f"{checkpoint.folder} has no experts under {module!r}: none of {', '.join(wanted)}")
    resolved = with_act_format(variant or _default_variant(checkpoint), act_format)
    numbers = (
        name.removeprefix(f"{module}.").partition(".")[0] for name in checkpoint if name.startswith(f"{module}.")
    )
    count = 1 + max(int(number) for number in numbers if number.isdecimal())
    modules = [f"{module}.{number}" for number in range(min(count, len(checkpoint)))]
    beside = _shared(checkpoint, module, projections, resolved, sharding) if shared else None
    return _separate(checkpoint, modules, "e", projections, resolved, sharding, beside)


def _separate(
    checkpoint: Checkpoint,
    modules: list[str],
    expert_label: str,
    projections: tuple[str, ...],
    variant: ExpertVariant,
    sharding: NamedSharding | None,
    shared: Experts | None = None,
) -> Experts:
    def stacks(kind: str, labels: tuple[str, ...]) -> list[Tensor]:
        return [
            _stacked(checkpoint, [f"{each}.{name}.{kind}" for each in modules], _follow(sharding, expert_label + own))
            for name, own in zip(projections, labels, strict=True)
        ]

    gate, up, down = stacks("weight", ("ih", "ih", "hi"))
    has_biases = any(f"{modules[0]}.{name}.bias" in checkpoint for name in projections)
    biases = cast(Biases, tuple(stacks("bias", ("i", "i", "h")))) if has_biases else None
    return Experts(gate, up, down, variant=variant, biases=biases, shared=shared)


def _shared(
    checkpoint: Checkpoint,
    module: str,
    projections: tuple[str, ...],
    variant: ExpertVariant,
    sharding: NamedSharding | None,
) -> Experts | None:
    beside = "".join(module.rpartition(".")[:2]) + "shared_expert"
    if f"{beside}.{projections[0]}.weight" in checkpoint:
        warnings.warn(f"{beside} is left out, since it has a gate of its own; add its result yourself", stacklevel=3)
    if f"{beside}s.{projections[0]}.weight" in checkpoint:
        return _separate(checkpoint, [f"{beside}s"], "_", projections, variant, sharding)
    return None


def _halved(
    checkpoint: Checkpoint,
    module: str,
    gate_up: Packed,
    variant: ExpertVariant,
    sharding: NamedSharding | None,
    shared: bool,
) -> Experts:
    """The gate's rows come first."""
    if f"{module}.gate_up_proj_bias" in checkpoint:
        raise CheckpointError(
            f"{checkpoint.folder}: {module} has biases as gpt-oss does, whose gate and up rows alternate, "
            "but its config does not say that it is gpt-oss"
        )
    gate, up = (placement.read(half, _follow(sharding, "eih")) for half in gate_up.halves())
    down = placement.read(_entry(checkpoint, f"{module}.down_proj.weight"), _follow(sharding, "ehi"))
    beside = _shared(checkpoint, module, _SEPARATE[1], variant, sharding) if shared else None
    return Experts(gate, up, down, variant=variant, shared=beside)


def _gpt_oss_variant(checkpoint: Checkpoint) -> ExpertVariant:
    return VARIANTS["gpt_oss"]._replace(limit=checkpoint.config.get("swiglu_limit", VARIANTS["gpt_oss"].limit))


def _default_variant(checkpoint: Checkpoint) -> str | ExpertVariant:
    if checkpoint.config.get("model_type") == "gpt_oss":
        return _gpt_oss_variant(checkpoint)
    if get_format("fp8_32x32") in checkpoint.formats:
        return "deepseek_v41"
    text_config = checkpoint.config.get("text_config")
    config = checkpoint.config | (text_config if isinstance(text_config, dict) else {})
    if config.get("model_type") in _WEIGHTS_THE_INPUT:
        raise CheckpointError(f"{checkpoint.folder} weights its experts' inputs, unlike 'swiglu'; pass a variant")
    for key, plain in _PLAIN_SWIGLU.items():
        if (value := config.get(key)) not in (None, plain):
            raise CheckpointError(f"{checkpoint.folder} has a {key} of {value!r}, unlike 'swiglu'; pass a variant")
    return "swiglu"


def _interleaved(
    checkpoint: Checkpoint, module: str, names: tuple[str, str], variant: ExpertVariant, sharding: NamedSharding | None
) -> Experts:
    """Even rows are the gate's. Where each row has its scales, those part with it."""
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
    if isinstance(gate_up, QArray) and gate_up.format.block[0] not in (1, None):
        raise CheckpointError(f"{checkpoint.folder}: {module}.{names[0]} has blocks that mix gate and up rows")

    def part(rows: jax.Array) -> jax.Array:
        if rows.ndim < 2:  # A global scale.
            return rows
        return rows.reshape(len(rows), -1, min(2, rows.shape[1]), *rows.shape[2:]).swapaxes(1, 2)

    parted, parted_bias = jax.tree.map(part, (gate_up, gate_up_bias))
    return Experts.from_stacked(parted, cast(QArray, down), parted_bias, cast(jax.Array, down_bias), None, variant)


def _follow(sharding: NamedSharding | None, labels: str) -> NamedSharding | None:
    """That of an array with some of the gate's axes, "eih". Any other label's axis is whole."""
    if sharding is None:
        return None
    if not isinstance(sharding, NamedSharding) or any(sharding.spec[2:]):
        raise ValueError(f"sharding is {sharding}, but must be a NamedSharding of [E, I, H] that leaves H whole")
    names = dict(zip("ei", names_of(sharding.spec, 2), strict=False))
    return sharding.update(spec=spec_of([names.get(label, ()) for label in labels]))


def _stacked(checkpoint: Checkpoint, names: list[str], sharding: NamedSharding | None) -> Tensor:
    entries = [_entry(checkpoint, name) for name in names]
    if sharding is None:
        return stack({each.name: each.read() for each in entries}, 0)

    def read(spans: list[Span]) -> Tensor:
        return stack({each.name: placement.read_part(each, spans[1:]) for each in entries[slice(*spans[0])]}, 0)

    whole = jax.eval_shape(lambda members: stack(members, 0), {each.name: each.abstract() for each in entries})
    return placement.place(f"the stack from {names[0]}", whole, sharding, read)


def _entry(checkpoint: Checkpoint, name: str) -> Entry:
    if name not in checkpoint:
        raise CheckpointError(f"{checkpoint.folder} lacks {name!r}, which its expert layer needs")
    return checkpoint.entries[name]
