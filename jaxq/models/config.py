"""What a config.json says of a decoder. Families differ only in the table here."""

import dataclasses
from typing import NamedTuple, Self

from jaxq.checkpoint.location import Json
from jaxq.models.rope import Rope
from jaxq.ops.experts import ExpertVariant, get_variant


class Family(NamedTuple):
    """What a model type's config does not show.

    Attributes:
        defaults: What transformers takes for the keys that a file leaves out.
        fixed: Keys that transformers ignores for this type, with the values that it acts on.
        norms_heads: Whether each head's queries and keys go through RMSNorm.
        has_sinks: Whether each head's softmax has a learned score with no value.
        alternates: Whether every other layer has the window, unless `layer_types` says which.
        router: The name of a mixture's router.
        variant: That of its experts.
    """

    defaults: Json
    fixed: Json
    norms_heads: bool = False
    has_sinks: bool = False
    alternates: bool = False
    router: str | None = None
    variant: str = "swiglu"


_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "max_window_layers": 28}
_GPT_OSS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
    "head_dim": 64,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
FAMILIES = {
    "llama": Family({}, {"sliding_window": None, "layer_types": None}),
    "mistral": Family({"max_position_embeddings": 131072}, {"use_sliding_window": True, "max_window_layers": 0}),
    "qwen2": Family(_QWEN, {}),
    "qwen3": Family(_QWEN | {"head_dim": 128}, {}, norms_heads=True),
    "qwen3_moe": Family(
        _QWEN | {"num_experts_per_tok": 8, "norm_topk_prob": False},
        {"max_window_layers": 0, "layer_types": None},
        norms_heads=True,
        router="gate",
    ),
    "gpt_oss": Family(
        _GPT_OSS, {"norm_topk_prob": True}, has_sinks=True, alternates=True, router="router", variant="gpt_oss"
    ),
}
_ONLY_VALUES = {"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True}


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a `Decoder`: all of it that is not an array.

    Attributes:
        model_type: Its family, as config.json names it.
        heads: The number of query heads.
        kv_heads: The number of heads of keys and values.
        width: The length of one head.
        epsilon: What each RMSNorm adds to its mean square.
        rope: How positions turn queries and keys.
        windows: For each layer, how many keys a query sees, its own among them; or None for all.
        context: The most tokens that the model was made for.
        top_k: How many experts each token goes to, or 0 if there are none.
        renormalizes: Whether the weights of a token's experts add up to 1.
        variant: The experts' activation.
        end_tokens: The tokens that end a reply.
        attention_format: The `format` of `jaxq.attention`, for calls without a cache.
    """

    model_type: str
    heads: int
    kv_heads: int
    width: int
    epsilon: float
    rope: Rope
    windows: tuple[int | None, ...]
    context: int
    top_k: int
    renormalizes: bool
    variant: ExpertVariant
    end_tokens: tuple[int, ...]
    attention_format: str | None = None

    @property
    def family(self) -> Family:
        """What the decoder knows of this model type beyond its config, such as whether it has attention sinks."""
        return FAMILIES[self.model_type]

    @classmethod
    def from_json(cls, config: Json) -> Self:
        """Reads the settings from the content of a config.json.

        Raises:
            ValueError: For a setting that the decoder does not implement, with its name.
        """
        if not isinstance(model_type := config.get("model_type"), str) or model_type not in FAMILIES:
            raise ValueError(f"its model_type is {model_type!r}, and the decoder runs only {', '.join(FAMILIES)}")
        family = FAMILIES[model_type]
        config = _DEFAULTS | family.defaults | config | family.fixed
        try:
            return cls._from_complete(config, family)
        except KeyError as error:
            raise ValueError(f"its config has no {error}") from error

    @classmethod
    def _from_complete(cls, config: Json, family: Family) -> Self:
        heads, rope, ends = config["num_attention_heads"], _rope_settings(config), config.get("eos_token_id")
        for key, only in _ONLY_VALUES.items():
            if (value := (config | rope).get(key)) not in (None, only):
                raise ValueError(f"its {key} is {value!r}, and the decoder has only {only!r}")
        variant = get_variant(family.variant)
        if variant.limit is not None:
            variant = variant._replace(limit=config["swiglu_limit"], slope=config["swiglu_alpha"])
        return cls(
            config["model_type"],
            heads,
            config.get("num_key_value_heads") or heads,
            width := config.get("head_dim") or config["hidden_size"] // heads,
            config["rms_norm_eps"],
            Rope.of(rope, width),
            _windows(config, family),
            config["max_position_embeddings"],
            config["num_experts_per_tok"] if family.router else 0,
            bool(config.get("norm_topk_prob")),
            variant,
            tuple(ends if isinstance(ends, list) else [] if ends is None else [ends]),
        )


def _rope_settings(config: Json) -> Json:
    """Before transformers 5, theta stood by itself, and the rest under `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if nested := [key for key, value in given.items() if isinstance(value, dict)]:
        raise ValueError(f"it has RoPE settings for each kind of layer ({', '.join(nested)}), unlike the decoder")
    context = "original_max_position_embeddings"
    defaults = {"rope_type": given.get("type", "default"), context: config["max_position_embeddings"]}
    return (
        defaults
        | {"rope_theta": config["rope_theta"]}
        | given
        | ({context: config[context]} if context in config else {})
    )


def _windows(config: Json, family: Family) -> tuple[int | None, ...]:
    window = config["sliding_window"] if config.get("use_sliding_window", True) else None
    layers = range(config["num_hidden_layers"])
    if not (kinds := config.get("layer_types")):
        has_window = layers[::2] if family.alternates else layers[config.get("max_window_layers", 0) :]
        return tuple(window if layer in has_window else None for layer in layers)
    if len(kinds) != len(layers) or not {*kinds} <= {"full_attention", "sliding_attention"}:
        raise ValueError(
            f"its layer_types are {kinds}, but must be {len(layers)} of full_attention or sliding_attention"
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
