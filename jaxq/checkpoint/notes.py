"""What a model's tensors do not say of themselves."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import TypeVar

from jaxq.checkpoint.location import Json
from jaxq.formats.elements import ElementType
from jaxq.formats.format import FORMATS, Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.plan import Stacking

Value = TypeVar("Value")

KEY = "jaxq"  # In a `quantization_config`. Other readers ignore it.
_CARRIED = "_notes"


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a checkpoint must record of a model beyond its tensors, such as the format of each layer's input.

    `load`, `quantize_weights` and `export` hand their notes on to `save` by themselves. For tensors of your own, use
    `on`. `load` gives back the first four fields.

    Attributes:
        act_formats: The format of each module's input, where that is quantized.
        transposed: The quantized modules whose weight an unquantized model holds as `[in, out]`.
        stacks: The stacks that were parted into each expert's matrices, by the names that they had.
        loads_packed: Whether transformers' `from_pretrained` is to hand the files to jaxq.
        wide: Linear layers that are not quantized, and may have no tensor, as a tied head has none.
        aliases: Other names under which a reader may know a module.
        is_trained: Whether the weights are a model's own, and so cannot be quantized again to please an engine.

    Example:
        ```python
        notes = jaxq.Notes(act_formats={"up": jaxq.get_format("fp8")})
        jaxq.save(notes.on({"up.weight": jaxq.quantize(jnp.ones((16, 32)), "fp8")}), "noted")
        assert jaxq.load("noted").notes.act_formats == notes.act_formats
        ```
    """

    act_formats: Mapping[str, Format] = dataclasses.field(default_factory=dict)
    transposed: Collection[str] = ()
    stacks: Mapping[str, Stacking] = dataclasses.field(default_factory=dict)
    loads_packed: bool = False
    wide: Collection[str] = ()
    aliases: Mapping[str, Collection[str]] = dataclasses.field(default_factory=dict)
    is_trained: bool = False

    def on(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        """Attaches these notes to tensors, for `save` to find.

        Returns:
            The tensors in a plain dict. Its `QArray`s carry the notes, so it may be filtered, merged or renamed.
        """

        def noted(name: str, value: Value) -> Value:
            if isinstance(value, QArray):
                value = copy.copy(value)
                vars(value)[_CARRIED] = name.removesuffix(".weight"), self
            return value

        return {name: noted(name, value) for name, value in tensors.items()}


def notes_of(tensors: Mapping[str, object]) -> Notes:
    if not isinstance(tensors, dict):  # A lazy mapping must not be read for this.
        return getattr(tensors, "notes", None) or Notes()
    carried: dict[str, tuple[str, Notes]] = {
        name.removesuffix(".weight"): vars(value)[_CARRIED]
        for name, value in tensors.items()
        if isinstance(name, str) and isinstance(value, QArray) and _CARRIED in vars(value)
    }
    return dataclasses.replace(
        next((notes for _, notes in carried.values()), Notes()),
        act_formats={new: notes.act_formats[old] for new, (old, notes) in carried.items() if old in notes.act_formats},
        transposed=[new for new, (old, notes) in carried.items() if old in notes.transposed],
    )


def to_json(notes: Notes, quantized: Collection[str]) -> Json:
    """Only what concerns the quantized modules, and is not the default."""
    modules: dict[Format, list[str]] = {}
    for module in quantized:
        if format := notes.act_formats.get(module):
            modules.setdefault(format, []).append(module)
    section = {
        "act_formats": [
            {"format": _format_to_json(format)} | ({} if len(names) == len(quantized) else {"modules": names})
            for format, names in modules.items()
        ],
        "transposed": [module for module in notes.transposed if module in quantized],
        "stacks": {name: stacking._asdict() for name, stacking in notes.stacks.items()},
        "loads_packed": notes.loads_packed,
    }
    return {key: value for key, value in section.items() if value}


def from_json(section: Json, quantized: Collection[str]) -> Notes:
    act_formats: dict[str, Format] = {}
    for group in section.get("act_formats", ()):
        format = Format(**group["format"]) if isinstance(group["format"], dict) else get_format(group["format"])
        act_formats |= dict.fromkeys(group.get("modules", quantized), format)
    stacks = {name: Stacking(**fields) for name, fields in section.get("stacks", {}).items()}
    return Notes(act_formats, tuple(section.get("transposed", ())), stacks, bool(section.get("loads_packed")))


def _format_to_json(format: Format) -> str | Json:
    if FORMATS.get(format.name) == format:
        return format.name
    return {key: value.name if isinstance(value, ElementType) else value for key, value in vars(format).items()}
