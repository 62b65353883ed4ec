"""Makes jaxq known to transformers, without importing that: it is optional, and takes seconds."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from torch import nn

# Each module of transformers that holds a registry, and the one of ours that adds to it.
_REGISTRIES = {
    "transformers.quantizers.auto": "torch_bridge.huggingface.quantizer",
    "transformers.modeling_utils": "torch_bridge.huggingface.attention",
}


def register_with_transformers() -> None:
    """Now if its registries are loaded, and otherwise when they are, so that the order of imports does not matter."""
    for registry in _REGISTRIES.keys() & sys.modules.keys():
        _register(registry)
    if _REGISTRIES.keys() - sys.modules.keys():
        sys.meta_path.insert(0, _AfterImport())


def outermost_models(model: nn.Module) -> list[nn.Module]:
    """The transformers models in a module tree that no other holds."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return []
    if isinstance(model, modeling.PreTrainedModel):
        return [model]
    return [each for child in model.children() for each in outermost_models(child)]


def _register(registry: str) -> None:
    if sys.modules["transformers"].__version__.partition(".")[0] not in ("3", "4"):  # Those load in another way.
        importlib.import_module(_REGISTRIES[registry])


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _REGISTRIES else None
        if spec and spec.origin:
            spec.loader = _RegisteringLoader(name, spec.origin)
        return spec


class _RegisteringLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(self.name)
