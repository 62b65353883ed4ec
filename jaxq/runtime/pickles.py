"""Keeps pickles loading when code moves, since a pickle names the module of each class and function in it."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

# Each module that a release's pickles may name, and the one that took over its job. Rows are only ever added.
MOVED = {
    "jaxq.names": "jaxq.plan.patterns",
    "jaxq.ops.act_qdq": "jaxq.ops.deepseek.api",
    "jaxq.ops.amax": "jaxq.ops.quantize.api",
    "jaxq.ops.batched_linear": "jaxq.ops.matmul.api",
    "jaxq.ops.dequantize": "jaxq.ops.quantize.api",
    "jaxq.ops.dispatch": "jaxq.runtime.dispatch",
    "jaxq.ops.explain": "jaxq.runtime.explain",
    "jaxq.ops.fake_quantize": "jaxq.ops.quantize.api",
    "jaxq.ops.grouped_linear": "jaxq.ops.matmul.api",
    "jaxq.ops.linear": "jaxq.ops.matmul.api",
    "jaxq.ops.lossless_twin": "jaxq.ops.quantize.api",
    "jaxq.ops.markov_logits": "jaxq.ops.deepseek.api",
    "jaxq.ops.moe": "jaxq.ops.experts.api",
    "jaxq.ops.moe_combine": "jaxq.ops.deepseek.api",
    "jaxq.ops.rmsquant": "jaxq.ops.rotated.api",
    "jaxq.ops.rotated_linear": "jaxq.ops.rotated.api",
    "jaxq.ops.route": "jaxq.ops.experts.routing",
    "jaxq.ops.swiglu_qdq": "jaxq.ops.deepseek.api",
    "jaxq.reference": "jaxq.ops",
    "jaxq.reference.variants": "jaxq.ops.experts.variants",
    "torch_bridge.executable": "torch_bridge.runtime.executable",
    "torch_bridge.experts": "torch_bridge.nn.experts",
    "torch_bridge.layers": "torch_bridge.nn.linear",
    "torch_bridge.loading": "torch_bridge.huggingface.loading",
    "torch_bridge.models": "torch_bridge.conversion",
    "torch_bridge.qtensor": "torch_bridge.runtime.qtensor",
    "torch_bridge.rotated": "torch_bridge.nn.rotated",
    "torch_bridge.training": "torch_bridge.nn.training",
    "torch_bridge.transfer": "torch_bridge.runtime.transfer",
    "torch_bridge.wrapper": "torch_bridge.runtime.wrapper",
}

defined_in: dict[type, str] = {}  # Of each published class.


def publish(*packages: str) -> None:
    """Gives each class in a package's `__all__` that package as its `__module__`, so that its file is free to move."""
    for package in map(sys.modules.__getitem__, packages):
        for name in package.__all__:
            if isinstance(value := getattr(package, name), type):
                defined_in.setdefault(value, value.__module__)
                value.__module__ = package.__name__


def former_names(cls: type) -> list[str]:
    """What pickles may call a published class, other than its public name."""
    modules = defined_in[cls], *(old for old, new in MOVED.items() if new == defined_in[cls])
    return [f"{module}.{cls.__qualname__}" for module in modules]


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        """It gets the public names too, since what one module held may have gone to several."""
        for source in (module.__name__.partition(".")[0], MOVED[module.__name__]):
            names = vars(importlib.import_module(source))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


sys.meta_path.append(_MovedModules())
