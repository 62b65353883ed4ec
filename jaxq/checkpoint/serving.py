"""What other readers need of a compressed-tensors checkpoint, and which of them cannot take one."""

import re
from collections.abc import Collection, Iterator, Mapping

from jaxq.checkpoint.location import Json
from jaxq.checkpoint.notes import Notes
from jaxq.formats.dtypes import E2M1, E4M3
from jaxq.formats.format import FORMATS, Format, format_with
from jaxq.plan import fused_with
from jaxq.plan.architectures import model_type_of

# The inputs that engines quantize, without calibration, beside each format of weights.
_DYNAMIC = {
    "fp8": "fp8",
    "fp8_row": "fp8_row",
    "fp8_1x128": "fp8_1x128",
    "fp8_128x128": "fp8_1x128",
    "fp8_32x32": "mxfp8",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
}
_STATIC = {"fp8": "fp8", "fp8_row": "fp8", "nvfp4": "nvfp4"}  # Those with a calibrated scale.
_EXPERT = re.compile(r"experts\.\d+\.")
_IN_JAXQ = "import torch_bridge before from_pretrained, or use torch_bridge.load_model"


def dynamic_act_format(format: Format) -> Format | None:
    name = _DYNAMIC.get(_storage(format))
    return FORMATS[name] if name else None


def static_act_format(format: Format) -> Format | None:
    name = _STATIC.get(_storage(format))
    return FORMATS[name] if name else None


def transformers_objection(
    formats: Mapping[str, Format], wide: Collection[str], notes: Notes, config: Json
) -> str | None:
    """Why its own reader would give wrong results. `formats` are by module."""
    if any(module in formats for module in notes.transposed):
        return "has no quantized layer for weights that it holds as [in, out]"
    if notes.stacks and model_type_of(config) != "llama4_text":
        return "cannot stack this model's quantized experts"
    experts = set() if notes.stacks else {formats.get(each) for each in (*formats, *wide) if _EXPERT.search(each)}
    four_bit = {format for format in formats.values() if format.codes_per_byte > 1}
    if four_bit and experts - four_bit:
        return "takes every expert for a 4-bit one, once any weight is"
    if any(format and format.two_level for format in experts):
        return "drops the global scales of NVFP4 experts"
    return None


def objections(
    formats: Mapping[str, Format], wide: Collection[str], has_activations: Collection[str], notes: Notes, config: Json
) -> Iterator[str]:
    """Each reader that may refuse or misread these modules, with the cure."""
    if objection := transformers_objection(formats, wide, notes, config):
        yield f"transformers' own reader {objection}: {_IN_JAXQ}"
    else:
        yield from _transformers_options(formats.values(), config)
    weight_only = {module: each for module, each in formats.items() if module not in has_activations}
    if any(each.element == E4M3 and _EXPERT.search(module) for module, each in weight_only.items()):
        yield "vLLM and SGLang refuse FP8 experts whose activations are not quantized: pass --activations dynamic"
    elif refused := {"fp8_128x128", "mxfp8"} & set(map(_storage, weight_only.values())):
        yield f"SGLang refuses {min(refused)} whose activations are not quantized: pass --activations dynamic"
    if "fp8_1x128" in map(_storage, formats.values()):
        yield "vLLM and SGLang have no fp8_1x128 weights: use fp8_128x128 or fp8_row"
    outcomes = {f"{module}.weight": formats.get(module) for module in (*formats, *wide)}
    for name in outcomes:
        if len({outcomes[each] for each in fused_with(name, outcomes)}) > 1:
            fused = ", ".join(each.removesuffix(".weight") for each in fused_with(name, outcomes))
            yield f"vLLM and SGLang fuse {fused}, and refuse them in different formats: give them one"
            break


def spellings_of_wide(wide: Collection[str], quantized: Collection[str], notes: Notes, config: Json) -> list[str]:
    """For `ignore`, which a reader compares with its own names of the modules."""
    names = [name for module in wide for name in (module, *notes.aliases.get(module, ()))]
    if notes.aliases or not {"text_config", "vision_config"} & config.keys():
        return names
    # Readers move the parts of such a model under other prefixes, so name each module by its shortest telling end.
    taken = {end for module in quantized for end in _ends(module)}
    ends = (next((end for end in _ends(module) if end not in taken), module) for module in wide)
    return names + [rf"re:(.*\.)?{re.escape(end)}$" for end in dict.fromkeys(ends)]


def spelling_of_wide_experts(experts: str) -> str:
    """Engines ask about each expert's projections, under prefixes of their own."""
    from_layers = re.sub(r".*\.(?=layers\.\d+\.)", "", experts)
    return rf"re:(.*\.)?{re.escape(from_layers)}(\..*)?$"


def _transformers_options(formats: Collection[Format], config: Json) -> Iterator[str]:
    """What `from_pretrained` must be told, for a file that its own reader can take."""
    if "model_type" not in config:
        return
    # Only a model's code shows whether it touches `weight` before the first call has decoded it.
    if any(format.codes_per_byte > 1 for format in formats):
        yield (
            "transformers without jaxq fails on some models with 4-bit weights, such as T5 and Gemma 3: "
            "pass quantization_config=CompressedTensorsConfig(dequantize=True), and if that fails too, "
            "use torch_bridge.load_model"
        )
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype != "bfloat16" and any(format.element == E2M1 for format in formats):
        yield "transformers decodes 4-bit weights to bf16 whatever the model's type: pass dtype=torch.bfloat16"


def _ends(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))))


def _storage(format: Format) -> str:
    return format_with(format.element, format.block, format.scale_dtype).name
