"""What a checkpoint's configs say about its quantization."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, GPTQ_CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, Json, is_present, read_json

_OLD_KEY = "compression_config"  # What compressed-tensors once wrote.
_MISTRAL_KEYS = ("quantization", "quantization_config")


class Quantization(NamedTuple):
    """The `settings` of a `quantization_config`, or empty, and the file that has them."""

    source: Path
    settings: Json

    @property
    def method(self) -> str | None:
        return self.settings.get("quant_method")


def read_quantization(folder: Path, config: Json, weights: str = "") -> Quantization:
    """`weights` is the entry point's name, since Mistral keeps two checkpoints, with a config each, in one folder."""
    source, settings = folder / CONFIG, _settings_in(config)
    if (weights.startswith("consolidated") or not config) and is_present(folder / MISTRAL_CONFIG):
        params = read_json(folder / MISTRAL_CONFIG)
        if own := next(filter(None, map(params.get, _MISTRAL_KEYS)), None):
            source, settings = folder / MISTRAL_CONFIG, own
            if isinstance(own, dict):
                settings = own | {"quant_method": str(own.get("quant_method", "mistral")).replace("_", "-")}
    if isinstance(settings, dict) and "quant_method" not in settings and is_present(folder / MODELOPT_CONFIG):
        source = folder / MODELOPT_CONFIG
        settings = read_json(source).get("quantization")
        settings = settings | {"quant_method": "modelopt"} if isinstance(settings, dict) else settings
    if not settings and is_present(folder / GPTQ_CONFIG):  # Where AutoGPTQ once kept them.
        source = folder / GPTQ_CONFIG
        settings = {"quant_method": "gptq"} | read_json(source)
    if not isinstance(settings, dict):
        raise CheckpointError(f"{source} has a malformed quantization config: {settings!r} is not a JSON object")
    return Quantization(source, settings)


def without_quantization(config: Mapping[str, object]) -> Json:
    return {
        key: without_quantization(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in ("quantization_config", "expert_dtype") and not (key == _OLD_KEY and _names_a_method(value))
    }


def params_without_quantization(params: Json) -> Json:
    return {key: value for key, value in params.items() if key not in _MISTRAL_KEYS}


def _settings_in(config: Json) -> object:
    text_config, old = config.get("text_config"), config.get(_OLD_KEY)
    return (
        config.get("quantization_config")
        or (isinstance(text_config, dict) and text_config.get("quantization_config"))
        or (old if _names_a_method(old) else {})
    )


def _names_a_method(settings: object) -> bool:
    return isinstance(settings, Mapping) and "quant_method" in settings
