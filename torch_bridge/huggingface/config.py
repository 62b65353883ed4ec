"""`JaxqConfig`."""

from collections.abc import Iterable, Mapping
from typing import Self

from transformers.utils.quantization_config import QuantizationConfigMixin

import jaxq
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.typing import PyTree

METHOD = "jaxq"


class JaxqConfig(QuantizationConfigMixin):
    """The `quantization_config` with which transformers' `from_pretrained` gives a packed model.

    Args:
        format: As for `quantize_model`; each weight is quantized as it is read. None is for a checkpoint that is
            quantized already.
        act_format: As for `quantize_model`, or for a quantized checkpoint as for `load_model`.
        skip: As for `quantize_model`.

    Example:
        ```py
        from transformers import AutoModelForCausalLM

        name, settings = "HuggingFaceTB/SmolLM2-135M-Instruct", torch_bridge.JaxqConfig("nvfp4")
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=settings)
        ```
    """

    checkpoint: jaxq.Checkpoint | None = None  # `load_model`'s, which has opened it.

    def __init__(
        self,
        format: jaxq.plan.Formats | None = None,
        *,
        act_format: str | jaxq.Format | None = None,
        skip: Iterable[str] | None = None,
    ) -> None:
        with as_runtime_errors():
            for each in format.values() if isinstance(format, Mapping) else [format]:
                _ = each is None or jaxq.get_format(each)
            self.act_format = None if act_format is None else jaxq.get_format(act_format)
        if format is None and skip is not None:
            raise RuntimeError("skip is for quantizing; pass a format too, or leave it out")
        self.quant_method, self.format = METHOD, format
        self.skip = skip if skip is None or isinstance(skip, str) else list(skip)

    def to_dict(self) -> dict[str, PyTree]:
        """Returns the settings, for display. What `save_pretrained` writes describes the weights themselves."""

        def named(format: PyTree) -> PyTree:
            return (
                {key: named(each) for key, each in format.items()}
                if isinstance(format, Mapping)
                else getattr(format, "name", format)
            )

        return {
            "quant_method": METHOD,
            "format": named(self.format),
            "act_format": named(self.act_format),
            "skip": self.skip,
        }

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # It never changes, and a checkpoint may have very many entries.
