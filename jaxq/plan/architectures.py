"""What is known of architectures. Where transformers is installed, the bridge asks it, and adds to this."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Why a module stays wide by default, by patterns of the end of its name.
SENSITIVE = {
    "a head": (
        *("*head", "lm_head.*", "unembed*"),
        *("classifier", "pre_classifier", "classifier.dense", "classifier.linear*", "classifier.out_proj"),
        *("classification_head.*", "score", "score.out_proj", "logits_proj", "qa_outputs", "qa_outputs.*"),
    ),
    "a router": ("gate", "gate.*", "router", "router.*", "shared_expert_gate"),
    "engines need it wide": ("indexer.weights_proj", "eh_proj"),
}
# For a matrix of which only the name is known, these match anywhere in it: embeddings, norms, heads and routers.
NOT_QUANTIZED = (
    *("*embed*", "*_emb", "wte", "wpe", "shared", "relative_attention_bias"),
    *("*norm*", "*head", "gate", "router", "shared_expert_gate"),
)
"""The patterns of the modules that stay wide by default where only their names are known.

They match embeddings, norms, heads and routers. To leave more, pass `skip=[*jaxq.NOT_QUANTIZED, "down_proj"]`.
"""

# Projections that engines fuse into one product.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("to_q", "to_k", "to_v"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

# transformers holds a layer's experts in these two stacks. Packed files hold each expert's matrices.
GATE_UP, DOWN = "gate_up_proj", "down_proj"
_MATRICES = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}
_STACK = re.compile(r"(?P<experts>(.*\.)?\w*experts)\.(?P<stack>gate_up_proj|down_proj)")
_RENAMED_STACKS = {"input_linear.weight": f"experts.{GATE_UP}", "output_linear.weight": f"experts.{DOWN}"}  # Granite's.


class Stacking(NamedTuple):
    """Describes how a tensor that holds all of a layer's experts is laid out.

    Attributes:
        is_transposed: Whether it is `[E, in, out]`. Otherwise it is `[E, out, in]`.
        is_interleaved: Whether the outputs of gate and up alternate. Otherwise the gate's come first.
    """

    is_transposed: bool = False
    is_interleaved: bool = False


class Architecture(NamedTuple):
    """What a model type's files do not show.

    Attributes:
        tied_heads: Linear layers that may have no tensor, since they share an embedding's.
        transposed: Patterns of the layers that are stored as [in, out].
        stacking: That of its experts, if their shapes cannot tell.
    """

    tied_heads: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()
    stacking: Stacking | None = None


_CONV1D = Architecture(transposed=("c_attn", "q_attn", "c_proj", "c_fc"))
_ARCHITECTURES = {
    **dict.fromkeys(("gpt2", "openai-gpt", "imagegpt"), _CONV1D),
    **dict.fromkeys(("whisper", "moonshine"), Architecture(tied_heads=("proj_out",))),
    "gpt_oss": Architecture(stacking=Stacking(is_transposed=True, is_interleaved=True)),
    "bert": Architecture(tied_heads=("cls.predictions.decoder",)),
    **dict.fromkeys(("roberta", "xlm-roberta"), Architecture(tied_heads=("lm_head.decoder",))),
    "modernbert": Architecture(tied_heads=("decoder",)),
    "distilbert": Architecture(tied_heads=("vocab_projector",)),
    "gpt_neox": Architecture(tied_heads=("embed_out",)),
}


def model_type_of(config: Mapping[str, object]) -> str | None:
    """That of the language model, if the config has one among others."""
    text_config = config.get("text_config")
    inner = text_config.get("model_type") if isinstance(text_config, Mapping) else None
    model_type = inner or config.get("model_type")
    return model_type if isinstance(model_type, str) else None


def architecture_of(config: Mapping[str, object]) -> Architecture:
    return _ARCHITECTURES.get(model_type_of(config) or "", Architecture())


def stack_of(name: str) -> tuple[str, str] | None:
    """Tells from a tensor's name whether it is a stack of experts, as transformers holds them.

    Returns:
        The experts' module and either "gate_up_proj" or "down_proj"; or None for any other name.

    Example:
        ```python
        assert jaxq.plan.stack_of("mlp.experts.down_proj") == ("mlp.experts", "down_proj")
        ```
    """
    for stored, usual in _RENAMED_STACKS.items():
        if name.endswith(f".{stored}"):
            name = name.removesuffix(stored) + usual
    match = _STACK.fullmatch(name)
    return match and (match["experts"], match["stack"])


def expert_matrices(experts: str, stack: str, expert: int) -> list[str]:
    """Names the modules under which a quantized checkpoint holds one expert's part of a stack.

    Args:
        experts: The experts' module, as `stack_of` gives it.
        stack: "gate_up_proj" or "down_proj".
        expert: The expert's number.

    Example:
        ```python
        names = jaxq.plan.expert_matrices("experts", "gate_up_proj", 3)
        assert names == ["experts.3.gate_proj", "experts.3.up_proj"]
        ```
    """
    return [f"{experts}.{expert}.{each}".lstrip(".") for each in _MATRICES[stack]]
